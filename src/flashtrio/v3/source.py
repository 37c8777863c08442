"""The program for one variant of the kernel: the files in cuda/, and two generated headers."""

from importlib import resources
from typing import NamedTuple

import torch

from ..jit.compiler import Program
from .table import Tiles


class Variant(NamedTuple):
    dtype: torch.dtype
    head_dim: int
    causal: bool
    tiles: Tiles


def forward_program(variant: Variant) -> Program:
    folder = resources.files(__package__) / "cuda"
    files = {file.name: file.read_text() for file in folder.iterdir() if file.name.endswith((".cu", ".cuh"))}
    files["variant.cuh"] = _constants(variant)
    files["wgmma_shapes.cuh"] = _mma_shared(variant.tiles.block_k) + _mma_registers(variant.head_dim)
    return Program("forward.cu", files, "sm_90a")


def _constants(variant: Variant) -> str:
    element = {torch.float16: "f16", torch.bfloat16: "bf16"}[variant.dtype]
    values = variant.tiles._asdict() | {
        "head_dim": variant.head_dim,
        "causal": variant.causal,
        "shared_bytes": variant.tiles.shared_bytes(variant.head_dim),
    }
    lines = [f"constexpr int {name.upper()} = {value:d};" for name, value in values.items()]
    return "\n".join([f'#define ELEMENT "{element}"', *lines, ""])


# Inline PTX has to name each accumulator register, so there is one wrapper for each width of the result.


def _accumulator(width: int) -> tuple[int, str, str]:
    """How many registers a 64 x width result takes, the instruction up to them, and their constraints."""
    count = width // 2
    registers = ", ".join(f"%{i}" for i in range(count))
    instruction = f'wgmma.mma_async.sync.aligned.m64n{width}k16.f32." ELEMENT "." ELEMENT " {{{registers}}}'
    return count, instruction, ", ".join(f'"+f"(c[{i}])' for i in range(count))


def _mma_shared(width: int) -> str:
    n, instruction, outputs = _accumulator(width)
    return f"""
// c = a b^T, plus the old c if `add`. Both operands are in shared memory.
INLINE void mma_shared(float (&c)[{n}], u64 a, u64 b, int add) {{
  asm volatile("{{.reg .pred add; setp.ne.b32 add, %{n + 2}, 0; {instruction}, %{n}, %{n + 1}, add, 1, 1, 0, 0;}}"
               : {outputs} : "l"(a), "l"(b), "r"(add));
}}
"""


def _mma_registers(width: int) -> str:
    n, instruction, outputs = _accumulator(width)
    return f"""
// c += a b, with a in registers and b in shared memory.
INLINE void mma_registers(float (&c)[{n}], const u32* a, u64 b) {{
  asm volatile("{instruction}, {{%{n}, %{n + 1}, %{n + 2}, %{n + 3}}}, %{n + 4}, 1, 1, 1, 1;"
               : {outputs} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}}
"""
