"""For float32 inputs, what rounding leaves between delta and the dP that it is subtracted from.

A row of dS sums to dLSE. Standard attention keeps to that, because it takes delta = rowsum(P * dP) from the very dP:
where one key has nearly all the weight, their errors cancel. rowsum(dO * O) is rounded in another way. So a first pass
over the keys sums each row of dS, and the later ones take the excess from dP as well.
"""

import triton
import triton.language as tl

from ..triton_common.block_info import key_span, token_at
from ..triton_common.blocks import Lists
from ..triton_common.broadcast import Broadcast
from ..triton_common.dropout import Dropout, dropout_factor, with_seed_loaded
from ..triton_common.grid import QUERIES, Sizes, first_block, first_row, own_block
from ..triton_common.memory import Strided, load_tile
from ..triton_common.scores import Rules, keys_at, scene_of, scores
from .preprocess import Terms, weights
from .products import dp_of, matmul


@triton.jit(do_not_specialize=Sizes._fields)
def v2_residue(
    Q: Strided,
    K: Strided,
    V: Strided,
    dOut: Strided,
    dLse: tl.tensor,
    Sinks: tl.tensor,
    Delta: tl.tensor,
    Bias: Broadcast,
    key_lists: Lists,
    RowTerms: tl.tensor,
    rules: Rules,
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
    TERMS: tl.constexpr,
    BLOCK_Q: tl.constexpr,  # that of v2_prepare
    BLOCK_K: tl.constexpr,
) -> None:
    sizes = Sizes(count, heads, group, seqlen_q, seqlen_k, left, right)
    row, batch, head = own_block(Bounds, sizes, QUERIES, BLOCK_Q, rules.SHARED_BIAS)
    if Bounds is not None and row < 0:
        return
    scene, rows = scene_of(rules, Bounds, sizes, batch, head), row + tl.arange(0, BLOCK_Q)
    q = load_tile(Q, scene.q, row, BLOCK_Q, WIDTH, HEAD_DIM)
    do = load_tile(dOut, scene.q, row, BLOCK_Q, V_WIDTH, V_DIM)
    block = first_block(Bounds, sizes, batch, scene.q, BLOCK_Q) + row // BLOCK_Q
    own = RowTerms + block * TERMS * BLOCK_Q + tl.arange(0, BLOCK_Q)
    shift, delta, factor = tl.load(own), tl.load(own + BLOCK_Q), tl.load(own + 2 * BLOCK_Q)
    terms = Terms(shift[:, None], delta[:, None], factor[:, None], 0.0)
    ds = tl.zeros((BLOCK_Q, BLOCK_K), tl.float32)
    if dropout is not None:
        dropout = with_seed_loaded(dropout)

    for EDGE in tl.static_range(2):
        span = key_span(rules, key_lists, scene, row, EDGE, BLOCK_Q, BLOCK_K)
        for at in range(span.start, span.stop, BLOCK_K):
            col = token_at(span, key_lists, scene, row, at)
            k = load_tile(K, scene.kv, col, BLOCK_K, WIDTH, HEAD_DIM)
            s, _ = scores(matmul(q, k.T), rules, Bias, scene, row, keys_at(rules, scene, col, BLOCK_K), EDGE)
            v = load_tile(V, scene.kv, col, BLOCK_K, V_WIDTH, V_DIM)
            p, dp = weights(s, terms, rules, TERMS), dp_of(do, v)
            if dropout is not None:
                dp *= dropout_factor(dropout, scene.batch, head, row, col, BLOCK_Q, BLOCK_K)
            ds += p * (dp - terms.delta)

    residue = tl.sum(ds, 1)
    inside, place = rows < scene.q.seqlen, first_row(Bounds, sizes, scene.q, 1) + rows
    if dLse is not None:
        residue -= tl.load(dLse + place, inside, other=0.0)
    if Sinks is not None:  # one more key, whose dP is zero
        residue -= tl.exp(tl.load(Sinks + head) - shift) * factor * delta
        tl.store(Delta + place, delta + residue, inside)
    tl.store(own + 3 * BLOCK_Q, tl.where(inside, residue, 0.0))
