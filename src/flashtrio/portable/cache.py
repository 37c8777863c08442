"""A KV cache in plain PyTorch: scatter the new tokens into it, and gather its sequences into a padded batch."""

import torch
from torch import Tensor

from ..params import Cache, Rotary


def append(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, cache: Cache, rotary: Rotary | None
) -> Tensor:
    """Returns q, turned."""
    lengths, fits = _held(cache, q, k_cache)
    tokens = lengths + torch.arange(cache.added, device=q.device)
    if rotary is not None:
        places = lengths if rotary.same_place else lengths + torch.arange(q.shape[1], device=q.device)
        last = cache.capacity(k_cache) - 1
        q, k = _turned(q, rotary, places.clamp(max=last)), _turned(k, rotary, tokens.clamp(max=last))
    if cache.added:
        pages, slots = _located(cache, k_cache, tokens)
        written = (fits & (pages >= 0) & (pages < len(k_cache))).flatten()
        # Leaving tokens out would make the host wait. So they repeat one that is written, or put back what is there.
        chosen = torch.where(written, torch.arange(len(written), device=q.device), written.int().argmax())
        at = pages.flatten()[chosen].clamp_(0, len(k_cache) - 1), slots.flatten()[chosen]
        for new, old in ((k, k_cache), (v, v_cache)):
            old[at] = torch.where(written.any(), new.flatten(0, 1)[chosen], old[at])
    return q


def gathered(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, cache: Cache, left: int | None, deterministic: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """K and V padded on the left, so that all sequences end together. Also their mask, and which are to give NaN."""
    lengths, fits = _held(cache, q, k_cache)
    lengths, size = lengths + cache.added, cache.capacity(k_cache)
    if cache.seqlens is None:
        size = cache.seqlen + cache.added
    elif q.is_cpu and not deterministic:  # the padding changes the bits
        size = int(lengths.max())
    size = size if left is None else min(size, left + q.shape[1])
    tokens = lengths - size + torch.arange(size, device=q.device)
    real = tokens >= (0 if cache.starts is None else cache.starts.clamp(min=0)[:, None])
    pages, slots = _located(cache, k_cache, tokens)
    known = pages.clamp(0, len(k_cache) - 1)
    k, v = (x[known, slots].masked_fill_(~real[..., None, None], 0) for x in (k_cache, v_cache))
    spoiled = ~fits | (real & (pages != known)).any(1, keepdim=True)
    return k, v, real[:, None, None], spoiled[..., None]


def _held(cache: Cache, q: Tensor, k_cache: Tensor) -> tuple[Tensor, Tensor]:
    """(batch, 1): the tokens held before the call, or 0 if the sequence does not fit or starts outside its tokens.

    Also whether it is free of both faults.
    """
    lengths = q.new_full((len(q),), cache.seqlen, dtype=torch.int32) if cache.seqlens is None else cache.seqlens
    fits = (lengths >= 0) & (lengths <= cache.capacity(k_cache) - cache.added)
    if cache.starts is not None:
        fits &= (cache.starts >= 0) & (cache.starts - cache.added <= lengths)
    return (lengths.long() * fits)[:, None], fits[:, None]


def _located(cache: Cache, k_cache: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's page, and its place there."""
    tokens, size = tokens.clamp(0, cache.capacity(k_cache) - 1), k_cache.shape[1]
    if cache.page_table is None:
        return torch.arange(len(tokens), device=tokens.device)[:, None].expand_as(tokens), tokens
    return cache.page_table.gather(1, tokens // size).long(), tokens % size


def _turned(x: Tensor, rotary: Rotary, places: Tensor) -> Tensor:
    wide, pairs = torch.promote_types(x.dtype, torch.float32), rotary.cos.shape[1]
    cos, sin = (angles[places][:, :, None].to(wide) for angles in rotary[:2])
    first, second = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    if not rotary.interleaved:
        first, second = slice(pairs), slice(pairs, 2 * pairs)
    a, b, turned = x[..., first].to(wide), x[..., second].to(wide), x.clone(memory_format=torch.contiguous_format)
    turned[..., first], turned[..., second] = a * cos - b * sin, b * cos + a * sin
    return turned
