"""The numbers of each query from which the backward recomputes its weights.

They are a shift and delta = rowsum(dO * O) - dLSE. In 16 bits the shift is the LSE. In float32 it is the row's largest
score m, and a third term is the factor 1 / l.
"""

import triton
import triton.language as tl

from ..tiles.softmax import LOG2_E, weigh


@triton.constexpr_function
def term_count(dtype: tl.dtype) -> int:
    return 3 if dtype == tl.float32 else 2


@triton.jit
def in_units_of_shift(s: tl.tensor, scale: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """A scaled score is rounded before the LSE is taken from it, as the LSE itself was.

    A fused multiply-subtract would leave a residue that overflows at huge logits.
    """
    return tl.fma(s, scale, 0.0) if factor is None else s


@triton.jit
def weights(s: tl.tensor, shift: tl.tensor, scale: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return tl.exp2((s - shift) * LOG2_E) if factor is None else weigh(s, shift, scale) * factor
