"""Block-sparse loops, which visit only the blocks that a block mask lists.

Think of the listed blocks of one line of the mask as pushed together. A token's index there is its compact position.
A loop runs over compact positions, and looks up the token at each. Compacting keeps the order, so a range of tokens,
such as a causal mask gives, stays one range. Without a block mask both conversions are the identity, and cost nothing.

The lists have 16 bits because Triton cannot copy so narrow a number asynchronously. It would give a wider one a
pipeline stage of its own, at the tiles' expense, and v2 would take up to a quarter longer.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..params import AttentionParams
from .broadcast import broadcast_strides, head_of
from .memory import Head


class Lists(NamedTuple):
    """One tensor of `params.BlockLists` and its strides, which are 0 along a broadcast axis."""

    base: Any
    batch: Any
    head: Any
    plane: Any  # from a line's counts to its indices
    SIZE: Any  # tokens in a block


def lists_of(params: AttentionParams) -> tuple[Lists | None, Lists | None]:
    """The lists of the keys that each block of queries sees, and of the queries that see each block of keys."""
    if params.block_mask is None:
        return None, None
    keys, queries, size = params.block_mask
    return _strided(keys, size), _strided(queries, size)


def _strided(lists: Tensor, size: int) -> Lists:
    batch, head, *_ = broadcast_strides(lists)
    return Lists(lists, batch, head, lists.shape[4], tl.constexpr(size))


@triton.jit
def _line(lists: Lists, head: Head, own: tl.tensor) -> tl.tensor:
    return head_of(lists, head.batch, head.index) + tl.cast(own // lists.SIZE, tl.int64) * 2 * lists.plane


@triton.jit
def to_compact(lists: Lists, head: Head, own: tl.tensor, token: tl.tensor) -> tl.tensor:
    """How many tokens before `token` are listed, for the block that holds token `own` of the other axis."""
    if lists is not None:
        counts = _line(lists, head, own)
        token = tl.maximum(token, 0)
        before = tl.load(counts + token // lists.SIZE).to(tl.int32)
        listed = tl.load(counts + (token + lists.SIZE - 1) // lists.SIZE).to(tl.int32) - before
        token = before * lists.SIZE + listed * (token % lists.SIZE)
    return token


@triton.jit
def from_compact(lists: Lists, head: Head, own: tl.tensor, at: tl.tensor) -> tl.tensor:
    """The token at a compact position."""
    if lists is not None:
        entry = at // lists.SIZE
        at += (tl.load(_line(lists, head, own) + lists.plane + entry).to(tl.int32) - entry) * lists.SIZE
    return at


@triton.jit
def is_listed(key_lists: Lists, head: Head, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    """Whether the block mask lists the block that holds query `row` and key `col`."""
    return to_compact(key_lists, head, row, col + 1) > to_compact(key_lists, head, row, col)
