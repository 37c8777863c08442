"""Varlen copies of the keys and values that lie in pages, or that have padding between them, for training."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..params import Spans, as_bytes
from ._arguments import check_between, readable
from ._tokens import bounds_of, pages_of, picked, places_of


class Copy(NamedTuple):
    k: Tensor  # (room, kv_heads, head_dim)
    v: Tensor
    bounds: Tensor
    wrong: Tensor  # (batch,): the sequences that could not be copied, and must get NaN


def first_seen(keys: Tensor, queries: Tensor, left: int | None) -> Tensor:
    """From each sequence's numbers of keys and queries: how many keys lie behind every query's window."""
    first = torch.zeros_like(keys) if left is None else (keys.long() - queries - left).clamp(min=0)
    return torch.where(queries > 0, first, keys).to(keys.dtype)


def check_pages(k: Tensor, table: Tensor, spans: Spans) -> None:
    if readable(table):
        last = k.shape[0] - 1
        check_between("the pages in use", table[spans.uses(table, k.shape[1])], last, f"the cache's last, {last}")


def out_of_pages(k: Tensor, v: Tensor, table: Tensor, starts: Tensor, seen: Spans, room: int) -> Copy:
    """Each sequence's tokens from `starts` to `seen.ends`, in tensors of `room` tokens.

    Those before `seen.begins` become zeros, whatever their pages hold: a weight of zero would not hide a NaN.
    """
    pages, capacity = k.shape[0], k.shape[1] * table.shape[1]
    wrong = (starts < 0) | (starts > seen.ends) | (seen.ends > capacity)
    wrong = wrong | (seen.uses(table, k.shape[1]) & ((table < 0) | (table >= pages))).any(1)
    bounds = bounds_of((seen.ends - starts).masked_fill(wrong, 0))
    room = int(bounds[-1]) if readable(bounds) else room
    if pages * capacity == 0:
        return Copy(k[:0].flatten(0, 1), v[:0].flatten(0, 1), torch.zeros_like(bounds), wrong)

    wrong, bounds = wrong | (bounds[1:] > room), bounds.clamp(max=room)
    places = places_of(bounds, room)
    places = places._replace(position=places.position + places.spread(starts))
    page, slot, found = pages_of(k, table, places)
    hidden = ~(found & (places.position >= places.spread(seen.begins)))[:, None, None]
    return Copy(_zeroed(picked(k, page, slot), hidden), _zeroed(picked(v, page, slot), hidden), bounds, wrong)


def without_padding(k: Tensor, v: Tensor, bounds: Tensor, starts: Tensor, ends: Tensor) -> Copy:
    """Of each varlen sequence, the tokens from `starts` to `ends`."""
    check_between("seqused_k", ends, bounds.diff(), "its sequence's length")
    check_between("leftpad_k", starts, ends, "its sequence's length")
    wrong = (starts < 0) | (starts > ends) | (ends > bounds.diff())
    kept = bounds_of((ends - starts).masked_fill(wrong, 0))
    places = places_of(kept, k.shape[0])
    tokens = (places.position + places.spread(bounds[:-1] + starts)).clamp(0, k.shape[0] - 1)
    return Copy(picked(k, tokens), picked(v, tokens), kept, wrong)


def spoiled(out: Tensor, lse: Tensor, wrong: Tensor) -> tuple[Tensor, Tensor]:
    """NaN for the queries of a call that the host could not refuse without waiting."""
    return out.masked_fill(wrong[..., None, None], torch.nan), lse.masked_fill(wrong[..., None, :], torch.nan)


def _zeroed(x: Tensor, where: Tensor) -> Tensor:
    if x.dtype == torch.float8_e4m3fn:
        return as_bytes(x).masked_fill_(where, 0).view(x.dtype)
    return x.masked_fill_(where, 0)
