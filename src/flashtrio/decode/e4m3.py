"""e4m3 numbers as bytes. Triton converts them only from Hopper on, so these functions use integer arithmetic."""

import triton
import triton.language as tl


@triton.jit
def widened(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Loaded elements in `dtype`. The bits of an e4m3 byte, moved into a float16, read as a 256th of its value."""
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        small = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
        x = tl.where(bits & 0x7F == 0x7F, float("nan"), small.to(tl.float32) * 256)
    return x.to(dtype)


@triton.jit
def narrowed(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Float32 as elements of `dtype`, where uint8 stands for e4m3. That rounds to even, and saturates at 448."""
    if dtype == tl.uint8:
        size = tl.minimum(tl.abs(x), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
        # Subnormal numbers are multiples of 2^-9, and so are the floats beside 2^14.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
        x = tl.where(x == x, tl.where(size < 0.015625, subnormal, normal), 0x7F) | sign
    return x.to(dtype)
