"""Dropout's choice for one tile, drawn on chip. `portable/dropout.py` defines which bits go to which key."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..scoring import Scoring


class Dropout(NamedTuple):
    seed: Any
    drop_below: Any
    keep_gain: Any


def dropout_of(scoring: Scoring) -> Dropout | None:
    return None if scoring.seed is None else Dropout(scoring.seed, scoring.drop_below, scoring.keep_gain)


@triton.jit
def with_seed_loaded(dropout: Dropout) -> Dropout:
    return Dropout(tl.load(dropout.seed), dropout.drop_below, dropout.keep_gain)


@triton.jit
def kept(
    dropout: Dropout,
    batch: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Boolean (BLOCK_Q, BLOCK_K) for the tile whose corner is (row, col)."""
    groups = col // 8 + tl.arange(0, BLOCK_K // 8)[None, :]
    groups, rows = tl.broadcast(groups, row + tl.arange(0, BLOCK_Q)[:, None])
    w0, w1, w2, w3 = tl.philox(dropout.seed, groups, rows, head, batch)
    words = tl.join(tl.join(w0, w2), tl.join(w1, w3))
    keep = tl.join(words << 16, words) >= tl.cast(dropout.drop_below, tl.uint32) << 16
    return keep.reshape(BLOCK_Q, BLOCK_K // 32, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(BLOCK_Q, BLOCK_K)
