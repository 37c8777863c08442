"""A layer's attention in a step of continuous batching."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ...api.attention import attend_sequences, attention_with_kvcache
from ...params import Window
from ._models import USE_GENERATE
from ._paged_cache import LayerCache, cache_of_layer
from ._step import NO_MASK, Gathered, InPlace, Step


@torch.compiler.disable
def attend_in_step(
    step: Step, module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, bias: Any,
    is_causal: bool | None, sliding_window: int | Window | None, **options: Any,
) -> Tensor:  # fmt: skip
    """From the new tokens' (1, heads, tokens, head_dim) to (1, tokens, heads, head_dim). `options` are the kernel's."""
    if bias is not None or (mask is not None and mask.shape != NO_MASK):
        _refuse(module, "adds a mask or a bias of its own")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        _refuse(module, "is not causal")
    layer = _cache_of(step, module)
    if sliding_window is not None and sliding_window != layer.window:
        _refuse(module, f"has a window of {sliding_window}, where transformers' cache has {layer.window}")
    q, k, v = (x[0].transpose(0, 1).to(layer.keys.dtype) for x in (query, key, value))
    if not k.shape == v.shape == (len(q), *layer.keys.shape[2:]):
        _refuse(module, "has keys or values of another shape than transformers' cache holds")
    route = step.route(layer)
    if isinstance(route, InPlace):
        return _in_place(q, k, v, layer, route, options)
    return _gathered(q, k, v, layer, route, options).contiguous()


def _cache_of(step: Step, module: torch.nn.Module) -> LayerCache:
    index = getattr(module, "layer_idx", None)
    if index is None or index in step.layers:
        _refuse(module, "has no layer of the cache to itself")
    step.layers.add(index)
    return cache_of_layer(step.cache, index)


def _refuse(module: torch.nn.Module, reason: str) -> NoReturn:
    subject = type(module).__name__
    raise NotImplementedError(f"continuous batching cannot run on flashtrio, as {subject} {reason}: {USE_GENERATE}")


def _write(k: Tensor, v: Tensor, layer: LayerCache, slots: Tensor) -> None:
    """attention_with_kvcache could append, but forbids two things that transformers does.

    Requests whose whole prompt is a shared prefix all write its last token again, and K's and V's views may overlap.
    """
    layer.keys.flatten(0, 1).index_copy_(0, slots, k)
    layer.values.flatten(0, 1).index_copy_(0, slots, v)


def _in_place(q: Tensor, k: Tensor, v: Tensor, layer: LayerCache, route: InPlace, options: dict[str, Any]) -> Tensor:
    """This needs no window, since a sliding layer comes here only if its ring holds no key that is out of sight."""
    _write(k, v, layer, route.written)
    keys, values = (x.view(-1, route.page_size, *x.shape[2:]) for x in (layer.keys, layer.values))
    out = attention_with_kvcache(
        q[:, None] if route.cu_seqlens_q is None else q, keys, values, route.lengths, page_table=route.page_table,
        cu_seqlens_q=route.cu_seqlens_q, causal=True, **options,
    )  # fmt: skip
    return out.reshape(1, *q.shape).contiguous()


def _gathered(q: Tensor, k: Tensor, v: Tensor, layer: LayerCache, route: Gathered, options: dict[str, Any]) -> Tensor:
    assert layer.window is not None
    keys, values = (
        torch.where(route.is_new, new[route.token], old.flatten(0, 1)[route.read]) if len(route.read) else new
        for new, old in ((k, layer.keys), (v, layer.values))
    )
    _write(k, v, layer, route.written)
    return attend_sequences(
        q[None], keys[None], values[None], route.sequences, causal=True, window=(layer.window - 1, 0), dropout_p=0.0,
        **options,
    )  # fmt: skip
