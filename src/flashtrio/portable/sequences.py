"""What a call over a KV cache means for each sequence, in PyTorch operations that never wait for the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..params import AttentionParams, Cache, Spans


class Runs(NamedTuple):
    """Each sequence's tokens in a tensor whose first two axes have been joined. All fields are (batch,)."""

    first: Tensor
    counts: Tensor
    valid: Tensor

    def owners(self, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's sequence, its index in that, and whether it belongs to one at all."""
        token = torch.arange(tokens, device=self.first.device)
        sequence = (torch.searchsorted(self.first, token, right=True) - 1).clamp(min=0)
        index = token - self.first[sequence]
        return sequence, index, (index >= 0) & (index < self.counts[sequence])


def runs_of(bounds: Tensor | None, batch: int, seqlen: int, device: torch.device) -> Runs:
    """`seqlen` is the size of the tensor's second axis."""
    given = torch.arange(batch + 1, device=device) * seqlen if bounds is None else bounds.long()
    inside = given if bounds is None else given.clamp(0, seqlen)
    count = inside.diff()
    return Runs(inside[:-1], count.clamp(min=0), (count >= 0) & (count == given.diff()))


class Sequences(NamedTuple):
    """A sequence is valid if its bounds are, it fits the cache, and it starts within its tokens. Else it is empty."""

    queries: Runs
    new: Runs
    starts: Tensor
    held: Tensor  # the tokens before the call
    lengths: Tensor  # and after it
    valid: Tensor

    def keys_seen(self, which: Tensor | slice, offsets: Tensor, params: AttentionParams, chunk: int) -> Spans:
        """The keys that queries see. They belong to the sequences `which`, and stand `offsets` after the first."""
        starts, lengths = self.starts[which], self.lengths[which]
        positions = lengths - self.queries.counts[which] + offsets
        left, right = params.window or (None, 0 if params.causal else None)
        begins = starts.expand_as(positions) if left is None else torch.maximum(starts, positions - left)
        ends = lengths.expand_as(positions) if right is None else torch.minimum(lengths, positions + right + 1)
        if chunk:
            own = positions - (positions - starts) % chunk
            begins, ends = torch.maximum(begins, own), torch.minimum(ends, own + chunk)
        return Spans(begins, ends)

    def read(self, params: AttentionParams, chunk: int) -> Spans:
        """The keys that a call may read."""
        first = self.keys_seen(slice(None), torch.zeros_like(self.held), params, chunk).begins
        return Spans(torch.where(self.queries.counts > 0, first, self.lengths), self.lengths)


def sequences_of(cache: Cache, q: Tensor, k_cache: Tensor) -> Sequences:
    batch = cache.batch(q)
    queries = runs_of(cache.cu_seqlens_q, batch, q.shape[1], q.device)
    new = runs_of(cache.cu_seqlens_new, batch, cache.added, q.device)
    held = torch.full_like(new.counts, cache.seqlen) if cache.seqlens is None else cache.seqlens.long()
    starts = torch.zeros_like(held) if cache.starts is None else cache.starts.long()
    lengths = held + new.counts
    fits = (held >= 0) & (lengths <= cache.capacity(k_cache))
    valid = queries.valid & new.valid & fits & (starts >= 0) & (starts <= lengths)
    return Sequences(queries, new, starts * valid, held * valid, lengths * valid, valid)


def depths_of(tree_mask: Tensor, cu_seqlens_q: Tensor | None) -> Tensor:
    """`Cache.depths`. In a tree, a query stands one position after its parent, so its depth counts its ancestors."""
    if cu_seqlens_q is None:
        return (tree_mask.sum(2, dtype=torch.int32) - 1).clamp_(min=0).contiguous()
    _, tokens, columns = tree_mask.shape
    queries = runs_of(cu_seqlens_q, len(cu_seqlens_q) - 1, tokens, tree_mask.device)
    sequence, index, _ = queries.owners(tokens)
    count = queries.counts[sequence]
    seen = tree_mask & (torch.arange(columns, device=count.device) < count[:, None])
    return torch.where(count <= columns, (seen.sum(2) - 1).clamp_(min=0), index).int().contiguous()


def located(cache: Cache, k_cache: Tensor, sequences: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's page, its slot there, and whether that page exists. If not, the first two are still safe to read."""
    tokens, (count, size) = tokens.clamp(0, cache.capacity(k_cache) - 1), k_cache.shape[:2]
    pages = sequences.expand_as(tokens) if cache.page_table is None else cache.page_table[sequences, tokens // size]
    return pages.clamp(0, count - 1).long(), tokens % size, (pages >= 0) & (pages < count)
