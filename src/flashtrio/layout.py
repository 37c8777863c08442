"""Which memory layouts Hopper's copy engine (TMA) can address."""

from collections.abc import Sequence

from torch import Tensor


def has_aligned_rows(x: Tensor) -> bool:
    """Whether the channels of each token and head are whole, aligned runs of 16 bytes."""
    unit, (*outer, channel) = 16 // x.element_size(), x.stride()
    steps = (stride for size, stride in zip(x.shape, outer, strict=False) if size > 1)
    return channel == 1 and x.data_ptr() % 16 == 0 and x.shape[3] % unit == 0 and all(s % unit == 0 for s in steps)


def tma_strides(x: Tensor) -> list[int] | None:
    """The (batch, seqlen, heads) strides to give TMA, in elements, or None if it cannot address `x`."""
    return tma_strides_at(x.data_ptr(), x.shape, x.stride(), x.element_size())


def tma_strides_at(address: int, shape: Sequence[int], all_strides: Sequence[int], itemsize: int) -> list[int] | None:
    """TMA needs contiguous channels, and an address and strides that are multiples of 16 bytes.

    An axis of size 1 is never stepped along, so it gets a valid stride whatever torch recorded for it.
    """
    unit = 16 // itemsize
    *outer, channel = all_strides
    strides = [stride if size > 1 else unit for size, stride in zip(shape, outer, strict=False)]
    aligned = address % 16 == 0 and shape[3] % unit == 0 and all(s > 0 and s % unit == 0 for s in strides)
    return strides if aligned and channel == 1 else None
