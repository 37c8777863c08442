"""From a CUDA program to C++: each inline PTX instruction becomes a call of its namesake in ptx.h."""

import re
import subprocess

ERASED = ["__device__=", "__forceinline__=inline", "__global__=", "__grid_constant__=", "__launch_bounds__(...)="]
TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|.', re.DOTALL)


def to_cpp(program, folder):
    for name, text in program.files.items():
        (folder / name).write_text(text)
    command = ["g++", "-E", "-P", "-xc++", *(f"-D{macro}" for macro in ERASED), folder / program.main]
    source = subprocess.check_output(command, text=True)
    source = re.sub(r"#pragma unroll.*", "", source)
    source = re.sub(r"extern __shared__ (\w+) memory\[\];", r"auto* memory = (\1*)model::shared_base;", source)
    first, *rest = re.split(r"\basm(?: volatile)?\s*\(", source)
    return first + "".join(_statement(piece) for piece in rest)


def _split(text, separator):
    """The pieces between separators outside brackets and strings, up to an unmatched `)`, and what follows it."""
    pieces, depth = [""], 0
    for token in TOKEN.finditer(text):
        depth += (token[0] in "({") - (token[0] in ")}")
        if depth < 0:
            return pieces, text[token.end() :]
        if token[0] == separator and depth == 0:
            pieces.append("")
        else:
            pieces[-1] += token[0]
    return pieces, ""


def _statement(text):
    (strings, *sections), after = _split(text, ":")
    template = "".join(re.findall(r'"((?:[^"\\]|\\.)*)"', strings)).replace("\\n", " ").strip()
    if template.startswith("{"):
        template = template[1:-1]
    operands = [operand for section in sections[:2] for operand in _split(section, ",")[0] if operand.strip()]
    bound = "".join(f"auto&& _{i} = {operand[operand.index('(') :]};" for i, operand in enumerate(operands))
    body = " ".join(_instruction(line.strip()) for line in template.split(";") if line.strip())
    return f"[&] {{ {bound} {body} }}(){after}"


def _instruction(line):
    if line.startswith(".reg"):
        return f"uint32_t {line.split(maxsplit=2)[2]};"
    if labelled := re.fullmatch(r"([A-Z]+):\s*(.*)", line):
        return f"{labelled[1]}:; {_instruction(labelled[2]) if labelled[2] else ''}"
    if guarded := re.fullmatch(r"@(\S+)\s+(.*)", line):
        return f"if ({guarded[1]}) {_instruction(guarded[2])}"
    opcode, _, operands = line.partition(" ")
    if opcode == "bra":
        return f"goto {operands};"
    operands = re.sub(r"[\[\]]", "", operands).replace("%", "_").replace("|", ",")
    operands = re.sub(r"\{(.*?)\}", lambda vector: "ptx::Words{&" + vector[1].replace(",", ",&") + "}", operands)
    operands = re.sub(r"\b_\b", "ptx::_", operands)
    if opcode.startswith("wgmma.mma_async"):
        return f"ptx::wgmma(model::{opcode.rpartition('.')[2]}, {operands});"
    opcode = re.sub(r"\.[45]d\b", "", opcode)
    return f"ptx::{re.sub(r'[.:]+', '_', opcode)}({operands});"
