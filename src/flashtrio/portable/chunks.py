"""Varlen sequences, sorted by length and grouped into chunks. Each chunk is padded to an ordinary batch.

The padding goes in front. Queries and keys are aligned at their ends, so a causal mask, a window and ALiBi then need no
knowledge of the lengths, and tiles are skipped as in any batch.

On a CPU the lengths are read. On another device that would make the host wait, so there a sequence is padded to the
most that it can have: max_seqlen, or for the nth longest an nth of all tokens, if that is less.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..params import LEADING, AttentionParams
from . import scores
from .dropout import Places


class Side(NamedTuple):
    """A chunk's queries, or its keys. Both tensors are (sequences, padded length)."""

    tokens: Tensor  # 0 in the padding
    padding: Tensor

    def gather(self, x: Tensor, fill: float = 0) -> Tensor:
        """From (tokens, ...) to (sequences, padded length, ...)."""
        return x[self.tokens].masked_fill_(self.padding.view(*self.padding.shape, *[1] * (x.ndim - 1)), fill)

    def scatter(self, x: Tensor, into: Tensor) -> None:
        """The inverse of `gather`. `into` has one spare token at its end, which takes the padding."""
        into[self.tokens.masked_fill(self.padding, len(into) - 1)] = x


class Chunk(NamedTuple):
    queries: Side
    keys: Side
    params: AttentionParams  # of the padded batch
    places: Places


class Plan:
    """Iterates over the chunks. They leave out a sequence that lacks queries or keys, or exceeds max_seqlen."""

    def __init__(self, q: Tensor, k: Tensor, params: AttentionParams) -> None:
        assert params.varlen is not None
        self.params = params
        self.heads = q.shape[2]
        self.tokens = (q.shape[1], k.shape[1])
        self.longest = [min(*pair) for pair in zip(params.varlen[2:], self.tokens, strict=True)]
        self.bounds = params.varlen.bounds(*self.tokens).long()
        lengths = self.bounds.diff()
        empty = (lengths == 0).any(0)
        self.too_long = ((lengths[0] > self.longest[0]) | (lengths[1] > self.longest[1])) & ~empty
        self.lengths = lengths.masked_fill_(empty | self.too_long, 0)[:, LEADING:-LEADING]

    def invalid(self, side: int) -> Tensor:
        """Which queries (0) or keys (1) belong to a sequence that exceeds max_seqlen."""
        tokens = torch.arange(self.tokens[side], device=self.bounds.device)
        return self.too_long[torch.searchsorted(self.bounds[side], tokens, right=True) - 1]

    def __iter__(self) -> Iterator[Chunk]:
        order = self.lengths.amax(0).argsort(descending=True, stable=True)
        lengths = self.lengths[:, order]
        ends = self.bounds[:, LEADING + 1 :][:, order]
        known = lengths.tolist() if may_read(lengths) else None
        first = 0
        while first < len(order):
            sizes = [side[first] for side in known] if known else self._at_most(first)
            if 0 in sizes:
                return
            # The order of torch's sums depends on the shapes, so a deterministic call runs each sequence alone, in
            # tiles of one size.
            count = scores.TILE_ELEMENTS // (self.heads * max(*sizes, scores.SMALLEST_TILE) ** 2)
            members = slice(first, first + (1 if self.params.deterministic else max(count, 1)))
            if known:
                sizes = [max(side[members]) for side in known]
            elif self.params.deterministic:
                tile = scores.tile_size(self.heads)
                sizes = [-(-size // tile) * tile for size in sizes]
            yield self._chunk(order[members], lengths[:, members], ends[:, members], sizes)
            first = members.stop

    def _at_most(self, longer: int) -> list[int]:
        """The most queries and keys that a sequence can have if `longer` others are at least as long."""
        return [min(longest, sum(self.tokens) // (longer + 1)) for longest in self.longest]

    def _chunk(self, index: Tensor, lengths: Tensor, ends: Tensor, sizes: list[int]) -> Chunk:
        sides = []
        for length, end, size in zip(lengths, ends, sizes, strict=True):
            from_end = torch.arange(-size, 0, device=end.device)
            padding = from_end < -length[:, None]
            sides.append(Side((end[:, None] + from_end).masked_fill_(padding, 0), padding))
        queries, keys = sides
        slopes = self.params.alibi_slopes
        slopes = slopes if slopes is None or len(slopes) == 1 else slopes[index]
        params = self.params._replace(mask=~keys.padding[:, None, None], alibi_slopes=slopes, varlen=None)
        return Chunk(queries, keys, params, Places(index, sizes[0] - lengths[0], sizes[1] - lengths[1]))


def may_read(x: Tensor) -> bool:
    """Whether the host can read x without waiting for a device."""
    return x.is_cpu
