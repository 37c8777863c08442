"""The gradient of a bias over pairs: dS, summed over the sequences and heads that share the bias.

One program owns one tile of the gradient and computes S and dP anew for each sharer. So the sum has one order, is
rounded once, and nothing of the size of all the scores is stored. Where the tiles are too few to fill the card, the
sharers are split into parts, each with a float32 sum of its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..triton_common.blocks import Lists, packed
from ..triton_common.broadcast import Broadcast, store_pairs
from ..triton_common.config import TileConfig
from ..triton_common.dropout import Dropout, dropout_factor, with_seed_loaded
from ..triton_common.grid import Sizes, first_block
from ..triton_common.memory import Head, Strided, load_tile
from ..triton_common.scores import Rules, keys_at, scene_of, scores
from ..triton_common.target import interpreted
from .preprocess import less_delta, terms_of_rows, weights
from .products import dp_of, matmul

ENOUGH_PROGRAMS = 512  # also bounds the parts' memory, to this many tiles


@triton.jit(do_not_specialize=["bias_batch", "bias_heads", "parts", *Sizes._fields])
def v2_bias_gradient(
    Q: Strided,
    K: Strided,
    V: Strided,
    dOut: Strided,
    dBias: Broadcast,
    Bias: Broadcast,
    key_lists: Lists,
    bias_batch: tl.tensor,
    bias_heads: tl.tensor,
    parts: tl.tensor,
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
    blocks_q, blocks_k = tl.cdiv(seqlen_q, BLOCK_Q), tl.cdiv(seqlen_k, BLOCK_K)
    col, line = tl.program_id(0) % blocks_k * BLOCK_K, tl.program_id(0) // blocks_k
    row, plane = line % blocks_q * BLOCK_Q, line // blocks_q
    own = Head(plane // bias_heads, plane % bias_heads, seqlen_q)  # the parts lie along the batch axis
    sharing_heads = heads // bias_heads
    sharers = count // bias_batch * sharing_heads
    if rules.CAUSAL:  # a tile outside the band is zero
        ahead = col - row - (seqlen_k - seqlen_q)  # of the tile's first key over its first query
        sharers = tl.where(ahead - BLOCK_Q >= right, 0, sharers)
        if rules.WINDOW:
            sharers = tl.where(ahead + BLOCK_K <= -left, 0, sharers)
    dbias = tl.zeros((BLOCK_Q, BLOCK_K), tl.float32)
    if dropout is not None:
        dropout = with_seed_loaded(dropout)

    # [excerpt: bias gradient]
    for sharer in range(own.batch // bias_batch, sharers, parts):
        batch, head = own.batch % bias_batch + sharer // sharing_heads, own.index + sharer % sharing_heads
        scene = scene_of(rules, Bounds, sizes, batch, head)
        if key_lists is None or packed(key_lists, scene.q, row, col + 1) > packed(key_lists, scene.q, row, col):
            first = first_block(Bounds, sizes, batch, scene.q, TERM_ROWS)
            terms = terms_of_rows(RowTerms, first, row + tl.arange(0, BLOCK_Q), seqlen_q, TERMS, TERM_ROWS)
            q = load_tile(Q, scene.q, row, BLOCK_Q, WIDTH, HEAD_DIM)
            k = load_tile(K, scene.kv, col, BLOCK_K, WIDTH, HEAD_DIM)
            s, _ = scores(matmul(q, k.T), rules, Bias, scene, row, keys_at(rules, scene, col, BLOCK_K), True)
            do = load_tile(dOut, scene.q, row, BLOCK_Q, V_WIDTH, V_DIM)
            v = load_tile(V, scene.kv, col, BLOCK_K, V_WIDTH, V_DIM)
            p, dp = weights(s, terms, rules, TERMS), dp_of(do, v)
            if dropout is not None:
                dp *= dropout_factor(dropout, batch, head, row, col, BLOCK_Q, BLOCK_K)
            dbias += p * less_delta(dp, terms, TERMS)

    store_pairs(dBias, own, row, col, seqlen_k, dbias)
    # [end: bias gradient]


def empty_parts(bias: Tensor, sizes: Sizes, tiles: TileConfig, deterministic: bool) -> tuple[Tensor, int]:
    """What the kernel writes, (parts, *bias.shape), and the number of its programs."""
    batch, heads, seqlen_q, seqlen_k = bias.shape
    programs = batch * heads * triton.cdiv(seqlen_q, tiles.block_q) * triton.cdiv(seqlen_k, tiles.block_k)
    parts = max(1, min(sizes.count // batch * (sizes.heads // heads), ENOUGH_PROGRAMS // programs))
    if deterministic and batch == sizes.count:  # a sequence's own gradient must not depend on how many others there are
        parts = 1
    dtype = torch.float32 if parts > 1 or interpreted() else bias.dtype  # the interpreter rounds to bfloat16 wrongly
    return bias.new_empty((parts, *bias.shape), dtype=dtype), parts * programs
