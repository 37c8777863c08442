"""Before decoding: write the new keys and values into the cache, and turn them and the queries by their places."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..params import Cache, Rotary
from ..triton_common.config import tile_width
from ..triton_common.memory import Strided, by_pointer
from .pages import Pages, channels_at, held, page_of, pages_of, real_channels

BLOCK_HEADS = 8


class Angles(NamedTuple):
    cos: Any
    sin: Any
    PAIRS: Any
    INTERLEAVED: Any
    SAME_PLACE: Any


@triton.jit
def turned(addresses: tl.tensor, inside: tl.tensor, angles: Angles, place: tl.tensor) -> tl.tensor:
    """Loads rows of channels. A pair (a, b) becomes (a cos - b sin, b cos + a sin)."""
    x = tl.load(addresses, inside)
    if angles is not None:
        channels = tl.arange(0, x.shape[1])[None, :]
        if angles.INTERLEAVED:
            pair, second, apart = channels // 2, channels % 2 == 1, 1
        else:
            pair, second, apart = channels % angles.PAIRS, channels >= angles.PAIRS, angles.PAIRS
        turns, at = channels < 2 * angles.PAIRS, place.to(tl.int64) * angles.PAIRS + pair
        cos, sin = tl.load(angles.cos + at, turns).to(tl.float32), tl.load(angles.sin + at, turns).to(tl.float32)
        other = tl.load(addresses + tl.where(second, -apart, apart), inside & turns).to(tl.float32)
        x = tl.where(turns, (x.to(tl.float32) * cos + tl.where(second, other, -other) * sin).to(x.dtype), x)
    return x


@triton.jit(do_not_specialize=["heads", "kv_heads", "tokens", "seqlen_q", "seqlen", "added", "capacity", "cache_rows"])
def v2_append(
    Q: Strided,
    K: Strided,
    V: Strided,
    TurnedQ: Strided,
    KCache: Strided,
    VCache: Strided,
    angles: Angles,
    pages: Pages,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    tokens: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen: tl.tensor,
    added: tl.tensor,
    capacity: tl.tensor,
    cache_rows: tl.tensor,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    V_DIM: tl.constexpr,
    V_WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """A program takes a few heads of one token. A sequence that does not fit is left as it is."""
    blocks = tl.cdiv(heads, BLOCK_HEADS)
    batch, token = tl.program_id(0) // blocks // tokens, tl.program_id(0) // blocks % tokens
    head = (tl.program_id(0) % blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    length, fits = held(pages, batch, seqlen, added, capacity)
    length = tl.where(fits, length, 0)
    if angles is not None:
        inside = (token < seqlen_q) & (head < heads) & real_channels(WIDTH, HEAD_DIM)
        place = tl.minimum(length + (0 if angles.SAME_PLACE else token), capacity - 1)
        q = turned(channels_at(Q, batch, token, head, WIDTH), inside, angles, place)
        tl.store(channels_at(TurnedQ, batch, token, head, WIDTH), q, inside)
    if fits & (token < added):
        page, slot = page_of(pages, batch, length + token, capacity)
        written = (page >= 0) & (page < cache_rows) & (head < kv_heads)
        k_inside, v_inside = written & real_channels(WIDTH, HEAD_DIM), written & real_channels(V_WIDTH, V_DIM)
        k = turned(channels_at(K, batch, token, head, WIDTH), k_inside, angles, length + token)
        v = tl.load(channels_at(V, batch, token, head, V_WIDTH), v_inside)
        tl.store(channels_at(KCache, page, slot, head, WIDTH), k, k_inside)
        tl.store(channels_at(VCache, page, slot, head, V_WIDTH), v, v_inside)


def append(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, cache: Cache, rotary: Rotary | None
) -> Tensor:
    """Returns q, turned. The caches' channels must be contiguous."""
    (batch, added, kv_heads, head_dim), v_dim = k.shape, v.shape[3]
    heads, tokens, turned_q, angles = kv_heads, added, q, None
    if rotary is not None:
        heads, tokens, turned_q = q.shape[2], max(added, q.shape[1]), q.new_empty(q.shape)
        angles = Angles(*rotary[:2], *map(tl.constexpr, (rotary.cos.shape[1], *rotary[2:])))
    v2_append[(batch * tokens * -(-heads // BLOCK_HEADS),)](
        *map(by_pointer, (q, k, v, turned_q, k_cache, v_cache)), angles, pages_of(cache, k_cache),
        heads, kv_heads, tokens, q.shape[1], cache.seqlen, added, cache.capacity(k_cache), len(k_cache),
        head_dim, tile_width(head_dim), v_dim, tile_width(v_dim), BLOCK_HEADS,
    )  # fmt: skip
    return turned_q
