"""Split-KV attention over a cache in Triton, for any card. A program takes one split of the keys of one KV head."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..params import AttentionParams, Cache, as_bytes, output_dtype
from ..triton_common.broadcast import head_of
from ..triton_common.config import TileConfig, tile_width
from ..triton_common.mask import visible_keys
from ..triton_common.memory import Strided
from ..triton_common.scores import ScoreMod, scale_scores, score_mod_of
from ..triton_common.softmax import matmul, nonzero, online_softmax
from ..triton_common.target import interpreted
from .config import Launch
from .e4m3 import widened
from .pages import (
    ByHead,
    Pages,
    by_head,
    channels_at,
    clamp_page,
    first_slot,
    lengths_of,
    of_head,
    owner_of,
    page_of,
    pages_at,
    pages_for,
    prefetch,
    real_channels,
    run_of,
    strided,
)
from .relaunch import relauncher

SIZES = ("sequences", "heads", "group", "seqlen_q", "seqlen", "added", "capacity", "num_pages", "left", "right")
PREFETCHED_KEYS = tl.constexpr(32)


class Tree(NamedTuple):
    """A tree mask with its first two strides and its number of columns, and the queries' depths."""

    mask: Any
    batch: Any
    row: Any
    nodes: Any
    depths: Any


NO_TREE = Tree(*[None] * len(Tree._fields))


