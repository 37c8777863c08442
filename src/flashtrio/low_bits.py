"""The bits of the output that rounding to 16 bits removes, kept in one byte for the backward pass.

The backward subtracts delta = rowsum(dO * O) from each row of dP. An error in delta reaches dQ multiplied by the mean
of the row's keys, which is large in trained models. With O rounded to 16 bits, that makes dQ less accurate than
standard attention's. So a forward pass that will be differentiated also saves seven more bits of each element of O.

The byte is a slice of the float32's own bits, rounded: the last bit that the 16-bit type has, and the seven after it.
The shared bit tells whether the 16-bit value was rounded up or down, even at an exact tie.
"""

import torch
from torch import Tensor

# Where the byte starts in a float32. bfloat16 ends at bit 16 and float16 at bit 13.
SHIFT = {torch.bfloat16: 9, torch.float16: 6}


def low_bits_of(wide: Tensor, dtype: torch.dtype) -> Tensor:
    """The int8 bytes that go with `wide.to(dtype)`, for a float32 tensor."""
    shift = SHIFT[dtype]
    return (wide.view(torch.int32) + (1 << shift - 1)).bitwise_right_shift_(shift).to(torch.int8)


def with_low_bits(rounded: Tensor, low_bits: Tensor) -> Tensor:
    """The float32 values again. A subnormal number has fewer bits than the byte assumes, and stays as it is."""
    shift = SHIFT[rounded.dtype]
    wide = rounded.float()
    bits = wide.view(torch.int32)
    steps = low_bits - (bits >> shift).to(torch.int8)  # wraps around, to between -64 and 64
    restored = (bits + (steps.int() << shift)).view(torch.float32)
    return torch.where(rounded.abs() >= torch.finfo(rounded.dtype).tiny, restored, wide)
