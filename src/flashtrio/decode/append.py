"""Before attending: write the new keys and values into the cache, and apply RoPE to those keys and to the queries."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .._torch import allocator
from ..params import Cache, Rotary, Writer, output_dtype
from ..triton_common.config import tile_width
from ..triton_common.memory import Strided
from .e4m3 import narrowed, widened
from .pages import (
    ByHead,
    Pages,
    by_head,
    channels_at,
    lengths_of,
    of_head,
    owner_of,
    page_of,
    pages_for,
    real_channels,
    run_of,
    strided,
    with_whole_rows,
)
from .relaunch import relauncher

BLOCK_HEADS = 8
SIZES = ("sequences", "heads", "kv_heads", "seqlen_q", "seqlen", "added", "capacity", "num_pages", "query_programs")


class Rope(NamedTuple):
    """`params.Rotary` as a kernel argument. Triton 3.6 cannot compare it with None, so `cos` is None instead."""

    cos: Any
    sin: Any
    seqlens: Any
    depths: Any
    positions: Any
    PAIRS: Any
    INTERLEAVED: Any
    SAME_POSITION: Any


NO_ROPE = Rope(*[None] * len(Rope._fields))


@triton.jit
def rotated(addresses: tl.tensor, inside: tl.tensor, rope: Rope, position: tl.tensor) -> tl.tensor:
    """Loads rows of channels, and rotates each pair (a, b) to (a cos - b sin, b cos + a sin), in float32."""
    x = widened(tl.load(addresses, inside), tl.float32)
    channels = tl.arange(0, x.shape[1])[None, :]
    if rope.INTERLEAVED:
        pair, second, apart = channels // 2, channels % 2 == 1, 1
    else:
        pair, second, apart = channels % rope.PAIRS, channels >= rope.PAIRS, rope.PAIRS
    rotates = channels < 2 * rope.PAIRS
    listed = rotates & (position >= 0) & (position < rope.positions)
    at = position.to(tl.int64) * rope.PAIRS + pair
    cos = tl.load(rope.cos + at, listed, other=float("nan")).to(tl.float32)
    sin = tl.load(rope.sin + at, listed, other=0.0).to(tl.float32)
    other = widened(tl.load(addresses + tl.where(second, -apart, apart), inside & rotates), tl.float32)
    return tl.where(rotates, x * cos + tl.where(second, other, -other) * sin, x)


@triton.jit
def position_of(rope: Rope, batch: tl.tensor, held: tl.tensor, index: tl.tensor, token: tl.tensor) -> tl.tensor:
    if rope.seqlens is not None:
        held = tl.load(rope.seqlens + batch)
    if rope.depths is not None:
        index = tl.load(rope.depths + token)
    return held + index


@triton.jit
def place_of(bounds: tl.tensor, sequences: tl.tensor, seqlen: tl.tensor, token: tl.tensor) -> tuple[Any, Any, Any]:
    """A token's sequence, its index in that, and whether it belongs to one at all."""
    batch, index = token // seqlen, token % seqlen
    exists = index >= 0
    if bounds is not None:
        batch = owner_of(bounds, sequences, token, 1, 1)
        first, count, _ = run_of(bounds, batch, seqlen)
        index = token - first
        exists = (index >= 0) & (index < count)
    return batch, index, exists


@triton.jit
def write(
    target: tl.tensor, source: tl.tensor, inside: tl.tensor, descale: tl.tensor, rope: Rope, position: tl.tensor
) -> None:
    """Copies rows of channels. They are rotated if they have a position, and quantised if only the target is e4m3."""
    if position is None and source.dtype.element_ty == target.dtype.element_ty:
        tl.store(target, tl.load(source, inside), inside)
    else:
        x = tl.load(source, inside).to(tl.float32) if position is None else rotated(source, inside, rope, position)
        if source.dtype.element_ty != target.dtype.element_ty:
            x = tl.div_rn(x, descale)
        tl.store(target, narrowed(x, target.dtype.element_ty), inside)


