"""The roads from FA3's cache call to the core."""

import torch
from torch import Tensor

from ...api.kvcache import attention_with_kvcache
from .._arguments import check_between
from .._cache import Cache
from .._tokens import bounds_of, gathered, places_of
from ._append import Additions, append
from ._attend import Settings, attend, check_extras
from ._fp8 import E4M3
from ._sequences import Side


def decode(q: Tensor, queries: Side, cache: Cache, additions: Additions, settings: Settings) -> tuple[Tensor, Tensor]:
    check_extras(q, cache.k, cache.v, queries.batch, settings)
    in_place = settings.qv is None and not settings.chunk and q.dtype != E4M3
    packed = queries.bounds is not None or (additions.bounds is not None and additions.k is not None)
    if in_place and not packed and additions.rotary_seqlens is None:
        return attention_with_kvcache(
            q, cache.k, cache.v, cache.seqlens, k=additions.k, v=additions.v, page_table=cache.table,
            cache_starts=cache.starts, rotary_cos=additions.cos, rotary_sin=additions.sin,
            rotary_interleaved=additions.interleaved, return_lse=True, **settings.options(),
        )  # fmt: skip

    table = cache.table
    if table is None:
        table = torch.arange(queries.batch, dtype=torch.int32, device=q.device)[:, None]
    same_place = not settings.causal and settings.window is None and not settings.chunk
    q, lengths = append(q, queries, cache, table, additions, same_place)
    if not in_place or not queries.batch or not queries.longest:
        return _on_a_copy(q, queries, cache, table, lengths, settings)
    out, lse = attention_with_kvcache(
        q if queries.bounds is None else _padded(q, queries.bounds, queries.longest), cache.k, cache.v, lengths,
        page_table=cache.table, cache_starts=cache.starts, return_lse=True, **settings.options(),
    )  # fmt: skip
    return (out, lse) if queries.bounds is None else _unpadded(out, lse, queries.bounds, q.shape[0])


def _padded(q: Tensor, bounds: Tensor, longest: int) -> Tensor:
    """Each sequence ends a row of `longest`, so its queries stand where they did. What precedes it is thrown away."""
    check_between("cu_seqlens_q", bounds, q.shape[0], "q's number of tokens")
    check_between("the lengths in cu_seqlens_q", bounds.diff(), longest, "max_seqlen_q")
    return q[(bounds[1:, None] + torch.arange(-longest, 0, device=q.device)).clamp(0, q.shape[0] - 1)]


def _unpadded(out: Tensor, lse: Tensor, bounds: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    (batch, longest), places = out.shape[:2], places_of(bounds, tokens)
    column = places.position + longest - places.spread(bounds.diff())
    at = places.sequence.clamp(max=batch - 1), column.clamp(0, longest - 1)
    out, lse = _spoiled(out[at], lse.mT[at].mT, column < 0)
    outside = ~places.inside
    return out.masked_fill(outside[:, None, None], 0), lse.masked_fill(outside, -torch.inf).contiguous()


def _on_a_copy(
    q: Tensor, queries: Side, cache: Cache, table: Tensor, lengths: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    """Gather each sequence's keys and values, into room for a full cache, and attend as without one."""
    starts = torch.zeros_like(lengths) if cache.starts is None else cache.starts
    check_between("cache_leftpad", starts, cache.capacity, "the cache's capacity")
    bounds = bounds_of((lengths - starts).clamp(0, cache.capacity))
    places = places_of(bounds, queries.batch * cache.capacity)
    k, v = gathered(cache.k, cache.v, table, places._replace(position=places.position + places.spread(starts)))
    out, lse = attend(q, k, v, queries, Side(queries.batch, cache.capacity, bounds), settings)

    (pages, size), columns = cache.k.shape[:2], torch.arange(table.shape[1], device=q.device)
    in_use = (columns * size < lengths[:, None]) & ((columns + 1) * size > starts[:, None])
    wrong = (starts < 0) | (lengths < 0) | (lengths > cache.capacity)
    wrong = wrong | (in_use & ((table < 0) | (table >= pages))).any(1)
    if queries.bounds is None:
        return _spoiled(out, lse, wrong[:, None])
    return _spoiled(out, lse, places_of(queries.bounds, q.shape[0]).spread(wrong))


def _spoiled(out: Tensor, lse: Tensor, wrong: Tensor) -> tuple[Tensor, Tensor]:
    """NaN for the queries of a call that the host could not refuse without waiting."""
    return out.masked_fill(wrong[..., None, None], torch.nan), lse.masked_fill(wrong[..., None, :], torch.nan)
