"""What kernels are told of a KV cache, beside its two tensors, (rows, page_size, kv_heads, head_dim).

Without a page table, sequence b has row b as its one page. With one, its token t is at place t % page_size of row
page_table[b, t // page_size]. Values on the device cannot be checked, so kernels make wrong ones harmless: a
sequence that does not fit, that starts outside its tokens, or that reads a page outside the tensors, gives NaN, and
nothing outside is touched. Tokens behind the window of every query are not read, so their pages may be anything.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Cache(NamedTuple):
    seqlens: Tensor | None = None  # contiguous int32 (batch,): the tokens held before this call
    starts: Tensor | None = None  # contiguous int32 (batch,): the tokens before these are padding, which seqlens counts
    page_table: Tensor | None = None  # contiguous int32 (batch, pages)
    seqlen: int = 0  # of every sequence, if there is no `seqlens`
    added: int = 0  # by this call, to each

    def capacity(self, k_cache: Tensor) -> int:
        return k_cache.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])


class Spans(NamedTuple):
    """A run of tokens in each sequence. Both fields are (batch,)."""

    begins: Tensor
    ends: Tensor

    def slots(self, table: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
        """For each entry of the table, where the run begins and ends within that page."""
        first = torch.arange(table.shape[1], device=table.device) * page_size
        return (self.begins[:, None] - first).clamp(0, page_size), (self.ends[:, None] - first).clamp(0, page_size)

    def uses(self, table: Tensor, page_size: int) -> Tensor:
        """Which entries of the table hold some of these tokens."""
        begins, ends = self.slots(table, page_size)
        return begins < ends


class Rotary(NamedTuple):
    """New key t is turned by the angles of place seqlens + t. So is query t, or with `same_place` as the first is."""

    cos: Tensor  # contiguous (at least the capacity, pairs), of any float dtype. Later channels stay as they are
    sin: Tensor
    interleaved: bool  # a pair is the channels 2c and 2c + 1, and else c and c + pairs
    same_place: bool
