"""What `attention_with_kvcache` asks of its arguments, as far as that shows without reading a tensor's values."""

import operator
from numbers import Integral

import torch
from torch import Tensor

from .._torch import any_requires_grad
from ..params import E4M3, SHARED_OPTIONS, AttentionParams, CacheOptions, Varlen
from .cache_call import Tensors, with_a_batch
from .checks import (
    DTYPES,
    HALVES,
    MAX_SEQLEN,
    broadcasts,
    check_device,
    check_dtype,
    check_flag,
    check_floats,
    check_limits,
    check_shapes,
    check_tensor,
    checked_params,
    refuse_tangent,
)
from .dispatch import check_version
from .overlap import overlap, overlaps_itself

SHARED_MEMORY = (
    "k_cache and v_cache share memory, so the new values would overwrite the new keys. "
    "If v_cache is k_cache's leading channels, as under MLA, give k without v"
)


def checked_call(tensors: Tensors, options: CacheOptions) -> AttentionParams:
    for name, x in zip(Tensors._fields, tensors, strict=True):
        if x is not None or name in ("q", "k_cache", "v_cache"):
            check_tensor(name, x)
            refuse_tangent(name, x)
    check_flag("rotary_interleaved", options.rotary_interleaved)
    check_version(options.version)
    q = _checked_queries(tensors)
    _check_places(tensors, options)
    _check_added(tensors, options)
    _check_descales(tensors)
    _check_rotary(tensors, options)
    _check_tree(tensors)
    if options.chunk is not None:
        _check_integer("chunk", options.chunk, "an int or None")
        if options.chunk < 1:
            raise ValueError(f"chunk must be at least 1, or None for no chunks, got {options.chunk}")

    shared, bounds = {name: getattr(options, name) for name in SHARED_OPTIONS}, tensors.cu_seqlens_q
    if options.scale is None and tensors.qv is not None:
        shared["scale"] = operator.index(q.shape[3] + tensors.qv.shape[-1]) ** -0.5
    varlen = None if bounds is None else Varlen(bounds, bounds, 0, 0)
    params = checked_params(
        q, tensors.k_cache, alibi_slopes=tensors.alibi_slopes, sinks=tensors.sinks, varlen=varlen, **shared
    )
    refuse_gradients(tensors)
    return params._replace(varlen=None)


def refuse_gradients(tensors: Tensors) -> None:
    if not torch.is_grad_enabled():
        return
    compiling = torch.compiler.is_compiling()
    if any(x is not None and x.requires_grad for x in tensors) if compiling else any_requires_grad(*tensors):
        raise ValueError(
            "attention_with_kvcache has no gradient, and an input requires one. Call it under torch.no_grad()"
        )


def _checked_queries(tensors: Tensors) -> Tensor:
    """Checks q, qv and the caches against each other. Returns q with a batch."""
    k_cache, v_cache, q, bounds = *tensors[:3], tensors.cu_seqlens_q
    if bounds is not None:
        _check_indices("cu_seqlens_q", bounds, q)
        if bounds.ndim != 1 or bounds.shape[0] == 0:
            raise ValueError(f"cu_seqlens_q must have shape (batch + 1,), got {tuple(bounds.shape)}")
    if q.ndim != (4 if bounds is None else 3):
        raise ValueError(
            "q must have shape (batch, seqlen, heads, head_dim), or with cu_seqlens_q (tokens, heads, head_dim), got "
            f"{tuple(q.shape)} {'without' if bounds is None else 'with'} cu_seqlens_q"
        )
    is_fp8 = k_cache.dtype == E4M3
    if k_cache.is_floating_point() and k_cache.element_size() == 1 and not is_fp8:
        raise TypeError(f"an 8-bit k_cache must be float8_e4m3fn, got {k_cache.dtype}")
    if is_fp8 != (v_cache.dtype == E4M3):
        raise TypeError(f"v_cache must have k_cache's dtype, {k_cache.dtype}, got {v_cache.dtype}")
    if q.dtype == E4M3 and not is_fp8:
        raise TypeError(f"k_cache must have q's dtype, {q.dtype}, got {k_cache.dtype}")
    if is_fp8 and q.dtype not in (*HALVES, E4M3):
        raise TypeError(f"beside an e4m3 cache, q must be float16, bfloat16 or float8_e4m3fn, got {q.dtype}")
    batched = with_a_batch(q)
    if tensors.page_table is None and k_cache.ndim == 4 and k_cache.shape[0] != tensors.batch:
        raise ValueError(f"k_cache must have q's batch size, {tensors.batch}, got {k_cache.shape[0]}")
    names = "k_cache", "v_cache"
    check_shapes(batched, k_cache, v_cache, (q.dtype,) if is_fp8 else DTYPES, paged=True, names=names, kv_dtype=E4M3)
    check_limits(batched, k_cache, None, "k_cache")
    if (qv := tensors.qv) is not None:
        check_floats("qv", qv, q, HALVES if q.dtype == E4M3 else (q.dtype,))
        if q.dtype == E4M3:
            raise TypeError("qv needs a q of 16 bits or more, got an e4m3 one")
        if qv.shape != (want := (*q.shape[:-1], v_cache.shape[3])):
            raise ValueError(f"qv must have the output's shape, {want}, got {tuple(qv.shape)}")
    return batched


