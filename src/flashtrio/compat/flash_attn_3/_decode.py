"""FA3's cache call, in the arguments of `attention_with_kvcache`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...api.attention import attention_with_kvcache
from ...params import E4M3
from .._cache import Cache
from .._gradients import refusing_backward, without_gradients
from .._tokens import check_bounds, even_bounds
from ._attend import Settings
from ._sequences import Side


class Additions(NamedTuple):
    """The new keys and values, and how they and the queries are rotated."""

    k: Tensor | None
    v: Tensor | None
    bounds: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    rotary_seqlens: Tensor | None


def decode(q: Tensor, queries: Side, cache: Cache, additions: Additions, settings: Settings) -> tuple[Tensor, Tensor]:
    """FA3 ignores what a call has no use for, and servers rely on that: descales of 16-bit tensors, for one."""
    k, v, bounds, cos, sin, interleaved, rotary_seqlens = additions
    q_descale, k_descale, v_descale = settings.descales if cache.k.dtype == E4M3 else (None, None, None)
    named: dict[str, Any] = {
        "q": q, "k": k, "v": v, "qv": settings.qv, "cache_seqlens": cache.seqlens, "page_table": cache.table,
        "cache_starts": cache.starts, "cu_seqlens_q": queries.bounds, "cu_seqlens_new": None if k is None else bounds,
        "q_descale": q_descale if q.dtype == E4M3 else None, "k_descale": k_descale, "v_descale": v_descale,
        "rotary_seqlens": None if cos is None else rotary_seqlens,
    }  # fmt: skip
    if isinstance(k, Tensor) and (k.ndim == 3) != (bounds is not None):
        raise ValueError(
            "k must have shape (batch, seqlen_new, kv_heads, head_dim), or with cu_seqlens_k_new (tokens, kv_heads, "
            f"head_dim), got {tuple(k.shape)} {'without' if bounds is None else 'with'} cu_seqlens_k_new"
        )
    with without_gradients():
        out, lse = attention_with_kvcache(
            k_cache=cache.k, v_cache=cache.v, rotary_cos=_widened(cos), rotary_sin=_widened(sin),
            rotary_interleaved=interleaved, chunk=settings.chunk or None, return_lse=True, **settings.options(),
            **(named if queries.used is None else _with_unused_queries_apart(named, queries)),
        )  # fmt: skip
    if queries.used is not None and queries.bounds is None:
        out, lse = out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()
    return refusing_backward(out, lse, q, cache.k, cache.v, k, v, cos, sin, settings.qv, *settings.descales)


def _widened(table: Tensor | None) -> Tensor | None:
    return table.half() if isinstance(table, Tensor) and table.dtype == E4M3 else table


def _with_unused_queries_apart(named: dict[str, Any], queries: Side) -> dict[str, Any]:
    """For seqused_q. Each sequence is followed by an empty one, which takes its unused queries and gives them zeros."""
    q, k = named["q"], named["k"]

    def paired(own: Tensor, following: Tensor) -> Tensor:
        return torch.stack([own, following], 1).flatten(0, 1)

    def bounds_with(bounds: Tensor, middles: Tensor) -> Tensor:
        return torch.cat([paired(bounds[:-1], middles), bounds[-1:]])

    bounds, held = queries.cu_seqlens(q), named["cache_seqlens"]
    rows = torch.arange(queries.batch, dtype=torch.int32, device=q.device)
    own = {name: named[name] for name in ("cache_starts", "rotary_seqlens", "q_descale", "k_descale", "v_descale")}
    own["cache_seqlens"] = held if isinstance(held, Tensor) else torch.full_like(rows, held)
    own["page_table"] = rows[:, None] if named["page_table"] is None else named["page_table"]
    changes = {name: paired(x, torch.zeros_like(x)) for name, x in own.items() if x is not None}
    changes |= {name: queries.flat(named[name]) for name in ("q", "qv") if named[name] is not None}
    changes["cu_seqlens_q"] = bounds_with(bounds, bounds[:-1] + queries.lengths(q))
    if k is not None:
        new = even_bounds(k) if named["cu_seqlens_new"] is None else named["cu_seqlens_new"]
        check_bounds("cu_seqlens_k_new", new, q, queries.batch)
        changes |= {name: named[name].flatten(0, -3) for name in "kv" if named[name] is not None}
        changes["cu_seqlens_new"] = bounds_with(new, new[1:])
    return named | changes