@triton.jit(do_not_specialize=(*SIZES, "num_splits", "num_m_blocks"))
def decode_split_kv(
    Q: Strided,
    QV: Strided,
    K: Strided,
    V: Strided,
    Out: tl.tensor,  # if SPLIT, each split's O, not normalised
    Lse: tl.tensor,  # if SPLIT, each split's m and l
    Sinks: tl.tensor,
    score_mod: ScoreMod,
    pages: Pages,
    q_descale: ByHead,
    k_descale: ByHead,
    v_descale: ByHead,
    tree: Tree,
    chunk: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen: tl.tensor,
    added: tl.tensor,
    capacity: tl.tensor,
    num_pages: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    num_splits: tl.tensor,
    num_m_blocks: tl.tensor,
    SPLIT: tl.constexpr,
    DTYPE: tl.constexpr,  # of the matmuls' operands
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    V_DIM: tl.constexpr,
    V_WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ALIGNED: tl.constexpr,  # whether blocks of keys count from the cache's first slot, and not the sequence's start
    PREFETCH: tl.constexpr,
) -> None:
    # [excerpt: decode query rows]
    # A row of the tile is one query of one head. Neighbouring programs read neighbouring heads of the same keys.
    kv_heads = heads // group
    m_block = num_m_blocks - 1 - tl.program_id(0) % num_m_blocks
    index = tl.program_id(0) // num_m_blocks
    kv_head = index % kv_heads
    split = index // kv_heads % num_splits
    q_batch = index // kv_heads // num_splits
    batch = q_batch
    if pages.cu_seqlens_q is not None:
        batch = owner_of(pages.cu_seqlens_q, sequences, m_block, group, BLOCK_Q)
        m_block = (m_block - first_slot(pages.cu_seqlens_q, batch, group, BLOCK_Q)).to(tl.int32)
    first_token, queries, has_bounds = run_of(pages.cu_seqlens_q, batch, seqlen_q)
    row = m_block * BLOCK_Q
    rows = row + tl.arange(0, BLOCK_Q)
    query = rows // group
    head = kv_head * group + rows % group
    exists = rows < queries * group
    # [end: decode query rows]
    if (row < 0) | (row >= queries * group):
        return
    start, _, length, valid = lengths_of(pages, batch, seqlen, added, capacity)
    if PREFETCH:  # HBM would idle until the length and q have arrived, so this guesses the first keys.
        guess = tl.minimum(split * BLOCK_K + tl.arange(0, PREFETCHED_KEYS)[:, None], capacity - 1)
        first_pages, first_slots = page_of(pages, batch, guess, capacity)
        prefetch(K, clamp_page(first_pages, num_pages), first_slots, kv_head, WIDTH, HEAD_DIM)
        prefetch(V, clamp_page(first_pages, num_pages), first_slots, kv_head, V_WIDTH, V_DIM)
    token = first_token + query
    q_inside = exists[:, None] & real_channels(WIDTH, HEAD_DIM)
    q = widened(tl.load(channels_at(Q, q_batch, token[:, None], head[:, None], WIDTH), q_inside, other=0), DTYPE)
    if QV is not None:
        qv_inside = exists[:, None] & real_channels(V_WIDTH, V_DIM)
        qv = tl.load(channels_at(QV, q_batch, token[:, None], head[:, None], V_WIDTH), qv_inside, other=0)
    q_gain = 1.0 if q_descale is None else of_head(q_descale, batch, kv_head)
    k_gain = 1.0 if k_descale is None else of_head(k_descale, batch, kv_head)
    v_gain = 1.0 if v_descale is None else of_head(v_descale, batch, kv_head)

    # Each row sees the keys from `firsts` to `ends`. The splits take the blocks that some row sees in turn.
    first_query = length - queries
    positions = first_query + query
    if tree.mask is not None:
        is_tree = queries <= tree.nodes
        tree_rows = tree.mask + q_batch.to(tl.int64) * tree.batch + token.to(tl.int64) * tree.row
        if tree.depths is not None:
            depths = tree.depths + q_batch.to(tl.int64) * seqlen_q + first_token
            positions = first_query + tl.load(depths + query, exists, other=0)
    firsts = tl.maximum(positions - left, start)
    ends = length - tl.maximum(length - 1 - positions - right, 0)
    if chunk is not None:
        own = positions - tl.maximum(positions - start, 0) % chunk
        firsts, ends = tl.maximum(firsts, own), tl.where(own < start, 0, tl.minimum(ends, own + chunk))
    if tree.mask is not None:
        ends = tl.where(is_tree, length, ends)
    begin = tl.min(tl.where(exists, firsts, length))
    end = tl.max(tl.where(exists, ends, 0))
    origin = 0 if ALIGNED else start
    first_block = (begin - origin) // BLOCK_K + split
    step = num_splits if SPLIT else 1

    o = tl.zeros((BLOCK_Q, V_WIDTH), tl.float32)
    m = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
    # Summing a row takes all the warps, so P is accumulated elementwise, and l is summed once in the epilogue.
    sums = tl.zeros((BLOCK_Q, BLOCK_K), tl.float32)
    if Sinks is not None:  # A sink is a first key of the first split, whose value is zero.
        m = tl.where(split == 0, tl.load(Sinks + head), m)
        sums += (split == 0) & (tl.arange(0, BLOCK_K) == 0)[None, :]
    if score_mod.slopes is not None:
        slopes = tl.load(head_of(score_mod.slopes, batch, head))[:, None]

    # Triton would spend half of the pipeline's stages on the page table, so each entry is loaded a step ahead.
    next_entry = pages_at(pages, batch, origin + first_block * BLOCK_K, capacity, BLOCK_K, ALIGNED)
    met_bad_page = tl.zeros((BLOCK_K, 1), tl.int1)
    for n_block in range(first_block, tl.cdiv(end - origin, BLOCK_K), step):
        entry = next_entry
        if pages.SIZE is not None:  # Triton 3.6's pipeliner crashes on a carried load that never changes.
            next_entry = pages_at(pages, batch, origin + (n_block + step) * BLOCK_K, capacity, BLOCK_K, ALIGNED)
        cols = origin + n_block * BLOCK_K + tl.arange(0, BLOCK_K)
        inside = (cols >= begin) & (cols < end)  # The slots around these may hold NaN, and are never read.
        page = entry
        slots = cols[:, None] if pages.SIZE is None else cols[:, None] % pages.SIZE
        if pages.table is not None:
            page = clamp_page(entry, num_pages)
            met_bad_page |= (page != entry) & inside[:, None]
        k_inside = inside[:, None] & real_channels(WIDTH, HEAD_DIM)
        v_inside = inside[:, None] & real_channels(V_WIDTH, V_DIM)
        k = widened(tl.load(channels_at(K, page, slots, kv_head, WIDTH), k_inside, other=0), DTYPE)
        v = widened(tl.load(channels_at(V, page, slots, kv_head, V_WIDTH), v_inside, other=0), DTYPE)

        s = matmul(q, k.T) * (q_gain * k_gain)
        if QV is not None:
            s += matmul(qv, v.T) * v_gain
        s = scale_scores(s, score_mod)
        if score_mod.slopes is not None:
            s -= slopes * tl.abs(cols[None, :] - positions[:, None]).to(tl.float32)
        seen = (inside & visible_keys(score_mod.key_mask, batch, 0, cols, end))[None, :] & (
            cols[None, :] < ends[:, None]
        )
        places = cols
        if tree.mask is not None:
            nodes = cols - first_query
            in_tree = is_tree & inside & (nodes >= 0)
            seen &= tl.load(tree_rows[:, None] + nodes[None, :], exists[:, None] & in_tree[None, :], other=1) != 0
            if tree.depths is not None:
                places = tl.where(in_tree, first_query + tl.load(depths + nodes, in_tree, other=0), cols)
        s = tl.where(seen & (places[None, :] >= firsts[:, None]), s, float("-inf"))
        p, m, rescale = online_softmax(s, m, score_mod.exp_scale)
        sums = sums * rescale[:, None] + p
        o = matmul(p, v, o * rescale[:, None])

    # Epilogue. An invalid sequence gets l = NaN, which spreads to its output.
    if pages.table is not None:
        valid &= tl.max(met_bad_page.to(tl.int32)) == 0
    l = tl.where(valid & has_bounds, tl.sum(sums, 1), float("nan"))
    o *= v_gain
    at = (q_batch.to(tl.int64) * seqlen_q + token) * heads + head
    if SPLIT:
        at = at * num_splits + split
        tl.store(Lse + 2 * at, m, exists)
        tl.store(Lse + 2 * at + 1, l, exists)
    else:
        o *= (1 / nonzero(l))[:, None]
        lse = m * score_mod.exp_scale + tl.log(nonzero(l))
        tl.store(Lse + (q_batch.to(tl.int64) * heads + head) * seqlen_q + token, lse, exists)
    addresses = Out + at[:, None] * V_DIM + tl.arange(0, V_WIDTH)[None, :]
    tl.store(addresses, o.to(Out.dtype.element_ty), exists[:, None] & real_channels(V_WIDTH, V_DIM))


