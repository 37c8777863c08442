"""Tensors that broadcast to (batch, heads, seqlen_q, seqlen_k), such as a mask or a bias. They are never expanded.

Such a tensor is "per key" if all queries share it, as they do a padding mask. Otherwise it is "per pair" of a query
and a key.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..layout import tma_strides_at
from .config import TileConfig
from .memory import Head
from .target import is_hopper


class Broadcast(NamedTuple):
    """A tensor and its strides, which are 0 along a broadcast axis."""

    base: Any
    batch: Any
    head: Any
    row: Any = 0
    col: Any = 0


def broadcast_strides(x: Tensor) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def by_key_or_pair(x: Tensor | None) -> tuple[Broadcast | None, Broadcast | None]:
    """Returns (x, None) if x is per key, so that a kernel reads it once for each key, and otherwise (None, x)."""
    if x is None:
        return None, None
    strided = Broadcast(x, *broadcast_strides(x))
    return (strided, None) if strided.row == 0 else (None, strided)


def by_pair_tile(x: Broadcast | None, tiles: TileConfig) -> Broadcast | TensorDescriptor | None:
    """A per-pair tensor as a kernel argument: a TMA descriptor where that is possible, and otherwise `x` itself."""
    if x is None or not is_hopper():
        return x
    shape = [size if stride else 1 for size, stride in zip(x.base.shape, x[1:], strict=True)]
    strides = tma_strides_at(x.base.data_ptr(), shape, x[1:], x.base.element_size())
    return x if strides is None else TensorDescriptor(x.base, shape, [*strides, 1], [1, 1, *tiles[:2]])


@triton.jit
def head_of(x: Broadcast, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x.base + tl.cast(batch, tl.int64) * x.batch + tl.cast(head, tl.int64) * x.head


@triton.jit
def _addresses(
    x: Broadcast, head: Head, row: tl.tensor, col: tl.tensor, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    rows, cols = tl.arange(0, BLOCK_Q)[:, None], tl.arange(0, BLOCK_K)[None, :]
    first = head_of(x, head.batch, head.index) + tl.cast(row, tl.int64) * x.row
    # Dividing and multiplying again shows the compiler that the tile is aligned.
    first += tl.cast(col // BLOCK_K, tl.int64) * BLOCK_K * x.col
    return first + (rows.to(tl.int64) * x.row + cols.to(tl.int64) * x.col), row + rows < head.seqlen


@triton.jit
def load_pairs(
    x: Broadcast,
    head: Head,
    row: tl.tensor,
    col: tl.tensor,
    seqlen_k: tl.tensor,
    EDGE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """One tile of a per-pair tensor. Checking for the last key makes the loads narrow, so only an EDGE tile does."""
    if isinstance(x, tl.tensor_descriptor):
        corner = [tl.minimum(head.batch, x.shape[0] - 1), tl.minimum(head.index, x.shape[1] - 1), row, col]
        tile = x.load(corner).reshape(BLOCK_Q, BLOCK_K)
    else:
        addresses, inside = _addresses(x, head, row, col, BLOCK_Q, BLOCK_K)
        if EDGE:
            inside = inside & (col + tl.arange(0, BLOCK_K)[None, :] < seqlen_k)
        tile = tl.load(addresses, inside, other=0.0)
    return tile


@triton.jit
def store_pairs(x: Broadcast, head: Head, row: tl.tensor, col: tl.tensor, seqlen_k: tl.tensor, tile: tl.tensor) -> None:
    if isinstance(x, tl.tensor_descriptor):
        x.store([head.batch, head.index, row, col], tile.to(x.dtype).reshape(x.block_shape))
    else:
        addresses, inside = _addresses(x, head, row, col, tile.shape[0], tile.shape[1])
        inside = inside & (col + tl.arange(0, tile.shape[1])[None, :] < seqlen_k)
        tl.store(addresses, tile.to(x.base.dtype.element_ty), inside)
