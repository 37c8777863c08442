"""How a call over a KV cache reaches its plan: directly if it is eager, and otherwise through a torch.library op."""

from typing import Any

import torch
from torch import Tensor

from .._torch import add_autograd_kernels, in_forward_mode, is_eager, on_device_of
from ..params import SHARED_OPTIONS, CacheOptions, Version, output_dtype
from . import plans
from .cache_call import Tensors
from .cache_checks import checked_call, refuse_gradients
from .cache_plan import CachePlan
from .checks import as_length, lse_dtype
from .ops import SCHEMA

VERSIONS: tuple[Version | None, ...] = None, 1, 2, 3, "portable"


def attend(tensors: Tensors, options: CacheOptions) -> tuple[Tensor, Tensor]:
    return _run(tensors, options) if is_eager(*tensors) else _by_the_op(tensors, options)


def _run(tensors: Tensors, options: CacheOptions) -> tuple[Tensor, Tensor]:
    if (tensors.k_descale is None) != (tensors.v_descale is None):
        tensors = _with_shared_descale(tensors)
    key = _key_of(tensors, options)
    if key is None or (plan := plans.CACHE_PLANS.get(key)) is None:
        plan = CachePlan(tensors, options)
        if key is not None:
            plans.keep(plans.CACHE_PLANS, key, plan)
    refuse_gradients(tensors)
    return on_device_of(tensors.q, plan, tensors)


def _with_shared_descale(tensors: Tensors) -> Tensors:
    """Where the values are channels of the keys, the one descale that was given is that of both."""
    if any(x is None or x.ndim != 4 for x in tensors[:2]) or not tensors.shares_values:
        return tensors
    descale = tensors.v_descale if tensors.k_descale is None else tensors.k_descale
    return tensors._replace(k_descale=descale, v_descale=descale)


def _key_of(tensors: Tensors, options: CacheOptions) -> tuple[Any, ...] | None:
    """All that a CachePlan follows from, as in plans.key_of. Nothing is checked yet."""
    window = options.window
    if (
        tensors.k_cache is None
        or tensors.v_cache is None
        or in_forward_mode()
        or type(window) not in (tuple, type(None))
    ):
        return None
    numbers = options if window is None else (*options[:-1], len(window), *window)
    types = tuple(map(type, numbers))
    if not plans.PLAIN.issuperset(types):
        return None
    is_shared = tensors.k_cache.data_ptr() == tensors.v_cache.data_ptr()
    layouts = [x if x is None else (x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % 16) for x in tensors]
    one_descale = tensors.k_descale is tensors.v_descale
    return numbers, types, torch.are_deterministic_algorithms_enabled(), is_shared, one_descale, *layouts


def _by_the_op(tensors: Tensors, options: CacheOptions) -> tuple[Tensor, Tensor]:
    """An op takes the options one by one, in their checked forms. The version goes as its index in VERSIONS."""
    params = checked_call(tensors, options)
    *shared, window = (getattr(params, name) for name in SHARED_OPTIONS)
    chunk = None if options.chunk is None else as_length(options.chunk)
    own = as_length(options.seqlen), chunk, bool(options.rotary_interleaved), VERSIONS.index(options.version)
    return (read_op if tensors.k is None else append_op)(*tensors, *own, *shared, *(window or (None, None)))


def _body(*arguments: Any) -> tuple[Tensor, Tensor]:
    seqlen, chunk, interleaved, version, *shared, left, right = arguments[len(Tensors._fields) :]
    options = CacheOptions._make((seqlen, chunk, interleaved, VERSIONS[version], *shared, (left, right)))
    return _run(Tensors._make(arguments[: len(Tensors._fields)]), options)


def _empty_results(k_cache: Tensor, v_cache: Tensor, q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *batch, seqlen_q, heads, _ = q.shape
    out = q.new_empty((*q.shape[:-1], v_cache.shape[3]), dtype=output_dtype(q.dtype))
    return out, q.new_empty((*batch, heads, seqlen_q), dtype=lse_dtype(q.dtype))


def _op(name: str, writes: bool) -> Any:
    caches = "Tensor(a!) k_cache, Tensor(b!) v_cache" if writes else "Tensor k_cache, Tensor v_cache"
    others = ", ".join(f"Tensor? {field}" for field in Tensors._fields[3:])
    shared = ", ".join(
        entry for name in SHARED_OPTIONS[:-1] for entry in SCHEMA.split(", ") if entry.endswith(f" {name}")
    )
    schema = (
        f"({caches}, Tensor q, {others}, SymInt seqlen, SymInt? chunk, bool rotary_interleaved, int version, {shared}, "
        "SymInt? left, SymInt? right) -> (Tensor, Tensor)"
    )
    op = torch.library.custom_op(name, _body, mutates_args=("k_cache", "v_cache") if writes else (), schema=schema)
    op.register_fake(_empty_results)
    add_autograd_kernels(op)
    return op


read_op, append_op = _op("flashtrio::read_cache", False), _op("flashtrio::append_to_cache", True)
