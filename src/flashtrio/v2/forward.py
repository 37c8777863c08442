"""The forward pass of the second paper (Algorithm 1).

One program owns one block of queries and streams the keys past it. O, m and l stay on chip to the end, O is
normalised once, and only the log-sum-exp is saved. Its rounding would show in float32 gradients, and under a large
bias it can lose l altogether, so there m and l are saved too.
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
from ..triton_common.dropout import Dropout, dropout_factor, dropout_of, with_seed_loaded
from ..triton_common.grid import QUERIES, Sizes, block_count, first_row, own_block, sizes_of
from ..triton_common.low_bits import low_bits_of
from ..triton_common.memory import Strided, by_tile, load_tile, store_tile
from ..triton_common.scores import Rules, keys_at, rules_of, scene_of, scores
from ..triton_common.softmax import nonzero, online_softmax
from ..triton_common.target import is_hopper
from .config import extra_bytes, forward_tiles
from .products import matmul


@triton.jit(do_not_specialize=Sizes._fields)
def v2_forward(
    Q: Strided,
    K: Strided,
    V: Strided,
    Out: Strided,
    LowBits: Strided,
    Lse: tl.tensor,
    Stats: tl.tensor,
    Sinks: tl.tensor,
    Bias: Broadcast,
    rules: Rules,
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
) -> None:
    # [excerpt: v2 grid]
    # The grid is the outer loop: one program for each block of queries, in each head of each sequence.
    sizes = Sizes(count, heads, group, seqlen_q, seqlen_k, left, right)
    row, batch, head = own_block(Bounds, sizes, QUERIES, BLOCK_Q, rules.SHARED_BIAS)
    # [end: v2 grid]
    if Bounds is not None and row < 0:
        return
    scene, rows = scene_of(rules, Bounds, sizes, batch, head), row + tl.arange(0, BLOCK_Q)
    q = load_tile(Q, scene.q, row, BLOCK_Q, WIDTH, HEAD_DIM)
    o = tl.zeros((BLOCK_Q, V_WIDTH), tl.float32)
    m = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
    l = tl.zeros((BLOCK_Q,), tl.float32)
    if Sinks is not None:  # a first key, whose value is zero
        m, l = tl.full((BLOCK_Q,), tl.load(Sinks + head), tl.float32), l + 1
    if dropout is not None:
        dropout = with_seed_loaded(dropout)

    # [excerpt: v2 forward loop]
    # Inner loop, compiled twice: the blocks in plain sight, then those that a diagonal or the end cuts.
    for EDGE in tl.static_range(2):
        span = key_span(rules, key_lists, scene, row, EDGE, BLOCK_Q, BLOCK_K)
        for at in range(span.start, span.stop, BLOCK_K):
            col = token_at(span, key_lists, scene, row, at)
            k = load_tile(K, scene.kv, col, BLOCK_K, WIDTH, HEAD_DIM)
            v = load_tile(V, scene.kv, col, BLOCK_K, V_WIDTH, V_DIM)
            s, _ = scores(matmul(q, k.T), rules, Bias, scene, row, keys_at(rules, scene, col, BLOCK_K), EDGE)
            p, m, shrink = online_softmax(s, m, rules.unit)
            l = l * shrink + tl.sum(p, 1)
            if dropout is not None:
                p *= dropout_factor(dropout, scene.batch, head, row, col, BLOCK_Q, BLOCK_K)
            o = matmul(p, v, o * shrink[:, None])

    # One normalisation, and one number saved for each row.
    o *= (1 / nonzero(l))[:, None]
    store_tile(Out, scene.q, row, o, V_DIM)
    if LowBits is not None:
        store_tile(LowBits, scene.q, row, low_bits_of(o, q.dtype), V_DIM)
    inside = rows < scene.q.seqlen
    tl.store(Lse + first_row(Bounds, sizes, scene.q, 1) + rows, m * rules.unit + tl.log(nonzero(l)), inside)
    # [end: v2 forward loop]
    if Stats is not None:
        stats = Stats + first_row(Bounds, sizes, scene.q, 2) + rows
        tl.store(stats, m, inside)
        tl.store(stats + seqlen_q, l, inside)


def saves_stats(q: Tensor, params: AttentionParams) -> bool:
    return q.dtype == torch.float32 or params.bias is not None


def forward(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, tiles: TileConfig | None = None) -> Result:
    (batch, seqlen_q, heads, head_dim), v_dim = q.shape, v.shape[3]
    tiles = tiles or forward_tiles(max(head_dim, v_dim), q.dtype, is_hopper(), extra_bytes(params), params.block_size)
    (rules, bias), (bounds, sizes) = rules_of(params, q.dtype), sizes_of(q, k, params)
    block_q, block_k, packed = tiles.block_q, tiles.block_k, bounds is not None
    out = q.new_empty((batch, seqlen_q, heads, v_dim))
    lse = q.new_empty((batch, heads, seqlen_q), dtype=torch.float32)
    stats = lse.new_empty((batch, heads, 2, seqlen_q)) if saves_stats(q, params) else None
    low_bits = torch.empty_like(out, dtype=torch.int8) if params.saves_low_bits else None
    # [excerpt: v2 launch]
    v2_forward[(block_count(q, block_q, params),)](
        by_tile(q, block_q, packed), by_tile(k, block_k, packed), by_tile(v, block_k, packed),
        by_tile(out, block_q, packed), None if low_bits is None else by_tile(low_bits, block_q, packed),
        lse, stats, params.sinks, by_pair_tile(bias, tiles), rules, lists_of(params)[0], dropout_of(params), bounds,
        *sizes, head_dim, tile_width(head_dim), v_dim, tile_width(v_dim), block_q, block_k,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    # [end: v2 launch]
    return Result(out, lse, lse.new_empty(0) if stats is None else stats, low_bits)
