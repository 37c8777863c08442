"""seqused and attention_chunk, as finer bounds for `attention_varlen`. No token is moved."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...api.checks import MAX_SEQLEN
from .._arguments import check_axes, check_between, check_indices, max_seqlen
from .._copies import spoiled
from .._tokens import bounds_of, check_bounds, even_bounds, longest_of, places_of


class Side(NamedTuple):
    """How the queries, or the keys, form sequences."""

    batch: int
    longest: int
    bounds: Tensor | None = None  # None for (batch, seqlen, heads, head_dim)
    used: Tensor | None = None

    @property
    def dense(self) -> bool:
        return self.bounds is None and self.used is None

    def flat(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1) if self.bounds is None else x

    def cu_seqlens(self, x: Tensor) -> Tensor:
        return even_bounds(x) if self.bounds is None else self.bounds

    def lengths(self, x: Tensor) -> Tensor:
        """The tokens in use, (batch,)."""
        spans = self.cu_seqlens(x).diff()
        return spans if self.used is None else torch.minimum(self.used.clamp(min=0), spans)

    def marked(self, out: Tensor, lse: Tensor, wrong: Tensor) -> tuple[Tensor, Tensor]:
        """The results for these queries, with NaN for the sequences that are `wrong`."""
        by_query = wrong[:, None] if self.bounds is None else places_of(self.bounds, out.shape[0]).spread(wrong)
        return spoiled(out, lse, by_query)


def side_of(
    name: str, x: Tensor, bounds: Tensor | None = None, longest: int | None = None, used: Tensor | None = None
) -> Side:
    if bounds is None:
        check_axes(name, x, "batch", "seqlen", "heads", "head_dim")
        batch, longest = x.shape[:2]
    else:
        check_axes(f"with cu_seqlens_{name}, {name}", x, "tokens", "heads", "head_dim")
        check_bounds(f"cu_seqlens_{name}", bounds, x)
        batch, longest = bounds.shape[0] - 1, min(max_seqlen(f"max_seqlen_{name}", longest), x.shape[0])
    if used is not None:
        check_indices(f"seqused_{name}", used, x, batch)
        check_between(f"seqused_{name}", used, longest if bounds is None else bounds.diff(), "its sequence's length")
    return Side(batch, longest, bounds, used)


def pieces(q: Tensor, k: Tensor, queries: Side, keys: Side, chunk: int) -> tuple[Tensor, Tensor, int, int]:
    """cu_seqlens_q, cu_seqlens_k, max_seqlen_q and max_seqlen_k, for pieces that attend on their own.

    A sequence gives one piece for each chunk. A chunk's last query stands at its last key, so the causal rule and the
    window hold within it. What is left over, before or after, gives pieces of only queries or only keys.
    """
    if keys.batch != queries.batch:
        raise ValueError(f"k must have q's {queries.batch} sequences, got {keys.batch}")
    cu_q, cu_k = queries.cu_seqlens(q), keys.cu_seqlens(k)
    longest_q, longest_k = _longest_piece(q, queries, chunk), _longest_piece(k, keys, chunk)
    if (not chunk and queries.used is None and keys.used is None) or not keys.batch:
        return cu_q, cu_k, longest_q, longest_k

    # A sequence has a piece before its chunks and two after them. The number of keys limits how many chunks there are
    # in all, so the caller's max_seqlen is not needed.
    used_q, used_k = queries.lengths(q).long(), keys.lengths(k).long()
    chunks = (used_k.clamp(min=0) + chunk - 1) // chunk if chunk else torch.ones_like(used_k)
    places = places_of(bounds_of(chunks + 3), (keys.flat(k).shape[0] // chunk if chunk else 0) + 4 * keys.batch + 1)
    before, last = places.position - 1, places.spread(chunks)  # the chunks before a piece, and in its sequence
    used_q, used_k = places.spread(used_q), places.spread(used_k)

    starts_k = torch.minimum(before.clamp(min=0) * (chunk or MAX_SEQLEN), used_k)
    # Queries that stand before the first key are in no chunk. Without chunks they still belong to their sequence.
    starts_q = (starts_k + used_q - used_k).clamp(min=0).masked_fill(before < (0 if chunk else 1), 0)
    starts_q = torch.where(before > last, places.spread(cu_q.diff()), starts_q)
    return (cu_q[places.sequence] + starts_q).int(), (cu_k[places.sequence] + starts_k).int(), longest_q, longest_k


def _longest_piece(x: Tensor, side: Side, chunk: int) -> int:
    """The CPU checks every piece against this. Other devices use it only for those with both queries and keys."""
    if side.bounds is None:
        return side.longest
    if chunk:
        return longest_of(x, chunk)
    return longest_of(x, side.longest) if side.used is None else x.shape[0]
