"""The Triton kernel of forward.py: one program attends over one part of one head of keys."""

import triton
import triton.language as tl
from torch import Tensor

from ..params import AttentionParams, Cache
from ..triton_common.broadcast import head_of
from ..triton_common.config import TileConfig, tile_width
from ..triton_common.memory import Strided, by_pointer
from ..triton_common.scores import Rules, rules_of, scaled
from ..triton_common.softmax import matmul, nonzero, online_softmax
from ..triton_common.target import interpreted
from ..triton_common.visibility import visible_keys
from .config import Job
from .pages import Pages, channels_at, held, nearest, page_of, pages_at, pages_of, prefetch, real_channels

SIZES = ("heads", "group", "seqlen_q", "seqlen", "added", "capacity", "cache_rows", "left", "right", "parts")
GUESSED = tl.constexpr(32)  # keys


@triton.jit(do_not_specialize=SIZES)
def v2_split(
    Q: Strided,
    K: Strided,
    V: Strided,
    Out: tl.tensor,  # if SPLIT, each part's O, not normalised
    Lse: tl.tensor,  # and its m and l
    Sinks: tl.tensor,
    rules: Rules,
    pages: Pages,
    heads: tl.tensor,
    group: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen: tl.tensor,
    added: tl.tensor,
    capacity: tl.tensor,
    cache_rows: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    parts: tl.tensor,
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
    blocks, kv_heads = tl.cdiv(seqlen_q * group, BLOCK_Q), heads // group
    row, slot = (blocks - 1 - tl.program_id(0) % blocks) * BLOCK_Q, tl.program_id(0) // blocks
    kv_head, part, batch = slot % kv_heads, slot // kv_heads % parts, slot // kv_heads // parts
    rows = row + tl.arange(0, BLOCK_Q)
    query, head, exists = rows // group, kv_head * group + rows % group, rows < seqlen_q * group
    # [end: decode query rows]
    length, fits = held(pages, batch, seqlen, added, capacity)
    if PREFETCH:  # HBM would idle until the length and q have come, so guess the first keys
        guess = tl.minimum(part * BLOCK_K + tl.arange(0, GUESSED)[:, None], capacity - 1)
        early, slots = page_of(pages, batch, guess, capacity)
        prefetch(K, nearest(early, cache_rows), slots, kv_head, WIDTH, HEAD_DIM)
        prefetch(V, nearest(early, cache_rows), slots, kv_head, V_WIDTH, V_DIM)
    q_inside = exists[:, None] & real_channels(WIDTH, HEAD_DIM)
    q = tl.load(channels_at(Q, batch, query[:, None], head[:, None], WIDTH), q_inside, other=0.0)

    # The keys that some row sees. The parts take turns at their blocks.
    length = tl.where(fits, length + added, 0)
    places = (query + (length - seqlen_q))[:, None]
    begin = tl.maximum(row // group + length - seqlen_q - left, 0)
    end = length - tl.maximum(seqlen_q - 1 - (row + BLOCK_Q - 1) // group - right, 0)
    if pages.starts is not None:
        begin = tl.maximum(begin, tl.minimum(tl.load(pages.starts + batch), length))
    start, stop, step = begin // BLOCK_K + part, tl.cdiv(end, BLOCK_K), parts if SPLIT else 1

    o = tl.zeros((BLOCK_Q, V_WIDTH), tl.float32)
    m = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
    sums = tl.zeros((BLOCK_Q, BLOCK_K), tl.float32)  # whose rows are added up once, as that takes all the warps
    if Sinks is not None:  # a first key of the first part, whose value is zero
        m = tl.where(part == 0, tl.load(Sinks + head), m)
        sums += (part == 0) & (tl.arange(0, BLOCK_K) == 0)[None, :]
    if rules.slopes is not None:
        slopes = tl.load(head_of(rules.slopes, batch, head))[:, None]

    # Each page is looked up a step ahead, or Triton would spend half of the stages on the table.
    following, wrong = pages_at(pages, batch, start, capacity, BLOCK_K), tl.zeros((BLOCK_K, 1), tl.int1)
    for block in range(start, stop, step):
        named = following
        if pages.SIZE is not None:  # Triton 3.6's pipeliner crashes on a carried load that never changes
            following = pages_at(pages, batch, block + step, capacity, BLOCK_K)
        cols = block * BLOCK_K + tl.arange(0, BLOCK_K)
        inside = (cols >= begin) & (cols < end)  # the slots around those may hold NaN, and are never read
        page, place = named, cols[:, None] if pages.SIZE is None else cols[:, None] % pages.SIZE
        if pages.table is not None:
            page = nearest(named, cache_rows)
            wrong |= (page != named) & inside[:, None]
        k_inside, v_inside = real_channels(WIDTH, HEAD_DIM), real_channels(V_WIDTH, V_DIM)
        k = tl.load(channels_at(K, page, place, kv_head, WIDTH), inside[:, None] & k_inside, other=0.0)
        v = tl.load(channels_at(V, page, place, kv_head, V_WIDTH), inside[:, None] & v_inside, other=0.0)

        s, ahead = matmul(q, k.T), cols[None, :] - places
        s = scaled(s, rules)
        if rules.slopes is not None:
            s -= slopes * tl.abs(ahead).to(tl.float32)
        keys = inside & visible_keys(rules.key_mask, batch, 0, cols, end)
        s = tl.where(keys[None, :] & (ahead >= -left) & (ahead <= right), s, float("-inf"))
        p, m, shrink = online_softmax(s, m, rules.unit)
        sums = sums * shrink[:, None] + p
        o = matmul(p, v, o * shrink[:, None])

    if pages.table is not None:
        fits &= tl.max(wrong.to(tl.int32)) == 0
    l = tl.where(fits, tl.sum(sums, 1), float("nan"))
    at = (batch.to(tl.int64) * seqlen_q + query) * heads + head
    if SPLIT:
        at = at * parts + part
        tl.store(Lse + 2 * at, m, exists)
        tl.store(Lse + 2 * at + 1, l, exists)
    else:
        o *= (1 / nonzero(l))[:, None]
        lse = m * rules.unit + tl.log(nonzero(l))
        tl.store(Lse + (batch.to(tl.int64) * heads + head) * seqlen_q + query, lse, exists)
    addresses = Out + at[:, None] * V_DIM + tl.arange(0, V_WIDTH)[None, :]
    tl.store(addresses, o.to(Out.dtype.element_ty), exists[:, None] & real_channels(V_WIDTH, V_DIM))


def launch(tiles: TileConfig, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache, job: Job) -> None:
    (batch, seqlen_q, heads, head_dim), (cache_rows, _, kv_heads, v_dim) = q.shape, v.shape
    (block_q, block_k, warps, stages), group, parts = tiles, heads // kv_heads, job.parts
    rules = rules_of(params._replace(causal=False, window=None), q.dtype)[0]  # these two need no kernel of their own
    v2_split[(batch * parts * kv_heads * -(-seqlen_q * group // block_q),)](
        by_pointer(q), by_pointer(k), by_pointer(v), job.out, job.lse, params.sinks, rules, pages_of(cache, k),
        heads, group, seqlen_q, cache.seqlen, cache.added, cache.capacity(k), cache_rows, *job.window, parts,
        parts > 1, head_dim, tile_width(head_dim), v_dim, tile_width(v_dim), block_q, block_k, not interpreted(),
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
