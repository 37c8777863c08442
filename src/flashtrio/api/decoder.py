"""The decoding kernel's launch for the layers of a model, whose tensors have their heads before their tokens.

In a decoding step the host is the limit, and even the views that swap those axes cost it as much as the launch does.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._torch import (
    any_autocast_enabled,
    any_requires_grad,
    in_forward_mode,
    in_function_mode,
    on_device_of,
    recogniser,
)
from ..decode.config import FEW_QUERIES
from ..params import Window
from . import plans

Decoder = Callable[[Tensor, Tensor, Tensor], Tensor | None]


def decoder_for(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, window: Window | None, options: tuple[object, ...]
) -> Decoder | None:
    """A function that gives what `attention` would for the views `x.transpose(1, 2)`, if that has a plan that decodes.

    `options` are the others that have a part in the plan's key, in the order that `attention` gives them.
    The function returns None for tensors that are not like these, and after torch's modes have changed.
    """
    # The length is read only outside a graph, because a comparison would constrain a graph's symbol.
    if torch.compiler.is_compiling() or type(q) is not Tensor or q.shape[2] > FEW_QUERIES or any_autocast_enabled():
        return None
    plan = plans.PLANS.get(plans.key_of((q, k, v), () if mask is None else (mask,), window, options, True))
    if plan is None or not plan.decodes or plan.bare is None or plan.launch is None:
        return None
    if any_requires_grad(q, k, v) or (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16:
        return None
    launch, params, are_alike = plan.launch, plans.with_mask(plan.bare, mask), recogniser(q, k, v)

    def decode(q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
        if torch.compiler.is_compiling() or in_function_mode() or in_forward_mode() or not are_alike(q, k, v):
            return None
        if (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16 or torch.are_deterministic_algorithms_enabled():
            return None
        return on_device_of(q, launch, q, k, v, params).out

    return decode
