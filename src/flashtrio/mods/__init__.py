"""Score functions and mask functions, which FlexAttention calls score_mod and mask_mod. Together they are "mods".

    record.py       runs a mod once, and writes its torch calls on a tape
    translate.py    turns a tape into a program of a few primitives
    program.py      defines those, and differentiates a program
    band.py         recognises a mask that is only causal, or a window

Each kernel then has a file that runs programs: portable/mods.py, triton_common/mods.py and v3/mods.py.
"""
