"""For float32 inputs, the correction of delta for the rounding that differs between it and dP.

A row of dS sums to dLSE. Standard attention keeps to that, because it computes delta = rowsum(P * dP) from the same dP
that it subtracts delta from: where one key has nearly all the weight, their errors cancel. Our rowsum(dO * O) is
rounded differently. So this kernel sums each row of dS, and the later kernels subtract the excess from dP as well.
"""

import triton
import triton.language as tl

from ..triton_common.block_info import key_span, token_at
from ..triton_common.blocks import Lists
from ..triton_common.broadcast import Broadcast
from ..triton_common.dropout import Dropout, drop, with_seed_loaded
from ..triton_common.grid import QUERIES, Sizes, first_block, first_row, own_block
from ..triton_common.memory import Strided, load_tile
from ..triton_common.scores import ScoreMod, apply_score_mod, keys_at, seqlen_info
from .matmul import dp_of, matmul
from .preprocess import LseAndDelta, recompute_p


@triton.jit(do_not_specialize=Sizes._fields)
def v2_delta_correction(
    Q: Strided,
    K: Strided,
    V: Strided,
    dOut: Strided,
    dLse: tl.tensor,
    Sinks: tl.tensor,
    Delta: tl.tensor,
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
    BLOCK_Q: tl.constexpr,  # that of v2_preprocess
    BLOCK_K: tl.constexpr,
    mods: tl.tuple = None,
) -> None:
    sizes = Sizes(count, heads, group, seqlen_q, seqlen_k, left, right)
    row, batch, head = own_block(Bounds, sizes, QUERIES, BLOCK_Q, score_mod.SHARED_BIAS)
    if Bounds is not None and row < 0:
        return
    info = seqlen_info(score_mod, Bounds, sizes, batch, head)
    rows = row + tl.arange(0, BLOCK_Q)
    q = load_tile(Q, info.q, row, BLOCK_Q, WIDTH, HEAD_DIM)
    do = load_tile(dOut, info.q, row, BLOCK_Q, V_WIDTH, V_DIM)
    block = first_block(Bounds, sizes, batch, info.q, BLOCK_Q) + row // BLOCK_Q
    addresses = LseDelta + block * FIELDS * BLOCK_Q + tl.arange(0, BLOCK_Q)
    shift = tl.load(addresses)
    delta = tl.load(addresses + BLOCK_Q)
    inverse_l = tl.load(addresses + 2 * BLOCK_Q)
    lse_and_delta = LseAndDelta(shift[:, None], delta[:, None], inverse_l[:, None], 0.0)
    ds = tl.zeros((BLOCK_Q, BLOCK_K), tl.float32)
    if dropout is not None:
        dropout = with_seed_loaded(dropout)

    for EDGE in tl.static_range(2):
        span = key_span(score_mod, key_lists, info, row, EDGE, BLOCK_Q, BLOCK_K)
        for at in range(span.start, span.stop, BLOCK_K):
            col = token_at(span, key_lists, info, row, at)
            k = load_tile(K, info.kv, col, BLOCK_K, WIDTH, HEAD_DIM)
            s = matmul(q, k.T)
            keys = keys_at(score_mod, info, col, BLOCK_K)
            s, _, _ = apply_score_mod(s, score_mod, Bias, mods, info, row, keys, EDGE)
            v = load_tile(V, info.kv, col, BLOCK_K, V_WIDTH, V_DIM)
            p = recompute_p(s, lse_and_delta, score_mod, FIELDS)
            dp = dp_of(do, v)
            if dropout is not None:
                dp = drop(dp, dropout, info.batch, head, row, col)
            if mods is not None:  # A hidden value may be NaN.
                dp = tl.where(s == float("-inf"), 0.0, dp)
            ds += p * (dp - lse_and_delta.delta)

    correction = tl.sum(ds, 1)
    inside = rows < info.q.seqlen
    at_row = first_row(Bounds, sizes, info.q, 1) + rows
    if dLse is not None:
        correction -= tl.load(dLse + at_row, inside, other=0.0)
    if Sinks is not None:  # A sink is one more key, whose dP is zero.
        correction -= tl.exp(tl.load(Sinks + head) - shift) * inverse_l * delta
        tl.store(Delta + at_row, delta + correction, inside)
    tl.store(addresses + 3 * BLOCK_Q, tl.where(inside, correction, 0.0))