def _check_places(tensors: Tensors, options: CacheOptions) -> None:
    for name in ("cache_seqlens", "cache_starts", "rotary_seqlens", "page_table"):
        if (x := getattr(tensors, name)) is not None:
            _check_indices(name, x, tensors.q)
            axes, shape = (2, "(batch, pages)") if name == "page_table" else (1, "(batch,)")
            if x.ndim != axes or x.shape[0] != tensors.batch:
                raise ValueError(
                    f"{name} must have shape {shape} with q's batch of {tensors.batch}, got {tuple(x.shape)}"
                )
    if tensors.page_table is not None and tensors.k_cache.shape[0] == 0 and tensors.page_table.numel() > 0:
        raise ValueError("k_cache must have a page for page_table to name, got none")
    _check_integer("cache_seqlens", options.seqlen, "an int or an int32 tensor")
    if tensors.capacity > MAX_SEQLEN:
        raise ValueError(f"page_table may give a sequence at most {MAX_SEQLEN} tokens, got {tensors.capacity}")
    k = tensors.k
    check_fit(options.seqlen, k.shape[1] if k is not None and k.ndim == 4 else 0, tensors.capacity)


def _check_added(tensors: Tensors, options: CacheOptions) -> None:
    k_cache, v_cache, q, k, v = tensors[:5]
    bounds = tensors.cu_seqlens_new
    if k is None:
        if v is not None or bounds is not None:
            raise ValueError(f"k and v must be given together, got only {'cu_seqlens_new' if v is None else 'v'}")
        return
    if bounds is not None:
        _check_indices("cu_seqlens_new", bounds, q)
        if bounds.shape != (tensors.batch + 1,):
            raise ValueError(f"cu_seqlens_new must have shape ({tensors.batch + 1},), got {tuple(bounds.shape)}")
        fits, shape = k.ndim == 3, "(tokens, kv_heads, head_dim), with cu_seqlens_new"
    elif k.ndim == 3 and q.ndim == 3:
        fits, shape = k.shape[0] == q.shape[0], f"(q's {q.shape[0]} tokens, kv_heads, head_dim), or cu_seqlens_new"
    else:
        fits, shape = k.ndim == 4 and k.shape[0] == tensors.batch, f"({tensors.batch}, new, kv_heads, head_dim)"
        shape += ", or be packed as q is" * (q.ndim == 3)
    if not fits:
        raise ValueError(f"k must have shape {shape}, got {tuple(k.shape)}")
    check_limits(with_a_batch(k), k_cache, None, "k_cache")
    if v is not None and v.shape[:-2] != k.shape[:-2]:
        raise ValueError(f"v must have k's tokens, {tuple(k.shape[:-2])}, got {tuple(v.shape[:-2])}")

    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        if new is None:
            continue
        if cache.dtype == E4M3:
            check_dtype(name, new.dtype, (*HALVES, E4M3))
        if new.dtype != (want_dtype := k.dtype if cache.dtype == E4M3 else q.dtype):
            raise TypeError(
                f"{name} must have {'k' if cache.dtype == E4M3 else 'q'}'s dtype, {want_dtype}, got {new.dtype}"
            )
        check_device(name, new, q)
        if new.shape[-2:] != cache.shape[2:]:
            want, got = tuple(cache.shape[2:]), tuple(new.shape[-2:])
            raise ValueError(f"{name} must have {name}_cache's (kv_heads, head_dim), {want}, got {got}")
        if cache.stride(3) != 1 and cache.shape[3] > 1:
            raise ValueError(f"{name}_cache must have a last stride of 1 to be written, got strides {cache.stride()}")
    if k.numel() > 0:
        _check_writable(tensors, options, k.ndim == 4)


def _check_writable(tensors: Tensors, options: CacheOptions, adds_to_all: bool) -> None:
    """What shows even while a call is traced. `check_memory` finds the rest."""
    for name, cache in (("k_cache", tensors.k_cache), ("v_cache", tensors.v_cache)):
        if any(stride == 0 and size > 1 for size, stride in zip(cache.shape, cache.stride(), strict=True)):
            raise ValueError(f"{name} is expanded, with strides {cache.stride()}, and so cannot be written")
    if tensors.k_cache is tensors.v_cache and tensors.v is not None:
        raise ValueError(SHARED_MEMORY)
    # An expanded table shows on any device that all sequences share their pages. Only those of different lengths that
    # skip their first tokens could then keep out of each other's way.
    has_window = isinstance(options.window, (tuple, list)) and len(options.window) > 0 and options.window[0] is not None
    skips = tensors.cache_starts is not None or has_window or options.chunk is not None
    table, may_keep_apart = tensors.page_table, not adds_to_all or (tensors.cache_seqlens is not None and skips)
    if table is not None and table.shape[0] > 1 and table.stride(0) == 0 and not may_keep_apart:
        raise ValueError("the appends collide: one row of the page table, or one cache_batch_idx, is expanded to all")


