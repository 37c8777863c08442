"""The gradient of a per-pair bias, which is dS summed over the sequences and heads that share the bias.

We call each such head of a sequence a sharer. One program owns one tile of the gradient, and recomputes S and dP for
each sharer. So the sum has a fixed order, it is rounded once, and the full dS is never stored. Where the tiles are too
few to fill the card, the sharers are divided into splits, each with a float32 sum of its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..params import AttentionParams
from ..triton_common.blocks import Lists, is_listed, lists_of
from ..triton_common.broadcast import Broadcast, by_key_or_pair, by_pair_tile, store_pairs
from ..triton_common.config import TileConfig, tile_width
from ..triton_common.dropout import Dropout, drop, dropout_of, with_seed_loaded
from ..triton_common.grid import Sizes, block_count, first_block, sizes_of
from ..triton_common.memory import Head, Strided, by_tile, load_tile
from ..triton_common.mods import back_through, mod_options
from ..triton_common.scores import ScoreMod, apply_score_mod, keys_at, score_mod_of, seqlen_info
from ..triton_common.target import interpreted, is_hopper
from .config import bias_gradient_tiles, extra_bytes
from .matmul import dp_of, matmul
from .preprocess import load_lse_delta_rows, minus_delta, recompute_p, v2_pack_lse_delta

ENOUGH_PROGRAMS = 512  # The splits also never take more memory than twice this many tiles.
PACKED_ROWS = 128  # the queries in a block of `LseDelta`, where `gradient_of_bias` builds it


@triton.jit(do_not_specialize=["bias_batch", "bias_heads", "num_splits", *Sizes._fields])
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
    num_splits: tl.tensor,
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
) -> None:
    sizes = Sizes(count, heads, group, seqlen_q, seqlen_k, left, right)
    num_m_blocks = tl.cdiv(seqlen_q, BLOCK_Q)
    num_n_blocks = tl.cdiv(seqlen_k, BLOCK_K)
    col = tl.program_id(0) % num_n_blocks * BLOCK_K
    line = tl.program_id(0) // num_n_blocks
    row = line % num_m_blocks * BLOCK_Q
    plane = line // num_m_blocks
    own = Head(plane // bias_heads, plane % bias_heads, seqlen_q)  # The splits lie along dBias's batch axis.
    sharing_heads = heads // bias_heads
    sharers = count // bias_batch * sharing_heads
    if score_mod.CAUSAL:  # A tile that the causal mask or the window hides whole is zero.
        ahead = col - row - (seqlen_k - seqlen_q)  # how far the tile's first key lies past its first query
        sharers = tl.where(ahead - BLOCK_Q >= right, 0, sharers)
        if score_mod.WINDOW:
            sharers = tl.where(ahead + BLOCK_K <= -left, 0, sharers)
    dbias = tl.zeros((BLOCK_Q, BLOCK_K), tl.float32)
    if dropout is not None:
        dropout = with_seed_loaded(dropout)

    # [excerpt: bias gradient]
    for sharer in range(own.batch // bias_batch, sharers, num_splits):
        batch, head = own.batch % bias_batch + sharer // sharing_heads, own.index + sharer % sharing_heads
        info = seqlen_info(score_mod, Bounds, sizes, batch, head)
        if key_lists is None or is_listed(key_lists, info.q, row, col):
            first = first_block(Bounds, sizes, batch, info.q, LSE_BLOCK)
            rows = row + tl.arange(0, BLOCK_Q)
            lse_and_delta = load_lse_delta_rows(LseDelta, first, rows, seqlen_q, FIELDS, LSE_BLOCK)
            q = load_tile(Q, info.q, row, BLOCK_Q, WIDTH, HEAD_DIM)
            k = load_tile(K, info.kv, col, BLOCK_K, WIDTH, HEAD_DIM)
            s = matmul(q, k.T)
            keys = keys_at(score_mod, info, col, BLOCK_K)
            s, _, given = apply_score_mod(s, score_mod, Bias, mods, info, row, keys, True)
            do = load_tile(dOut, info.q, row, BLOCK_Q, V_WIDTH, V_DIM)
            v = load_tile(V, info.kv, col, BLOCK_K, V_WIDTH, V_DIM)
            p = recompute_p(s, lse_and_delta, score_mod, FIELDS)
            dp = dp_of(do, v)
            if dropout is not None:
                dp = drop(dp, dropout, batch, head, row, col)
            ds = p * minus_delta(dp, lse_and_delta, FIELDS)
            if mods is not None:
                ds = back_through(mods, given, s, ds)
            dbias += ds

    store_pairs(dBias, own, row, col, seqlen_k, dbias)
    # [end: bias gradient]


def gradient_of_bias(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, stats: Tensor, delta: Tensor, params: AttentionParams
) -> Tensor:
    """The gradient of a per-pair bias, in a call whose forward and other gradients come from another version.

    `stats` is float32 (batch, heads, 2, seqlen_q). It holds each row's m in natural units, or -inf if the row saw no
    key, and l = sum(exp(s - m)). m need not be the maximum. `delta` is float32 (batch, heads, seqlen_q), less dLSE.
    """
    if q.dtype == torch.bfloat16 and interpreted():  # The interpreter multiplies bfloat16 wrongly.
        dout, q, k, v = (x.float() for x in (dout, q, k, v))
    blocks = block_count(q, PACKED_ROWS, params)
    lse_delta = delta.new_empty((blocks, 3, PACKED_ROWS))
    v2_pack_lse_delta[(blocks,)](stats.contiguous(), delta.contiguous(), lse_delta, q.shape[1], PACKED_ROWS)
    return per_pair_gradient(dout, q, k, v, lse_delta, params)


def per_pair_gradient(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, lse_delta: Tensor, params: AttentionParams
) -> Tensor:
    """Launches the kernel, and returns the gradient in the bias's shape and dtype."""
    assert params.bias is not None
    head_dim, v_dim = q.shape[3], v.shape[3]
    _, fields, lse_block = lse_delta.shape
    tiles = bias_gradient_tiles(max(head_dim, v_dim), q.dtype, is_hopper(), extra_bytes(params), params.block_size)
    block_q = tiles.block_q
    block_k = tiles.block_k
    score_mod, bias = score_mod_of(params, q.dtype)
    bounds, sizes = sizes_of(q, k, params)
    dbias, programs = empty_splits(params.bias, sizes, tiles, head_dim, params.deterministic)
    v2_bias_gradient[(programs,)](
        by_tile(q, block_q), by_tile(k, block_k), by_tile(v, block_k), by_tile(dout, block_q),
        by_pair_tile(by_key_or_pair(dbias.flatten(0, 1))[1], tiles), by_pair_tile(bias, tiles), lists_of(params)[0],
        *params.bias.shape[:2], len(dbias), lse_delta, score_mod, dropout_of(params), bounds, *sizes,
        head_dim, tile_width(head_dim), v_dim, tile_width(v_dim), fields, lse_block, block_q, block_k,
        num_warps=tiles.warps, num_stages=tiles.stages, **mod_options(params, q.dtype),
    )  # fmt: skip
    return (dbias[0] if len(dbias) == 1 else dbias.sum(0)).to(params.bias.dtype)


def empty_splits(
    bias: Tensor, sizes: Sizes, tiles: TileConfig, head_dim: int, deterministic: bool
) -> tuple[Tensor, int]:
    """Allocates the kernel's output, which is (num_splits, *bias.shape), and returns it with the size of the grid."""
    batch, heads, seqlen_q, seqlen_k = bias.shape
    programs = batch * heads * triton.cdiv(seqlen_q, tiles.block_q) * triton.cdiv(seqlen_k, tiles.block_k)
    enough = ENOUGH_PROGRAMS * (2 if head_dim <= 32 else 1)  # An SM holds twice as many of the narrowest.
    num_splits = max(1, min(sizes.count // batch * (sizes.heads // heads), enough // programs))
    if deterministic and batch == sizes.count:  # A sequence's own gradient must not depend on the batch size.
        num_splits = 1
    # The interpreter rounds to bfloat16 wrongly.
    dtype = torch.float32 if num_splits > 1 or interpreted() else bias.dtype
    return bias.new_empty((num_splits, *bias.shape), dtype=dtype), num_splits * programs
