"""Finding a sequence's tokens in a KV cache, whose layout `params.Cache` describes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..params import Cache, as_bytes
from ..triton_common.memory import Strided
from .config import page_size


class Pages(NamedTuple):
    """The lengths and pages of `params.Cache`, as a kernel argument."""

    seqlens: Any
    starts: Any
    table: Any
    cu_seqlens_q: Any
    cu_seqlens_new: Any
    SIZE: Any  # The page size. It is None if a sequence has one page, so that each capacity needs no kernel of its own.


class ByHead(NamedTuple):
    """A (batch, kv_heads) tensor."""

    base: Any
    batch: Any
    head: Any


def pages_for(cache: Cache, k_cache: Tensor) -> Callable[[Cache], Pages]:
    """For caches like this one."""
    size = page_size(cache, k_cache)
    constant = None if size is None else tl.constexpr(size)
    return lambda cache: Pages(*cache[:5], constant)


def by_head(x: Tensor | None) -> ByHead | None:
    return None if x is None else ByHead(x, *x.stride())


def has_whole_rows(*tensors: Tensor | None) -> bool:
    """Whether the channels of each row adjoin, as the kernels need."""
    return all(x is None or x.stride(3) == 1 or x.shape[3] == 1 for x in tensors)


def with_whole_rows(x: Tensor) -> Tensor:
    return x if has_whole_rows(x) else x.contiguous()


def strided(x: Tensor) -> Strided:
    return Strided(as_bytes(x), *x.stride()[:3])


@triton.jit
def of_head(x: ByHead, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tl.load(x.base + batch.to(tl.int64) * x.batch + head * x.head)


@triton.jit
def run_of(bounds: tl.tensor, batch: tl.tensor, seqlen: tl.tensor) -> tuple[Any, Any, Any]:
    """A sequence's first token on an axis of size `seqlen`, its number of tokens, and whether its bounds are valid."""
    first, count, valid = seqlen * 0, seqlen, seqlen >= 0
    if bounds is not None:
        given_first, given_end = tl.load(bounds + batch), tl.load(bounds + batch + 1)
        first = tl.minimum(tl.maximum(given_first, 0), seqlen)
        end = tl.minimum(tl.maximum(given_end, 0), seqlen)
        count, valid = tl.maximum(end - first, 0), (first == given_first) & (end == given_end) & (end >= first)
    return first, count, valid


@triton.jit
def first_slot(bounds: tl.tensor, batch: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """A launch cannot know how many blocks packed sequences need, with `rows` rows to a token. So each gets the slots
    from this one on, which leaves at most one of them empty. With a BLOCK of 1, slots are tokens."""
    first = tl.load(bounds + batch).to(tl.int64)
    return first if BLOCK == 1 else first * rows // BLOCK + batch


@triton.jit
def owner_of(bounds: tl.tensor, sequences: tl.tensor, slot: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr) -> Any:
    """The last sequence whose slots begin no later than this one, by binary search."""
    batch, beyond = sequences * 0, sequences
    while beyond - batch > 1:
        middle = (batch + beyond) // 2
        is_later = first_slot(bounds, middle, rows, BLOCK) > slot
        batch, beyond = tl.where(is_later, batch, middle), tl.where(is_later, middle, beyond)
    return batch


@triton.jit
def lengths_of(
    pages: Pages, batch: tl.tensor, seqlen: tl.tensor, added: tl.tensor, capacity: tl.tensor
) -> tuple[Any, Any, Any, Any]:
    """Where a sequence starts, its lengths before and after the call, and whether it is valid. If not, it is empty."""
    if pages.seqlens is not None:
        seqlen = tl.load(pages.seqlens + batch)
    _, added, valid = run_of(pages.cu_seqlens_new, batch, added)
    valid &= (seqlen >= 0) & (seqlen <= capacity - added)
    start = seqlen * 0
    if pages.starts is not None:
        start = tl.load(pages.starts + batch)
        valid &= (start >= 0) & (start - added <= seqlen)
    return tl.where(valid, start, 0), tl.where(valid, seqlen, 0), tl.where(valid, seqlen + added, 0), valid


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
def pages_at(
    pages: Pages, batch: tl.tensor, token: tl.tensor, capacity: tl.tensor, BLOCK: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """The page of each token of a block, as a column. A block within one page needs only one look at the page table."""
    if pages.SIZE is not None and (pages.SIZE % BLOCK != 0 or not ALIGNED):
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
