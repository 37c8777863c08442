"""The program for one variant of a v3 kernel: its source, the shared headers, and two generated headers."""

from collections.abc import Mapping
from typing import Any

import torch

from ..jit.compiler import Program
from ..jit.sources import PTX_TYPES, cuda_files, variant_header
from .config import NO_FEATURES, Features

SHARED = ("cuda_common", "v3/cuda")  # The folders whose headers every v3 kernel may include.


def constants_of(tiles: Any, **others: int) -> dict[str, int]:
    return {**tiles._asdict(), "block_q": tiles.block_q, **others}


def program(
    main: str,
    folder: str,
    operands: torch.dtype,
    output: torch.dtype,
    constants: Mapping[str, int],
    features: Features = NO_FEATURES,
) -> Program:
    """`main` lies in `folder`. The tensor cores multiply `operands`, and `output` is a 16-bit dtype."""
    defaults = {"value_dim": constants["head_dim"], "causal": False}
    values = {**defaults, **constants, **features._asdict(), "input_bytes": operands.itemsize}
    widths = {values[name] for name in ("head_dim", "value_dim", "block_k", "block_q", "piece_rows") if name in values}
    generated = {
        "variant.cuh": variant_header(output, values),
        "wgmma_shapes.cuh": "".join(matmuls(width, operands) for width in sorted(widths)),
    }
    return Program(main, cuda_files(*SHARED, folder) | generated, "sm_90a")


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
