"""A layer's shortest ways to its kernel. In a small model the host is the limit, and each layer repeats the one before.

Tensors are (batch, heads, seqlen, head_dim). Both functions return None if the call has to go the ordinary way.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from ...api import repeated
from ...params import Varlen, Window
from ._keywords import APPLIED
from ._lazy import LazyMask

# All that a layer gives beside its tensors and its mask: the module, the other keywords, and then its dropout, scale,
# version, softcap, `deterministic`, `is_causal`, sliding window and 8-bit mode.
Layer = tuple[torch.nn.Module, dict[str, Any], tuple[Any, ...]]


def repeat_last_layer(keeper: LazyMask, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor | None:
    """Runs what an earlier layer left, unless the model has since read the mask and may have changed it."""
    if torch.compiler.is_compiling() or keeper.repeater is None or keeper.contents.values is not None:
        return None
    objects, settings, repeat = keeper.repeater
    if settings != layer[2] or not all(map(operator.is_, objects, _objects(layer))):
        return None
    return repeat(query, key, value)


def run_plan(
    keeper: LazyMask | None, layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None,
    sequences: Varlen | None, window: Window | None, causal: bool,
) -> Tensor | None:  # fmt: skip
    """Runs the plan of an earlier call, and leaves it with `keeper` for this step's other layers."""
    if torch.compiler.is_compiling():
        return None
    dropout, scale, version, softcap, deterministic, *_ = settings = layer[2]
    options: tuple[object, ...] = causal, scale, softcap, dropout, deterministic, False, False, version
    others: tuple[Tensor, ...] = () if mask is None else (mask,)
    if sequences is not None:
        others, options = sequences[:2], options + sequences[2:]
    if (plan := repeated.heads_first_plan(query, key, value, others, window, options)) is None:
        return None
    if keeper is not None:
        keeper.repeater = _objects(layer), settings, repeated.repeater(plan, query, key, value, others)
    return repeated.run(plan, query, key, value, others, heads_first=True)


def _objects(layer: Layer) -> tuple[object, ...]:
    """What the next layer must have the very same of."""
    module, keywords, _ = layer
    return type(module), getattr(module, "config", None), *map(keywords.get, APPLIED)
