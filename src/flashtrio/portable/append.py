"""Writing new tokens into a KV cache, with RoPE and quantisation, in PyTorch operations."""

import torch
from torch import Tensor

from ..params import E4M3, E4M3_MAX, Cache, Rotary, as_bytes, output_dtype
from .sequences import Runs, Sequences, located, sequences_of


def append(
    q: Tensor, k: Tensor, v: Tensor | None, k_cache: Tensor, v_cache: Tensor, cache: Cache, rotary: Rotary | None
) -> Tensor:
    """Writes k and v into the cache, and returns q. RoPE, if there is any, is applied to q and k."""
    sequences = sequences_of(cache, q, k_cache)
    is_quantised = k.dtype == E4M3
    if rotary is not None:
        q = _with_rope(q, sequences, sequences.queries, cache, rotary, not rotary.same_place).to(output_dtype(q.dtype))
        k = _with_rope(k, sequences, sequences.new, cache, rotary, True)
    if not cache.added:
        return q

    sequence, index, exists = sequences.new.owners(k.shape[0] * k.shape[1])
    pages, slots, found = located(cache, k_cache, sequence, sequences.held[sequence] + index)
    written = exists & found & sequences.valid[sequence]
    # Leaving tokens out would make the host wait. So a token that must not be written repeats one that is, or if there
    # is none, puts back what the slot holds.
    chosen = torch.where(written, torch.arange(len(written), device=q.device), written.int().argmax())
    at = pages[chosen], slots[chosen]
    for new, old, descale in ((k, k_cache, cache.k_descale), (v, v_cache, cache.v_descale)):
        if new is None:
            continue
        new = new.flatten(0, 1)
        if descale is not None and not is_quantised:
            new = new / descale[sequence][..., None]
        if old.dtype == E4M3 and new.dtype != E4M3:  # torch would turn what is too large into NaN.
            new = new.clamp(-E4M3_MAX, E4M3_MAX)
        as_bytes(old)[at] = torch.where(written.any(), as_bytes(new.to(old.dtype))[chosen], as_bytes(old)[at])
    return q


def _with_rope(x: Tensor, sequences: Sequences, runs: Runs, cache: Cache, rotary: Rotary, advances: bool) -> Tensor:
    """Returns x rotated, in float32 or wider."""
    sequence, index, _ = runs.owners(x.shape[0] * x.shape[1])
    offsets = index if cache.depths is None else cache.depths.flatten()
    positions = (sequences.held if rotary.seqlens is None else rotary.seqlens)[sequence] + offsets * advances
    nearest = positions.clamp(0, len(rotary.cos) - 1)
    rotated = x.to(torch.float64 if x.dtype == torch.float64 else torch.float32, memory_format=torch.contiguous_format)
    pairs = rotary.cos.shape[1]
    shape = *x.shape[:2], 1, pairs
    cos = rotary.cos[nearest].masked_fill((positions != nearest)[:, None], torch.nan).to(rotated.dtype).view(shape)
    sin = rotary.sin[nearest].to(rotated.dtype).view(shape)
    if rotary.interleaved:
        a, b = rotated[..., : 2 * pairs : 2], rotated[..., 1 : 2 * pairs : 2]
    else:
        a, b = rotated[..., :pairs], rotated[..., pairs : 2 * pairs]
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if rotary.interleaved else -2)
    return torch.cat([turned.flatten(-2), rotated[..., 2 * pairs :]], -1)
