"""v2's matmul, which keeps its sums short for float32 inputs.

In float32, Triton computes each entry as one chain of multiply-adds, whose error grows with the square root of its
length. A BLAS splits long sums, most of all for a single query, so standard attention would be several times more
accurate.
"""

import triton
import triton.language as tl

from ..triton_common.softmax import matmul as chained
from ..triton_common.target import interpreted

# Triton takes no sum shorter than 16. The interpreter hands its matmuls to a BLAS, and would be slow to split them.
LONGEST_CHAIN = tl.constexpr(128 if interpreted() else 16)


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, addend: tl.tensor = None) -> tl.tensor:
    """a @ b + addend in float32. The order of each sum depends on its length alone, so every kernel gets the same S."""
    if b.dtype != tl.float32:
        product = chained(a, b, addend)
    else:
        if a.shape[1] <= LONGEST_CHAIN:
            product = chained(a, b)
        else:
            a_even, a_odd = _even_and_odd(a)
            b_even, b_odd = _even_and_odd(b.T)
            product = matmul(a_even, b_even.T, matmul(a_odd, b_odd.T))
        if addend is not None:  # Triton would fold an ordinary addition back into the chain.
            product = tl.fma(product, 1.0, addend)
    return product


@triton.jit
def dp_of(do: tl.tensor, v: tl.tensor) -> tl.tensor:
    """dO @ V.T. In float32 it needs the bits of `v2_backward`'s transposed product, which a BLAS would not give it."""
    return matmul(v, do.T).T if v.dtype == tl.float32 else matmul(do, v.T)


@triton.jit
def _even_and_odd(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even columns and the odd ones."""
    return x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