def check_memory(tensors: Tensors) -> None:
    """For caches that are about to be written, and that have addresses."""
    k_cache, v_cache = tensors[:2]
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if overlaps_itself(cache.shape, cache.stride()):
            raise ValueError(f"{name}'s elements share memory, with strides {cache.stride()}, so it cannot be written")
    if tensors.v is not None and overlap(k_cache, v_cache):
        raise ValueError(SHARED_MEMORY)
    if tensors.v is None and not tensors.shares_values:
        raise ValueError("k and v must be given together unless v_cache is k_cache's leading channels, got only k")


def _check_descales(tensors: Tensors) -> None:
    full = tensors.batch, tensors.k_cache.shape[2]
    for name, owner in (("q_descale", "q"), ("k_descale", "k_cache"), ("v_descale", "v_cache")):
        if (x := getattr(tensors, name)) is None:
            continue
        if (dtype := getattr(tensors, owner).dtype) != E4M3:
            raise ValueError(f"{name} is for an e4m3 {owner}, got {dtype}")
        check_floats(name, x, tensors.q, (torch.float32,))
        if x.ndim > 2 or any(not broadcasts(size, want) for size, want in zip(x.shape[::-1], full[::-1], strict=False)):
            raise ValueError(f"{name} must broadcast to (batch, kv_heads) = {full}, got {tuple(x.shape)}")


def _check_rotary(tensors: Tensors, options: CacheOptions) -> None:
    cos, sin, q, k = tensors.rotary_cos, tensors.rotary_sin, tensors.q, tensors.k
    if cos is None and sin is None:
        if tensors.rotary_seqlens is not None:
            raise ValueError("rotary_seqlens needs rotary_cos and rotary_sin")
        return
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin must be given together")
    if k is None:
        raise ValueError("rotary_cos and rotary_sin need new k and v, whose places the queries share")
    check_floats("rotary_cos", cos, q)
    check_floats("rotary_sin", sin, q)
    if cos.ndim != 2 or cos.shape[0] == 0 or not 1 <= cos.shape[1] <= q.shape[-1] // 2:
        raise ValueError(
            f"rotary_cos must have shape (positions, pairs), with a position and 1 to {q.shape[-1] // 2} pairs, got "
            f"{tuple(cos.shape)}"
        )
    if sin.shape != cos.shape:
        raise ValueError(f"rotary_sin must have rotary_cos's shape, {tuple(cos.shape)}, got {tuple(sin.shape)}")
    if k.ndim == 4 and k.shape[1] > 0 and tensors.rotary_seqlens is None and tensors.tree_mask is None:
        check_positions(cos.shape[0], options.seqlen + k.shape[1] - 1)


def _check_tree(tensors: Tensors) -> None:
    if (tree := tensors.tree_mask) is None:
        return
    q, k = tensors.q, tensors.k
    check_dtype("tree_mask", tree.dtype, (torch.bool,))
    check_device("tree_mask", tree, q)
    if q.ndim == 3:
        fits, shape = tree.ndim == 2 and tree.shape[0] == q.shape[0] and tree.shape[1] > 0, f"({q.shape[0]}, nodes)"
    else:
        fits = tree.ndim in (2, 3) and tree.shape[-2:] == (q.shape[1], q.shape[1])
        fits = fits and (tree.ndim == 2 or broadcasts(tree.shape[0], q.shape[0]))
        shape = f"(seqlen_q, seqlen_q) or (batch, seqlen_q, seqlen_q) = {q.shape[0], q.shape[1], q.shape[1]}"
    if not fits:
        raise ValueError(f"tree_mask must have shape {shape}, got {tuple(tree.shape)}")
    if k is not None and (k.shape[:-2] != q.shape[:-2] or tensors.cu_seqlens_new is not None):
        raise ValueError("with a tree_mask, k and v must be the queries' own tokens, with no cu_seqlens_new")
    if tensors.alibi_slopes is not None:
        raise ValueError("tree_mask and alibi_slopes cannot be combined")


def check_fit(length: int, added: int, capacity: int) -> None:
    if length < 0:
        raise ValueError(f"cache_seqlens must be at least 0, got {length}")
    if length + added > capacity:
        raise ValueError(f"the cache holds {capacity} tokens, too few for cache_seqlens {length} and {added} new ones")


def check_positions(positions: int, last: int) -> None:
    if last >= positions:
        raise ValueError(f"rotary_cos and rotary_sin have {positions} positions, too few for a token at {last}")


def _check_integer(name: str, value: int, accepted: str) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, Integral, torch.SymInt)):
        raise TypeError(f"{name} must be {accepted}, got {type(value).__name__}")


def _check_indices(name: str, x: Tensor, q: Tensor) -> None:
    if x.dtype != torch.int32:
        raise TypeError(f"{name} must be torch.int32, got {x.dtype}")
    check_device(name, x, q)
