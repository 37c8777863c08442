"""The forward pass of the first paper (Algorithms 1 and 2, and with a block mask Algorithm 5).

One program owns one head. It holds a block of keys on chip and loops over all blocks of queries, which we call a pass.
So the output O, the row maximum m and the row sum l return to HBM after each step, and O is normalised at each step.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..params import AttentionParams, Result
from ..triton_common.blocks import Lists, from_compact, lists_of, to_compact
from ..triton_common.broadcast import Broadcast, by_key_or_pair
from ..triton_common.config import TileConfig, tile_width
from ..triton_common.dropout import Dropout, drop, dropout_of, with_seed_loaded
from ..triton_common.low_bits import low_bits_of
from ..triton_common.mask import key_range, query_range, visible_keys, visible_pairs
from ..triton_common.memory import Head, Strided, by_pointer, by_tile, load_tile, store_tile
from ..triton_common.softmax import finite, matmul, nonzero, online_softmax
from ..triton_common.target import is_hopper
from .config import SCORE_COLUMNS, forward_tiles


@triton.jit(do_not_specialize=["heads", "group", "seqlen_q", "seqlen_k"])
def v1_forward(
    Q: Strided,
    K: Strided,
    V: Strided,
    Out: Strided,
    LowBits: Strided,
    Lse: tl.tensor,
    Stats: tl.tensor,  # the final m and log2(l), for the backward
    RunningO: tl.tensor,  # O between two passes, in float32
    RunningStats: tl.tensor,  # m and l between two passes
    key_mask: Broadcast,
    pair_mask: Broadcast,
    key_lists: Lists,
    query_lists: Lists,
    dropout: Dropout,
    gain: tl.tensor,  # dropout's 1 / (1 - p), or None
    scale: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen_k: tl.tensor,
    CAUSAL: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TILE_K: tl.constexpr,  # Scores are computed for this many of the block's keys at a time.
    STAGES: tl.constexpr,
) -> None:
    batch, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    q_head = Head(batch, head, seqlen_q)
    kv_head = Head(batch, head // group, seqlen_k)
    batch_head = tl.program_id(0).to(tl.int64)
    padded_q = tl.cdiv(seqlen_q, BLOCK_Q) * BLOCK_Q
    o_tile = tl.arange(0, BLOCK_Q)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    if dropout is not None:
        dropout = with_seed_loaded(dropout)

    # [excerpt: v1 forward loop]
    # Outer loop: a block of keys and values stays on chip.
    for col in range(0, seqlen_k, BLOCK_K):
        block = ()  # Triton unrolls the loop that fills this tuple.
        for offset in tl.static_range(0, BLOCK_K, TILE_K):
            k = load_tile(K, kv_head, col + offset, TILE_K, WIDTH, HEAD_DIM)
            v = load_tile(V, kv_head, col + offset, TILE_K, WIDTH, HEAD_DIM)
            cols = col + offset + tl.arange(0, TILE_K)
            # [excerpt: v1 key mask]
            keys = visible_keys(key_mask, batch, head, cols, seqlen_k)
            # [end: v1 key mask]
            block += ((k, v, cols, keys),)  # type: ignore[assignment]
        begin, _ = query_range(col, seqlen_q, seqlen_k, CAUSAL, BLOCK_Q, BLOCK_K)
        begin = tl.where(col == 0, 0, begin)  # The first pass also writes the results of queries that see no key.
        first = to_compact(query_lists, q_head, col, begin)
        last = to_compact(query_lists, q_head, col, seqlen_q)

        # Inner loop: each block of queries comes from HBM with its O, m and l, which then go back.
        # Recomputing is cheaper than the spills that hoisting would cause, so disable_licm turns that off.
        for at in tl.range(first, last, BLOCK_Q, num_stages=STAGES, disable_licm=True):
            row = from_compact(query_lists, q_head, col, at)
            rows = row + tl.arange(0, BLOCK_Q)
            keys_done = to_compact(key_lists, q_head, row, col)  # how many keys these queries have met
            # Warps that share a row must not see each other's update, so m and l alternate between two buffers.
            old_stats = RunningStats + (batch_head * 4 + keys_done // BLOCK_K % 2 * 2) * padded_q
            new_stats = RunningStats + (batch_head * 4 + 2 - keys_done // BLOCK_K % 2 * 2) * padded_q
            running_o = RunningO + (batch_head * padded_q + row) * WIDTH + o_tile
            q = load_tile(Q, q_head, row, BLOCK_Q, WIDTH, HEAD_DIM)
            o = tl.load(running_o, keys_done > 0, other=0.0)
            m = tl.load(old_stats + rows, keys_done > 0, other=float("-inf"))
            l = tl.load(old_stats + padded_q + rows, keys_done > 0, other=0.0)

            for tile in tl.static_range(BLOCK_K // TILE_K):
                k, v, cols, keys = block[tile]
                pairs = visible_pairs(pair_mask, batch, head, rows[:, None], cols[None, :], seqlen_q, seqlen_k, CAUSAL)
                s = tl.where(keys[None, :] & pairs, matmul(q, k.T), float("-inf"))
                p, m, rescale = online_softmax(s, m, scale)
                l_before = l * rescale
                l = l_before + tl.sum(p, 1)
                if dropout is not None:
                    p = drop(p, dropout, batch, head, row, col + tile * TILE_K)
                o = matmul(p, v, o * (rescale if tile else l_before)[:, None])  # O was stored normalised.
            o *= (1 / nonzero(l))[:, None]

            _, end = key_range(row, seqlen_q, seqlen_k, CAUSAL, BLOCK_Q, BLOCK_K)
            if keys_done + BLOCK_K < to_compact(key_lists, q_head, row, end):
                tl.store(running_o, o)
                tl.store(new_stats + rows, m)
                tl.store(new_stats + padded_q + rows, l)
            # [end: v1 forward loop]
            else:  # These queries see no later key, so this is their epilogue.
                store_tile(Out, q_head, row, o if gain is None else o * gain, HEAD_DIM)
                if LowBits is not None:
                    store_tile(LowBits, q_head, row, low_bits_of(o, q.dtype), HEAD_DIM)
                tl.store(Lse + batch_head * seqlen_q + rows, m * scale + tl.log(nonzero(l)), rows < seqlen_q)
                tl.store(Stats + batch_head * 2 * seqlen_q + rows, finite(m), rows < seqlen_q)
                tl.store(Stats + (batch_head * 2 + 1) * seqlen_q + rows, tl.log2(nonzero(l)), rows < seqlen_q)
        tl.debug_barrier()  # The next pass reads what other threads have just written.


def forward(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, tiles: TileConfig | None = None) -> Result:
    batch, seqlen_q, heads, head_dim = q.shape
    _, seqlen_k, kv_heads, _ = k.shape
    key_mask, pair_mask = by_key_or_pair(params.mask)
    hopper = is_hopper() and q.element_size() == 2
    tiles = tiles or forward_tiles(head_dim, hopper, params.block_size, pair_mask is not None)
    tile_k = min(tiles.block_k, SCORE_COLUMNS)
    padded_q = triton.cdiv(seqlen_q, tiles.block_q) * tiles.block_q
    width = tile_width(head_dim)
    out = q.new_empty(q.shape)
    lse = q.new_empty((batch, heads, seqlen_q), dtype=torch.float32)
    stats = lse.new_empty((batch, heads, 2, seqlen_q))
    running_o = lse.new_empty((batch, heads, padded_q, width))
    running_stats = lse.new_empty((batch, heads, 4, padded_q))
    if params.block_mask is not None:
        # The kernel never visits queries that have no listed block. The low bits of a zero are ignored.
        out.zero_()
        lse.fill_(-torch.inf)
        stats.zero_()
    low_bits = torch.empty_like(out, dtype=torch.int8) if params.saves_low_bits else None
    # [excerpt: v1 launch]
    v1_forward[(batch * heads,)](
        by_tile(q, tiles.block_q), by_tile(k, tile_k), by_tile(v, tile_k), by_pointer(out),
        None if low_bits is None else by_pointer(low_bits),
        lse, stats, running_o, running_stats, key_mask, pair_mask, *lists_of(params), dropout_of(params),
        params.gain, params.scale, heads, heads // kv_heads, seqlen_q, seqlen_k,
        params.causal, head_dim, width, tiles.block_q, tiles.block_k, tile_k, tiles.stages,
        num_warps=tiles.warps, num_stages=1,
    )  # fmt: skip
    # [end: v1 launch]
    return Result(out, lse, stats, low_bits)
