"""Finding a sequence's tokens in a KV cache, whose layout `params.Cache` describes."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..params import Cache
from ..triton_common.memory import Strided


class Pages(NamedTuple):
    """`params.Cache` as a kernel argument."""

    seqlens: Any
    starts: Any
    table: Any
    SIZE: Any  # The page size. It is None if a sequence has one page, so that each capacity needs no kernel of its own.


def page_size(cache: Cache, k_cache: Tensor) -> int | None:
    return k_cache.shape[1] if cache.page_table is not None and cache.page_table.shape[1] > 1 else None


def pages_of(cache: Cache, k_cache: Tensor) -> Pages:
    size = page_size(cache, k_cache)
    return Pages(cache.seqlens, cache.starts, cache.page_table, None if size is None else tl.constexpr(size))


@triton.jit
def cached_length(
    pages: Pages, batch: tl.tensor, seqlen: tl.tensor, added: tl.tensor, capacity: tl.tensor
) -> tuple[Any, Any]:
    """A sequence's length before the call, and whether it is valid: it fits the cache and starts within its tokens."""
    if pages.seqlens is not None:
        seqlen = tl.load(pages.seqlens + batch)
    valid = (seqlen >= 0) & (seqlen <= capacity - added)
    if pages.starts is not None:
        start = tl.load(pages.starts + batch)
        valid &= (start >= 0) & (start - added <= seqlen)
    return seqlen, valid


@triton.jit
def page_of(pages: Pages, batch: tl.tensor, token: tl.tensor, capacity: tl.tensor) -> tuple[Any, Any]:
    """The page and the slot of each token, which must not be negative. Tokens past the capacity get the last page."""
    page = batch
    token = tl.cast(token, tl.int32)
    if pages.SIZE is not None:
        count = capacity // pages.SIZE
        page = tl.load(pages.table + batch.to(tl.int64) * count + tl.minimum(token // pages.SIZE, count - 1))
        token %= pages.SIZE
    elif pages.table is not None:
        page = tl.load(pages.table + batch)
    return page, token


@triton.jit
def pages_at(pages: Pages, batch: tl.tensor, n_block: tl.tensor, capacity: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The page of each token of a block, as a column. A block within one page needs only one look at the page table."""
    token = n_block * BLOCK
    if pages.SIZE is not None and pages.SIZE % BLOCK != 0:
        token += tl.arange(0, BLOCK)[:, None]
    return page_of(pages, batch, token, capacity)[0]


@triton.jit
def clamp_page(page: tl.tensor, num_pages: tl.tensor) -> tl.tensor:
    """The page, or if that lies outside the cache, one that is safe to read."""
    return tl.minimum(tl.maximum(page, 0), num_pages - 1)


@triton.jit
def row_at(x: Strided, page: tl.tensor, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x.base + page.to(tl.int64) * x.batch + slot.to(tl.int64) * x.row + head.to(tl.int64) * x.head


@triton.jit
def channels_at(x: Strided, page: tl.tensor, slot: tl.tensor, head: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The addresses of whole rows of channels, one for each token or head."""
    return row_at(x, page, slot, head) + tl.arange(0, WIDTH)[None, :]


@triton.jit
def prefetch(
    x: Strided, page: tl.tensor, slot: tl.tensor, head: tl.tensor, WIDTH: tl.constexpr, HEAD_DIM: tl.constexpr
) -> None:
    """Asks L2 for these rows, in lines of 128 bytes. The interpreter cannot run this."""
    STEP: tl.constexpr = min(1024 // x.base.dtype.element_ty.primitive_bitwidth, WIDTH)
    lines = row_at(x, page, slot, head) + tl.minimum(tl.arange(0, WIDTH // STEP) * STEP, HEAD_DIM - 1)[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def real_channels(WIDTH: tl.constexpr, HEAD_DIM: tl.constexpr) -> tl.tensor:
    return tl.arange(0, WIDTH)[None, :] < HEAD_DIM
