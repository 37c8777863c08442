"""What `attention_with_kvcache` asks of its arguments, beyond what `attention` does."""

from numbers import Integral

import torch
from torch import Tensor

from ..params import Cache, Spans
from .checks import MAX_SEQLEN, as_length, check_device, check_floats, check_inputs, check_tensor, refuse_tangent
from .overlap import overlap, overlaps_itself

SHARED_MEMORY = "k_cache and v_cache share memory, so the new values would overwrite the new keys"


def checked_cache(
    q: Tensor, k: Tensor | None, v: Tensor | None, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Tensor | int,
    cache_starts: Tensor | None, page_table: Tensor | None,
) -> Cache:  # fmt: skip
    check_caches(q, k_cache, v_cache, page_table)
    check_added(q, k, v, k_cache, v_cache)
    seqlens, seqlen = (cache_seqlens, 0) if isinstance(cache_seqlens, Tensor) else (None, cache_seqlens)
    cache = Cache(seqlens, cache_starts, page_table, seqlen, added=0 if k is None else k.shape[1])
    check_places(cache, q, k_cache)
    return cache._replace(seqlen=as_length(seqlen))


def check_caches(q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor | None) -> None:
    check_inputs(q, k_cache, v_cache, names=("k_cache", "v_cache"), paged=page_table is not None)
    if page_table is not None:
        _check_integers("page_table", page_table, q, "(batch, pages)", 2)
        if k_cache.shape[0] == 0 and page_table.numel() > 0:
            raise ValueError("k_cache must have a page for page_table to name, got none")


def check_added(q: Tensor, k: Tensor | None, v: Tensor | None, k_cache: Tensor, v_cache: Tensor) -> None:
    if k is None and v is None:
        return
    if k is None or v is None:
        raise ValueError(f"k and v must be given together, got only {'v' if k is None else 'k'}")
    check_inputs(q, k, v)
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        if new.shape[2:] != cache.shape[2:]:
            want, got = tuple(cache.shape[2:]), tuple(new.shape[2:])
            raise ValueError(f"{name} must have {name}_cache's (kv_heads, head_dim), {want}, got {got}")
        if cache.stride(3) != 1 and cache.shape[3] > 1:
            raise ValueError(f"{name}_cache must have a last stride of 1 to be written, got strides {cache.stride()}")
    if k.numel() > 0:
        check_writable(k_cache, v_cache)


def check_writable(k_cache: Tensor, v_cache: Tensor) -> None:
    """What shows even while a call is traced. `check_memory` finds the rest."""
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if any(stride == 0 and size > 1 for size, stride in zip(cache.shape, cache.stride(), strict=True)):
            raise ValueError(f"{name} is expanded, with strides {cache.stride()}, and so cannot be written")
    if k_cache is v_cache:
        raise ValueError(SHARED_MEMORY)


def check_memory(k_cache: Tensor, v_cache: Tensor) -> None:
    """For caches that are about to be written, and that have addresses."""
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if overlaps_itself(cache.shape, cache.stride()):
            raise ValueError(f"{name}'s elements share memory, with strides {cache.stride()}, so it cannot be written")
    if overlap(k_cache, v_cache):
        raise ValueError(SHARED_MEMORY)


def check_rows_differ(table: Tensor | None, ragged: bool, starts: Tensor | None, left: int | None) -> None:
    """For a call that appends to every sequence. An expanded table shows on any device that they share their pages.

    Only sequences of `ragged` lengths that skip their first tokens could then keep out of each other's way.
    """
    may_keep_apart = ragged and (starts is not None or left is not None)
    if table is not None and table.shape[0] > 1 and table.stride(0) == 0 and not may_keep_apart:
        raise ValueError("the appends collide: one row of the page table, or one cache_batch_idx, is expanded to all")


def check_places(cache: Cache, q: Tensor, k_cache: Tensor) -> None:
    """All that can be seen without waiting for the device."""
    for name, x in (("cache_seqlens", cache.seqlens), ("cache_starts", cache.starts)):
        if x is not None:
            _check_integers(name, x, q, "(batch,)", 1)
    if isinstance(cache.seqlen, bool) or not isinstance(cache.seqlen, (int, Integral, torch.SymInt)):
        raise TypeError(f"cache_seqlens must be an int or an int32 tensor, got {type(cache.seqlen).__name__}")
    capacity = cache.capacity(k_cache)
    if capacity > MAX_SEQLEN:
        raise ValueError(f"page_table may give a sequence at most {MAX_SEQLEN} tokens, got {capacity}")
    _check_fit(cache.seqlen, cache.added, capacity)


