"""Whether strided tensors have an element in common, from their addresses and strides alone."""

import functools
import math

from torch import Tensor

Axis = tuple[int, int, int]  # a stride, and the least and the most steps that may be taken along it


def overlap(a: Tensor, b: Tensor) -> bool:
    """For two tensors of one dtype. Interleaved views, such as kv[:, :, 0] and kv[:, :, 1], do not overlap."""
    if a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr() or a.numel() == 0 or b.numel() == 0:
        return False
    return _meet((b.data_ptr() - a.data_ptr()) // a.element_size(), a.shape, a.stride(), b.shape, b.stride())


@functools.lru_cache(maxsize=1024)
def overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Two indices of one element first differ along some axis, and may differ in any way along the later ones."""
    axes = [(stride, 1 - size, size - 1) for size, stride in zip(shape, strides, strict=True)]
    return 0 not in shape and any(
        most > 0 and _reaches(0, [(stride, 1, most), *axes[index + 1 :]])
        for index, (stride, _, most) in enumerate(axes)
    )


@functools.lru_cache(maxsize=1024)
def _meet(offset: int, *layouts: tuple[int, ...]) -> bool:
    shape_a, strides_a, shape_b, strides_b = layouts
    forwards = [(stride, 0, size - 1) for size, stride in zip(shape_a, strides_a, strict=True)]
    return _reaches(offset, forwards + [(stride, 1 - size, 0) for size, stride in zip(shape_b, strides_b, strict=True)])


def _reaches(offset: int, axes: list[Axis]) -> bool:
    """Whether some numbers of steps along the axes add up to `offset`."""
    strides = sorted({axis[0] for axis in axes if axis[0] > 0}, reverse=True)
    if not strides:
        return offset == 0
    if offset % math.gcd(*strides):
        return False
    # Along the largest stride, only those numbers of steps count that leave a distance which the rest can cover.
    stride, rest = strides[0], [axis for axis in axes if axis[0] != strides[0]]
    least, most = (sum(axis[end] for axis in axes if axis[0] == stride) for end in (1, 2))
    nearest, farthest = (sum(axis[0] * axis[end] for axis in rest) for end in (1, 2))
    steps = range(max(least, -((farthest - offset) // stride)), min(most, (offset - nearest) // stride) + 1)
    return any(_reaches(offset - count * stride, rest) for count in steps)
