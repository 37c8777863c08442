"""Sequences of unlike lengths, packed end to end.

Kernels never read the caller's cu_seqlens, which may be wrong, but a table of bounds made from them. In it every token
belongs to one sequence: the tokens before the first bound and after the last form four sequences more, each of only
queries or only keys. So they get their zeros as any empty sequence does.

A launch cannot know how many blocks the sequences need. It gives sequence s the slots from bounds[s] // block + s on,
which leaves at most one of them without tokens, and finds a slot's sequence by bisection.
"""

from typing import NamedTuple

import torch
from torch import Tensor

LEADING = 2  # the caller's sequence b is the table's b + LEADING. As many follow the last


class Sequences(NamedTuple):
    cu_seqlens_q: Tensor  # contiguous int32 (batch + 1,)
    cu_seqlens_k: Tensor
    max_seqlen_q: int  # the caller's word, which may be too large. Only `portable` has a use for it
    max_seqlen_k: int

    @property
    def rows(self) -> int:
        """How many sequences the table has."""
        return self.cu_seqlens_q.shape[0] - 1 + 2 * LEADING

    def slots(self, tokens: int, block: int) -> int:
        return tokens // block + self.rows

    def bounds(self, tokens_q: int, tokens_k: int) -> Tensor:
        """int32 (2, rows + 1), for queries and keys. Each line rises from 0 to its number of tokens and never falls."""
        table = self.cu_seqlens_q.new_zeros(2, self.rows + 1)
        torch.clamp(self.cu_seqlens_q, 0, tokens_q, out=table[0, LEADING:-LEADING])
        torch.clamp(self.cu_seqlens_k, 0, tokens_k, out=table[1, LEADING:-LEADING])
        table[0, 1:2].copy_(table[0, 2:3]), table[0, -2:].fill_(tokens_q), table[1, -1:].fill_(tokens_k)
        return table.cummax(1).values
