"""Forward mode: the tangents of O and of the LSE, in one pass over the keys.

A `t` before a name means its tangent. With H = P * tS, the LSE's tangent is H's row sum, and tO = H V + P tV - tLSE O.
The loop is the forward's, with H's row sum as one more accumulator. O comes from the forward, so there are five matmuls
to its two, and no more exponentials. The scheme follows NVIDIA's rCM (Zheng et al., 2025).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..params import AttentionParams, Direction
from ..triton_common.block_info import key_span, token_at
from ..triton_common.blocks import Lists, lists_of
from ..triton_common.config import tile_width
from ..triton_common.dropout import Dropout, drop, dropout_of, with_seed_loaded
from ..triton_common.grid import QUERIES, Sizes, block_count, first_row, own_block, sizes_of
from ..triton_common.low_bits import with_low_bits
from ..triton_common.memory import Strided, by_tile, load_tile, store_tile
from ..triton_common.mods import mod_options, without_unseen
from ..triton_common.scores import ScoreMod, apply_score_mod, keys_at, score_mod_of, seqlen_info
from ..triton_common.softmax import matmul, nonzero, online_softmax
from ..triton_common.target import is_hopper
from .config import tangent_tiles


@triton.jit(do_not_specialize=Sizes._fields)
def v2_tangent(
    Q: Strided,
    K: Strided,
    V: Strided,
    TQ: Strided,
    TK: Strided,
    TV: Strided,
    Out: Strided,
    LowBits: Strided,
    TOut: Strided,
    TLse: tl.tensor,
    Sinks: tl.tensor,
    TSinks: tl.tensor,
    gain: tl.tensor,  # what the forward has multiplied O by, or None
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
    sizes = Sizes(count, heads, group, seqlen_q, seqlen_k, left, right)
    row, batch, head = own_block(Bounds, sizes, QUERIES, BLOCK_Q, False)
    if Bounds is not None and row < 0:
        return
    info = seqlen_info(score_mod, Bounds, sizes, batch, head)
    rows = row + tl.arange(0, BLOCK_Q)
    q = load_tile(Q, info.q, row, BLOCK_Q, WIDTH, HEAD_DIM)
    tq = load_tile(TQ, info.q, row, BLOCK_Q, WIDTH, HEAD_DIM)
    to = tl.zeros((BLOCK_Q, V_WIDTH), tl.float32)
    m = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
    l = tl.zeros((BLOCK_Q,), tl.float32)
    tlse = tl.zeros((BLOCK_Q,), tl.float32)
    if Sinks is not None:  # A sink is a first key, whose value is zero.
        m = tl.full((BLOCK_Q,), tl.load(Sinks + head), tl.float32)
        l = tl.where(m == float("-inf"), 0.0, 1.0)
        if TSinks is not None:
            tlse = l * tl.load(TSinks + head)
    if dropout is not None:
        dropout = with_seed_loaded(dropout)

    for EDGE in tl.static_range(2):
        span = key_span(score_mod, key_lists, info, row, EDGE, BLOCK_Q, BLOCK_K)
        for at in range(span.start, span.stop, BLOCK_K):
            col = token_at(span, key_lists, info, row, at)
            # Each tile is loaded just before its matmuls. Without pipelining, all four then take turns in one buffer.
            k = load_tile(K, info.kv, col, BLOCK_K, WIDTH, HEAD_DIM)
            qk = matmul(q, k.T)
            ts = matmul(tq, k.T)
            tk = load_tile(TK, info.kv, col, BLOCK_K, WIDTH, HEAD_DIM)
            ts = matmul(q, tk.T, ts)
            keys = keys_at(score_mod, info, col, BLOCK_K)
            s, derivative, _ = apply_score_mod(qk, score_mod, None, mods, info, row, keys, EDGE)
            ts *= derivative * score_mod.scale
            if EDGE or score_mod.key_mask is not None or score_mod.pair_mask is not None or mods is not None:
                ts = tl.where(s == float("-inf"), 0.0, ts)  # A weight of zero would not keep out NaN in a hidden key.
            p, m, rescale = online_softmax(s, m, score_mod.exp_scale)
            h = p * ts
            l = l * rescale + tl.sum(p, 1)
            tlse = tlse * rescale + tl.sum(h, 1)
            if dropout is not None:
                p = drop(p, dropout, info.batch, head, row, col)
                h = p * ts
            v = load_tile(V, info.kv, col, BLOCK_K, V_WIDTH, V_DIM)
            to = matmul(h, v if mods is None else without_unseen(mods, v, s), to * rescale[:, None])
            tv = load_tile(TV, info.kv, col, BLOCK_K, V_WIDTH, V_DIM)
            to = matmul(p, tv if mods is None else without_unseen(mods, tv, s), to)

    # Epilogue. H V and tLSE O nearly cancel if the keys or the values have a large mean, so O needs its low bits.
    o = load_tile(Out, info.q, row, BLOCK_Q, V_WIDTH, V_DIM)
    o = with_low_bits(o, load_tile(LowBits, info.q, row, BLOCK_Q, V_WIDTH, V_DIM), gain)
    inverse = 1 / nonzero(l)
    tlse *= inverse
    store_tile(TOut, info.q, row, to * inverse[:, None] - tlse[:, None] * o, V_DIM)
    tl.store(TLse + first_row(Bounds, sizes, info.q, 1) + rows, tlse, rows < info.q.seqlen)


def tangent(
    q: Tensor, k: Tensor, v: Tensor, direction: Direction, params: AttentionParams, out: Tensor, low_bits: Tensor
) -> tuple[Tensor, Tensor]:
    """`low_bits` has the shape of `out`. The call may have a mask_mod, but no score_mod."""
    (batch, seqlen_q, heads, head_dim), v_dim = q.shape, v.shape[3]
    tiles = tangent_tiles(max(head_dim, v_dim), is_hopper(), params.block_size)
    score_mod, _ = score_mod_of(params, q.dtype)
    bounds, sizes = sizes_of(q, k, params)
    tout = q.new_empty((batch, seqlen_q, heads, v_dim))
    tlse = q.new_empty((batch, heads, seqlen_q), dtype=torch.float32)
    tensors = q, k, v, direction.q, direction.k, direction.v, out, low_bits, tout
    blocks = (tiles.block_q, tiles.block_k, tiles.block_k) * 2 + (tiles.block_q,) * 3
    v2_tangent[(block_count(q, tiles.block_q, params),)](
        *[by_tile(x, block, bounds is not None) for x, block in zip(tensors, blocks, strict=True)],
        tlse, params.sinks, direction.sinks, params.gain, score_mod, lists_of(params)[0], dropout_of(params),
        bounds, *sizes, head_dim, tile_width(head_dim), v_dim, tile_width(v_dim), tiles.block_q, tiles.block_k,
        num_warps=tiles.warps, num_stages=tiles.stages, **mod_options(params, q.dtype),
    )  # fmt: skip
    return tout, tlse
