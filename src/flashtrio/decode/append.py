"""Before decoding: write the new keys and values into the cache, and apply RoPE to those keys and to the queries."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..params import Cache, Rotary
from ..triton_common.config import tile_width
from ..triton_common.memory import Strided, by_pointer
from .pages import Pages, cached_length, channels_at, page_of, pages_of, real_channels

BLOCK_HEADS = 8


class Rope(NamedTuple):
    """`params.Rotary` as a kernel argument."""

    cos: Any
    sin: Any
    PAIRS: Any
    INTERLEAVED: Any
    SAME_POSITION: Any


@triton.jit
def load_with_rope(addresses: tl.tensor, inside: tl.tensor, rope: Rope, position: tl.tensor) -> tl.tensor:
    """Loads rows of channels, and rotates each pair (a, b) to (a cos - b sin, b cos + a sin) if there is RoPE."""
    x = tl.load(addresses, inside)
    if rope is not None:
        channels = tl.arange(0, x.shape[1])[None, :]
        if rope.INTERLEAVED:
            pair, second, apart = channels // 2, channels % 2 == 1, 1
        else:
            pair, second, apart = channels % rope.PAIRS, channels >= rope.PAIRS, rope.PAIRS
        rotates = channels < 2 * rope.PAIRS
        at = position.to(tl.int64) * rope.PAIRS + pair
        cos = tl.load(rope.cos + at, rotates).to(tl.float32)
        sin = tl.load(rope.sin + at, rotates).to(tl.float32)
        other = tl.load(addresses + tl.where(second, -apart, apart), inside & rotates).to(tl.float32)
        x = tl.where(rotates, (x.to(tl.float32) * cos + tl.where(second, other, -other) * sin).to(x.dtype), x)
    return x


@triton.jit(do_not_specialize=["heads", "kv_heads", "tokens", "seqlen_q", "seqlen", "added", "capacity", "num_pages"])
def decode_append(
    Q: Strided,
    K: Strided,
    V: Strided,
    RotatedQ: Strided,
    KCache: Strided,
    VCache: Strided,
    rope: Rope,
    pages: Pages,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    tokens: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen: tl.tensor,
    added: tl.tensor,
    capacity: tl.tensor,
    num_pages: tl.tensor,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    V_DIM: tl.constexpr,
    V_WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """One program takes a few heads of one token. Nothing is written for an invalid sequence."""
    blocks = tl.cdiv(heads, BLOCK_HEADS)
    batch = tl.program_id(0) // blocks // tokens
    token = tl.program_id(0) // blocks % tokens
    head = (tl.program_id(0) % blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    length, valid = cached_length(pages, batch, seqlen, added, capacity)
    length = tl.where(valid, length, 0)
    if rope is not None:
        inside = (token < seqlen_q) & (head < heads) & real_channels(WIDTH, HEAD_DIM)
        position = tl.minimum(length + (0 if rope.SAME_POSITION else token), capacity - 1)
        q = load_with_rope(channels_at(Q, batch, token, head, WIDTH), inside, rope, position)
        tl.store(channels_at(RotatedQ, batch, token, head, WIDTH), q, inside)
    if valid & (token < added):
        page, slot = page_of(pages, batch, length + token, capacity)
        written = (page >= 0) & (page < num_pages) & (head < kv_heads)
        k_inside = written & real_channels(WIDTH, HEAD_DIM)
        v_inside = written & real_channels(V_WIDTH, V_DIM)
        k = load_with_rope(channels_at(K, batch, token, head, WIDTH), k_inside, rope, length + token)
        v = tl.load(channels_at(V, batch, token, head, V_WIDTH), v_inside)
        tl.store(channels_at(KCache, page, slot, head, WIDTH), k, k_inside)
        tl.store(channels_at(VCache, page, slot, head, V_WIDTH), v, v_inside)


def append(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, cache: Cache, rotary: Rotary | None
) -> Tensor:
    """Writes k and v into the caches, whose channels must be contiguous. Returns q, with RoPE applied."""
    batch, added, kv_heads, head_dim = k.shape
    v_dim = v.shape[3]
    heads = kv_heads
    tokens = added
    rotated_q = q
    rope = None
    if rotary is not None:
        heads = q.shape[2]
        tokens = max(added, q.shape[1])
        rotated_q = q.new_empty(q.shape)
        rope = Rope(*rotary[:2], *map(tl.constexpr, (rotary.cos.shape[1], *rotary[2:])))
    decode_append[(batch * tokens * -(-heads // BLOCK_HEADS),)](
        *map(by_pointer, (q, k, v, rotated_q, k_cache, v_cache)), rope, pages_of(cache, k_cache),
        heads, kv_heads, tokens, q.shape[1], cache.seqlen, added, cache.capacity(k_cache), len(k_cache),
        head_dim, tile_width(head_dim), v_dim, tile_width(v_dim), BLOCK_HEADS,
    )  # fmt: skip
    return rotated_q
