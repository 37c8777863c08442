"""Attention over a KV cache, which the call may first add to."""

from typing import Literal, overload

from torch import Tensor

from .._torch import is_plain
from ..caching import Cache
from ..decode.config import FEW_QUERIES
from . import cache_ops
from .autocast import autocast_like
from .cache_checks import check_added, check_caches, check_places, check_rotary, check_rows_differ, refuse_gradients
from .call import as_length, attend, kernel_for, options_of
from .checks import check_flag
from .request import Request, Version, Window, describe


@overload
def attention_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Tensor | int, *, k: Tensor | None = ...,
    v: Tensor | None = ..., page_table: Tensor | None = ..., cache_starts: Tensor | None = ...,
    rotary_cos: Tensor | None = ..., rotary_sin: Tensor | None = ..., rotary_interleaved: bool = ...,
    causal: bool = ..., scale: float | None = ..., window: Window | None = ..., softcap: float | None = ...,
    alibi_slopes: Tensor | None = ..., sinks: Tensor | None = ..., deterministic: bool = ...,
    return_lse: Literal[False] = ..., version: Version | None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def attention_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Tensor | int, *, k: Tensor | None = ...,
    v: Tensor | None = ..., page_table: Tensor | None = ..., cache_starts: Tensor | None = ...,
    rotary_cos: Tensor | None = ..., rotary_sin: Tensor | None = ..., rotary_interleaved: bool = ...,
    causal: bool = ..., scale: float | None = ..., window: Window | None = ..., softcap: float | None = ...,
    alibi_slopes: Tensor | None = ..., sinks: Tensor | None = ..., deterministic: bool = ...,
    return_lse: Literal[True], version: Version | None = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def attention_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor | int,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    page_table: Tensor | None = None,
    cache_starts: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    version: Version | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` over each sequence's cached tokens and any new ones, which it writes into the cache. No gradient.

    The options apply by each sequence's own length. Slots outside a sequence or behind its window are never read.

    Args:
        q: (batch, seqlen_q, heads, head_dim). Under autocast q, k and v take the caches' dtype.
        k_cache, v_cache: (batch, capacity, kv_heads, head_dim), or with a table (pages, page_size, kv_heads, head_dim).
        cache_seqlens: the tokens held before this call: an int, or int32 (batch,). The call does not advance it.
        k, v: (batch, new, kv_heads, head_dim), written from `cache_seqlens` on.
        page_table: int32 (batch, pages). Token t of sequence b is in page page_table[b, t // page_size].
        cache_starts: int32 (batch,). The tokens before it are padding, which `cache_seqlens` counts.
        rotary_cos, rotary_sin: (at least the capacity, pairs). New key t is turned by row cache_seqlens + t. So is
            query t if `causal` or a window is given, and else every query by row cache_seqlens.
        rotary_interleaved: whether a pair is the channels 2c and 2c + 1, rather than c and c + pairs.
        deterministic: do not split the keys, so that a sequence gets the bits that it would get alone.
        version: 2, "portable" or None.

    Raises:
        TypeError, ValueError: for bad arguments. Values in tensors are checked only on the CPU. Elsewhere a sequence
            that does not fit, starts outside its tokens or uses a page outside the cache gets NaN, and nothing outside
            is written. New tokens must not overwrite each other, or tokens that the call reads.
    """
    q, k, v = autocast_like(k_cache, q), autocast_like(k_cache, k), autocast_like(k_cache, v)
    check_caches(q, k_cache, v_cache, page_table)
    check_added(q, k, v, k_cache, v_cache)
    seqlens, seqlen = (cache_seqlens, 0) if isinstance(cache_seqlens, Tensor) else (None, cache_seqlens)
    cache = Cache(seqlens, cache_starts, page_table, seqlen, 0 if k is None else k.shape[1])
    check_places(cache, q, k_cache)
    cache = cache._replace(seqlen=as_length(cache.seqlen) or 0)
    check_flag("rotary_interleaved", rotary_interleaved)
    check_rotary(rotary_cos, rotary_sin, q, k, cache.capacity(k_cache))
    request = Request(causal, scale, window, softcap, alibi_slopes, sinks, 0.0, deterministic, return_lse, version)
    problem = describe(q, k_cache, v_cache, request, q.shape[0])
    tensors = q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, sinks
    refuse_gradients(*tensors)

    plain = is_plain(*tensors, alibi_slopes, *cache[:3])
    kernel = kernel_for(problem._replace(features=(*problem.features, "KV cache")), version, plain)
    left = None if window is None else as_length(window[0])
    if k is not None and v is not None:
        if cache.added:
            check_rows_differ(page_table, seqlens is not None, cache_starts, left)
        same_place = not causal and "window" not in problem.features
        rotary = rotary_cos, rotary_sin, rotary_interleaved, same_place
        turned = (cache_ops.append if plain else cache_ops.append_op)(
            q, k, v, k_cache, v_cache, kernel, *cache, *rotary, left
        )
        q = q if rotary_cos is None else turned
    if version is None and q.shape[1] > FEW_QUERIES and seqlens is None and cache_starts is None and page_table is None:
        # A prompt in a plain tensor, which the kernels for training run faster.
        end = cache.seqlen + cache.added
        begin = 0 if left is None else max(end - q.shape[1] - left, 0)  # earlier slots may hold NaN
        out, lse = attend(q, k_cache[:, begin:end], v_cache[:, begin:end], request, problem)
    else:
        q, options = options_of(q, request, kernel)
        out, lse = (cache_ops.read if plain else cache_ops.read_op)(q, k_cache, v_cache, *cache, *options)
    return (out, lse) if return_lse else out
