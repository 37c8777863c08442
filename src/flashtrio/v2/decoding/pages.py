"""Finding a sequence's tokens in a cache, as `caching.py` describes it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...caching import Cache
from ...tiles.memory import Strided

LOOKED_AT = tl.constexpr(512)  # entries of the table at a time


class Pages(NamedTuple):
    seqlens: Any
    starts: Any
    table: Any
    SIZE: Any  # None if a sequence has one page, whose size then needs no kernel of its own


def pages_of(cache: Cache, k_cache: Tensor) -> Pages:
    several = cache.page_table is not None and cache.page_table.shape[1] > 1
    return Pages(cache.seqlens, cache.starts, cache.page_table, tl.constexpr(k_cache.shape[1]) if several else None)


@triton.jit
def held(pages: Pages, batch: tl.tensor, seqlen: tl.tensor, added: tl.tensor, capacity: tl.tensor) -> tuple[Any, Any]:
    """How many tokens a sequence held before the call, and whether those and the added ones fit."""
    if pages.seqlens is not None:
        seqlen = tl.load(pages.seqlens + batch)
    return seqlen, (seqlen >= 0) & (seqlen <= capacity - added)


@triton.jit
def page_of(pages: Pages, batch: tl.tensor, token: tl.tensor, capacity: tl.tensor) -> tuple[Any, Any]:
    """The page and the place in it, for tokens from 0 on. Those past the capacity get the last page."""
    page, token = batch, tl.cast(token, tl.int32)
    if pages.SIZE is not None:
        count = capacity // pages.SIZE
        page = tl.load(pages.table + batch.to(tl.int64) * count + tl.minimum(token // pages.SIZE, count - 1))
        token %= pages.SIZE
    elif pages.table is not None:
        page = tl.load(pages.table + batch)
    return page, token


@triton.jit
def block_of(
    pages: Pages, batch: tl.tensor, col: tl.tensor, capacity: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr
) -> tuple[Any, Any]:
    """The same for a block of tokens, to be read. A block within one page needs only one look at the table."""
    if pages.SIZE is None or pages.SIZE % BLOCK == 0:
        page, place = page_of(pages, batch, col, capacity)
        place += tl.arange(0, BLOCK)[:, None]
    else:
        page, place = page_of(pages, batch, col + tl.arange(0, BLOCK)[:, None], capacity)
    return tl.minimum(tl.maximum(page, 0), rows - 1), place


@triton.jit
def all_exist(
    pages: Pages, batch: tl.tensor, begin: tl.tensor, end: tl.tensor, capacity: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    """Whether the pages of these tokens lie in the cache. It also brings their part of the table near."""
    wrong = tl.zeros((LOOKED_AT,), tl.int1)
    if pages.table is not None:
        size = capacity if pages.SIZE is None else pages.SIZE
        line, stop = pages.table + batch.to(tl.int64) * (capacity // size), tl.where(begin < end, tl.cdiv(end, size), 0)
        for first in range(begin // size, stop, LOOKED_AT):
            entries = first + tl.arange(0, LOOKED_AT)
            page = tl.load(line + entries, entries < stop, other=0)
            wrong |= (page < 0) | (page >= rows)
    return tl.max(wrong.to(tl.int32), 0) == 0


@triton.jit
def channels_at(x: Strided, page: tl.tensor, place: tl.tensor, head: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Addresses, a row for each token or head."""
    first = x.base + page.to(tl.int64) * x.batch + place.to(tl.int64) * x.row + head.to(tl.int64) * x.head
    return first + tl.arange(0, WIDTH)[None, :]


@triton.jit
def real_channels(WIDTH: tl.constexpr, HEAD_DIM: tl.constexpr) -> tl.tensor:
    return tl.arange(0, WIDTH)[None, :] < HEAD_DIM
