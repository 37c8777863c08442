"""Dropout's mask for one tile, drawn on chip. portable/dropout.py defines which random bits go to which weight."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..params import AttentionParams


class Dropout(NamedTuple):
    seed: Any  # a pointer to it, until `with_seed_loaded`
    # 2 * drop_below + 1 as an int32. It is odd because Triton would compile a new variant for a multiple of 16.
    limit: Any


def dropout_of(params: AttentionParams) -> Dropout | None:
    if params.seed is None:
        return None
    limit = 2 * params.drop_below + 1
    return Dropout(params.seed, limit if limit < 2**31 else limit - 2**32)


@triton.jit
def with_seed_loaded(dropout: Dropout) -> Dropout:
    return Dropout(tl.load(dropout.seed), dropout.limit)


@triton.jit
def dropout_factor(
    dropout: Dropout,
    batch: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Returns 0 for each dropped weight of the tile at (row, col), and 1 for each kept one."""
    row_pairs = row // 2 + tl.arange(0, BLOCK_Q // 2)[:, None]
    col_pairs = col // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
    row_pairs, col_pairs = tl.broadcast(row_pairs, col_pairs)
    w0, w1, w2, w3 = tl.philox(dropout.seed, col_pairs, row_pairs, head, batch, 7)
    words = tl.join(tl.join(w0, w2), tl.join(w1, w3)).reshape(BLOCK_Q // 16, 8, BLOCK_K // 16, 8, 2, 2)
    words = words.permute(0, 4, 1, 2, 5, 3).reshape(BLOCK_Q, BLOCK_K)
    return tl.where(words >= tl.cast(dropout.limit - 1, tl.uint32), 1.0, 0.0)
