"""Plans, with which a repeated eager call costs the host one look-up before its launch.

The checks and the choice of kernel read only the options and the tensors' layouts, and a model repeats those in every
layer and step. A plan keeps their outcome. It holds no tensor, so a call with a bias, sinks or the like has none.
"""

from collections.abc import Hashable
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._torch import any_requires_grad, in_forward_mode, is_eager
from ..params import AttentionParams, Forward, Version
from . import dispatch
from .checks import check_limits

PLAIN = frozenset((bool, int, float, str, type(None)))
PLANS_KEPT = 1024
swapped = itemgetter(0, 2, 1, 3)


class Plan(NamedTuple):
    params: AttentionParams  # They are checked and name the kernel. Each call adds its own mask, varlen and seed.
    launch: Forward | None  # As dispatch.launch_for returns it.
    bare: AttentionParams | None  # If the call is nothing but that launch, these are the params to give it.
    trains: bool  # That launch has to go through autograd.
    decodes: bool  # The launch is the decoding kernel's, which reads only the addresses of q, k and v.


PLANS: dict[Hashable, Plan] = {}
CACHE_PLANS: dict[Hashable, Any] = {}  # cache_plan.py makes them.
Kept = TypeVar("Kept")


def keep(plans: dict[Hashable, Kept], key: Hashable, plan: Kept) -> Kept:
    if len(plans) >= PLANS_KEPT:  # Generation has a new length at each step, and never returns to the old ones.
        plans.clear()
    plans[key] = plan
    return plan


def key_of(
    qkv: tuple[Tensor, Tensor, Tensor], others: tuple[Tensor, ...], window: object, options: tuple[object, ...],
    heads_first: bool = False,
) -> Hashable | None:  # fmt: skip
    """All that the checks and dispatch can read of a call, or None if it can have no plan. Nothing is checked yet.

    With `heads_first`, it is the key of the call on `x.transpose(1, 2)` for each x in `qkv`.
    """
    if not is_eager(*qkv, *others) or in_forward_mode():
        return None
    if window is not None:
        if type(window) is not tuple:
            return None
        options = (*options, len(window), *window)
    types = tuple(map(type, options))  # True, 1 and 1.0 are equal, but a check may take only one of them.
    if not PLAIN.issuperset(types):
        return None
    training = torch.is_grad_enabled() and any_requires_grad(*qkv)
    key: list[Hashable] = [options, types, training, torch.are_deterministic_algorithms_enabled()]
    if heads_first:
        for x in qkv:
            if len(shape := x.shape) != 4:
                return None
            key += swapped(shape), swapped(x.stride()), x.dtype, x.get_device(), x.data_ptr() % 16
    for x in others if heads_first else qkv + others:
        if x is None:
            return None
        key += x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % 16
    return tuple(key)


def remember(key: Hashable, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, version: Version | None) -> Plan:
    """Makes and keeps the plan of a call whose arguments have been checked."""
    check_limits(q, k, params.varlen)
    params = dispatch.select(q, k, v, params, dispatch.problem_of(q, v, params), version, eager=True)
    launch = dispatch.launch_for(q, k, v, params)
    trains = dispatch.needs_gradient(q, k, v, params)
    has_more = params.varlen or params.dropout_p or params.return_max or (trains and params.mask is not None)
    kept = params._replace(mask=None, varlen=None)
    bare = None if launch is None or has_more else dispatch.fitted(kept, q.shape[1], k.shape[1])
    return keep(PLANS, key, Plan(kept, launch, bare, trains, dispatch.decodes(q, params)))


def with_mask(params: AttentionParams, mask: Tensor | None) -> AttentionParams:
    """A plan's params, completed by a mask that has been checked, or whose layout has."""
    return params if mask is None else params._replace(mask=mask if mask.ndim == 4 else mask[(None,) * (4 - mask.ndim)])
