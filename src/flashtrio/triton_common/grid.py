"""Which block a program owns, and where that block's sequence lies, in a batch or in varlen tensors.

`Bounds` is None for a batch. In a varlen call it is the table of sequence bounds that `params.Varlen` describes, and
`batch` is a sequence's index in that table.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..params import AttentionParams
from .memory import Head

QUERIES, KEYS = tl.constexpr(0), tl.constexpr(1)
# This many sequences take turns in the grid, so that one read of a bias that they share serves them all from L2.
BIAS_GROUP = tl.constexpr(4)


class Sizes(NamedTuple):
    """Kernels take these as separate arguments, because Triton specialises on the value of an int inside a tuple."""

    count: Any  # sequences in the batch, or in `Bounds`
    heads: Any
    group: Any  # query heads for each KV head, which is above 1 under GQA
    seqlen_q: Any  # of the tensors, so all tokens together in a varlen call
    seqlen_k: Any
    left: Any  # the window's sides, if there is one
    right: Any


def sizes_of(q: Tensor, k: Tensor, params: AttentionParams) -> tuple[Tensor | None, Sizes]:
    """The kernel arguments `Bounds` and `Sizes`."""
    count, seqlen_q, heads, _ = q.shape
    _, seqlen_k, kv_heads, _ = k.shape
    bounds = None
    if params.varlen is not None:
        count = params.varlen.rows
        bounds = params.varlen.bounds(seqlen_q, seqlen_k)
    return bounds, Sizes(count, heads, heads // kv_heads, seqlen_q, seqlen_k, *params.window or (0, 0))


def block_count(x: Tensor, block: int, params: AttentionParams) -> int:
    """The size of a grid that has a program for each block of each head of `x`."""
    batch, seqlen, heads, _ = x.shape
    if params.varlen is not None:
        return heads * params.varlen.slots(seqlen, block)
    return batch * heads * ((seqlen + block - 1) // block)


@triton.jit
def own_block(
    Bounds: tl.tensor, sizes: Sizes, AXIS: tl.constexpr, BLOCK: tl.constexpr, SHARED_BIAS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's first token, batch and head. The token is negative if no varlen sequence needs the program.

    A head's last queries, and its first keys, start first, because under a causal mask they take longest.
    """
    heads = sizes.heads if AXIS == QUERIES else sizes.heads // sizes.group
    seqlen = sizes.seqlen_q if AXIS == QUERIES else sizes.seqlen_k
    blocks = tl.cdiv(seqlen, BLOCK)
    program = tl.program_id(0)
    if Bounds is not None:  # A binary search finds the varlen sequence that has this slot of the grid.
        starts = Bounds + AXIS * (sizes.count + 1)
        slots = seqlen // BLOCK + sizes.count
        head = program // slots
        slot = program % slots
        batch, beyond = 0, sizes.count
        while beyond - batch > 1:
            middle = (batch + beyond) // 2
            reached = tl.load(starts + middle) // BLOCK + middle <= slot
            batch, beyond = tl.where(reached, middle, batch), tl.where(reached, beyond, middle)
        start = tl.load(starts + batch)
        block = slot - start // BLOCK - batch
        blocks = tl.cdiv(tl.load(starts + batch + 1) - start, BLOCK)
        if AXIS == KEYS:
            block = tl.where(block < blocks, block, -1)
    elif SHARED_BIAS:  # Within a group of sequences, the batch is the fastest axis.
        head = program // (sizes.count * blocks)
        rest = program % (sizes.count * blocks)
        first = rest // blocks // BIAS_GROUP * BIAS_GROUP
        rest = rest - first * blocks
        members = tl.minimum(sizes.count - first, BIAS_GROUP)
        batch = first + rest % members
        block = rest // members
    else:
        batch, head, block = program // blocks // heads, program // blocks % heads, program % blocks
    return (blocks - 1 - block if AXIS == QUERIES else block) * BLOCK, batch, head


@triton.jit
def head_at(Bounds: tl.tensor, sizes: Sizes, AXIS: tl.constexpr, batch: tl.tensor, index: tl.tensor) -> Head:
    """Where one head of a sequence's queries or keys lies."""
    seqlen = sizes.seqlen_q if AXIS == QUERIES else sizes.seqlen_k
    if Bounds is not None:
        bounds = Bounds + AXIS * (sizes.count + 1) + batch
        batch = tl.load(bounds)
        seqlen = tl.load(bounds + 1) - batch
    return Head(batch, index, seqlen)


@triton.jit
def first_row(Bounds: tl.tensor, sizes: Sizes, head: Head, NUMBERS: tl.constexpr) -> tl.tensor:
    """Where a head of queries begins in a contiguous (batch, heads, NUMBERS, seqlen_q), such as the LSE."""
    if Bounds is None:
        first = (head.batch * sizes.heads + head.index).to(tl.int64) * NUMBERS * sizes.seqlen_q
    else:
        first = head.index.to(tl.int64) * NUMBERS * sizes.seqlen_q + head.batch
    return first


@triton.jit
def first_block(Bounds: tl.tensor, sizes: Sizes, batch: tl.tensor, head: Head, BLOCK: tl.constexpr) -> tl.tensor:
    """Where a head of queries begins in a workspace with one entry for each of `block_count`'s blocks."""
    if Bounds is None:
        first = (batch * sizes.heads + head.index).to(tl.int64) * tl.cdiv(sizes.seqlen_q, BLOCK)
    else:
        first = head.index.to(tl.int64) * (sizes.seqlen_q // BLOCK + sizes.count) + head.batch // BLOCK + batch
    return first
