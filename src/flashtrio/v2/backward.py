"""The backward pass of the second paper (Algorithm 2).

One program owns one block of keys. It keeps dK and dV on chip, streams the queries past, and adds its share of dQ
atomically to a float32 buffer, so the last bits of dQ vary between runs. A deterministic call has no such buffer, and
leaves dQ to ordered_dq.py. Tiles of S, P and their gradients lie transposed, keys by queries, which is how the
products for dK and dV take them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..params import AttentionParams, Gradients, Result
from ..triton_common.block_info import query_span, token_at
from ..triton_common.blocks import Lists, lists_of
from ..triton_common.broadcast import Broadcast, by_key_or_pair, by_pair_tile
from ..triton_common.config import TileConfig, tile_width
from ..triton_common.dropout import Dropout, dropout_factor, dropout_of, with_seed_loaded
from ..triton_common.grid import KEYS, Sizes, block_count, first_block, head_at, own_block, sizes_of
from ..triton_common.memory import Strided, add_tile, by_pointer, by_tile, load_tile, store_tile
from ..triton_common.scores import Rules, keys_at, rules_of, scene_of, scores
from ..triton_common.target import interpreted, is_hopper
from .bias_gradient import empty_parts, v2_bias_gradient
from .config import backward_tiles, bias_gradient_tiles, extra_bytes, needs_halves, ordered_dq_tiles
from .forward import saves_stats
from .ordered_dq import v2_ordered_dq
from .preprocess import less_delta, terms_of_block, v2_prepare, weights
from .products import matmul
from .residue import v2_residue


@triton.jit(do_not_specialize=[name for name in Sizes._fields if name != "group"])  # a group of 1 needs no loop
def v2_backward(
    Q: Strided,
    K: Strided,
    V: Strided,
    dOut: Strided,
    SumdQ: Strided,
    dK: Strided,
    dV: Strided,
    dKeyBias: tl.tensor,  # (batch, heads, seqlen_k), for a bias that all queries share
    Bias: Broadcast,
    query_lists: Lists,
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
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # The grid is the outer loop.
    sizes = Sizes(count, heads, group, seqlen_q, seqlen_k, left, right)
    col, batch, kv_index = own_block(Bounds, sizes, KEYS, BLOCK_K, rules.SHARED_BIAS)
    if Bounds is not None and col < 0:
        return
    kv_head = head_at(Bounds, sizes, KEYS, batch, kv_index)
    k = load_tile(K, kv_head, col, BLOCK_K, WIDTH, HEAD_DIM)
    v = load_tile(V, kv_head, col, BLOCK_K, V_WIDTH, V_DIM)
    dk, dv = tl.zeros((BLOCK_K, WIDTH), tl.float32), tl.zeros((BLOCK_K, V_WIDTH), tl.float32)
    if dropout is not None:
        dropout = with_seed_loaded(dropout)

    for member in range(group):
        head = kv_index * group + member
        scene = scene_of(rules, Bounds, sizes, batch, head)
        first = first_block(Bounds, sizes, batch, scene.q, BLOCK_Q)
        row_terms = RowTerms + first * TERMS * BLOCK_Q + tl.arange(0, BLOCK_Q)
        keys, dbias = keys_at(rules, scene, col, BLOCK_K, 0), tl.zeros((BLOCK_K,), tl.float32)

        # Inner loop, compiled twice: the blocks in plain sight, then those that a diagonal or the end cuts.
        for EDGE in tl.static_range(2):
            span = query_span(rules, query_lists, scene, col, EDGE, BLOCK_Q, BLOCK_K)
            for at in range(span.start, span.stop, BLOCK_Q):
                row = token_at(span, query_lists, scene, col, at)
                q = load_tile(Q, scene.q, row, BLOCK_Q, WIDTH, HEAD_DIM)
                do = load_tile(dOut, scene.q, row, BLOCK_Q, V_WIDTH, V_DIM)
                terms = terms_of_block(row_terms + TERMS * tl.cast(row, tl.int64), TERMS, BLOCK_Q)

                # [excerpt: v2 backward loop]
                # Recompute S and P, and replay dropout.
                s, derivative = scores(matmul(k, q.T), rules, Bias, scene, row, keys, EDGE)
                p = weights(s, terms, rules, TERMS)
                p_kept, dp = p, matmul(v, do.T)
                if dropout is not None:
                    kept = dropout_factor(dropout, scene.batch, head, row, col, BLOCK_Q, BLOCK_K).T
                    p_kept, dp = p * kept, dp * kept

                ds = p * less_delta(dp, terms, TERMS)
                if dKeyBias is not None:
                    dbias += tl.sum(ds, 1)
                ds = (ds * derivative).to(q.dtype)
                dv = matmul(p_kept, do, dv)
                dk = matmul(ds, q, dk)
                if SumdQ is not None:
                    add_tile(SumdQ, scene.q, row, matmul(k.T, ds).T, HEAD_DIM)
                # [end: v2 backward loop]

        if dKeyBias is not None:
            cols = col + tl.arange(0, BLOCK_K)
            tl.store(dKeyBias + (batch * heads + head).to(tl.int64) * seqlen_k + cols, dbias, cols < seqlen_k)

    store_tile(dK, kv_head, col, dk * rules.scale, HEAD_DIM)
    store_tile(dV, kv_head, col, dv, V_DIM)


@triton.jit
def v2_finish(SumdQ: tl.tensor, dQ: tl.tensor, scale: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Scale the summed dQ and round it to the inputs' dtype."""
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
    (batch, _, heads, head_dim), (_, seqlen_k, _, v_dim) = q.shape, v.shape
    if needs_halves(head_dim, v_dim, q.dtype, hopper := is_hopper()):
        return _by_halves(dout, dlse, q, k, v, result, params)
    case = max(head_dim, v_dim), q.dtype, hopper, extra_bytes(params), params.block_size
    tiles = tiles or backward_tiles(*case)
    (rules, bias), (bounds, sizes) = rules_of(params, q.dtype), sizes_of(q, k, params)
    (key_lists, query_lists), packed = lists_of(params), bounds is not None
    block_q, block_k, query_blocks = tiles.block_q, tiles.block_k, block_count(q, tiles.block_q, params)
    stats = result.stats if saves_stats(q, params) else None
    terms = 2 if stats is None else 4 if result.out.dtype == torch.float32 else 3
    if dout.stride(3) != 1:
        dout = dout.contiguous()

    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    row_terms = q.new_empty((query_blocks, terms, block_q), dtype=torch.float32)
    delta = None if params.sinks is None else torch.empty_like(result.lse)
    trained = params.bias if params.bias_gradient else None
    dbias = sum_dq = to_zero = to_add = None
    if trained is not None and trained.shape[2] == 1:
        dbias = row_terms.new_empty((batch, heads, 1, seqlen_k))
    if not params.deterministic:
        sum_dq = q.new_empty(q.shape, dtype=torch.float32)
        to_zero = by_pointer(sum_dq, packed)
        to_add = to_zero if interpreted() else by_tile(sum_dq, block_q, packed)  # the interpreter has no TMA adds

    def inputs(block_q: int, block_k: int) -> list[object]:
        return [by_tile(x, rows, packed) for x, rows in ((q, block_q), (k, block_k), (v, block_k), (dout, block_q))]

    dims = head_dim, tile_width(head_dim), v_dim, tile_width(v_dim)
    shared = row_terms, rules, dropout_of(params), bounds, *sizes, *dims, terms
    low_bits = None if result.low_bits is None else by_pointer(result.low_bits, packed)
    v2_prepare[(query_blocks,)](
        by_pointer(result.out, packed), low_bits, by_pointer(dout, packed), to_zero, result.lse, stats, dlse, delta,
        row_terms, bounds, sizes.count, heads, sizes.seqlen_q, *dims, terms, block_q, num_warps=8,
    )  # fmt: skip
    if terms == 4:
        v2_residue[(query_blocks,)](
            *inputs(block_q, block_k), dlse, params.sinks, delta, by_pair_tile(bias, tiles), key_lists,
            *shared, block_q, block_k, num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip
    v2_backward[(block_count(k, block_k, params),)](
        *inputs(block_q, block_k), to_add, by_tile(dk, block_k, packed), by_tile(dv, block_k, packed), dbias,
        by_pair_tile(bias, tiles), query_lists, *shared, block_q, block_k,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    if params.deterministic:
        tiles = ordered_dq_tiles(*case)
        v2_ordered_dq[(block_count(q, tiles.block_q, params),)](
            *inputs(*tiles[:2]), by_tile(dq, tiles.block_q, packed), by_pair_tile(bias, tiles), key_lists,
            *shared, block_q, *tiles[:2], num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip
    else:
        v2_finish[(triton.cdiv(dq.numel(), 2048),)](sum_dq, dq, params.scale, dq.numel(), 2048)
    if trained is None:
        return Gradients(dq, dk, dv, None, delta)

    if dbias is None:
        tiles = bias_gradient_tiles(*case)
        dbias, programs = empty_parts(trained, sizes, tiles, params.deterministic)
        v2_bias_gradient[(programs,)](
            *inputs(*tiles[:2]), by_pair_tile(by_key_or_pair(dbias.flatten(0, 1))[1], tiles), by_pair_tile(bias, tiles),
            key_lists, *trained.shape[:2], len(dbias), *shared, block_q, *tiles[:2],
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip
        dbias = dbias[0] if len(dbias) == 1 else dbias
    return Gradients(dq, dk, dv, dbias.sum_to_size(trained.shape).to(trained.dtype), delta)


def _by_halves(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result, params: AttentionParams
) -> Gradients:
    """dP and delta are sums over V's channels, so each half of those gives its own dV and a share of the rest."""

    def of_channels(half: slice, own_dlse: Tensor | None) -> Gradients:
        low_bits = None if result.low_bits is None else result.low_bits[..., half]
        own = result._replace(out=result.out[..., half], low_bits=low_bits)
        return backward(dout[..., half], own_dlse, q, k, v[..., half], own, params)

    first = of_channels(slice(256), dlse)
    second = of_channels(slice(256, None), None)
    for total, part in zip(first, second, strict=True):
        if total is not None and part is not None and total is not first.dv:
            total += part
    return first._replace(dv=torch.cat([first.dv, second.dv], 3))
