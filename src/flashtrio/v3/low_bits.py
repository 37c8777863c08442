"""The order in which v3 keeps the output's low bits: that of its registers. Importing it needs no CUDA.

The tensor is int8 (batch, heads, groups, seqlen_q, GROUP). Of each group of 16 channels, the first of a row's four
threads holds the channels 0, 1, 8 and 9, the second 2, 3, 10 and 11, and so on. Each stores its four bytes as one word,
so that a warp writes 128 adjacent bytes without exchanging any.
"""

from torch import Tensor

GROUP = 16  # channels


def shape_for(out: Tensor) -> tuple[int, ...]:
    batch, seqlen_q, heads, value_dim = out.shape
    return batch, heads, (value_dim + GROUP - 1) // GROUP, seqlen_q, GROUP


def in_order(low_bits: Tensor, out: Tensor) -> Tensor:
    """A copy in the output's shape."""
    by_thread = low_bits.unflatten(4, (4, 2, 2))  # thread, half of the group, channel
    return by_thread.permute(0, 3, 1, 2, 5, 4, 6).flatten(3)[..., : out.shape[3]]
