"""The program for one variant of a kernel: the files in cuda/, and two generated headers."""

from collections.abc import Mapping
from importlib import resources
from typing import NamedTuple

import torch

from ..jit.compiler import Program
from .table import Tiles

PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float8_e4m3fn: "e4m3"}


class Variant(NamedTuple):
    dtype: torch.dtype
    head_dim: int
    causal: bool
    tiles: Tiles


def forward_program(variant: Variant) -> Program:
    dtype, head_dim, causal, tiles = variant
    constants = tiles._asdict() | {"head_dim": head_dim, "causal": causal, "shared_bytes": tiles.shared_bytes(head_dim)}
    return Program("forward.cu", cuda_files(__package__) | generated_headers(dtype, dtype, constants), "sm_90a")


def cuda_files(package: str) -> dict[str, str]:
    folder = resources.files(package) / "cuda"
    return {file.name: file.read_text() for file in folder.iterdir() if file.name.endswith((".cu", ".cuh"))}


def generated_headers(operands: torch.dtype, output: torch.dtype, constants: Mapping[str, int]) -> dict[str, str]:
    """`operands` is what the tensor cores multiply, and `output` is a 16-bit dtype."""
    values = {**constants, "input_bytes": operands.itemsize}
    lines = [f"constexpr int {name.upper()} = {value:d};" for name, value in values.items()]
    return {
        "variant.cuh": "\n".join([f'#define ELEMENT "{PTX_TYPES[output]}"', *lines, ""]),
        "wgmma_shapes.cuh": _mma_shared(values["block_k"], operands) + _mma_registers(values["head_dim"], operands),
    }


# Inline PTX has to name each accumulator register, so there is one wrapper for each width of the result.
# Only 16-bit instructions end in flags that transpose an operand in shared memory.


def _accumulator(width: int, dtype: torch.dtype) -> tuple[int, str, str]:
    """How many registers a 64 x width result takes, the instruction up to them, and their constraints."""
    count, kind = width // 2, PTX_TYPES[dtype]
    registers = ", ".join(f"%{i}" for i in range(count))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{width}k{32 // dtype.itemsize}.f32.{kind}.{kind} {{{registers}}}"
    return count, instruction, ", ".join(f'"+f"(c[{i}])' for i in range(count))


def _mma_shared(width: int, dtype: torch.dtype) -> str:
    n, instruction, outputs = _accumulator(width, dtype)
    flags = ", 0, 0" if dtype.itemsize == 2 else ""
    return f"""
// c = a b^T, plus the old c if `add`. Both operands are in shared memory.
INLINE void mma_shared(float (&c)[{n}], u64 a, u64 b, int add) {{
  asm volatile("{{.reg .pred add; setp.ne.b32 add, %{n + 2}, 0; {instruction}, %{n}, %{n + 1}, add, 1, 1{flags};}}"
               : {outputs} : "l"(a), "l"(b), "r"(add));
}}
"""


def _mma_registers(width: int, dtype: torch.dtype) -> str:
    n, instruction, outputs = _accumulator(width, dtype)
    flags = ", 1" if dtype.itemsize == 2 else ""
    return f"""
// c += a b, with a in registers. Shared memory holds b, or in FP8 its transpose.
INLINE void mma_registers(float (&c)[{n}], const u32* a, u64 b) {{
  asm volatile("{instruction}, {{%{n}, %{n + 1}, %{n + 2}, %{n + 3}}}, %{n + 4}, 1, 1, 1{flags};"
               : {outputs} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}}
"""
