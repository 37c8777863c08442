"""Plans, with which a repeated eager call costs the host one look-up before its launch.

The checks and the choice of kernel read only the options and the tensors' layouts, and a model repeats those in every
layer and step. A plan keeps their outcome. It holds no tensor, so a call with a mask, a bias or the like has none.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch import any_requires_grad, in_forward_mode, is_eager
from ..params import AttentionParams, Forward, Version
from . import dispatch
from .checks import check_limits

PLAIN = frozenset((bool, int, float, str, type(None)))
PLANS_KEPT = 1024


class Plan(NamedTuple):
    params: AttentionParams  # They are checked and name the kernel. Each call adds its own varlen and seed.
    launch: Forward | None  # As dispatch.launch_for returns it.
    bare: AttentionParams | None  # If the call is nothing but that launch, these are the params to give it.


PLANS: dict[Hashable, Plan] = {}


def key_of(tensors: tuple[Tensor, ...], window: object, options: tuple[object, ...]) -> Hashable | None:
    """All that the checks and dispatch can read of a call, or None if it can have no plan. Nothing is checked yet."""
    if not is_eager(*tensors) or in_forward_mode():
        return None
    if window is not None:
        if type(window) is not tuple:
            return None
        options = (*options, len(window), *window)
    types = tuple(map(type, options))  # True, 1 and 1.0 are equal, but a check may take only one of them.
    if not PLAIN.issuperset(types):
        return None
    training = torch.is_grad_enabled() and any_requires_grad(*tensors)
    key: list[Hashable] = [options, types, training, torch.are_deterministic_algorithms_enabled()]
    for x in tensors:
        if x is None:
            return None
        key += x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % 16
    return tuple(key)


def remember(key: Hashable, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, version: Version | None) -> Plan:
    """Makes and keeps the plan of a call whose arguments have been checked."""
    check_limits(q, k, params.varlen)
    params = dispatch.select(q, k, v, params, dispatch.problem_of(q, v, params), version, eager=True)
    if len(PLANS) >= PLANS_KEPT:  # Generation has a new length at each step, and never returns to the old ones.
        PLANS.clear()
    launch = dispatch.launch_for(q, k, v, params)
    has_more = params.varlen or params.dropout_p or params.return_max or dispatch.needs_gradient(q, k, v, params)
    bare = None if launch is None or has_more else dispatch.fitted(params, q.shape[1], k.shape[1])
    PLANS[key] = plan = Plan(params._replace(varlen=None), launch, bare)
    return plan