@triton.jit(do_not_specialize=SIZES)
def decode_append(
    Q: Strided,
    RotatedQ: Strided,
    K: Strided,
    V: Strided,
    KCache: Strided,
    VCache: Strided,
    k_descale: ByHead,
    v_descale: ByHead,
    rope: Rope,
    pages: Pages,
    sequences: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen: tl.tensor,
    added: tl.tensor,
    capacity: tl.tensor,
    num_pages: tl.tensor,
    query_programs: tl.tensor,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    V_DIM: tl.constexpr,
    V_WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """One program takes a few heads of one query, or of one new token. Nothing is written for an invalid sequence."""
    is_query = tl.program_id(0) < query_programs
    program = tl.program_id(0) - tl.where(is_query, 0, query_programs)
    blocks = tl.cdiv(tl.where(is_query, heads, kv_heads), BLOCK_HEADS)
    token = program // blocks
    head = (program % blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    if is_query:
        if rope.cos is not None:
            batch, index, exists = place_of(pages.cu_seqlens_q, sequences, seqlen_q, token)
            held = lengths_of(pages, batch, seqlen, added, capacity)[1]
            position = position_of(rope, batch, held, 0 if rope.SAME_POSITION else index, token)
            inside = exists & (head < heads) & real_channels(WIDTH, HEAD_DIM)
            q = rotated(channels_at(Q, token // seqlen_q, token % seqlen_q, head, WIDTH), inside, rope, position)
            target = channels_at(RotatedQ, token // seqlen_q, token % seqlen_q, head, WIDTH)
            tl.store(target, q.to(target.dtype.element_ty), inside)
    else:
        batch, index, exists = place_of(pages.cu_seqlens_new, sequences, added, token)
        _, held, _, valid = lengths_of(pages, batch, seqlen, added, capacity)
        if exists & valid:
            page, slot = page_of(pages, batch, held + index, capacity)
            written = (page >= 0) & (page < num_pages) & (head < kv_heads)
            known_head, row, column = tl.minimum(head, kv_heads - 1), token // added, token % added
            write(
                channels_at(KCache, page, slot, head, WIDTH), channels_at(K, row, column, head, WIDTH),
                written & real_channels(WIDTH, HEAD_DIM),
                1.0 if k_descale is None else of_head(k_descale, batch, known_head), rope,
                None if rope.cos is None else position_of(rope, batch, held, index, token),
            )  # fmt: skip
            if V is not None:
                write(
                    channels_at(VCache, page, slot, head, V_WIDTH),
                    channels_at(V, row, column, head, V_WIDTH), written & real_channels(V_WIDTH, V_DIM),
                    1.0 if v_descale is None else of_head(v_descale, batch, known_head), rope, None,
                )  # fmt: skip


def writer_for(
    q: Tensor, k: Tensor, v: Tensor | None, k_cache: Tensor, v_cache: Tensor, cache: Cache, rotary: Rotary | None
) -> Writer:
    """For calls that differ from this one only in values and addresses. The caches' channels must be contiguous."""
    (rows, seqlen_q, heads, head_dim), (kv_heads, v_dim), device = q.shape, v_cache.shape[2:], q.get_device()
    query_programs = 0 if rotary is None else rows * seqlen_q * -(-heads // BLOCK_HEADS)
    programs = query_programs + k.shape[0] * k.shape[1] * -(-kv_heads // BLOCK_HEADS)
    kernel, pages_of = relauncher(decode_append, (programs,), device), pages_for(cache, k_cache)
    new_q = allocator(device, tuple(q.shape), output_dtype(q.dtype))
    layout = () if rotary is None else (len(rotary.cos), *map(tl.constexpr, (rotary.cos.shape[1], *rotary[3:])))
    numbers = (
        cache.batch(q), heads, kv_heads, seqlen_q, cache.seqlen, cache.added, cache.capacity(k_cache), len(k_cache),
        query_programs, head_dim, tile_width(head_dim), v_dim, tile_width(v_dim), BLOCK_HEADS,
    )  # fmt: skip

    def append(
        q: Tensor, k: Tensor, v: Tensor | None, k_cache: Tensor, v_cache: Tensor, cache: Cache, rotary: Rotary | None
    ) -> Tensor:
        queries: tuple[Strided | None, Strided | None] = None, None
        rope = NO_ROPE
        if rotary is not None:
            given, q = q, new_q()
            queries, rope = (strided(with_whole_rows(given)), strided(q)), Rope(*rotary[:3], cache.depths, *layout)
        if programs:
            kernel(
                *queries, strided(with_whole_rows(k)), None if v is None else strided(with_whole_rows(v)),
                strided(k_cache), strided(v_cache), by_head(cache.k_descale), by_head(cache.v_descale), rope,
                pages_of(cache), *numbers,
            )  # fmt: skip
        return q

    return append
