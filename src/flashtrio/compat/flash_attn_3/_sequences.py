"""seqused and attention_chunk, as finer bounds for `attention_varlen`. No token is moved."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._arguments import check_axes, check_between, check_indices, integer
from .._tokens import check_bounds, even_bounds


class Side(NamedTuple):
    """How the queries, or the keys, form sequences."""

    batch: int
    longest: int
    bounds: Tensor | None = None  # None for (batch, seqlen, heads, head_dim)
    used: Tensor | None = None

    def packed(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1) if self.bounds is None else x

    def cu_seqlens(self, x: Tensor) -> Tensor:
        return even_bounds(x) if self.bounds is None else self.bounds


def side_of(
    name: str, x: Tensor, bounds: Tensor | None = None, longest: int | None = None, used: Tensor | None = None
) -> Side:
    if bounds is None:
        check_axes(name, x, "batch", "seqlen", "heads", "head_dim")
        batch, longest = x.shape[:2]
    else:
        check_axes(f"with cu_seqlens_{name}, {name}", x, "tokens", "heads", "head_dim")
        check_bounds(f"cu_seqlens_{name}", bounds, x)
        batch, longest = bounds.shape[0] - 1, min(integer(f"max_seqlen_{name}", longest), x.shape[0])
    if used is not None:
        check_indices(f"seqused_{name}", used, x, batch)
    return Side(batch, longest, bounds, used)


def pieces(q: Tensor, k: Tensor, queries: Side, keys: Side, chunk: int) -> tuple[Tensor, Tensor, int, int]:
    """cu_seqlens_q, cu_seqlens_k, max_seqlen_q and max_seqlen_k, for pieces that attend on their own.

    A sequence gives one piece for each chunk. A chunk's last query stands at its last key, so the causal rule and the
    window hold within it. What is left over, before or after, gives pieces of only queries or only keys.
    """
    cu_q, cu_k = queries.cu_seqlens(q), keys.cu_seqlens(k)
    if not chunk and queries.used is None and keys.used is None:
        return cu_q, cu_k, queries.longest, keys.longest
    (spans_q, used_q), (_, used_k) = _lengths("q", cu_q, queries), _lengths("k", cu_k, keys)
    zero = torch.zeros_like(used_k)
    if chunk:
        chunk = min(chunk, keys.longest + 1)
        edges = torch.arange((keys.longest + chunk - 1) // chunk + 1, device=k.device) * chunk
        ends_k = torch.minimum(edges, used_k).int()
        ends_q = (ends_k + used_q - used_k).clamp(min=0)
    else:
        ends_q, ends_k = used_q, used_k
    starts_q = cu_q[:-1, None] + torch.cat([zero, ends_q, spans_q], 1)
    starts_k = cu_k[:-1, None] + torch.cat([zero, ends_k, ends_k[:, -1:]], 1)
    cu_q, cu_k = torch.cat([starts_q.flatten(), cu_q[-1:]]), torch.cat([starts_k.flatten(), cu_k[-1:]])
    return cu_q, cu_k, _longest_piece(q, queries), _longest_piece(k, keys)


def _lengths(name: str, bounds: Tensor, side: Side) -> tuple[Tensor, Tensor]:
    """All tokens and the used ones, each (batch, 1)."""
    used = spans = bounds.diff()
    if side.used is not None:
        check_between(f"seqused_{name}", side.used, spans, "its sequence's length")
        used = torch.minimum(side.used.clamp(min=0), spans)
    check_between(f"the lengths of {name}", used, side.longest, f"max_seqlen_{name}")
    return spans[:, None], used[:, None]


def _longest_piece(x: Tensor, side: Side) -> int:
    """max_seqlen need not cover the unused tokens."""
    return side.longest if side.bounds is None or side.used is None else x.shape[0]
