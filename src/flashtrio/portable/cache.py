"""Attention over a KV cache in PyTorch operations. It gathers one block of keys at a time, and never a sequence.

Each sequence's queries are cut into tiles, and some tiles at a time walk over their keys with online softmax. On a CPU
the lengths are read, so a walk ends with its longest tile. On another device that would make the host wait, so every
walk is as long as the cache's capacity allows.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..params import AttentionParams, Cache, Spans, as_bytes, output_dtype
from .chunks import may_read
from .scores import capped
from .sequences import Sequences, located, sequences_of

BLOCK_Q, BLOCK_K = 128, 256
DETERMINISTIC_BLOCK_Q = 8
STEP_ELEMENTS = 2**22  # About the most that one step's keys or scores may have.


class Tiles(NamedTuple):
    """Each field is (tiles, 1) or (tiles, queries)."""

    sequence: Tensor
    token: Tensor  # in q with its first two axes joined
    exists: Tensor
    position: Tensor  # among the keys
    begins: Tensor  # of the keys that a query sees
    ends: Tensor
    first_key: Tensor  # of the first block


def read(q: Tensor, k_cache: Tensor, v_cache: Tensor, params: AttentionParams, cache: Cache) -> tuple[Tensor, Tensor]:
    """Returns the output and the LSE. Packed tokens that belong to no sequence get 0 and -inf."""
    (batch, seqlen_q, heads, _), dtype = q.shape, output_dtype(q.dtype)
    sequences = sequences_of(cache, q, k_cache)
    tokens = batch * seqlen_q
    out = q.new_zeros(tokens + 1, heads, v_cache.shape[3], dtype=dtype)  # A spare token takes the tiles' padding.
    lse = q.new_full((tokens + 1, heads), -torch.inf, dtype=torch.promote_types(dtype, torch.float32))
    queries = [x.flatten(0, 1).to(dtype) for x in (q, cache.qv) if x is not None]
    # A CPU's BLAS adds up a tile's products less accurately than one query's, which float32 inputs would show.
    wide = torch.float64 if q.is_cpu and dtype == torch.float32 else lse.dtype

    for tiles, keys in _groups(_tiles(sequences, tokens, params, cache), heads, k_cache, v_cache, params, cache):
        at = tiles.token.masked_fill(~tiles.exists, tokens)
        rows = [x[tiles.token].to(wide) for x in queries]
        tile_out, tile_lse = _attend(rows, k_cache, v_cache, tiles, keys, sequences, params, cache)
        out[at], lse[at] = tile_out.to(dtype), tile_lse.to(lse.dtype)
    return out[:-1].unflatten(0, (batch, seqlen_q)), lse[:-1].unflatten(0, (batch, seqlen_q)).mT.contiguous()


def _tiles(sequences: Sequences, tokens: int, params: AttentionParams, cache: Cache) -> Tiles:
    """With `deterministic`, a query's row in its tile and its blocks of keys follow from its position alone."""
    first_token, count, _ = sequences.queries
    batch, device = len(count), count.device
    size = DETERMINISTIC_BLOCK_Q if params.deterministic else min(-(-tokens // batch), BLOCK_Q)
    skipped = (sequences.lengths - count - sequences.starts) % size * params.deterministic
    tiles = (skipped + count + size - 1) // size * (count > 0)
    ends = tiles.cumsum(0)
    tile = torch.arange(int(ends[-1]) if may_read(ends) else tokens // size + 2 * batch, device=device)[:, None]
    sequence = torch.searchsorted(ends, tile, right=True).clamp(max=batch - 1)
    index = (tile - (ends - tiles)[sequence]) * size + torch.arange(size, device=device) - skipped[sequence]
    exists = (index >= 0) & (index < count[sequence])
    token = (first_token[sequence] + index).clamp(0, tokens - 1)

    offsets = index if cache.depths is None else cache.depths.flatten()[token]
    begins, ends = sequences.keys_seen(sequence, offsets, params, cache.chunk)
    if cache.tree_mask is not None:
        ends = torch.where(count[sequence] <= cache.tree_mask.shape[2], sequences.lengths[sequence], ends)
    first_key = begins.masked_fill(~exists, 2**31).amin(1, keepdim=True)
    if params.deterministic:
        first_key -= (first_key - sequences.starts[sequence]) % BLOCK_K
    position = (sequences.lengths - count)[sequence] + offsets
    return Tiles(sequence, token, exists, position, begins.masked_fill(~exists, 2**31), ends * exists, first_key)


def _groups(
    tiles: Tiles, heads: int, k_cache: Tensor, v_cache: Tensor, params: AttentionParams, cache: Cache
) -> Iterator[tuple[Tiles, int]]:
    """Tiles that walk together, and over how many keys. torch's sums depend on shapes, so `deterministic` has one."""
    per_key = max(k_cache.shape[2] * (k_cache.shape[3] + v_cache.shape[3]), heads * tiles.token.shape[1])
    size = 1 if params.deterministic else max(STEP_ELEMENTS // (BLOCK_K * per_key), 1)
    walks, order = (tiles.ends.amax(1) - tiles.first_key[:, 0]).sort(descending=True)
    longest = cache.capacity(k_cache) if cache.seqlens is not None else cache.seqlen + cache.added
    for first in range(0, len(order), size):
        keys = int(walks[first]) if may_read(walks) else longest
        yield Tiles(*(x[order[first : first + size]] for x in tiles)), keys


def _attend(
    rows: list[Tensor], k_cache: Tensor, v_cache: Tensor, tiles: Tiles, keys: int, sequences: Sequences,
    params: AttentionParams, cache: Cache,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`rows` holds the tiles' q, and their qv if there is one. Inside, scores are (tiles, kv_heads, group, q, k)."""
    kv_heads, sequence = k_cache.shape[2], tiles.sequence[:, 0]
    q, *qv = (x.unflatten(2, (kv_heads, -1)).permute(0, 2, 3, 1, 4).contiguous() for x in rows)
    o = q.new_zeros(*q.shape[:-1], v_cache.shape[3])
    m = q.new_full((*q.shape[:-1], 1), -torch.inf)
    if params.sinks is not None:  # A sink is a first key, whose value is zero.
        m.copy_(params.sinks.view(kv_heads, -1, 1, 1))
    l = torch.ones_like(m)
    spoiled = ~sequences.valid[sequence]
    read = Spans(tiles.begins.amin(1, keepdim=True), tiles.ends.amax(1, keepdim=True))

    def by_head(descale: Tensor | None) -> Tensor | float:
        return 1.0 if descale is None else descale[sequence][..., None, None, None]

    def times(a: Tensor, b: Tensor) -> Tensor:
        return (a.flatten(2, 3) @ b).unflatten(2, a.shape[2:4])

    for start in range(0, keys, BLOCK_K):
        width = BLOCK_K if params.deterministic else min(BLOCK_K, keys - start)
        key = tiles.first_key + start + torch.arange(width, device=q.device)
        is_read = (key >= read.begins) & (key < read.ends)  # Other slots may hold NaN, which no weight would hide.
        pages, slots, found = located(cache, k_cache, tiles.sequence, key)
        spoiled |= (is_read & ~found).any(1)
        k, v = (
            as_bytes(x)[pages, slots].masked_fill_(~is_read[..., None, None], 0).view(x.dtype).to(q.dtype).movedim(1, 2)
            for x in (k_cache, v_cache)
        )

        s = times(q, k.mT) * by_head(cache.k_descale)
        for second in qv:
            s += times(second, v.mT) * by_head(cache.v_descale)
        s = _scores(s * by_head(cache.q_descale), key[:, None], tiles, sequences, params, cache)
        m_new = torch.maximum(m, s.amax(-1, keepdim=True))
        shift = m_new.masked_fill(m_new == -torch.inf, 0)
        p, rescale, m = s.sub_(shift).exp_(), (m - shift).exp_(), m_new
        l = l * rescale + p.sum(-1, keepdim=True)
        o = o * rescale + times(p, v)

    l = l.masked_fill(l == 0, 1).masked_fill(spoiled[:, None, None, None, None], torch.nan)
    out, lse = o * by_head(cache.v_descale) / l, m + l.log()
    return out.flatten(1, 2).transpose(1, 2), lse.flatten(1, 2).squeeze(-1).mT


def _scores(
    s: Tensor, key: Tensor, tiles: Tiles, sequences: Sequences, params: AttentionParams, cache: Cache
) -> Tensor:
    """From the products with the keys `key`, (tiles, 1, k)."""
    s, _ = capped(s * params.scale, params)
    seen = key < tiles.ends[..., None]
    if cache.tree_mask is not None:
        first_token, count, length = (x[tiles.sequence, None] for x in (*sequences.queries[:2], sequences.lengths))
        node, columns = key - (length - count), cache.tree_mask.shape[2]
        in_tree = (node >= 0) & (count <= columns)
        seen = seen & (~in_tree | cache.tree_mask.flatten(0, 1)[tiles.token[..., None], node.clamp(0, columns - 1)])
        if cache.depths is not None:
            depths = cache.depths.flatten()
            key = torch.where(in_tree, key - node + depths[(first_token + node).clamp(0, len(depths) - 1)], key)
    if (slopes := params.alibi_slopes) is not None:
        slopes = slopes if len(slopes) == 1 else slopes[tiles.sequence[:, 0]]
        distance = (key - tiles.position[..., None]).abs()[:, None, None]
        s -= slopes.view(len(slopes), *s.shape[1:3], 1, 1) * distance
    return s.masked_fill_(~(seen & (key >= tiles.begins[..., None]))[:, None, None], -torch.inf)