def check_rotary(cos: Tensor | None, sin: Tensor | None, q: Tensor, k: Tensor | None, capacity: int) -> None:
    if cos is None and sin is None:
        return
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin must be given together")
    if k is None:
        raise ValueError("rotary_cos and rotary_sin need new k and v, whose places the queries share")
    check_floats("rotary_cos", cos, q)
    check_floats("rotary_sin", sin, q)
    refuse_tangent("rotary_cos", cos)
    refuse_tangent("rotary_sin", sin)
    if cos.ndim != 2 or cos.shape[0] < capacity or not 1 <= cos.shape[1] <= q.shape[3] // 2:
        raise ValueError(
            f"rotary_cos must have shape (places, pairs), with at least the cache's {capacity} places and "
            f"1 to {q.shape[3] // 2} pairs, got {tuple(cos.shape)}"
        )
    if sin.shape != cos.shape:
        raise ValueError(f"rotary_sin must have rotary_cos's shape, {tuple(cos.shape)}, got {tuple(sin.shape)}")


def refuse_gradients(*tensors: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        raise ValueError(
            "attention_with_kvcache has no gradient, and an input requires one. Call it under torch.no_grad()"
        )


def check_values(cache: Cache, q: Tensor, k_cache: Tensor, left: int | None, appending: bool) -> None:
    """For the CPU, where reading them costs no wait. `left` is the window's left side."""
    held = torch.full((len(q),), cache.seqlen) if cache.seqlens is None else cache.seqlens.long()
    for length in held.tolist():
        _check_fit(length, cache.added, cache.capacity(k_cache))
    ends = held + cache.added
    starts = torch.zeros_like(ends) if cache.starts is None else cache.starts
    if (starts < 0).any():
        raise ValueError(f"cache_starts must be at least 0, got {starts.min()}")
    if (late := starts > ends).any():
        raise ValueError(f"cache_starts must be at most its sequence's length, {ends[late][0]}, got {starts[late][0]}")
    if (table := cache.page_table) is None:
        return

    first_seen = starts if left is None else torch.maximum(starts, ends - q.shape[1] - left)
    used, (pages, page_size) = Spans(first_seen, ends), k_cache.shape[:2]
    if (wrong := used.uses(table, page_size) & ((table < 0) | (table >= pages))).any():
        raise ValueError(f"page_table must name pages from 0 to {pages - 1}, got {table[wrong][0]}")
    if appending:
        check_collisions(table, page_size, Spans(held, ends), Spans(torch.minimum(first_seen, held), ends))


def check_collisions(table: Tensor, page_size: int, written: Spans, used: Spans) -> None:
    """A slot that is written must serve no other token. `used` covers what is read and what is written."""

    def runs(spans: Spans) -> tuple[Tensor, Tensor]:
        """As slots of the whole cache, one run for each entry of the table that is in use."""
        begins, ends = spans.slots(table, page_size)
        first, kept = table.long() * page_size, (begins < ends) & (table >= 0)
        return (first + begins)[kept], (first + ends)[kept]

    (begins, ends), (all_begins, all_ends) = runs(written), (x.sort().values for x in runs(used))
    met = torch.searchsorted(all_begins, ends) - torch.searchsorted(all_ends, begins, right=True)
    if (met > 1).any():  # each run meets itself
        page = int(begins[met > 1][0]) // page_size
        sequences = (used.uses(table, page_size) & (table == page)).nonzero()[:, 0].tolist()
        raise ValueError(
            f"the appends collide: new tokens would overwrite others in page or row {page} of the cache, which the "
            f"sequences {sequences} use. Give each sequence its own pages, or its own cache_batch_idx, to write to"
        )


def _check_fit(length: int, added: int, capacity: int) -> None:
    if length < 0:
        raise ValueError(f"cache_seqlens must be at least 0, got {length}")
    if length + added > capacity:
        raise ValueError(f"the cache holds {capacity} tokens, too few for cache_seqlens {length} and {added} new ones")


def _check_integers(name: str, x: Tensor, q: Tensor, shape: str, axes: int) -> None:
    check_tensor(name, x)
    if x.dtype != torch.int32:
        raise TypeError(f"{name} must be torch.int32, got {x.dtype}")
    check_device(name, x, q)
    if x.ndim != axes or x.shape[0] != q.shape[0]:
        raise ValueError(f"{name} must have shape {shape} with q's batch of {q.shape[0]}, got {tuple(x.shape)}")
