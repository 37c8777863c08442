"""The arithmetic of online softmax. The row maximum m is one of the scores, so `scale` is not yet applied to it."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, addend: tl.tensor = None) -> tl.tensor:
    """a @ b + addend in float32. Float32 operands keep all their bits: Triton's default would round them to TF32."""
    return tl.dot(a.to(b.dtype), b, addend, input_precision="ieee")


@triton.jit
def finite(m: tl.tensor) -> tl.tensor:
    """The row maximum, or 0 for a row that has seen no key, where subtracting -inf would give NaN."""
    return tl.where(m == float("-inf"), 0.0, m)


@triton.jit
def nonzero(l: tl.tensor) -> tl.tensor:
    """The row sum, or 1 for a row that has seen no key, whose output is 0."""
    return tl.where(l == 0.0, 1.0, l)


@triton.jit
def exp_shifted(s: tl.tensor, m: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """exp(scale * (s - m)). Subtracting first gives the largest score exactly 1, however large it is."""
    return tl.exp2((s - m) * (scale * LOG2_E))


@triton.jit
def online_softmax(s: tl.tensor, m: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step over a block of scores. Returns its P, the new row maximum, and the factor that rescales O and l."""
    m_new = tl.maximum(m, tl.max(s, 1))
    shift = finite(m_new)
    return exp_shifted(s, shift[:, None], scale), m_new, exp_shifted(m, shift, scale)
