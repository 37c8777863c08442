"""The blocks that v2's inner loops visit, under the causal rule, a window and a block mask.

Each loop is compiled twice: for the blocks in plain sight, and for the EDGE blocks, which a diagonal or the end cuts.
A window has edges on both sides, and one loop takes them all by leaping over the blocks between.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .blocks import Lists, packed, unpacked
from .scores import Rules, Scene
from .visibility import key_range, query_range


class Span(NamedTuple):
    """In the packed positions of `blocks.py`."""

    start: Any
    stop: Any
    leap_at: Any
    leap: Any


@triton.jit
def key_span(
    rules: Rules,
    lists: Lists,
    scene: Scene,
    row: tl.tensor,
    EDGE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> Span:
    seqlen_q, seqlen_k = scene.q.seqlen, scene.kv.seqlen
    if rules.WINDOW:
        cut, end = key_range(row + tl.minimum(scene.right, seqlen_q - row), seqlen_q, seqlen_k, True, BLOCK_Q, BLOCK_K)
        lowest = row + seqlen_k - seqlen_q - scene.left  # the first key of the first query
        begin = tl.maximum(lowest, 0) // BLOCK_K * BLOCK_K
        clear = tl.cdiv(tl.maximum(lowest + BLOCK_Q - 1, 0), BLOCK_K) * BLOCK_K
        span = _banded(lists, scene, row, begin, clear, tl.minimum(cut, seqlen_k // BLOCK_K * BLOCK_K), end, EDGE)
    else:
        cut, end = key_range(row, seqlen_q, seqlen_k, rules.CAUSAL, BLOCK_Q, BLOCK_K)
        cut, end = packed(lists, scene.q, row, cut), packed(lists, scene.q, row, end)
        span = Span(cut if EDGE else 0, end if EDGE else cut, 0, 0)
    return span


@triton.jit
def query_span(
    rules: Rules,
    lists: Lists,
    scene: Scene,
    col: tl.tensor,
    EDGE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> Span:
    seqlen_q, seqlen_k = scene.q.seqlen, scene.kv.seqlen
    if rules.WINDOW:
        begin, clear = query_range(col - scene.right, seqlen_q, seqlen_k, True, BLOCK_Q, BLOCK_K)
        highest = col - seqlen_k + seqlen_q + tl.minimum(scene.left, seqlen_k - col)  # the last query of the first key
        cut, end = tl.maximum(highest + 1, 0) // BLOCK_Q * BLOCK_Q, tl.minimum(highest + BLOCK_K, seqlen_q)
        span = _banded(lists, scene, col, begin, tl.where(col + BLOCK_K > seqlen_k, end, clear), cut, end, EDGE)
    else:
        begin, clear = query_range(col, seqlen_q, seqlen_k, rules.CAUSAL, BLOCK_Q, BLOCK_K)
        begin, clear = packed(lists, scene.q, col, begin), packed(lists, scene.q, col, clear)
        span = Span(begin if EDGE else clear, clear if EDGE else packed(lists, scene.q, col, seqlen_q), 0, 0)
    return span


@triton.jit
def _banded(
    lists: Lists,
    scene: Scene,
    own: tl.tensor,
    begin: tl.tensor,
    clear: tl.tensor,
    cut: tl.tensor,
    end: tl.tensor,
    EDGE: tl.constexpr,
) -> Span:
    """The tokens from `begin` to `end` are seen, and those from `clear` to `cut`, if any, are in plain sight."""
    end = tl.maximum(end, begin)
    clear = tl.minimum(tl.maximum(clear, begin), end)
    cut = packed(lists, scene.q, own, tl.minimum(tl.maximum(cut, clear), end))
    begin, clear = packed(lists, scene.q, own, begin), packed(lists, scene.q, own, clear)
    end = packed(lists, scene.q, own, end)
    return Span(begin, end - (cut - clear), clear, cut - clear) if EDGE else Span(clear, cut, 0, 0)


@triton.jit
def token_at(span: Span, lists: Lists, scene: Scene, own: tl.tensor, at: tl.tensor) -> tl.tensor:
    return unpacked(lists, scene.q, own, at + tl.where(at >= span.leap_at, span.leap, 0))
