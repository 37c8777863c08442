"""Moving tiles of a (batch, seqlen, heads, head_dim) tensor between HBM and the chip.

A kernel gets each tensor as a TMA descriptor where the card and the strides allow it, and as a pointer with strides
elsewhere. Either way, what lies past the last row or channel reads as zero and is never written.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..layout import tma_strides
from .config import tile_width
from .target import is_hopper


class Strided(NamedTuple):
    base: Any
    batch: Any
    row: Any
    head: Any


def by_pointer(x: Tensor, varlen: bool = False) -> Strided:
    """`x` as a pointer with strides. A varlen sequence is addressed by its first token, so it has the rows' stride."""
    if x.stride(3) != 1:
        x = x.contiguous()
    batch, row, head, _ = x.stride()
    return Strided(x, row if varlen else batch, row, head)


def by_tile(x: Tensor, rows: int, varlen: bool = False) -> Strided | TensorDescriptor:
    """`x` as the kernel argument that moves `rows` rows at a time fastest.

    A varlen tensor never goes by TMA, which would read on into the next sequence.
    """
    if x.stride(3) != 1:
        x = x.contiguous()
    strides = tma_strides(x) if not varlen and is_hopper() else None
    if strides is None:
        return by_pointer(x, varlen)
    batch, seqlen, heads, head_dim = x.shape
    box = [1, 1, rows, tile_width(head_dim)]
    return TensorDescriptor(x, [batch, heads, seqlen, head_dim], [strides[0], strides[2], strides[1], 1], box)


class Head(NamedTuple):
    """One head of one sequence."""

    batch: Any  # in a varlen call, the sequence's first token
    index: Any
    seqlen: Any


@triton.jit
def _addresses(
    x: Strided, head: Head, start: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    rows, channels = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    first = x.base + tl.cast(head.batch, tl.int64) * x.batch + tl.cast(head.index, tl.int64) * x.head
    inside = start + rows < head.seqlen
    if HEAD_DIM < WIDTH:
        inside = inside & (channels < HEAD_DIM)
    return first + tl.cast(start, tl.int64) * x.row + (rows.to(tl.int64) * x.row + channels), inside


@triton.jit
def load_tile(
    x: Strided, head: Head, start: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    if isinstance(x, tl.tensor_descriptor):
        tile = x.load([head.batch, head.index, start, 0]).reshape(ROWS, WIDTH)
    else:
        addresses, inside = _addresses(x, head, start, ROWS, WIDTH, HEAD_DIM)
        tile = tl.load(addresses, inside, other=0.0)
    return tile


@triton.jit
def store_tile(x: Strided, head: Head, start: tl.tensor, tile: tl.tensor, HEAD_DIM: tl.constexpr) -> None:
    if isinstance(x, tl.tensor_descriptor):
        x.store([head.batch, head.index, start, 0], tile.to(x.dtype).reshape(x.block_shape))
    else:
        addresses, inside = _addresses(x, head, start, tile.shape[0], tile.shape[1], HEAD_DIM)
        tl.store(addresses, tile.to(x.base.dtype.element_ty), inside)


@triton.jit
def add_tile(x: Strided, head: Head, start: tl.tensor, tile: tl.tensor, HEAD_DIM: tl.constexpr) -> None:
    """Add a float32 tile atomically."""
    if isinstance(x, tl.tensor_descriptor):
        x.atomic_add([head.batch, head.index, start, 0], tile.reshape(x.block_shape))
    else:
        addresses, inside = _addresses(x, head, start, tile.shape[0], tile.shape[1], HEAD_DIM)
        tl.atomic_add(addresses, tile, inside, sem="relaxed")
