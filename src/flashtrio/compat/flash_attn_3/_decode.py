"""The paths from FA3's cache call to the core."""

import torch
from torch import Tensor

from ...api.attention import attention_with_kvcache
from ...api.cache_checks import check_collisions
from ...api.checks import DTYPES, check_inputs, checked_params
from ...params import Spans
from .._arguments import check_between, readable
from .._cache import Cache
from .._copies import check_pages, first_seen, out_of_pages, spoiled
from .._gradients import refusing_backward
from .._tokens import places_of
from ._append import Additions, append, check_additions, lengths_of
from ._attend import Settings, attend_widened, check_extras
from ._fp8 import E4M3
from ._sequences import Side


def decode(q: Tensor, queries: Side, cache: Cache, additions: Additions, settings: Settings) -> tuple[Tensor, Tensor]:
    check_extras(q, cache.k, cache.v, queries.batch, settings)
    if additions.cos is None:
        additions = additions._replace(rotary_seqlens=None)
    with torch.no_grad():
        if _in_place(q, queries, settings) and queries.bounds is None and _core_appends(additions, cache):
            out, lse = attention_with_kvcache(
                q, cache.k, cache.v, cache.seqlens, k=additions.k, v=additions.v, page_table=cache.table,
                cache_starts=cache.starts, rotary_cos=additions.cos, rotary_sin=additions.sin,
                rotary_interleaved=additions.interleaved, return_lse=True, **settings.options(),
            )  # fmt: skip
        else:
            out, lse = _in_steps(q, queries, cache, additions, settings)
    inputs = q, cache.k, cache.v, additions.k, additions.v, additions.cos, additions.sin, settings.qv
    return refusing_backward(out, lse, *inputs, *settings.descales)


def _in_place(q: Tensor, queries: Side, settings: Settings) -> bool:
    """Whether the core can read the cache where it is."""
    return settings.qv is None and not settings.chunk and q.dtype != E4M3 and queries.used is None


def _core_appends(additions: Additions, cache: Cache) -> bool:
    cos = additions.cos
    if isinstance(cos, Tensor) and cos.ndim == 2 and (cos.dtype == E4M3 or cos.shape[0] < cache.capacity):
        return False
    return additions.rotary_seqlens is None and (additions.bounds is None or additions.k is None)


def _in_steps(
    q: Tensor, queries: Side, cache: Cache, additions: Additions, settings: Settings
) -> tuple[Tensor, Tensor]:
    """Check everything, then append, then attend."""
    batched = q if queries.bounds is None else q[None]
    check_inputs(batched, cache.k, cache.v, (*DTYPES, E4M3), paged=True, names=("k_cache", "v_cache"))
    checked_params(batched, cache.k, **settings.options())
    check_additions(q, queries.batch, cache, additions, settings.left)
    in_place = _in_place(q, queries, settings) and queries.batch > 0 and queries.longest > 0
    counts = queries.lengths(q)
    if queries.bounds is not None:
        check_between("cu_seqlens_q", queries.bounds, q.shape[0], "q's number of tokens")
        most, meaning = (queries.longest, "max_seqlen_q") if in_place else (q.shape[0], "q's number of tokens")
        check_between("the lengths in cu_seqlens_q", queries.bounds.diff(), most, meaning)

    table = cache.table
    if table is None:
        table = torch.arange(queries.batch, dtype=torch.int32, device=q.device)[:, None]
    held, ends = lengths_of(cache, additions, table)
    starts = torch.zeros_like(ends) if cache.starts is None else cache.starts
    check_between("cache_leftpad", starts, ends, "its sequence's length")
    seen = Spans(starts + first_seen(ends - starts, counts, settings.left, settings.chunk), ends)
    used = Spans(torch.minimum(seen.begins, held), ends)
    check_pages(cache.k, table, used)
    if readable(table):
        check_collisions(table, cache.k.shape[1], Spans(held, ends), used)

    same_place = not settings.causal and settings.window is None and not settings.chunk
    q = append(q, queries, cache, table, held, additions, same_place)
    if not in_place:
        copy = out_of_pages(cache.k, cache.v, table, starts, seen, queries.batch * cache.capacity)
        keys = Side(queries.batch, cache.capacity, copy.bounds)
        out, lse = attend_widened(q, copy.k, copy.v, queries, keys, settings)
        return queries.marked(out, lse, copy.wrong | (held < 0))

    # The queries that pad a row have windows of their own, which must not reach the keys behind the real ones'.
    first = cache.starts if settings.left is None else torch.where((starts < 0) | (starts > ends), starts, seen.begins)
    out, lse = attention_with_kvcache(
        q if queries.bounds is None else _padded(q, queries.bounds, queries.longest), cache.k, cache.v,
        torch.where(held < 0, held, ends), page_table=cache.table, cache_starts=first, return_lse=True,
        **settings.options(),
    )  # fmt: skip
    return (out, lse) if queries.bounds is None else _unpadded(out, lse, queries.bounds, q.shape[0])


def _padded(q: Tensor, bounds: Tensor, longest: int) -> Tensor:
    """Each sequence ends a row of `longest`, so its queries stand where they did. What precedes it is thrown away."""
    return q[(bounds[1:, None] + torch.arange(-longest, 0, device=q.device)).clamp(0, q.shape[0] - 1)]


def _unpadded(out: Tensor, lse: Tensor, bounds: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    (batch, longest), places = out.shape[:2], places_of(bounds, tokens)
    column = places.position + longest - places.spread(bounds.diff())
    at = places.sequence.clamp(max=batch - 1), column.clamp(0, longest - 1)
    out, lse = spoiled(out[at], lse.mT[at].mT, column < 0)
    outside = ~places.inside
    return out.masked_fill(outside[:, None, None], 0), lse.masked_fill(outside, -torch.inf).contiguous()
