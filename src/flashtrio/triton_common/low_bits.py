"""Saving and restoring the low bits of a tile of the output. flashtrio/low_bits.py defines them."""

import triton
import triton.language as tl


@triton.jit
def low_bits_of(o: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    SHIFT: tl.constexpr = 16 - dtype.fp_mantissa_width
    return ((o.to(tl.int32, bitcast=True) + (1 << SHIFT - 1)) >> SHIFT).to(tl.int8)


@triton.jit
def with_low_bits(rounded: tl.tensor, low_bits: tl.tensor, gain: tl.tensor = None) -> tl.tensor:
    """With a `gain`, `rounded` was multiplied by it before rounding, and the low bits are those of the value before.

    Dividing by the gain then lands within one 16-bit step of that value, which is as far as the byte reaches.
    """
    SHIFT: tl.constexpr = 16 - rounded.dtype.fp_mantissa_width
    SMALLEST_NORMAL: tl.constexpr = 2.0 ** (1 - rounded.dtype.exponent_bias)
    wide = rounded.to(tl.float32)
    is_normal = tl.abs(wide) >= SMALLEST_NORMAL
    if gain is not None:
        wide = ((wide / gain).to(tl.int32, bitcast=True) >> SHIFT << SHIFT).to(tl.float32, bitcast=True)
    bits = wide.to(tl.int32, bitcast=True)
    steps = (low_bits.to(tl.int32) - (bits >> SHIFT)) << 24 >> 24
    return tl.where(is_normal, (bits + (steps << SHIFT)).to(tl.float32, bitcast=True), wide)
