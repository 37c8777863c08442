"""Checks of the lengths and pages of a call over a KV cache. They are for the CPU, where reading costs no wait."""

import torch
from torch import Tensor

from ..params import AttentionParams, Cache, Rotary, Spans
from ..portable.sequences import Sequences, sequences_of
from .cache_checks import check_fit, check_positions


def check_values(
    cache: Cache, q: Tensor, k_cache: Tensor, params: AttentionParams, rotary: Rotary | None, appending: bool
) -> None:
    _check_bounds("cu_seqlens_q", cache.cu_seqlens_q, "q", q.shape[1])
    _check_bounds("cu_seqlens_new", cache.cu_seqlens_new, "k", cache.added)
    sequences = sequences_of(cache, q, k_cache)
    if not sequences.valid.all():
        b = int(sequences.valid.int().argmin())
        held, added = cache.seqlen if cache.seqlens is None else int(cache.seqlens[b]), int(sequences.new.counts[b])
        check_fit(held, added, cache.capacity(k_cache))
        assert cache.starts is not None
        if cache.starts[b] < 0:
            raise ValueError(f"cache_starts must be at least 0, got {cache.starts[b]}")
        raise ValueError(f"cache_starts must be at most its sequence's length, {held + added}, got {cache.starts[b]}")
    if rotary is not None:
        _check_rotated(cache, sequences, rotary, q)
    if (table := cache.page_table) is None:
        return

    read, written = sequences.read(params, cache.chunk), Spans(sequences.held, sequences.lengths)
    used, (pages, page_size) = Spans(torch.minimum(read.begins, written.begins), read.ends), k_cache.shape[:2]
    if (wrong := used.uses(table, page_size) & ((table < 0) | (table >= pages))).any():
        raise ValueError(f"page_table must name pages from 0 to {pages - 1}, got {table[wrong][0]}")
    if appending:
        _check_collisions(table, page_size, written, used)


def _check_bounds(name: str, bounds: Tensor | None, owner: str, tokens: int) -> None:
    if bounds is not None and (bounds[0] < 0 or bounds[-1] > tokens or (bounds[1:] < bounds[:-1]).any()):
        raise ValueError(f"{name} must never fall, and lie between 0 and {owner}'s {tokens} tokens, got {bounds}")


def _check_rotated(cache: Cache, sequences: Sequences, rotary: Rotary, q: Tensor) -> None:
    first = sequences.held if rotary.seqlens is None else rotary.seqlens
    queries = sequences.queries.counts.clamp(max=1) if rotary.same_place else sequences.queries.counts
    count = torch.maximum(sequences.new.counts, queries)
    last = (first + count - 1)[count > 0]
    if cache.depths is not None:
        sequence, _, exists = sequences.queries.owners(cache.depths.numel())
        last = (first[sequence] + cache.depths.flatten())[exists]
    if (first[count > 0] < 0).any():
        raise ValueError(f"rotary_seqlens must be at least 0, got {first.min()}")
    if len(last):
        check_positions(len(rotary.cos), int(last.max()))


def _check_collisions(table: Tensor, page_size: int, written: Spans, used: Spans) -> None:
    """A slot that is written must serve no other token. `used` covers what is read and what is written."""

    def runs(spans: Spans) -> tuple[Tensor, Tensor]:
        """As slots of the whole cache, one run for each entry of the table that is in use."""
        begins, ends = spans.slots(table, page_size)
        first, kept = table.long() * page_size, (begins < ends) & (table >= 0)
        return (first + begins)[kept], (first + ends)[kept]

    (begins, ends), (all_begins, all_ends) = runs(written), (x.sort().values for x in runs(used))
    met = torch.searchsorted(all_begins, ends) - torch.searchsorted(all_ends, begins, right=True)
    if (met > 1).any():  # each run meets itself
        page = int(begins[met > 1][0]) // page_size
        sequences = (used.uses(table, page_size) & (table == page)).nonzero()[:, 0].tolist()
        raise ValueError(
            f"the appends collide: new tokens would overwrite others in page or row {page} of the cache, which the "
            f"sequences {sequences} use. Give each sequence its own pages or its own row to write to"
        )
