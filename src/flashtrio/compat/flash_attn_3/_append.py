"""Rotating and appending in eager PyTorch, for the cache calls that the core cannot take in one step."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch import is_eager
from ...api.cache_checks import check_memory, check_rows_differ, check_writable
from ...api.checks import check_device, check_dtype
from .._arguments import check_axes, check_between, check_indices
from .._cache import Cache
from .._rotation import check_tables, rotated
from .._tokens import Places, as_bytes, check_bounds, even_bounds, pages_of, places_of
from ._fp8 import E4M3
from ._sequences import Side

E4M3_MAX = torch.finfo(E4M3).max


class Additions(NamedTuple):
    """The new keys and values, and how they and the queries are rotated."""

    k: Tensor | None
    v: Tensor | None
    bounds: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    rotary_seqlens: Tensor | None


def lengths_of(cache: Cache, additions: Additions, table: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens that each sequence holds before the call, and after it."""
    held, k, bounds = cache.seqlens, additions.k, additions.bounds
    if not isinstance(held, Tensor):
        room = cache.capacity - (0 if k is None or bounds is not None else k.shape[1])
        if held > room:
            raise ValueError(f"cache_seqlens must be at most {room}, for all to fit the cache, got {held}")
        held = table.new_full((table.shape[0],), held)
    if k is None:
        check_between("cache_seqlens", held, cache.capacity, "the cache's capacity")
        return held, held

    added = k.shape[1] if bounds is None else bounds.diff()
    if bounds is not None:
        check_between("cu_seqlens_k_new", bounds, k.shape[0], "k's number of tokens")
        check_between("the lengths in cu_seqlens_k_new", bounds.diff(), k.shape[0], "k's number of tokens")
    check_between("cache_seqlens", held, cache.capacity - added, "the cache's capacity, less the new tokens")
    return held, held + added


def append(
    q: Tensor, queries: Side, cache: Cache, table: Tensor, held: Tensor, additions: Additions, same_place: bool
) -> Tensor:
    """Returns q, rotated. With `same_place` all queries turn as the first does. An e4m3 q is not rounded again."""
    k, v, bounds, cos, sin, interleaved, first = additions
    if k is None or v is None:
        return q
    if bounds is None:
        k, v, bounds = k.flatten(0, 1), v.flatten(0, 1), even_bounds(k)
    places = places_of(bounds, k.shape[0])
    if cos is not None and sin is not None:
        first, rows = held if first is None else first, queries.flat(q)
        own = places_of(queries.cu_seqlens(q), rows.shape[0])
        at_k = (places.position + places.spread(first)) * places.inside
        at_q = (own.position * (not same_place) + own.spread(first)) * own.inside
        wide_k, wide_q = rotated(k, cos, sin, at_k, interleaved), rotated(rows, cos, sin, at_q, interleaved).view_as(q)
        if k.dtype == E4M3:  # a rotation can lengthen a channel past the largest e4m3, which torch would make NaN
            q, k = wide_q, wide_k.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)
        else:
            q, k = wide_q.to(q.dtype), wide_k.to(k.dtype)
    if k.shape[0] and cache.capacity and cache.k.shape[0]:
        _write(cache, table, places._replace(position=places.position + places.spread(held)), k, v)
    return q


def _write(cache: Cache, table: Tensor, places: Places, k: Tensor, v: Tensor) -> None:
    """To leave out a token that has no slot would take a wait. It repeats the write of the first that has one.

    If none has, all write back what one slot holds.
    """
    page, slot, fits = pages_of(cache.k, table, places)
    source = torch.where(fits, torch.arange(k.shape[0], device=k.device), fits.int().argmax(0, keepdim=True))
    page, slot = page[source], slot[source]
    for held, new in ((as_bytes(cache.k), as_bytes(k)), (as_bytes(cache.v), as_bytes(v))):
        held[page, slot] = torch.where(fits.any(), new[source], held[page, slot])


def check_additions(q: Tensor, batch: int, cache: Cache, additions: Additions, left: int | None) -> None:
    """For caches that have passed their own checks."""
    k, v, bounds, cos, sin, _, rotary_seqlens = additions
    if (k is None) != (v is None) or (cos is None) != (sin is None):
        raise ValueError("k comes with v, and rotary_cos with rotary_sin: give both or neither")
    if k is not None and v is not None:
        if bounds is not None:
            check_bounds("cu_seqlens_k_new", bounds, q, batch)
        check_axes("k", k, *((batch, "seqlen_new") if bounds is None else ("tokens",)), *cache.k.shape[2:])
        check_axes("v", v, *k.shape[:-1], cache.v.shape[3])
        for name, x in (("k", k), ("v", v)):
            check_dtype(name, x.dtype, (q.dtype,))
            check_device(name, x, q)
        if k.numel() > 0:
            check_writable(cache.k, cache.v)
            if is_eager(cache.k, cache.v):
                check_memory(cache.k, cache.v)
            if bounds is None:
                check_rows_differ(cache.table, isinstance(cache.seqlens, Tensor), cache.starts, left)

    if cos is not None and sin is not None:
        if k is None:
            raise ValueError("rotary_cos and rotary_sin need new k and v")
        check_tables(("rotary_cos", "rotary_sin"), cos, sin, q)
    if rotary_seqlens is not None:
        check_indices("rotary_seqlens", rotary_seqlens, q, batch)
