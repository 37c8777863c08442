"""The host's side of addressing.cuh."""

import struct

from torch import Tensor


def divisor(value: int) -> bytes:
    """With a multiplier and a shift that divide by `value`. The rounding adds too little to reach the next quotient."""
    shift = 31 + (value - 1).bit_length()
    return struct.pack("<3I", value, -(-(1 << shift) // value), shift)


def strided(x: Tensor, base: int = 0) -> bytes:
    """`base` is its address, which a prepared launch adds later."""
    return struct.pack("<4Q", base, *(stride * x.element_size() for stride in x.stride()[:3]))
