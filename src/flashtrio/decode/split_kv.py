"""Split-KV decoding in Triton, for any card. One program attends over one split of the keys of one KV head."""

import triton
import triton.language as tl
from torch import Tensor

from ..params import AttentionParams, Cache
from ..triton_common.broadcast import head_of
from ..triton_common.config import TileConfig, tile_width
from ..triton_common.mask import visible_keys
from ..triton_common.memory import Strided
from ..triton_common.scores import ScoreMod, scale_scores, score_mod_of
from ..triton_common.softmax import matmul, nonzero, online_softmax
from ..triton_common.target import interpreted
from .config import Launch
from .pages import Pages, cached_length, channels_at, clamp_page, page_of, pages_at, pages_of, prefetch, real_channels
from .relaunch import relauncher

SIZES = ("heads", "group", "seqlen_q", "seqlen", "added", "capacity", "num_pages", "left", "right", "num_splits")
PREFETCHED_KEYS = tl.constexpr(32)


@triton.jit(do_not_specialize=SIZES)
def decode_split_kv(
    Q: Strided,
    K: Strided,
    V: Strided,
    Out: tl.tensor,  # if SPLIT, each split's O, not normalised
    Lse: tl.tensor,  # if SPLIT, each split's m and l
    Sinks: tl.tensor,
    score_mod: ScoreMod,
    pages: Pages,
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
    SPLIT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    V_DIM: tl.constexpr,
    V_WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    # [excerpt: decode query rows]
    # A row of the tile is one query of one head. Neighbouring programs read neighbouring heads of the same keys.
    num_m_blocks = tl.cdiv(seqlen_q * group, BLOCK_Q)
    kv_heads = heads // group
    row = (num_m_blocks - 1 - tl.program_id(0) % num_m_blocks) * BLOCK_Q
    index = tl.program_id(0) // num_m_blocks
    kv_head = index % kv_heads
    split = index // kv_heads % num_splits
    batch = index // kv_heads // num_splits
    rows = row + tl.arange(0, BLOCK_Q)
    query = rows // group
    head = kv_head * group + rows % group
    exists = rows < seqlen_q * group
    # [end: decode query rows]
    length, valid = cached_length(pages, batch, seqlen, added, capacity)
    if PREFETCH:  # HBM would idle until the length and q have arrived, so this guesses the first keys.
        guess = tl.minimum(split * BLOCK_K + tl.arange(0, PREFETCHED_KEYS)[:, None], capacity - 1)
        first_pages, first_slots = page_of(pages, batch, guess, capacity)
        prefetch(K, clamp_page(first_pages, num_pages), first_slots, kv_head, WIDTH, HEAD_DIM)
        prefetch(V, clamp_page(first_pages, num_pages), first_slots, kv_head, V_WIDTH, V_DIM)
    q_inside = exists[:, None] & real_channels(WIDTH, HEAD_DIM)
    q = tl.load(channels_at(Q, batch, query[:, None], head[:, None], WIDTH), q_inside, other=0.0)

    # Find the keys that some row sees. The splits take those blocks in turn.
    length = tl.where(valid, length + added, 0)
    positions = (query + (length - seqlen_q))[:, None]
    begin = tl.maximum(row // group + length - seqlen_q - left, 0)
    end = length - tl.maximum(seqlen_q - 1 - (row + BLOCK_Q - 1) // group - right, 0)
    if pages.starts is not None:
        begin = tl.maximum(begin, tl.minimum(tl.load(pages.starts + batch), length))
    start = begin // BLOCK_K + split
    stop = tl.cdiv(end, BLOCK_K)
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
    next_entry = pages_at(pages, batch, start, capacity, BLOCK_K)
    met_bad_page = tl.zeros((BLOCK_K, 1), tl.int1)
    for n_block in range(start, stop, step):
        entry = next_entry
        if pages.SIZE is not None:  # Triton 3.6's pipeliner crashes on a carried load that never changes.
            next_entry = pages_at(pages, batch, n_block + step, capacity, BLOCK_K)
        cols = n_block * BLOCK_K + tl.arange(0, BLOCK_K)
        inside = (cols >= begin) & (cols < end)  # The slots around these may hold NaN, and are never read.
        page = entry
        slots = cols[:, None] if pages.SIZE is None else cols[:, None] % pages.SIZE
        if pages.table is not None:
            page = clamp_page(entry, num_pages)
            met_bad_page |= (page != entry) & inside[:, None]
        k_inside = real_channels(WIDTH, HEAD_DIM)
        v_inside = real_channels(V_WIDTH, V_DIM)
        k = tl.load(channels_at(K, page, slots, kv_head, WIDTH), inside[:, None] & k_inside, other=0.0)
        v = tl.load(channels_at(V, page, slots, kv_head, V_WIDTH), inside[:, None] & v_inside, other=0.0)

        s = matmul(q, k.T)
        ahead = cols[None, :] - positions
        s = scale_scores(s, score_mod)
        if score_mod.slopes is not None:
            s -= slopes * tl.abs(ahead).to(tl.float32)
        keys = inside & visible_keys(score_mod.key_mask, batch, 0, cols, end)
        s = tl.where(keys[None, :] & (ahead >= -left) & (ahead <= right), s, float("-inf"))
        p, m, rescale = online_softmax(s, m, score_mod.exp_scale)
        sums = sums * rescale[:, None] + p
        o = matmul(p, v, o * rescale[:, None])

    # Epilogue. An invalid sequence gets l = NaN, which spreads to its output.
    if pages.table is not None:
        valid &= tl.max(met_bad_page.to(tl.int32)) == 0
    l = tl.where(valid, tl.sum(sums, 1), float("nan"))
    at = (batch.to(tl.int64) * seqlen_q + query) * heads + head
    if SPLIT:
        at = at * num_splits + split
        tl.store(Lse + 2 * at, m, exists)
        tl.store(Lse + 2 * at + 1, l, exists)
    else:
        o *= (1 / nonzero(l))[:, None]
        lse = m * score_mod.exp_scale + tl.log(nonzero(l))
        tl.store(Lse + (batch.to(tl.int64) * heads + head) * seqlen_q + query, lse, exists)
    addresses = Out + at[:, None] * V_DIM + tl.arange(0, V_WIDTH)[None, :]
    tl.store(addresses, o.to(Out.dtype.element_ty), exists[:, None] & real_channels(V_WIDTH, V_DIM))


def prepare(
    tiles: TileConfig, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache, num_splits: int,
    window: tuple[int, int],
) -> Launch:  # fmt: skip
    """Returns the function that launches the kernel on tensors with these layouts. It keeps none of them."""
    batch, seqlen_q, heads, head_dim = q.shape
    num_pages, _, kv_heads, v_dim = v.shape
    group = heads // kv_heads
    grid = (batch * num_splits * kv_heads * -(-seqlen_q * group // tiles.block_q),)
    kernel = relauncher(decode_split_kv, grid, q.get_device(), num_warps=tiles.warps, num_stages=tiles.stages)
    at_q, at_k, at_v = q.stride()[:3], k.stride()[:3], v.stride()[:3]
    numbers = (
        heads, group, seqlen_q, cache.seqlen, cache.added, cache.capacity(k), num_pages, *window, num_splits,
        num_splits > 1, head_dim, tile_width(head_dim), v_dim, tile_width(v_dim), tiles.block_q, tiles.block_k,
        not interpreted(),
    )  # fmt: skip

    def launch(
        q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache, out: Tensor, lse: Tensor
    ) -> None:
        # The window is a run-time argument that also expresses a causal mask, so neither needs a kernel of its own.
        score_mod, _ = score_mod_of(params._replace(causal=False, window=None), q.dtype)
        inputs = Strided(q, *at_q), Strided(k, *at_k), Strided(v, *at_v)
        kernel(*inputs, out, lse, params.sinks, score_mod, pages_of(cache, k), *numbers)

    return launch
