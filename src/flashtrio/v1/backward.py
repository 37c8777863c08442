"""The backward pass of the first paper (Algorithm 4).

One program owns one KV head. For each block of keys it keeps dK and dV on chip, recomputes S and P from the saved m
and l, and reads and rewrites dQ in HBM. No other program touches that dQ, so the result is deterministic. Tiles of S,
P and their gradients are transposed, keys by queries, because that is how the matmuls for dK and dV take them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..params import AttentionParams, Gradients, Result
from ..triton_common.blocks import Lists, from_compact, lists_of, to_compact
from ..triton_common.broadcast import Broadcast, by_key_or_pair
from ..triton_common.config import TileConfig, tile_width
from ..triton_common.dropout import Dropout, drop, dropout_of, with_seed_loaded
from ..triton_common.low_bits import with_low_bits
from ..triton_common.mask import key_range, query_range, visible_keys, visible_pairs
from ..triton_common.memory import Head, Strided, by_pointer, by_tile, load_tile, store_tile
from ..triton_common.softmax import LOG2_E, matmul
from ..triton_common.target import is_hopper
from .config import backward_tiles


@triton.jit(do_not_specialize=["heads", "seqlen_q"])
def v1_preprocess(
    Out: Strided,
    LowBits: Strided,
    dOut: Strided,
    dLse: tl.tensor,
    Delta: tl.tensor,
    gain: tl.tensor,
    heads: tl.tensor,
    seqlen_q: tl.tensor,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr,
) -> None:
    """delta = rowsum(dO * O) - dLSE, for one block of queries. Algorithm 4 would compute it again in every pass.

    The whole backward works without dropout's gain, and multiplies the gradients by it at the end. Where one key has
    all the weight, delta must cancel dO . v exactly, so O has to be v itself here, and not v times the gain, rounded.
    """
    blocks = tl.cdiv(seqlen_q, BLOCK_Q)
    batch_head = tl.program_id(0) // blocks
    row = tl.program_id(0) % blocks * BLOCK_Q
    q_head = Head(batch_head // heads, batch_head % heads, seqlen_q)
    rows = row + tl.arange(0, BLOCK_Q)
    o = load_tile(Out, q_head, row, BLOCK_Q, WIDTH, HEAD_DIM)
    if LowBits is not None:
        o = with_low_bits(o, load_tile(LowBits, q_head, row, BLOCK_Q, WIDTH, HEAD_DIM), gain)
    elif gain is not None:
        o = o.to(tl.float32) / gain
    do = load_tile(dOut, q_head, row, BLOCK_Q, WIDTH, HEAD_DIM)
    delta = tl.sum(do.to(tl.float32) * o.to(tl.float32), 1)
    at = batch_head.to(tl.int64) * seqlen_q + rows
    if dLse is not None:
        dlse = tl.load(dLse + at, rows < seqlen_q, other=0.0)
        delta -= dlse if gain is None else dlse / gain
    tl.store(Delta + at, delta, rows < seqlen_q)


@triton.jit(do_not_specialize=["kv_heads", "group", "seqlen_q", "seqlen_k"])
def v1_backward(
    Q: Strided,
    K: Strided,
    V: Strided,
    dOut: Strided,
    dQ: Strided,
    dK: Strided,
    dV: Strided,
    Stats: tl.tensor,
    Delta: tl.tensor,
    RunningdQ: tl.tensor,
    key_mask: Broadcast,
    pair_mask: Broadcast,
    key_lists: Lists,
    query_lists: Lists,
    dropout: Dropout,
    gain: tl.tensor,  # dropout's 1 / (1 - p), or None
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
    STAGES: tl.constexpr,
) -> None:
    batch = tl.program_id(0) // kv_heads
    kv_head = Head(batch, tl.program_id(0) % kv_heads, seqlen_k)
    padded_q = tl.cdiv(seqlen_q, BLOCK_Q) * BLOCK_Q
    dq_tile = tl.arange(0, BLOCK_Q)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    if dropout is not None:
        dropout = with_seed_loaded(dropout)
    qk_factor = scale if gain is None else scale * gain

    # Outer loop: a block of keys and values stays on chip, with its gradients.
    for col in range(0, seqlen_k, BLOCK_K):
        k = load_tile(K, kv_head, col, BLOCK_K, WIDTH, HEAD_DIM)
        v = load_tile(V, kv_head, col, BLOCK_K, WIDTH, HEAD_DIM)
        dk = tl.zeros((BLOCK_K, WIDTH), tl.float32)
        dv = tl.zeros((BLOCK_K, WIDTH), tl.float32)
        cols = col + tl.arange(0, BLOCK_K)
        begin, _ = query_range(col, seqlen_q, seqlen_k, CAUSAL, BLOCK_Q, BLOCK_K)
        begin = tl.where(col == 0, 0, begin)  # The first pass also writes the results of queries that see no key.

        for member in range(group):  # Under GQA, several query heads add to the same dK and dV.
            head = kv_head.index * group + member
            batch_head = tl.program_id(0).to(tl.int64) * group + member
            q_head = Head(batch, head, seqlen_q)
            keys = visible_keys(key_mask, batch, head, cols, seqlen_k)
            first = to_compact(query_lists, q_head, col, begin)
            last = to_compact(query_lists, q_head, col, seqlen_q)

            # Inner loop: each block of queries comes from HBM with its dO, dQ, m, l and delta. dQ goes back.
            # Recomputing is cheaper than the spills that hoisting would cause, so disable_licm turns that off.
            for at in tl.range(first, last, BLOCK_Q, num_stages=STAGES, disable_licm=True):
                row = from_compact(query_lists, q_head, col, at)
                rows = row + tl.arange(0, BLOCK_Q)
                keys_done = to_compact(key_lists, q_head, row, col)  # how many keys these queries have met
                running_dq = RunningdQ + (batch_head * padded_q + row) * WIDTH + dq_tile
                q = load_tile(Q, q_head, row, BLOCK_Q, WIDTH, HEAD_DIM)
                do = load_tile(dOut, q_head, row, BLOCK_Q, WIDTH, HEAD_DIM)
                dq = tl.load(running_dq, keys_done > 0, other=0.0)
                m = tl.load(Stats + batch_head * 2 * seqlen_q + rows, rows < seqlen_q, other=0.0)
                log2_l = tl.load(Stats + (batch_head * 2 + 1) * seqlen_q + rows, rows < seqlen_q, other=0.0)
                delta = tl.load(Delta + batch_head * seqlen_q + rows, rows < seqlen_q, other=0.0)

                # [excerpt: v1 backward loop]
                # Recompute S and P, and replay dropout.
                pairs = visible_pairs(pair_mask, batch, head, rows[None, :], cols[:, None], seqlen_q, seqlen_k, CAUSAL)
                s = tl.where(keys[:, None] & pairs, matmul(k, q.T), float("-inf"))
                p = tl.exp2((s - m[None, :]) * (scale * LOG2_E) - log2_l[None, :])
                dp = matmul(v, do.T)
                if dropout is None:
                    p_kept = p
                    ds = (p * (dp - delta[None, :])).to(q.dtype)
                else:
                    p_kept = drop(p.T, dropout, batch, head, row, col).T
                    ds = (p_kept * dp - p * delta[None, :]).to(q.dtype)

                dv = matmul(p_kept, do, dv)
                dk = matmul(ds, q, dk)
                dq = matmul(k.T, ds, dq.T).T
                # [end: v1 backward loop]

                _, end = key_range(row, seqlen_q, seqlen_k, CAUSAL, BLOCK_Q, BLOCK_K)
                if keys_done + BLOCK_K < to_compact(key_lists, q_head, row, end):
                    tl.store(running_dq, dq)
                else:  # These queries see no later key.
                    store_tile(dQ, q_head, row, dq * qk_factor, HEAD_DIM)

        store_tile(dK, kv_head, col, dk * qk_factor, HEAD_DIM)
        store_tile(dV, kv_head, col, dv if gain is None else dv * gain, HEAD_DIM)
        tl.debug_barrier()  # The next pass reads what other threads have just written.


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
    _, seqlen_k, kv_heads, _ = k.shape
    hopper = is_hopper() and q.element_size() == 2
    tiles = tiles or backward_tiles(head_dim, hopper, params.block_size, params.dropout_p is not None)
    padded_q = triton.cdiv(seqlen_q, tiles.block_q) * tiles.block_q
    width = tile_width(head_dim)
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    running_dq = q.new_empty((batch, heads, padded_q, width), dtype=torch.float32)
    if params.block_mask is not None:  # The kernel never visits queries that have no listed block.
        dq.zero_()
    delta = torch.empty_like(result.lse)
    v1_preprocess[(batch * heads * padded_q // tiles.block_q,)](
        by_pointer(result.out), None if result.low_bits is None else by_pointer(result.low_bits), by_pointer(dout),
        dlse, delta, params.gain, heads, seqlen_q, head_dim, width, tiles.block_q,
    )  # fmt: skip
    v1_backward[(batch * kv_heads,)](
        by_tile(q, tiles.block_q), by_tile(k, tiles.block_k), by_tile(v, tiles.block_k),
        by_tile(dout, tiles.block_q), *map(by_pointer, (dq, dk, dv)),
        result.stats, delta, running_dq, *by_key_or_pair(params.mask), *lists_of(params), dropout_of(params),
        params.gain, params.scale, kv_heads, heads // kv_heads, seqlen_q, seqlen_k,
        params.causal, head_dim, width, tiles.block_q, tiles.block_k, tiles.stages,
        num_warps=tiles.warps, num_stages=1,
    )  # fmt: skip
    return Gradients(dq, dk, dv)
