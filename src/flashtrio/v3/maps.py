"""Tensor maps: how a kernel's TMA sees a (batch, seqlen, heads, head_dim) tensor."""

import functools

import torch
from torch import Tensor

from ..jit import driver
from ..layout import tma_strides, tma_strides_at

FAR = 2**30  # as in cuda/tma.cuh


def addressable(x: Tensor) -> tuple[Tensor, list[int]]:
    """`x`, or a copy if TMA cannot address it, and its (batch, seqlen, heads) strides."""
    strides = tma_strides(x)
    return addressable(x.clone(memory_format=torch.contiguous_format)) if strides is None else (x, strides)


def mapped(x: Tensor, rows: int, packed: bool = False) -> tuple[Tensor, bytes]:
    """`x` or its copy, which must live until the launch, and its map for slabs of `rows` rows."""
    found = _tensor_map(x.data_ptr(), x.shape, x.stride(), x.element_size(), rows, packed)
    return mapped(x.clone(memory_format=torch.contiguous_format), rows, packed) if found is None else (x, found)


@functools.lru_cache(maxsize=1024)  # torch's allocator hands a model the same addresses again and again
def _tensor_map(
    address: int, shape: tuple[int, ...], all_strides: tuple[int, ...], size: int, rows: int, packed: bool
) -> bytes | None:
    strides = tma_strides_at(address, shape, all_strides, size)
    if strides is None:
        return None
    batch, seqlen, heads, channels = shape
    words, (batch_bytes, row_bytes, head_bytes) = channels * size // 2, (size * stride for stride in strides)
    box = (64 if size == 2 else min(words, 64), rows, 1, 1)
    if not packed:
        return driver.tensor_map(address, (words, seqlen, heads, batch), (row_bytes, head_bytes, batch_bytes), box)
    back = -row_bytes % 2**35  # a stride cannot be negative, but addresses wrap at 2**64, which divides FAR * 2**35
    sizes, byte_strides = (words, FAR, heads, seqlen + 1, FAR + 1), (row_bytes, head_bytes, row_bytes, back)
    return driver.tensor_map(address, sizes, byte_strides, (*box, 1))
