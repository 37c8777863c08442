"""A call over a KV cache: append the new tokens, then attend. Each step is also a torch.library op, as in ops.py."""

from typing import Any

import torch
from torch import Tensor

from .._torch import add_autograd_kernels, is_eager, on_device_of
from ..decode.config import FEW_QUERIES
from ..params import AttentionParams, Cache, Rotary, Version
from ..portable import cache as portable
from . import dispatch
from .cache_checks import check_memory, check_rows_differ, check_values, refuse_gradients
from .checks import refuse_tangent
from .dispatch import launcher
from .ops import SCHEMA, attend, flattened, unflattened

CACHE = "Tensor? seqlens, Tensor? starts, Tensor? page_table, SymInt seqlen, SymInt added"
FIELDS = len(Cache._fields)


def append_and_attend(
    q: Tensor, k: Tensor | None, v: Tensor | None, k_cache: Tensor, v_cache: Tensor, cache: Cache,
    rotary: tuple[Tensor | None, Tensor | None, bool], params: AttentionParams, version: Version | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`rotary` holds RoPE's cosines and sines, and whether its pairs are interleaved."""
    tensors = q, k_cache, v_cache, k, v, *rotary[:2], params.sinks
    refuse_gradients(*tensors)
    refuse_tangent("sinks", params.sinks)
    eager = is_eager(*tensors, params.alibi_slopes, *cache[:3])
    problem = dispatch.problem_of(q, v_cache, params, dispatch.KV_CACHE)
    selected = dispatch.select(q, k_cache, v_cache, params, problem, version, eager)
    left = _left_of(params)

    if k is not None and v is not None:
        if cache.added:
            check_rows_differ(cache.page_table, cache.seqlens is not None, cache.starts, left)
        same_place = not params.causal and params.window is None
        arguments = q, k, v, k_cache, v_cache, selected.kernel, *cache, *rotary, same_place, left
        rotated = (append if eager else append_op)(*arguments)
        q = q if rotary[0] is None else rotated

    if version is None and q.shape[1] > FEW_QUERIES and all(x is None for x in cache[:3]):
        # This is a prefill over equal lengths without pages, which the kernels for training run faster.
        end = cache.seqlen + cache.added
        begin = 0 if left is None else max(end - q.shape[1] - left, 0)  # Earlier slots may hold NaN.
        return attend(q, k_cache[:, begin:end], v_cache[:, begin:end], params, None)[:2]
    q, params = dispatch.with_positive_scale(q, selected)
    if eager:
        return read(q, k_cache, v_cache, cache, params)
    return read_op(q, k_cache, v_cache, *cache, *flattened(params))


def _left_of(params: AttentionParams) -> int | None:
    return None if params.window is None else params.window[0]


def _cache(fields: tuple[Any, ...], q: Tensor, k_cache: Tensor, left: int | None, appending: bool) -> Cache:
    cache = Cache._make(x.contiguous() if isinstance(x, Tensor) else x for x in fields[:FIELDS])
    if k_cache.is_cpu:
        check_values(cache, q, k_cache, left, appending)
    return cache


def append(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, kernel: str, *rest: Any) -> Tensor:
    """Returns q after RoPE, or without angles an empty tensor: an op may return neither None nor its input.

    It is told the window's left side, so that it can refuse what `read` would before it writes anything.
    """
    cos, sin, *convention, left = rest[FIELDS:]
    cache = _cache(rest, q, k_cache, left, True)
    if k.numel() > 0:
        check_memory(k_cache, v_cache)
    rotary = None if cos is None else Rotary(cos.contiguous(), sin.contiguous(), *convention)
    if len(q) == 0 or cache.capacity(k_cache) == 0:
        return _rotated_like(q, k, v, k_cache, v_cache, kernel, *rest).zero_()
    by_kernel = kernel == "v2" and not dispatch.needs_float32(kernel, q)
    run = launcher("decode.append", "append") if by_kernel else portable.append
    rotated = on_device_of(q, run, q, k, v, k_cache, v_cache, cache, rotary)
    torch.autograd.graph.increment_version((k_cache, v_cache))  # so that a graph that saved them refuses its backward
    return q.new_empty(0) if rotary is None else rotated


def read(q: Tensor, k_cache: Tensor, v_cache: Tensor, cache: Cache, params: AttentionParams) -> tuple[Tensor, Tensor]:
    cache = _cache(cache, q, k_cache, _left_of(params), False)
    capacity = cache.capacity(k_cache)
    if q.numel() == 0 or capacity == 0:
        return dispatch.forward(q, k_cache[:, :0], v_cache[:, :0], params)[:2]
    if params.kernel == "portable":
        k, v, mask, spoiled = portable.gathered(q, k_cache, v_cache, cache, _left_of(params), params.deterministic)
        out, lse, *_ = dispatch.forward(q, k, v, params._replace(mask=mask))
        return out.masked_fill_(spoiled[..., None], torch.nan), lse.masked_fill_(spoiled, torch.nan)
    wide_q, k, v = (x.float() if dispatch.needs_float32("v2", q) else x for x in (q, k_cache, v_cache))
    out, lse = dispatch.decode(wide_q, k, v, dispatch.fitted(params, q.shape[1], capacity), cache)
    return out.to(q.dtype), lse


def _read(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return read(q, k_cache, v_cache, Cache(*rest[:FIELDS]), unflattened(rest[FIELDS:]))


def _rotated_like(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, kernel: str, *rest: Any) -> Tensor:
    return q.new_empty(0 if rest[FIELDS] is None else q.shape)


append_op = torch.library.custom_op(
    "flashtrio::append_to_cache", append, mutates_args=("k_cache", "v_cache"),
    schema=f"(Tensor q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, str kernel, {CACHE}, "
    "Tensor? cos, Tensor? sin, bool interleaved, bool same_place, SymInt? left) -> Tensor",
)  # fmt: skip
read_op = torch.library.custom_op(
    "flashtrio::read_cache", _read, mutates_args=(),
    schema=f"(Tensor q, Tensor k_cache, Tensor v_cache, {CACHE}, {SCHEMA}) -> (Tensor, Tensor)",
)  # fmt: skip
append_op.register_fake(_rotated_like)
read_op.register_fake(lambda q, k, v, *rest: dispatch.empty_result(q, k, v, unflattened(rest[FIELDS:]))[:2])
add_autograd_kernels(append_op, read_op)