def prepare(
    tiles: TileConfig, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache, num_splits: int,
    window: tuple[int, int],
) -> Launch:  # fmt: skip
    """Returns the function that launches the kernel on tensors with these layouts. It keeps none of them."""
    batch, seqlen_q, heads, head_dim = q.shape
    num_pages, _, kv_heads, v_dim = v.shape
    group, dtype, sequences = heads // kv_heads, output_dtype(q.dtype), cache.batch(q)
    m_blocks = seqlen_q * group // tiles.block_q + sequences
    m_blocks = -(-seqlen_q * group // tiles.block_q) if cache.cu_seqlens_q is None else m_blocks
    grid = (batch * num_splits * kv_heads * m_blocks,)
    kernel = relauncher(decode_split_kv, grid, q.get_device(), num_warps=tiles.warps, num_stages=tiles.stages)
    layouts, pages_of = [x.stride()[:3] for x in (q, k, v)], pages_for(cache, k)
    numbers = (
        cache.chunk or None, sequences, heads, group, seqlen_q, cache.seqlen, cache.added, cache.capacity(k), num_pages,
        *window, num_splits, m_blocks, num_splits > 1, getattr(tl, str(dtype).removeprefix("torch.")), head_dim,
        tile_width(head_dim), v_dim, tile_width(v_dim), tiles.block_q, tiles.block_k,
        not params.deterministic or cache.starts is None, not interpreted(),
    )  # fmt: skip

    def launch(
        q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache, out: Tensor, lse: Tensor
    ) -> None:
        # The window is a run-time argument that also expresses a causal mask, so neither needs a kernel of its own.
        score_mod, _ = score_mod_of(params._replace(causal=False, window=None), dtype)
        at_q, at_k, at_v = (Strided(as_bytes(x), *strides) for x, strides in zip((q, k, v), layouts, strict=True))
        mask, tree = cache.tree_mask, NO_TREE
        if mask is not None:
            tree = Tree(mask.view(torch.uint8), mask.stride(0), mask.stride(1), mask.shape[2], cache.depths)
        kernel(
            at_q, None if cache.qv is None else strided(cache.qv), at_k, at_v, out, lse, params.sinks, score_mod,
            pages_of(cache), by_head(cache.q_descale), by_head(cache.k_descale), by_head(cache.v_descale), tree,
            *numbers,
        )  # fmt: skip

    return launch
