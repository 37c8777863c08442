"""Masking: which whole blocks a loop must visit, and which single scores of a tile are visible.

Under a causal mask query i sees the keys j <= i + seqlen_k - seqlen_q.
"""

import triton
import triton.language as tl

from .broadcast import Broadcast, head_of


@triton.jit
def key_range(
    row: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen_k: tl.tensor,
    CAUSAL: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For the queries from `row` on: the end of the key blocks that all of them see, and of the keys that any sees."""
    interior_end = seqlen_k
    end = seqlen_k
    if CAUSAL:
        interior_end = tl.maximum(row + 1 + seqlen_k - seqlen_q, 0)
        end = tl.minimum(row + BLOCK_Q + seqlen_k - seqlen_q, seqlen_k)
    return interior_end // BLOCK_K * BLOCK_K, end


@triton.jit
def query_range(
    col: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen_k: tl.tensor,
    CAUSAL: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For the keys from `col` on: the first query block that sees any of them, and the first that sees them all."""
    begin = 0
    interior_begin = 0
    if CAUSAL:
        begin = tl.maximum(col + seqlen_q - seqlen_k, 0) // BLOCK_Q * BLOCK_Q
        interior_begin = tl.maximum(col + BLOCK_K - 1 + seqlen_q - seqlen_k, 0)
    # No query sees the keys past the end, so a block that reaches there is masked for all queries.
    interior_begin = tl.where(col + BLOCK_K > seqlen_k, seqlen_q, interior_begin)
    return begin, tl.cdiv(interior_begin, BLOCK_Q) * BLOCK_Q


@triton.jit
def visible_keys(
    key_mask: Broadcast, batch: tl.tensor, head: tl.tensor, cols: tl.tensor, seqlen_k: tl.tensor
) -> tl.tensor:
    """Which keys exist and are shown by the per-key mask, if there is one."""
    visible = cols < seqlen_k
    if key_mask is not None:
        visible = tl.load(head_of(key_mask, batch, head) + cols.to(tl.int64) * key_mask.col, visible, other=0) != 0
    return visible


@triton.jit
def visible_pairs(
    pair_mask: Broadcast,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen_k: tl.tensor,
    CAUSAL: tl.constexpr,
) -> tl.tensor:
    """The causal mask and the per-pair mask. `rows` and `cols` are 2-D, so the tile may also be transposed."""
    visible = tl.full((1, 1), True, tl.int1)
    if CAUSAL:
        visible = cols <= rows + (seqlen_k - seqlen_q)
    if pair_mask is not None:
        offsets = rows.to(tl.int64) * pair_mask.row + cols.to(tl.int64) * pair_mask.col
        inside = (rows < seqlen_q) & (cols < seqlen_k)
        visible = visible & (tl.load(head_of(pair_mask, batch, head) + offsets, inside, other=0) != 0)
    return visible
