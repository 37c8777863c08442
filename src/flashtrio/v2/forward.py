"""The forward pass of the second paper (Algorithm 1).

One program owns one block of queries and loops over the keys. O, m and l stay on chip to the end, O is normalised once,
and only the log-sum-exp (LSE) is saved. The LSE's rounding would show in float32 gradients, and under a large bias or
a score_mod it can lose l altogether, so in those cases m and l are saved too.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..params import AttentionParams, Result
from ..triton_common.block_info import key_span, token_at
from ..triton_common.blocks import Lists, lists_of
from ..triton_common.broadcast import Broadcast, by_pair_tile
from ..triton_common.config import TileConfig, tile_width
from ..triton_common.dropout import Dropout, drop, dropout_of, with_seed_loaded
from ..triton_common.grid import QUERIES, Sizes, block_count, first_row, own_block, sizes_of
from ..triton_common.low_bits import low_bits_of
from ..triton_common.memory import Strided, by_tile, load_tile, store_tile
from ..triton_common.mods import mod_options, without_unseen
from ..triton_common.scores import ScoreMod, apply_score_mod, keys_at, score_mod_of, seqlen_info
from ..triton_common.softmax import nonzero, online_softmax
from ..triton_common.target import is_hopper
from .config import extra_bytes, forward_tiles
from .matmul import matmul


@triton.jit(do_not_specialize=Sizes._fields)
def v2_forward(
    Q: Strided,
    K: Strided,
    V: Strided,
    Out: Strided,
    LowBits: Strided,
    Lse: tl.tensor,
    Stats: tl.tensor,  # m and l, or None if the LSE is enough
    Sinks: tl.tensor,
    Bias: Broadcast,
    score_mod: ScoreMod,
    key_lists: Lists,
    dropout: Dropout,
    Bounds: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen_k: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    V_DIM: tl.constexpr,
    V_WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    mods: tl.tuple = None,
) -> None:
    # [excerpt: v2 grid]
    # The grid is the outer loop: one program for each block of queries, in each head of each sequence.
    sizes = Sizes(count, heads, group, seqlen_q, seqlen_k, left, right)
    row, batch, head = own_block(Bounds, sizes, QUERIES, BLOCK_Q, score_mod.SHARED_BIAS)
    # [end: v2 grid]
    if Bounds is not None and row < 0:
        return
    info = seqlen_info(score_mod, Bounds, sizes, batch, head)
    rows = row + tl.arange(0, BLOCK_Q)
    q = load_tile(Q, info.q, row, BLOCK_Q, WIDTH, HEAD_DIM)
    o = tl.zeros((BLOCK_Q, V_WIDTH), tl.float32)
    m = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
    l = tl.zeros((BLOCK_Q,), tl.float32)
    if Sinks is not None:  # A sink is a first key, whose value is zero.
        m = tl.full((BLOCK_Q,), tl.load(Sinks + head), tl.float32)
        l = l + 1
    if dropout is not None:
        dropout = with_seed_loaded(dropout)

    # [excerpt: v2 forward loop]
    # Inner loop, compiled twice: first the interior blocks, and then the edge blocks, which need masking.
    for EDGE in tl.static_range(2):
        span = key_span(score_mod, key_lists, info, row, EDGE, BLOCK_Q, BLOCK_K)
        for at in range(span.start, span.stop, BLOCK_K):
            col = token_at(span, key_lists, info, row, at)
            k = load_tile(K, info.kv, col, BLOCK_K, WIDTH, HEAD_DIM)
            v = load_tile(V, info.kv, col, BLOCK_K, V_WIDTH, V_DIM)
            s = matmul(q, k.T)
            keys = keys_at(score_mod, info, col, BLOCK_K)
            s, _, _ = apply_score_mod(s, score_mod, Bias, mods, info, row, keys, EDGE)
            if mods is not None:
                v = without_unseen(mods, v, s)
            p, m, rescale = online_softmax(s, m, score_mod.exp_scale)
            l = l * rescale + tl.sum(p, 1)
            if dropout is not None:
                p = drop(p, dropout, info.batch, head, row, col)
            o = matmul(p, v, o * rescale[:, None])

    # Epilogue: O is normalised once, and one number is saved for each row.
    o *= (1 / nonzero(l))[:, None]
    store_tile(Out, info.q, row, o, V_DIM)
    if LowBits is not None:
        store_tile(LowBits, info.q, row, low_bits_of(o, q.dtype), V_DIM)
    inside = rows < info.q.seqlen
    tl.store(Lse + first_row(Bounds, sizes, info.q, 1) + rows, m * score_mod.exp_scale + tl.log(nonzero(l)), inside)
    # [end: v2 forward loop]
    if Stats is not None:
        stats = Stats + first_row(Bounds, sizes, info.q, 2) + rows
        tl.store(stats, m, inside)
        tl.store(stats + seqlen_q, l, inside)


def saves_stats(q: Tensor, params: AttentionParams) -> bool:
    """Whether the backward needs m and l, and not only the LSE."""
    return q.dtype == torch.float32 or params.changes_scores_freely


def forward(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, tiles: TileConfig | None = None) -> Result:
    batch, seqlen_q, heads, head_dim = q.shape
    v_dim = v.shape[3]
    tiles = tiles or forward_tiles(max(head_dim, v_dim), q.dtype, is_hopper(), extra_bytes(params), params.block_size)
    score_mod, bias = score_mod_of(params, q.dtype)
    bounds, sizes = sizes_of(q, k, params)
    block_q = tiles.block_q
    block_k = tiles.block_k
    varlen = bounds is not None
    out = q.new_empty((batch, seqlen_q, heads, v_dim))
    lse = q.new_empty((batch, heads, seqlen_q), dtype=torch.float32)
    stats = lse.new_empty((batch, heads, 2, seqlen_q)) if saves_stats(q, params) or params.return_max else None
    low_bits = torch.empty_like(out, dtype=torch.int8) if params.saves_low_bits else None
    # [excerpt: v2 launch]
    v2_forward[(block_count(q, block_q, params),)](
        by_tile(q, block_q, varlen), by_tile(k, block_k, varlen), by_tile(v, block_k, varlen),
        by_tile(out, block_q, varlen), None if low_bits is None else by_tile(low_bits, block_q, varlen),
        lse, stats, params.sinks, by_pair_tile(bias, tiles), score_mod, lists_of(params)[0], dropout_of(params),
        bounds, *sizes, head_dim, tile_width(head_dim), v_dim, tile_width(v_dim), block_q, block_k,
        num_warps=tiles.warps, num_stages=tiles.stages, **mod_options(params, q.dtype),
    )  # fmt: skip
    # [end: v2 launch]
    return Result(out, lse, lse.new_empty(0) if stats is None else stats, low_bits)
