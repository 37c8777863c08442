"""The program for one variant of a kernel: the files in cuda/, and two generated headers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..jit.compiler import Program
from ..jit.sources import cuda_files
from .config import PLAIN, Features
from .forward.config import Tiles

PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float8_e4m3fn: "e4m3"}


class Variant(NamedTuple):
    dtype: torch.dtype
    head_dim: int
    causal: bool
    tiles: Tiles
    features: Features = PLAIN
    value_dim: int | None = None  # if it is not head_dim
    saves_low_bits: bool = False

    @property
    def shared_bytes(self) -> int:
        return self.tiles.shared_bytes(self.head_dim, self.value_dim)


def forward_program(variant: Variant) -> Program:
    dtype, head_dim, causal, tiles, features, value_dim, saves_low_bits = variant
    sizes = {"head_dim": head_dim, "value_dim": value_dim or head_dim, "shared_bytes": variant.shared_bytes}
    constants = constants_of(tiles, causal=causal, saves_low_bits=saves_low_bits, **sizes)
    return program("forward.cu", "v3/forward/cuda", dtype, dtype, constants, features)


def bounds_program() -> Program:
    """Its headers want a dtype and a head dim, which it does not use."""
    return program("bounds.cu", "v3/cuda", torch.float16, torch.float16, {"head_dim": 64})


def constants_of(tiles: Any, **others: int) -> dict[str, int]:
    return {**tiles._asdict(), "block_q": tiles.block_q, **others}


def program(
    main: str,
    package: str,
    operands: torch.dtype,
    output: torch.dtype,
    constants: Mapping[str, int],
    features: Features = PLAIN,
) -> Program:
    """`package` adds its files to this one's. The tensor cores multiply `operands`, and `output` is a 16-bit dtype."""
    defaults = {"value_dim": constants["head_dim"], "causal": False}
    values = {**defaults, **constants, **features._asdict(), "input_bytes": operands.itemsize}
    lines = [f"constexpr int {name.upper()} = {value:d};" for name, value in values.items()]
    widths = {values[name] for name in ("head_dim", "value_dim", "block_k", "block_q", "piece_rows") if name in values}
    generated = {
        "variant.cuh": "\n".join([f'#define ELEMENT "{PTX_TYPES[output]}"', *lines, ""]),
        "wgmma_shapes.cuh": "".join(matmuls(width, operands) for width in sorted(widths)),
    }
    return Program(main, cuda_files("v3/cuda", package) | generated, "sm_90a")


def matmuls(width: int, dtype: torch.dtype) -> str:
    """Inline PTX has to name each register of a 64 x width result, so each width has wrappers of its own."""
    n, kind = width // 2, PTX_TYPES[dtype]
    registers = ", ".join(f"%{i}" for i in range(n))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{width}k{32 // dtype.itemsize}.f32.{kind}.{kind} {{{registers}}}"
    written, updated = (", ".join(f'"{access}f"(c[{i}])' for i in range(n)) for access in "=+")
    # Only 16-bit instructions end in flags that transpose an operand in shared memory.
    both_flags, one_flag = (f", %{n}, %{n + 1}", f", %{n}") if dtype.itemsize == 2 else ("", "")
    a_registers = ", ".join(f"%{n + i}" for i in range(1, 5))
    return f"""
template <int A, int B> INLINE void mma_shared(float (&c)[{n}], u64 a, u64 b) {{
  asm volatile("{instruction}, %{n + 2}, %{n + 3}, 0, 1, 1{both_flags};" : {written} : "n"(A), "n"(B), "l"(a), "l"(b));
}}
template <int A, int B> INLINE void mma_shared(float (&c)[{n}], u64 a, u64 b, int add) {{
  asm volatile("{{.reg .pred add; setp.ne.b32 add, %{n + 4}, 0;"
               "{instruction}, %{n + 2}, %{n + 3}, add, 1, 1{both_flags};}}"
               : {updated} : "n"(A), "n"(B), "l"(a), "l"(b), "r"(add));
}}
template <int B> INLINE void mma_registers(float (&c)[{n}], const u32* a, u64 b, int add) {{
  asm volatile("{{.reg .pred add; setp.ne.b32 add, %{n + 6}, 0;"
               "{instruction}, {{{a_registers}}}, %{n + 5}, add, 1, 1{one_flag};}}"
               : {updated} : "n"(B), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add));
}}
"""
