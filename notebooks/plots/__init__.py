"""This package holds the notebooks' plots. Importing it prepares the notebook's process.

It puts the checkout on the path, so that nothing needs installing. Without a GPU it also turns on Triton's interpreter,
which runs the kernels of v1 and v2 on the CPU.
"""

import gc
import os
import sys
import warnings
from pathlib import Path

# Imports make millions of objects that last. At its default pace, the collector spends a second looking through them.
gc.set_threshold(100_000)

import torch  # noqa: E402

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "src"), str(ROOT)]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
# The warning is harmless, because autograd's thread then sets its CUDA context itself.
warnings.filterwarnings("ignore", "Attempting to run cuBLAS")

# Only notebooks/run.py names a folder for figures and pages, so an edited cell cannot overwrite the published ones.
OUTPUT = Path(os.environ["NOTEBOOK_OUTPUT"]) if "NOTEBOOK_OUTPUT" in os.environ else None
