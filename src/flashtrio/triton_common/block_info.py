"""The blocks that v2's inner loops visit, under a causal mask, a window and a block mask.

An edge block is one that the causal diagonal, a side of the window or the end of the keys cuts through. The others are
interior blocks, and need no check of positions. So each loop is compiled twice, once with EDGE and once without.
A window has edge blocks on both sides. One loop takes them all, by skipping the interior blocks between them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .blocks import Lists, from_compact, to_compact
from .mask import key_range, query_range
from .scores import ScoreMod, SeqlenInfo


class Span(NamedTuple):
    """A loop's bounds, in the compact positions of blocks.py. At `skip_at` the loop jumps `skip` tokens ahead."""

    start: Any
    stop: Any
    skip_at: Any
    skip: Any


@triton.jit
def key_span(
    score_mod: ScoreMod,
    lists: Lists,
    info: SeqlenInfo,
    row: tl.tensor,
    EDGE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> Span:
    """The edge blocks, or else the interior blocks, of the keys that the queries from `row` on see."""
    seqlen_q, seqlen_k = info.q.seqlen, info.kv.seqlen
    if score_mod.WINDOW:
        # The window's right side is a causal mask for queries that stand further on.
        shifted_row = row + tl.minimum(info.right, seqlen_q - row)
        interior_end, end = key_range(shifted_row, seqlen_q, seqlen_k, True, BLOCK_Q, BLOCK_K)
        lowest = row + seqlen_k - seqlen_q - info.left  # the first key that the first query sees
        begin = tl.maximum(lowest, 0) // BLOCK_K * BLOCK_K
        interior_begin = tl.cdiv(tl.maximum(lowest + BLOCK_Q - 1, 0), BLOCK_K) * BLOCK_K
        interior_end = tl.minimum(interior_end, seqlen_k // BLOCK_K * BLOCK_K)
        span = _window_span(lists, info, row, begin, interior_begin, interior_end, end, EDGE)
    else:
        interior_end, end = key_range(row, seqlen_q, seqlen_k, score_mod.CAUSAL, BLOCK_Q, BLOCK_K)
        interior_end = to_compact(lists, info.q, row, interior_end)
        end = to_compact(lists, info.q, row, end)
        span = Span(interior_end if EDGE else 0, end if EDGE else interior_end, 0, 0)
    return span


@triton.jit
def query_span(
    score_mod: ScoreMod,
    lists: Lists,
    info: SeqlenInfo,
    col: tl.tensor,
    EDGE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> Span:
    """The edge blocks, or else the interior blocks, of the queries that see the keys from `col` on."""
    seqlen_q, seqlen_k = info.q.seqlen, info.kv.seqlen
    if score_mod.WINDOW:
        begin, interior_begin = query_range(col - info.right, seqlen_q, seqlen_k, True, BLOCK_Q, BLOCK_K)
        # The last query that sees the first key.
        highest = col - seqlen_k + seqlen_q + tl.minimum(info.left, seqlen_k - col)
        interior_end = tl.maximum(highest + 1, 0) // BLOCK_Q * BLOCK_Q
        end = tl.minimum(highest + BLOCK_K, seqlen_q)
        interior_begin = tl.where(col + BLOCK_K > seqlen_k, end, interior_begin)
        span = _window_span(lists, info, col, begin, interior_begin, interior_end, end, EDGE)
    else:
        begin, interior_begin = query_range(col, seqlen_q, seqlen_k, score_mod.CAUSAL, BLOCK_Q, BLOCK_K)
        begin = to_compact(lists, info.q, col, begin)
        interior_begin = to_compact(lists, info.q, col, interior_begin)
        if EDGE:
            span = Span(begin, interior_begin, 0, 0)
        else:
            span = Span(interior_begin, to_compact(lists, info.q, col, seqlen_q), 0, 0)
    return span


@triton.jit
def _window_span(
    lists: Lists,
    info: SeqlenInfo,
    own: tl.tensor,
    begin: tl.tensor,
    interior_begin: tl.tensor,
    interior_end: tl.tensor,
    end: tl.tensor,
    EDGE: tl.constexpr,
) -> Span:
    """The window covers the tokens from `begin` to `end`. Its interior, which may be empty, lies within those."""
    end = tl.maximum(end, begin)
    interior_begin = tl.minimum(tl.maximum(interior_begin, begin), end)
    interior_end = to_compact(lists, info.q, own, tl.minimum(tl.maximum(interior_end, interior_begin), end))
    begin = to_compact(lists, info.q, own, begin)
    interior_begin = to_compact(lists, info.q, own, interior_begin)
    end = to_compact(lists, info.q, own, end)
    if EDGE:
        span = Span(begin, end - (interior_end - interior_begin), interior_begin, interior_end - interior_begin)
    else:
        span = Span(interior_begin, interior_end, 0, 0)
    return span


@triton.jit
def token_at(span: Span, lists: Lists, info: SeqlenInfo, own: tl.tensor, at: tl.tensor) -> tl.tensor:
    """The first token of the block at which a loop over `span` stands."""
    return from_compact(lists, info.q, own, at + tl.where(at >= span.skip_at, span.skip, 0))
