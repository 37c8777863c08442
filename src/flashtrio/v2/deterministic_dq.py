"""dQ with the same bits in every run, which the paper's atomic adds do not give.

One program owns one block of queries and loops over the keys, as in the forward, so its sum has a fixed order. The
price is computing S and dP a second time: seven matmuls for each pair of blocks in place of five.

A program sees whole rows of dS, so it also sums the gradient of a bias by row, which a score_mod makes necessary.
"""

import triton
import triton.language as tl

from ..triton_common.block_info import key_span, token_at
from ..triton_common.blocks import Lists
from ..triton_common.broadcast import Broadcast
from ..triton_common.dropout import Dropout, drop, with_seed_loaded
from ..triton_common.grid import QUERIES, Sizes, first_block, first_row, own_block
from ..triton_common.memory import Strided, load_tile, store_tile
from ..triton_common.mods import back_through, finite_part
from ..triton_common.scores import ScoreMod, apply_score_mod, keys_at, seqlen_info
from .matmul import dp_of, matmul
from .preprocess import load_lse_delta_rows, minus_delta, recompute_p


@triton.jit(do_not_specialize=Sizes._fields)
def v2_deterministic_dq(
    Q: Strided,
    K: Strided,
    V: Strided,
    dOut: Strided,
    dQ: Strided,
    Bias: Broadcast,
    key_lists: Lists,
    LseDelta: tl.tensor,
    score_mod: ScoreMod,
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
    FIELDS: tl.constexpr,
    LSE_BLOCK: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    mods: tl.tuple = None,
    dRowBias: tl.tensor = None,  # (batch, heads, seqlen_q), for a bias that all keys share
) -> None:
    sizes = Sizes(count, heads, group, seqlen_q, seqlen_k, left, right)
    row, batch, head = own_block(Bounds, sizes, QUERIES, BLOCK_Q, score_mod.SHARED_BIAS)
    if Bounds is not None and row < 0:
        return
    info = seqlen_info(score_mod, Bounds, sizes, batch, head)
    q = load_tile(Q, info.q, row, BLOCK_Q, WIDTH, HEAD_DIM)
    do = load_tile(dOut, info.q, row, BLOCK_Q, V_WIDTH, V_DIM)
    first = first_block(Bounds, sizes, batch, info.q, LSE_BLOCK)
    rows = row + tl.arange(0, BLOCK_Q)
    lse_and_delta = load_lse_delta_rows(LseDelta, first, rows, info.q.seqlen, FIELDS, LSE_BLOCK)
    dq = tl.zeros((BLOCK_Q, WIDTH), tl.float32)
    dbias = tl.zeros((BLOCK_Q,), tl.float32)
    if dropout is not None:
        dropout = with_seed_loaded(dropout)

    for EDGE in tl.static_range(2):
        span = key_span(score_mod, key_lists, info, row, EDGE, BLOCK_Q, BLOCK_K)
        for at in range(span.start, span.stop, BLOCK_K):
            col = token_at(span, key_lists, info, row, at)
            k = load_tile(K, info.kv, col, BLOCK_K, WIDTH, HEAD_DIM)
            v = load_tile(V, info.kv, col, BLOCK_K, V_WIDTH, V_DIM)
            s = matmul(q, k.T)
            keys = keys_at(score_mod, info, col, BLOCK_K)
            s, derivative, given = apply_score_mod(s, score_mod, Bias, mods, info, row, keys, EDGE)
            p = recompute_p(s, lse_and_delta, score_mod, FIELDS)
            dp = dp_of(do, v)
            if dropout is not None:
                dp = drop(dp, dropout, info.batch, head, row, col)
            ds = p * minus_delta(dp, lse_and_delta, FIELDS)
            if mods is not None:
                ds = back_through(mods, given, s, ds)
                k = finite_part(mods, k)
            if dRowBias is not None:
                dbias += tl.sum(ds, 1)
            dq = matmul(ds * derivative, k, dq)

    store_tile(dQ, info.q, row, dq * score_mod.scale, HEAD_DIM)
    if dRowBias is not None:
        tl.store(dRowBias + first_row(Bounds, sizes, info.q, 1) + rows, dbias, rows < info.q.seqlen)
