"""Which keys a query sees: whole blocks for the loops, single scores for the mask.

Under the causal rule query i sees the keys j <= i + offset, where offset = seqlen_k - seqlen_q.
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
    """For the query block at `row`: all its queries see the key blocks before `clear`, none a key from `end` on."""
    clear, end = seqlen_k, seqlen_k
    if CAUSAL:
        clear = tl.maximum(row + 1 + seqlen_k - seqlen_q, 0)
        end = tl.minimum(row + BLOCK_Q + seqlen_k - seqlen_q, seqlen_k)
    return clear // BLOCK_K * BLOCK_K, end


@triton.jit
def query_range(
    col: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen_k: tl.tensor,
    CAUSAL: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For the key block at `col`: the query blocks before `begin` see none of it, those from `clear` on all."""
    begin, clear = 0, 0
    if CAUSAL:
        begin = tl.maximum(col + seqlen_q - seqlen_k, 0) // BLOCK_Q * BLOCK_Q
        clear = tl.maximum(col + BLOCK_K - 1 + seqlen_q - seqlen_k, 0)
    clear = tl.where(col + BLOCK_K > seqlen_k, seqlen_q, clear)  # nobody sees the keys past the end
    return begin, tl.cdiv(clear, BLOCK_Q) * BLOCK_Q


@triton.jit
def visible_keys(
    key_mask: Broadcast, batch: tl.tensor, head: tl.tensor, cols: tl.tensor, seqlen_k: tl.tensor
) -> tl.tensor:
    """The keys that exist and that the key mask, if there is one, shows."""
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
    """The causal rule and the pair mask. `rows` and `cols` are 2-D, and say which way round the tile lies."""
    visible = tl.full((1, 1), True, tl.int1)
    if CAUSAL:
        visible = cols <= rows + (seqlen_k - seqlen_q)
    if pair_mask is not None:
        offsets = rows.to(tl.int64) * pair_mask.row + cols.to(tl.int64) * pair_mask.col
        inside = (rows < seqlen_q) & (cols < seqlen_k)
        visible = visible & (tl.load(head_of(pair_mask, batch, head) + offsets, inside, other=0) != 0)
    return visible
