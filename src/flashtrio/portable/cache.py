"""The KV cache in PyTorch operations: scatter the new tokens into it, and gather its sequences into a padded batch."""

import torch
from torch import Tensor

from ..params import Cache, Rotary


def append(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, cache: Cache, rotary: Rotary | None
) -> Tensor:
    """Writes k and v into the cache, and returns q. RoPE, if there is any, is applied to q and k."""
    lengths, valid = _cached_lengths(cache, q, k_cache)
    tokens = lengths + torch.arange(cache.added, device=q.device)
    if rotary is not None:
        positions = lengths if rotary.same_place else lengths + torch.arange(q.shape[1], device=q.device)
        last = cache.capacity(k_cache) - 1
        q = _with_rope(q, rotary, positions.clamp(max=last))
        k = _with_rope(k, rotary, tokens.clamp(max=last))
    if cache.added:
        pages, slots = _located(cache, k_cache, tokens)
        written = (valid & (pages >= 0) & (pages < len(k_cache))).flatten()
        # Leaving tokens out would make the host wait. So a token that must not be written repeats one that is, or if
        # there is none, puts back what the slot holds.
        chosen = torch.where(written, torch.arange(len(written), device=q.device), written.int().argmax())
        at = pages.flatten()[chosen].clamp_(0, len(k_cache) - 1), slots.flatten()[chosen]
        for new, old in ((k, k_cache), (v, v_cache)):
            old[at] = torch.where(written.any(), new.flatten(0, 1)[chosen], old[at])
    return q


def gathered(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, cache: Cache, left: int | None, deterministic: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """K and V padded on the left, so that all sequences end together, then their mask and the invalid sequences."""
    lengths, valid = _cached_lengths(cache, q, k_cache)
    lengths = lengths + cache.added
    size = cache.capacity(k_cache)
    if cache.seqlens is None:
        size = cache.seqlen + cache.added
    elif q.is_cpu and not deterministic:  # The amount of padding changes the bits.
        size = int(lengths.max())
    size = size if left is None else min(size, left + q.shape[1])
    tokens = lengths - size + torch.arange(size, device=q.device)
    real = tokens >= (0 if cache.starts is None else cache.starts.clamp(min=0)[:, None])
    pages, slots = _located(cache, k_cache, tokens)
    known = pages.clamp(0, len(k_cache) - 1)
    k, v = (x[known, slots].masked_fill_(~real[..., None, None], 0) for x in (k_cache, v_cache))
    invalid = ~valid | (real & (pages != known)).any(1, keepdim=True)
    return k, v, real[:, None, None], invalid[..., None]


def _cached_lengths(cache: Cache, q: Tensor, k_cache: Tensor) -> tuple[Tensor, Tensor]:
    """Each sequence's length before the call, and whether the sequence is valid. Both are (batch, 1).

    A sequence is valid if it fits the cache and starts within its tokens. An invalid one gets the length 0.
    """
    lengths = q.new_full((len(q),), cache.seqlen, dtype=torch.int32) if cache.seqlens is None else cache.seqlens
    valid = (lengths >= 0) & (lengths <= cache.capacity(k_cache) - cache.added)
    if cache.starts is not None:
        valid &= (cache.starts >= 0) & (cache.starts - cache.added <= lengths)
    return (lengths.long() * valid)[:, None], valid[:, None]


def _located(cache: Cache, k_cache: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's page, and its slot in that page."""
    tokens = tokens.clamp(0, cache.capacity(k_cache) - 1)
    size = k_cache.shape[1]
    if cache.page_table is None:
        return torch.arange(len(tokens), device=tokens.device)[:, None].expand_as(tokens), tokens
    return cache.page_table.gather(1, tokens // size).long(), tokens % size


def _with_rope(x: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    pairs = rotary.cos.shape[1]
    cos, sin = (angles[positions][:, :, None].to(wide) for angles in rotary[:2])
    first, second = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    if not rotary.interleaved:
        first, second = slice(pairs), slice(pairs, 2 * pairs)
    a = x[..., first].to(wide)
    b = x[..., second].to(wide)
    rotated = x.clone(memory_format=torch.contiguous_format)
    rotated[..., first], rotated[..., second] = a * cos - b * sin, b * cos + a * sin
    return rotated
