"""Plans, with which a repeated eager call costs the host one look-up before its launch.

The checks and the choice of kernel read only the options and the tensors' layouts, and a model repeats those in every
layer and step. A plan keeps their outcome. It holds no tensor, so a call with a bias, sinks or the like has none.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._torch import ORDINARY_TYPES, any_requires_grad, in_a_mode, is_eager, recogniser
from ..params import AttentionParams, Forward, Varlen, Version
from . import dispatch
from .checks import check_limits

PLAIN = frozenset((bool, int, float, str, type(None)))
PLANS_KEPT = 1024
Others = Sequence[Tensor]  # A call's tensors beside q, k and v: none, its mask, or its two cu_seqlens.


class Plan(NamedTuple):
    params: AttentionParams  # They are checked and name the kernel. Each call adds its own mask, varlen and seed.
    launch: Forward | None  # As dispatch.launch_for returns it.
    bare: AttentionParams | None  # If the call is nothing but that launch, these are the params to give it.
    trains: bool  # That launch has to go through autograd.
    longest: tuple[int, ...]  # max_seqlen_q and max_seqlen_k, if it has them
    backward: list[Any]  # The first backward of such a launch leaves a repeated.PreparedBackward here.


PLANS: dict[Hashable, Plan] = {}
CACHE_PLANS: dict[Hashable, Any] = {}  # cache_plan.py makes them.
KEYS: dict[Hashable, tuple[Callable[..., bool], Hashable]] = {}  # Keys that have come twice, by a cheap part of each.
Kept = TypeVar("Kept")


def keep(plans: dict[Hashable, Kept], key: Hashable, plan: Kept) -> Kept:
    if len(plans) >= PLANS_KEPT:  # Generation has a new length at each step, and never returns to the old ones.
        plans.clear()
    plans[key] = plan
    return plan


def key_of(
    qkv: tuple[Tensor, Tensor, Tensor], others: Others, window: object, options: tuple[object, ...]
) -> Hashable | None:
    """All that the checks and dispatch can read of a call, or None if it can have no plan. Nothing is checked yet."""
    if in_a_mode():
        return None
    if window is not None:
        if type(window) is not tuple:
            return None
        options = (*options, len(window), *window)
    types = tuple(map(type, options))  # True, 1 and 1.0 are equal, but a check may take only one of them.
    if not PLAIN.issuperset(types) or type(qkv[1]) not in ORDINARY_TYPES:
        return None
    tensors, hint = (*qkv, *others), (options, types, len(others), qkv[1].numel(), qkv[1].requires_grad)
    if (known := KEYS.get(hint)) and known[0](*tensors):
        return known[1]

    if any(x is None for x in tensors) or not is_eager(*tensors):
        return None
    training = torch.is_grad_enabled() and any_requires_grad(*qkv)
    layouts = [(x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % 16) for x in tensors]
    key = options, types, training, torch.are_deterministic_algorithms_enabled(), *layouts
    if not known and key in PLANS:
        keep(KEYS, hint, (call_recogniser(*tensors), key))
    return key


def call_recogniser(*tensors: Tensor) -> Callable[..., bool]:
    """A test of whether other tensors, outside `in_a_mode`, would give a call the key that these do.

    It is quicker than making the key, but fails for tensors that are not aligned.
    """
    are_alike, are_aligned = recogniser(*tensors), not any(x.data_ptr() % 16 for x in tensors)
    modes = torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()

    def recognises(*tensors: Tensor) -> bool:
        if not (are_aligned and are_alike(*tensors)):
            return False
        for x in tensors:  # A generator would take twice as long.
            if x.data_ptr() % 16:
                return False
        return modes == (torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled())

    return recognises


def remember(key: Hashable, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, version: Version | None) -> Plan:
    """Makes and keeps the plan of a call whose arguments have been checked."""
    check_limits(q, k, params.varlen)
    params = dispatch.select(q, k, v, params, dispatch.problem_of(q, v, params), version, eager=True)
    launch, varlen = dispatch.launch_for(q, k, v, params), params.varlen
    has_more = params.dropout_p or params.return_max or (varlen and not all(x.is_contiguous() for x in varlen[:2]))
    bare = None if launch is None or has_more else _without_others(dispatch.fitted(params, q.shape[1], k.shape[1]))
    trains, longest = dispatch.needs_gradient(q, k, v, params), () if varlen is None else varlen[2:]
    return keep(PLANS, key, Plan(_without_others(params), launch, bare, trains, longest, []))


def _without_others(params: AttentionParams) -> AttentionParams:
    return params._replace(mask=None, varlen=None)


def completed(plan: Plan, params: AttentionParams, others: Others) -> AttentionParams:
    """Either of a plan's params, with the tensors of a call whose layouts are the plan's."""
    if not others:
        return params
    if len(others) == 2:
        return params._replace(varlen=Varlen(*others, *plan.longest))  # type: ignore[arg-type]
    mask = others[0]
    return params._replace(mask=mask if mask.ndim == 4 else mask[(None,) * (4 - mask.ndim)])
