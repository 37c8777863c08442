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

from ..scoring import Gradients, Result, Scoring
from ..tiles.blocks import Lists, lists_of, packed, unpacked
from ..tiles.dropout import Dropout, dropout_factor, dropout_of, with_seed_loaded
from ..tiles.memory import Head, Strided, add_tile, by_pointer, by_tile, load_tile, store_tile
from ..tiles.softmax import matmul, nonzero
from ..tiles.table import Tiles, tile_width
from ..tiles.target import interpreted, is_hopper
from ..tiles.visibility import Mask, query_range, split_mask, visible_keys, visible_pairs
from .ordered_dq import v2_ordered_dq
from .row_terms import in_units_of_shift, term_count, weights
from .table import backward_tiles, ordered_dq_tiles


@triton.jit(do_not_specialize=["heads", "seqlen_q"])
def v2_prepare(
    Out: Strided,
    dOut: Strided,
    SumdQ: Strided,
    Lse: tl.tensor,
    Stats: tl.tensor,
    dLse: tl.tensor,
    RowTerms: tl.tensor,
    heads: tl.tensor,
    seqlen_q: tl.tensor,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr,
) -> None:
    """Zero dQ, and write each query block's terms side by side, padded."""
    blocks = tl.cdiv(seqlen_q, BLOCK_Q)
    slot, row = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK_Q
    q_head = Head(slot // heads, slot % heads, seqlen_q)
    rows = row + tl.arange(0, BLOCK_Q)
    o = load_tile(Out, q_head, row, BLOCK_Q, WIDTH, HEAD_DIM)
    do = load_tile(dOut, q_head, row, BLOCK_Q, WIDTH, HEAD_DIM)
    shifts = Lse + slot.to(tl.int64) * seqlen_q if Stats is None else Stats + slot.to(tl.int64) * 2 * seqlen_q
    shift = tl.load(shifts + rows, rows < seqlen_q, other=float("-inf"))
    delta = tl.sum(do.to(tl.float32) * o.to(tl.float32), 1)
    if dLse is not None:
        delta -= tl.load(dLse + slot.to(tl.int64) * seqlen_q + rows, rows < seqlen_q, other=0.0)
    terms = RowTerms + tl.program_id(0).to(tl.int64) * term_count(o.dtype) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    if Stats is not None:
        tl.store(terms + 2 * BLOCK_Q, 1 / nonzero(tl.load(shifts + seqlen_q + rows, rows < seqlen_q, other=0.0)))
    tl.store(terms, tl.where(shift == float("-inf"), float("inf"), shift))  # +inf makes all of a row's weights 0
    tl.store(terms + BLOCK_Q, delta)
    if SumdQ is not None:
        store_tile(SumdQ, q_head, row, tl.zeros((BLOCK_Q, WIDTH), tl.float32), HEAD_DIM)


@triton.jit(do_not_specialize=["kv_heads", "seqlen_q", "seqlen_k"])
def v2_backward(
    Q: Strided,
    K: Strided,
    V: Strided,
    dOut: Strided,
    SumdQ: Strided,
    dK: Strided,
    dV: Strided,
    RowTerms: tl.tensor,
    key_mask: Mask,
    pair_mask: Mask,
    query_lists: Lists,
    dropout: Dropout,
    scale: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen_k: tl.tensor,
    CAUSAL: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # The grid is the outer loop.
    blocks = tl.cdiv(seqlen_k, BLOCK_K)
    kv_slot, col = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK_K
    batch = kv_slot // kv_heads
    kv_head = Head(batch, kv_slot % kv_heads, seqlen_k)
    cols = col + tl.arange(0, BLOCK_K)[:, None]
    k = load_tile(K, kv_head, col, BLOCK_K, WIDTH, HEAD_DIM)
    v = load_tile(V, kv_head, col, BLOCK_K, WIDTH, HEAD_DIM)
    dk, dv = tl.zeros((BLOCK_K, WIDTH), tl.float32), tl.zeros((BLOCK_K, WIDTH), tl.float32)
    TERMS: tl.constexpr = term_count(k.dtype)
    begin, clear = query_range(col, seqlen_q, seqlen_k, CAUSAL, BLOCK_Q, BLOCK_K)
    if dropout is not None:
        dropout = with_seed_loaded(dropout)

    for member in range(group):
        head, slot = kv_head.index * group + member, kv_slot.to(tl.int64) * group + member
        q_head = Head(batch, head, seqlen_q)
        terms = RowTerms + slot * tl.cdiv(seqlen_q, BLOCK_Q) * TERMS * BLOCK_Q + tl.arange(0, BLOCK_Q)
        keys = visible_keys(key_mask, batch, head, cols, seqlen_k)

        # Inner loop, compiled twice: the blocks in plain sight, then those that the diagonal or the end cuts.
        first, middle = packed(query_lists, q_head, col, begin), packed(query_lists, q_head, col, clear)
        last = packed(query_lists, q_head, col, seqlen_q)
        for EDGE in tl.static_range(2):
            for at in range(first if EDGE else middle, middle if EDGE else last, BLOCK_Q):
                row = unpacked(query_lists, q_head, col, at)
                q = load_tile(Q, q_head, row, BLOCK_Q, WIDTH, HEAD_DIM)
                do = load_tile(dOut, q_head, row, BLOCK_Q, WIDTH, HEAD_DIM)
                shift, delta = tl.load(terms + TERMS * row), tl.load(terms + TERMS * row + BLOCK_Q)
                factor = tl.load(terms + TERMS * row + 2 * BLOCK_Q)[None, :] if TERMS > 2 else None

                # Recompute S and P, and replay dropout.
                s = in_units_of_shift(matmul(k, q.T), scale, factor)
                if EDGE or key_mask is not None or pair_mask is not None:
                    rows = row + tl.arange(0, BLOCK_Q)[None, :]
                    pairs = visible_pairs(pair_mask, batch, head, rows, cols, seqlen_q, seqlen_k, EDGE and CAUSAL)
                    s = tl.where(keys & pairs, s, float("-inf"))
                p = weights(s, shift[None, :], scale, factor)
                p_kept, dp = p, matmul(v, do.T)
                if dropout is not None:
                    kept = dropout_factor(dropout, batch, head, row, col, BLOCK_Q, BLOCK_K).T
                    p_kept, dp = p * kept, dp * kept

                ds = (p * (dp - delta[None, :])).to(q.dtype)
                dv = matmul(p_kept, do, dv)
                dk = matmul(ds, q, dk)
                if SumdQ is not None:
                    add_tile(SumdQ, q_head, row, matmul(k.T, ds).T, HEAD_DIM)

    store_tile(dK, kv_head, col, dk * scale, HEAD_DIM)
    store_tile(dV, kv_head, col, dv, HEAD_DIM)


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
    scoring: Scoring,
    tiles: Tiles | None = None,
) -> Gradients:
    batch, seqlen_q, heads, head_dim = q.shape
    _, seqlen_k, kv_heads, _ = k.shape
    tiles = tiles or backward_tiles(head_dim, q.dtype, is_hopper(), scoring.block_size)
    width, query_blocks = tile_width(head_dim), batch * heads * triton.cdiv(seqlen_q, tiles.block_q)
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    stats = result.stats if q.dtype == torch.float32 else None
    row_terms = q.new_empty((query_blocks, 2 if stats is None else 3, tiles.block_q), dtype=torch.float32)
    if dout.stride(3) != 1:
        dout = dout.contiguous()
    sum_dq = to_zero = to_add = None
    if not scoring.deterministic:
        sum_dq = q.new_empty(q.shape, dtype=torch.float32)
        to_zero = by_pointer(sum_dq)
        to_add = to_zero if interpreted() else by_tile(sum_dq, tiles.block_q)  # the interpreter has no TMA adds
    masks, (key_lists, query_lists), dropout = split_mask(scoring.mask), lists_of(scoring), dropout_of(scoring)

    v2_prepare[(query_blocks,)](
        by_pointer(result.out), by_pointer(dout), to_zero, result.lse, stats, dlse, row_terms,
        heads, seqlen_q, head_dim, width, tiles.block_q, num_warps=8,
    )  # fmt: skip
    v2_backward[(batch * kv_heads * triton.cdiv(seqlen_k, tiles.block_k),)](
        by_tile(q, tiles.block_q), by_tile(k, tiles.block_k), by_tile(v, tiles.block_k), by_tile(dout, tiles.block_q),
        to_add, by_tile(dk, tiles.block_k), by_tile(dv, tiles.block_k), row_terms, *masks, query_lists, dropout,
        scoring.scale, kv_heads, heads // kv_heads, seqlen_q, seqlen_k,
        scoring.causal, head_dim, width, tiles.block_q, tiles.block_k,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    if scoring.deterministic:
        block_q, block_k, warps, stages = ordered_dq_tiles(head_dim, q.dtype, is_hopper(), scoring.block_size)
        v2_ordered_dq[(batch * heads * triton.cdiv(seqlen_q, block_q),)](
            by_tile(q, block_q), by_tile(k, block_k), by_tile(v, block_k), by_tile(dout, block_q),
            by_tile(dq, block_q), row_terms, *masks, key_lists, dropout, scoring.scale,
            heads, heads // kv_heads, seqlen_q, seqlen_k,
            scoring.causal, head_dim, width, block_q, block_k, tiles.block_q,
            num_warps=warps, num_stages=stages,
        )  # fmt: skip
    else:
        v2_finish[(triton.cdiv(dq.numel(), 2048),)](sum_dq, dq, scoring.scale, dq.numel(), 2048)
    return Gradients(dq, dk, dv)
