"""The two passes over a KV cache, and each as a torch.library op for the calls that are not plain.

Both take the fields of `Cache` flat, as ops take no records.
"""

from typing import Any

import torch
from torch import Tensor

from .._torch import launcher, on_device_of
from ..caching import Cache, Rotary
from ..portable import cache as portable
from . import passes
from .cache_checks import check_memory, check_values
from .options import SCHEMA, Options

CACHE = "Tensor? seqlens, Tensor? starts, Tensor? page_table, SymInt seqlen, SymInt added"
FIELDS = len(Cache._fields)


def _cache(fields: tuple[Any, ...], q: Tensor, k_cache: Tensor, left: int | None, appending: bool) -> Cache:
    cache = Cache._make(x.contiguous() if isinstance(x, Tensor) else x for x in fields[:FIELDS])
    if k_cache.is_cpu:
        check_values(cache, q, k_cache, left, appending)
    return cache


def append(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, kernel: str, *rest: Any) -> Tensor:
    """Returns q turned, or without angles an empty tensor: an op may return neither None nor its input.

    It is told the window's left side, so that it can refuse what `read` would before it writes anything.
    """
    cos, sin, *convention, left = rest[FIELDS:]
    cache = _cache(rest, q, k_cache, left, True)
    if k.numel() > 0:
        check_memory(k_cache, v_cache)
    rotary = None if cos is None else Rotary(cos.contiguous(), sin.contiguous(), *convention)
    if len(q) == 0 or cache.capacity(k_cache) == 0:
        return _turned_like(q, k, v, k_cache, v_cache, kernel, *rest).zero_()
    by_kernel = kernel == "v2" and not passes.needs_float32(kernel, q)
    run = launcher("decode.append", "append") if by_kernel else portable.append
    turned = on_device_of(q, run, q, k, v, k_cache, v_cache, cache, rotary)
    torch.autograd.graph.increment_version((k_cache, v_cache))  # so that a graph that saved them refuses its backward
    return q.new_empty(0) if rotary is None else turned


def read(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    options = Options(*rest[FIELDS:])
    cache = _cache(rest, q, k_cache, options.left, False)
    capacity = cache.capacity(k_cache)
    if q.numel() == 0 or capacity == 0:
        return passes.forward(q, k_cache[:, :0], v_cache[:, :0], options)[:2]
    if options.kernel == "portable":
        k, v, mask, spoiled = portable.gathered(q, k_cache, v_cache, cache, options.left, options.deterministic)
        out, lse, *_ = passes.forward(q, k, v, options._replace(mask=mask))
        return out.masked_fill_(spoiled[..., None], torch.nan), lse.masked_fill_(spoiled, torch.nan)
    wide_q, k, v = (x.float() if passes.needs_float32("v2", q) else x for x in (q, k_cache, v_cache))
    out, lse = passes.decode(wide_q, k, v, options.scoring(q.shape[1], capacity), cache)
    return out.to(q.dtype), lse


def _turned_like(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, kernel: str, *rest: Any) -> Tensor:
    return q.new_empty(0 if rest[FIELDS] is None else q.shape)


append_op = torch.library.custom_op(
    "flashtrio::append_to_cache", append, mutates_args=("k_cache", "v_cache"),
    schema=f"(Tensor q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, str kernel, {CACHE}, "
    "Tensor? cos, Tensor? sin, bool interleaved, bool same_place, SymInt? left) -> Tensor",
)  # fmt: skip
read_op = torch.library.custom_op(
    "flashtrio::read_cache", read, mutates_args=(),
    schema=f"(Tensor q, Tensor k_cache, Tensor v_cache, {CACHE}, {SCHEMA}) -> (Tensor, Tensor)",
)  # fmt: skip
append_op.register_fake(_turned_like)
read_op.register_fake(lambda q, k, v, *rest: passes.empty_result(q, k, v, Options(*rest[FIELDS:]))[:2])
