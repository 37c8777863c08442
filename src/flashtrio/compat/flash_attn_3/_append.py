"""Rotating and appending in plain PyTorch, for the cache calls that the core cannot take in one step."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...api.problem import DTYPES, check_device, check_dtype
from .._arguments import check_axes, check_between, check_indices
from .._cache import Cache
from .._tokens import Places, as_bytes, check_bounds, even_bounds, pages_of, places_of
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


def append(
    q: Tensor, queries: Side, cache: Cache, table: Tensor, additions: Additions, same_place: bool
) -> tuple[Tensor, Tensor]:
    """Returns q, rotated, and the lengths afterwards. With `same_place` all queries turn as the first does."""
    _check(q, queries.batch, cache, additions)
    held, k, v, bounds = cache.seqlens, additions.k, additions.v, additions.bounds
    if not isinstance(held, Tensor):
        room = cache.capacity - (0 if k is None or bounds is not None else k.shape[1])
        if held > room:
            raise ValueError(f"cache_seqlens must be at most {room}, for all to fit the cache, got {held}")
        held = table.new_full((queries.batch,), held)
    if k is None or v is None:
        check_between("cache_seqlens", held, cache.capacity, "the cache's capacity")
        return q, held

    if bounds is None:
        k, v, bounds = k.flatten(0, 1), v.flatten(0, 1), even_bounds(k)
    added, places = bounds.diff(), places_of(bounds, k.shape[0])
    check_between("cu_seqlens_k_new", bounds, k.shape[0], "k's number of tokens")
    check_between("the lengths in cu_seqlens_k_new", added, k.shape[0], "k's number of tokens")
    check_between("cache_seqlens", held, cache.capacity - added, "the cache's capacity, less the new tokens")
    if additions.cos is not None:
        first = held if additions.rotary_seqlens is None else additions.rotary_seqlens
        rows = queries.packed(q)
        own = places_of(queries.cu_seqlens(q), rows.shape[0])
        k = _rotated(k, places, first, additions)
        q = _rotated(rows, own._replace(position=own.position * 0) if same_place else own, first, additions).view_as(q)
    if k.shape[0] and cache.capacity and cache.k.shape[0]:
        _write(cache, table, places._replace(position=places.position + places.spread(held)), k, v)
    return q, held + added


def _write(cache: Cache, table: Tensor, places: Places, k: Tensor, v: Tensor) -> None:
    """To leave out a token that has no slot would take a wait. It repeats the write of the first that has one.

    If none has, all write back what one slot holds.
    """
    page, slot, fits = pages_of(cache.k, table, places)
    source = torch.where(fits, torch.arange(k.shape[0], device=k.device), fits.int().argmax(0, keepdim=True))
    page, slot = page[source], slot[source]
    for held, new in ((as_bytes(cache.k), as_bytes(k)), (as_bytes(cache.v), as_bytes(v))):
        held[page, slot] = torch.where(fits.any(), new[source], held[page, slot])


def _rotated(x: Tensor, places: Places, first: Tensor, additions: Additions) -> Tensor:
    """Packed `x`. A token whose angles are missing becomes NaN."""
    assert additions.cos is not None and additions.sin is not None
    (count, pairs), wide = additions.cos.shape, x if x.dtype == torch.float64 else x.float()
    at = (places.position + places.spread(first)) * places.inside
    check_between("a token's place in rotary_cos", at, count - 1, f"the last, {count - 1}")
    nearest = at.clamp(0, count - 1)
    cos = additions.cos[nearest, None].to(wide.dtype).masked_fill((at != nearest)[:, None, None], torch.nan)
    sin = additions.sin[nearest, None].to(wide.dtype)
    axis = -1 if additions.interleaved else -2
    a, b = wide[..., : 2 * pairs].unflatten(-1, (pairs, 2) if additions.interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    return torch.cat([turned, wide[..., 2 * pairs :]], -1).to(x.dtype)


def _check(q: Tensor, batch: int, cache: Cache, additions: Additions) -> None:
    k, v, bounds, cos, sin, _, rotary_seqlens = additions
    check_axes("k_cache", cache.k, "rows", "tokens", "kv_heads", q.shape[-1])
    tensors = [("k_cache", cache.k), ("v_cache", cache.v)]
    if (k is None) != (v is None) or (cos is None) != (sin is None):
        raise ValueError("k comes with v, and rotary_cos with rotary_sin: give both or neither")
    if k is not None and v is not None:
        if bounds is not None:
            check_bounds("cu_seqlens_k_new", bounds, q, batch)
        check_axes("k", k, *((batch, "seqlen_new") if bounds is None else ("tokens",)), *cache.k.shape[2:])
        check_axes("v", v, *k.shape[:-1], cache.v.shape[3])
        tensors += [("k", k), ("v", v)]
    for name, x in tensors:
        check_dtype(name, x.dtype, (q.dtype,))
        check_device(name, x, q)

    if cos is not None and sin is not None:
        if k is None:
            raise ValueError("rotary_cos and rotary_sin need new k and v")
        check_axes("rotary_cos", cos, "places", "pairs")
        check_axes("rotary_sin", sin, *cos.shape)
        if cos.shape[0] == 0 or 2 * cos.shape[1] > q.shape[-1]:
            raise ValueError(
                f"rotary_cos must have a place, and at most {q.shape[-1] // 2} pairs, got {tuple(cos.shape)}"
            )
        for name, x in (("rotary_cos", cos), ("rotary_sin", sin)):
            check_dtype(name, x.dtype, DTYPES)
            check_device(name, x, q)
    if rotary_seqlens is not None:
        if cos is None:
            raise ValueError("rotary_seqlens needs rotary_cos and rotary_sin")
        check_indices("rotary_seqlens", rotary_seqlens, q, batch)
