"""dQ with the same bits in every run, which the paper's atomic adds do not give.

One program owns one block of queries and streams the keys past it, as in the forward, so its sum has one order. The
price is computing S and dP a second time: seven products for each pair of blocks in place of five.
"""

import triton
import triton.language as tl

from ..triton_common.block_info import key_span, token_at
from ..triton_common.blocks import Lists
from ..triton_common.broadcast import Broadcast
from ..triton_common.dropout import Dropout, dropout_factor, with_seed_loaded
from ..triton_common.grid import QUERIES, Sizes, first_block, own_block
from ..triton_common.memory import Strided, load_tile, store_tile
from ..triton_common.scores import Rules, keys_at, scene_of, scores
from .preprocess import less_delta, terms_of_rows, weights
from .products import dp_of, matmul


@triton.jit(do_not_specialize=Sizes._fields)
def v2_ordered_dq(
    Q: Strided,
    K: Strided,
    V: Strided,
    dOut: Strided,
    dQ: Strided,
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
    TERM_ROWS: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    sizes = Sizes(count, heads, group, seqlen_q, seqlen_k, left, right)
    row, batch, head = own_block(Bounds, sizes, QUERIES, BLOCK_Q, rules.SHARED_BIAS)
    if Bounds is not None and row < 0:
        return
    scene = scene_of(rules, Bounds, sizes, batch, head)
    q = load_tile(Q, scene.q, row, BLOCK_Q, WIDTH, HEAD_DIM)
    do = load_tile(dOut, scene.q, row, BLOCK_Q, V_WIDTH, V_DIM)
    first = first_block(Bounds, sizes, batch, scene.q, TERM_ROWS)
    terms = terms_of_rows(RowTerms, first, row + tl.arange(0, BLOCK_Q), scene.q.seqlen, TERMS, TERM_ROWS)
    dq = tl.zeros((BLOCK_Q, WIDTH), tl.float32)
    if dropout is not None:
        dropout = with_seed_loaded(dropout)

    for EDGE in tl.static_range(2):
        span = key_span(rules, key_lists, scene, row, EDGE, BLOCK_Q, BLOCK_K)
        for at in range(span.start, span.stop, BLOCK_K):
            col = token_at(span, key_lists, scene, row, at)
            k = load_tile(K, scene.kv, col, BLOCK_K, WIDTH, HEAD_DIM)
            v = load_tile(V, scene.kv, col, BLOCK_K, V_WIDTH, V_DIM)
            s, derivative = scores(matmul(q, k.T), rules, Bias, scene, row, keys_at(rules, scene, col, BLOCK_K), EDGE)
            p, dp = weights(s, terms, rules, TERMS), dp_of(do, v)
            if dropout is not None:
                dp *= dropout_factor(dropout, scene.batch, head, row, col, BLOCK_Q, BLOCK_K)
            dq = matmul(p * less_delta(dp, terms, TERMS) * derivative, k, dq)

    store_tile(dQ, scene.q, row, dq * rules.scale, HEAD_DIM)
