"""The backward pass of the second paper (Algorithm 2).

One program owns one block of keys. It keeps dK and dV on chip, loops over the queries, and adds its share of dQ
atomically to a float32 buffer, so the last bits of dQ vary between runs. Tiles of S, P and their gradients are
transposed, keys by queries, because that is how the matmuls for dK and dV take them.

A call launches these kernels, in this order:

    v2_preprocess          always: it computes delta, and zeroes the buffer for dQ
    v2_delta_correction    for float32 inputs
    v2_backward            always
    v2_postprocess         unless the call is deterministic: it scales and rounds dQ
    v2_deterministic_dq    if the call is deterministic, which has no atomic adds and no buffer
    v2_bias_gradient       for a per-pair bias that needs a gradient

A bias by row whose gradient passes through a score_mod also takes the deterministic route, which sums that gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..params import AttentionParams, Gradients, Result, finished
from ..triton_common.block_info import query_span, token_at
from ..triton_common.blocks import Lists, lists_of
from ..triton_common.broadcast import Broadcast, by_pair_tile
from ..triton_common.config import TileConfig, tile_width
from ..triton_common.dropout import Dropout, drop, dropout_of, with_seed_loaded
from ..triton_common.grid import KEYS, Sizes, block_count, first_block, head_at, own_block, sizes_of
from ..triton_common.memory import Strided, add_tile, by_pointer, by_tile, load_tile, store_tile
from ..triton_common.mods import back_through, finite_part, mod_options, nan_unless_finite
from ..triton_common.scores import ScoreMod, apply_score_mod, keys_at, score_mod_of, seqlen_info
from ..triton_common.target import interpreted, is_hopper
from .bias_gradient import per_pair_gradient
from .config import backward_tiles, deterministic_dq_tiles, extra_bytes, needs_halves
from .delta_correction import v2_delta_correction
from .deterministic_dq import v2_deterministic_dq
from .forward import saves_stats
from .matmul import matmul
from .preprocess import load_lse_delta_block, minus_delta, recompute_p, v2_preprocess


# Triton may specialise on `group`, so that a call without GQA has no loop over it.
@triton.jit(do_not_specialize=[name for name in Sizes._fields if name != "group"])
def v2_backward(
    Q: Strided,
    K: Strided,
    V: Strided,
    dOut: Strided,
    SumdQ: Strided,  # the float32 buffer for dQ, or None in a deterministic call
    dK: Strided,
    dV: Strided,
    dKeyBias: tl.tensor,  # (batch, heads, seqlen_k), for a bias that all queries share
    Bias: Broadcast,
    query_lists: Lists,
    LseDelta: tl.tensor,  # preprocess.py describes it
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
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    mods: tl.tuple = None,
) -> None:
    # The grid is the outer loop: one program for each block of keys, in each KV head of each sequence.
    sizes = Sizes(count, heads, group, seqlen_q, seqlen_k, left, right)
    col, batch, kv_index = own_block(Bounds, sizes, KEYS, BLOCK_K, score_mod.SHARED_BIAS)
    if Bounds is not None and col < 0:
        return
    kv_head = head_at(Bounds, sizes, KEYS, batch, kv_index)
    k = load_tile(K, kv_head, col, BLOCK_K, WIDTH, HEAD_DIM)
    v = load_tile(V, kv_head, col, BLOCK_K, V_WIDTH, V_DIM)
    dk = tl.zeros((BLOCK_K, WIDTH), tl.float32)
    dv = tl.zeros((BLOCK_K, V_WIDTH), tl.float32)
    if dropout is not None:
        dropout = with_seed_loaded(dropout)
    if mods is not None and mods.MASKED:  # One tile of K then serves both S and dQ.
        spoiled = nan_unless_finite(k)
        k = finite_part(mods, k)

    for member in range(group):  # Under GQA, several query heads add to the same dK and dV.
        head = kv_index * group + member
        info = seqlen_info(score_mod, Bounds, sizes, batch, head)
        first = first_block(Bounds, sizes, batch, info.q, BLOCK_Q)
        lse_delta = LseDelta + first * FIELDS * BLOCK_Q + tl.arange(0, BLOCK_Q)
        keys = keys_at(score_mod, info, col, BLOCK_K, 0)
        dbias = tl.zeros((BLOCK_K,), tl.float32)

        # Inner loop, compiled twice: first the interior blocks, and then the edge blocks, which need masking.
        for EDGE in tl.static_range(2):
            span = query_span(score_mod, query_lists, info, col, EDGE, BLOCK_Q, BLOCK_K)
            for at in range(span.start, span.stop, BLOCK_Q):
                row = token_at(span, query_lists, info, col, at)
                q = load_tile(Q, info.q, row, BLOCK_Q, WIDTH, HEAD_DIM)
                do = load_tile(dOut, info.q, row, BLOCK_Q, V_WIDTH, V_DIM)
                lse_and_delta = load_lse_delta_block(lse_delta + FIELDS * tl.cast(row, tl.int64), FIELDS, BLOCK_Q)

                # [excerpt: v2 backward loop]
                # Recompute S and P, and replay dropout.
                s = matmul(k, q.T)
                if mods is not None and mods.MASKED:
                    s += spoiled
                s, derivative, given = apply_score_mod(s, score_mod, Bias, mods, info, row, keys, EDGE)
                p = recompute_p(s, lse_and_delta, score_mod, FIELDS)
                p_kept = p
                dp = matmul(v, do.T)
                if dropout is not None:
                    p_kept = drop(p.T, dropout, info.batch, head, row, col).T
                    dp = drop(dp.T, dropout, info.batch, head, row, col).T

                ds = p * minus_delta(dp, lse_and_delta, FIELDS)
                if mods is not None:
                    ds = back_through(mods, given, s, ds)
                if dKeyBias is not None:
                    dbias += tl.sum(ds, 1)
                ds = (ds * derivative).to(q.dtype)
                dv = matmul(p_kept, do, dv)
                dk = matmul(ds, q, dk)
                if SumdQ is not None:
                    add_tile(SumdQ, info.q, row, matmul(k.T, ds).T, HEAD_DIM)
                # [end: v2 backward loop]

        if dKeyBias is not None:
            cols = col + tl.arange(0, BLOCK_K)
            tl.store(dKeyBias + (batch * heads + head).to(tl.int64) * seqlen_k + cols, dbias, cols < seqlen_k)

    store_tile(dK, kv_head, col, dk * score_mod.scale, HEAD_DIM)
    store_tile(dV, kv_head, col, dv, V_DIM)


@triton.jit
def v2_postprocess(SumdQ: tl.tensor, dQ: tl.tensor, scale: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Scales the summed dQ and rounds it to the inputs' dtype."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dQ + at, (tl.load(SumdQ + at, at < size) * scale).to(dQ.dtype.element_ty), at < size)


def backward(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Result,
    params: AttentionParams,
    tiles: TileConfig | None = None,
) -> Gradients:
    batch, seqlen_q, heads, head_dim = q.shape
    _, seqlen_k, _, v_dim = v.shape
    if needs_halves(head_dim, v_dim, q.dtype, hopper := is_hopper()):
        return _by_halves(dout, dlse, q, k, v, result, params)
    case = max(head_dim, v_dim), q.dtype, hopper, extra_bytes(params), params.block_size  # what selects a config
    tiles = tiles or backward_tiles(*case)
    score_mod, bias = score_mod_of(params, q.dtype)
    bounds, sizes = sizes_of(q, k, params)
    key_lists, query_lists = lists_of(params)
    varlen = bounds is not None
    block_q = tiles.block_q
    block_k = tiles.block_k
    query_blocks = block_count(q, tiles.block_q, params)
    stats = result.stats if saves_stats(q, params) else None
    fields = 2 if stats is None else 4 if result.out.dtype == torch.float32 else 3  # of LseDelta
    if dout.stride(3) != 1:
        dout = dout.contiguous()

    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    lse_delta = q.new_empty((query_blocks, fields, block_q), dtype=torch.float32)
    delta = None if params.sinks is None else torch.empty_like(result.lse)
    trained_bias = params.bias if params.bias_gradient else None
    dtrained = None if params.trained is None else q.new_zeros(params.trained.shape, dtype=torch.float32)
    dkey_bias = drow_bias = sum_dq = dq_to_zero = dq_to_add = None
    if trained_bias is not None and trained_bias.shape[2] == 1:  # The main kernel sums a per-key bias's gradient.
        dkey_bias = lse_delta.new_empty((batch, heads, 1, seqlen_k))
    elif trained_bias is not None and trained_bias.shape[3] == 1:
        drow_bias = lse_delta.new_empty((batch, heads, seqlen_q, 1))
    if not params.deterministic and drow_bias is None:
        sum_dq = q.new_empty(q.shape, dtype=torch.float32)
        dq_to_zero = by_pointer(sum_dq, varlen)
        # The interpreter has no atomic adds by TMA.
        dq_to_add = dq_to_zero if interpreted() else by_tile(sum_dq, block_q, varlen)

    def inputs(block_q: int, block_k: int) -> list[object]:
        return [by_tile(x, rows, varlen) for x, rows in ((q, block_q), (k, block_k), (v, block_k), (dout, block_q))]

    dims = head_dim, tile_width(head_dim), v_dim, tile_width(v_dim)
    shared = lse_delta, score_mod, dropout_of(params), bounds, *sizes, *dims, fields  # arguments of every main loop
    options = mod_options(params, q.dtype)
    low_bits = None if result.low_bits is None else by_pointer(result.low_bits, varlen)
    v2_preprocess[(query_blocks,)](
        by_pointer(result.out, varlen), low_bits, by_pointer(dout, varlen), dq_to_zero, result.lse, stats, dlse, delta,
        lse_delta, bounds, sizes.count, heads, sizes.seqlen_q, *dims, fields, block_q, num_warps=8,
    )  # fmt: skip
    if fields == 4:
        v2_delta_correction[(query_blocks,)](
            *inputs(block_q, block_k), dlse, params.sinks, delta, by_pair_tile(bias, tiles), key_lists,
            *shared, block_q, block_k, num_warps=tiles.warps, num_stages=tiles.stages, **options,
        )  # fmt: skip
    v2_backward[(block_count(k, block_k, params),)](
        *inputs(block_q, block_k), dq_to_add, by_tile(dk, block_k, varlen), by_tile(dv, block_k, varlen), dkey_bias,
        by_pair_tile(bias, tiles), query_lists, *shared, block_q, block_k,
        num_warps=tiles.warps, num_stages=tiles.stages,
        **(options if dtrained is None else mod_options(params, q.dtype, dtrained)),
    )  # fmt: skip
    if sum_dq is None:
        tiles = deterministic_dq_tiles(*case)
        if drow_bias is not None:
            options["dRowBias"] = drow_bias
        v2_deterministic_dq[(block_count(q, tiles.block_q, params),)](
            *inputs(*tiles[:2]), by_tile(dq, tiles.block_q, varlen), by_pair_tile(bias, tiles), key_lists,
            *shared, block_q, *tiles[:2], num_warps=tiles.warps, num_stages=tiles.stages, **options,
        )  # fmt: skip
    else:
        v2_postprocess[(triton.cdiv(dq.numel(), 2048),)](sum_dq, dq, params.scale, dq.numel(), 2048)

    dbias = drow_bias if dkey_bias is None else dkey_bias
    if trained_bias is not None and dbias is not None:
        dbias = dbias.sum_to_size(trained_bias.shape).to(trained_bias.dtype)
    elif trained_bias is not None:
        dbias = per_pair_gradient(dout, q, k, v, lse_delta, params)
    return Gradients(dq, dk, dv, dbias, delta, dtrained)


def _by_halves(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result, params: AttentionParams
) -> Gradients:
    """Runs the backward once for each half of V's channels, where all of them would not fit in shared memory.

    dP and delta are sums over those channels, so each half gives its own dV and a share of the other gradients.
    """

    def of_channels(half: slice, own_dlse: Tensor | None) -> Gradients:
        low_bits = None if result.low_bits is None else result.low_bits[..., half]
        own = result._replace(out=result.out[..., half], low_bits=low_bits)
        return backward(dout[..., half], own_dlse, q, k, v[..., half], own, params)

    first = of_channels(slice(256), dlse)
    second = of_channels(slice(256, None), None)
    for total, share in zip(first[1:], second[1:], strict=True):
        if total is not None and share is not None and total is not first.dv:
            total += share
    return first._replace(dq=finished(first.dq).add_(finished(second.dq)), dv=torch.cat([first.dv, second.dv], 3))
