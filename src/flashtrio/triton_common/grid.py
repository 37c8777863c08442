"""Which block a program owns, and where its sequence lies: in a batch, or packed as `sequences.py` describes.

`Bounds` is the table of packed sequences, or None. With it, `batch` is a sequence's place in that table.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..params import AttentionParams
from .memory import Head

QUERIES, KEYS = tl.constexpr(0), tl.constexpr(1)
TOGETHER = tl.constexpr(4)  # sequences whose programs take turns, so that one read of a shared bias serves them all


class Sizes(NamedTuple):
    """Kernels take these one by one, because Triton compiles anew for some values of an int inside a tuple."""

    count: Any  # sequences in the batch or the table
    heads: Any
    group: Any
    seqlen_q: Any  # of the tensors, so all the tokens if they are packed
    seqlen_k: Any
    left: Any  # the window's sides, if there is one
    right: Any


def sizes_of(q: Tensor, k: Tensor, params: AttentionParams) -> tuple[Tensor | None, Sizes]:
    """Bounds and sizes."""
    (count, seqlen_q, heads, _), (_, seqlen_k, kv_heads, _), bounds = q.shape, k.shape, None
    if params.varlen is not None:
        count, bounds = params.varlen.rows, params.varlen.bounds(seqlen_q, seqlen_k)
    return bounds, Sizes(count, heads, heads // kv_heads, seqlen_q, seqlen_k, *params.window or (0, 0))


def block_count(x: Tensor, block: int, params: AttentionParams) -> int:
    """The programs that give each block of each head of `x` an owner."""
    batch, seqlen, heads, _ = x.shape
    if params.varlen is not None:
        return heads * params.varlen.slots(seqlen, block)
    return batch * heads * ((seqlen + block - 1) // block)


@triton.jit
def own_block(
    Bounds: tl.tensor, sizes: Sizes, AXIS: tl.constexpr, BLOCK: tl.constexpr, SHARED_BIAS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's (first token, batch, head). The token is negative in a slot that no packed sequence needs.

    A head's last queries, and its first keys, start first: under a causal mask they take longest.
    """
    heads = sizes.heads if AXIS == QUERIES else sizes.heads // sizes.group
    seqlen = sizes.seqlen_q if AXIS == QUERIES else sizes.seqlen_k
    blocks, program = tl.cdiv(seqlen, BLOCK), tl.program_id(0)
    if Bounds is not None:
        starts, slots = Bounds + AXIS * (sizes.count + 1), seqlen // BLOCK + sizes.count
        head, slot = program // slots, program % slots
        batch, beyond = 0, sizes.count
        while beyond - batch > 1:
            middle = (batch + beyond) // 2
            reached = tl.load(starts + middle) // BLOCK + middle <= slot
            batch, beyond = tl.where(reached, middle, batch), tl.where(reached, beyond, middle)
        start = tl.load(starts + batch)
        block, blocks = slot - start // BLOCK - batch, tl.cdiv(tl.load(starts + batch + 1) - start, BLOCK)
        if AXIS == KEYS:
            block = tl.where(block < blocks, block, -1)
    elif SHARED_BIAS:
        head, rest = program // (sizes.count * blocks), program % (sizes.count * blocks)
        first = rest // blocks // TOGETHER * TOGETHER
        rest, together = rest - first * blocks, tl.minimum(sizes.count - first, TOGETHER)
        batch, block = first + rest % together, rest // together
    else:
        batch, head, block = program // blocks // heads, program // blocks % heads, program % blocks
    return (blocks - 1 - block if AXIS == QUERIES else block) * BLOCK, batch, head


@triton.jit
def head_at(Bounds: tl.tensor, sizes: Sizes, AXIS: tl.constexpr, batch: tl.tensor, index: tl.tensor) -> Head:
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
