"""A repeated call that is nothing but a prepared launch, with its backward.

In a small eager model the host is the limit, and each Python call, view and autograd node costs it about as much as a
launch does. A prepared launch reads only its tensors' addresses. So a caller whose tensors are *heads-first*, that is
(batch, heads, seqlen, head_dim), needs no views. Its output is still (batch, seqlen, heads, head_dim). If the call has
sequences of variable length, they lie in the rows of the batch, taken end to end.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import in_a_mode, is_eager, launch_on, recogniser, savable
from ..params import AttentionParams, Backward, DeferredDq, Result, Window, finished
from . import dispatch, plans
from .ops import free_saved_and_finish, gradients_of
from .plans import Others, Plan

Repeater = Callable[[Tensor, Tensor, Tensor], Tensor | None]
Layouts = list[tuple[torch.Size, tuple[int, ...]]]  # shapes and strides
# The backward compares this many saved tensors with an earlier call's. An eighth would be cu_seqlens_k, which is often
# the same tensor as cu_seqlens_q, and a `recogniser` fails if it is given one tensor twice.
RECOGNISED = 7


def run(plan: Plan, q: Tensor, k: Tensor, v: Tensor, others: Others, heads_first: bool = False) -> Tensor:
    """The output of a call whose plan has `bare` params."""
    assert plan.bare is not None
    params = plans.completed(plan, plan.bare, others)
    if plan.trains:
        return _apply(q, k, v, (plan, params, others, heads_first))
    return _forward(plan, q, k, v, params, heads_first).out


def heads_first_plan(
    q: Tensor, k: Tensor, v: Tensor, others: Others, window: Window | None, options: tuple[object, ...]
) -> Plan | None:
    """The plan that `run` needs, if an earlier call on the tensors' views has left one.

    `options` are the rest of the plan's key, in the order that `attention` or `attend_sequences` gives them.
    """
    key = plans.key_of((q, k, v), others, window, (*options, "heads-first"))
    if key is None:
        return None
    if (plan := plans.PLANS.get(key)) is None:
        views = _views(len(others) == 2, q, k, v)
        if views is None or (plan := plans.PLANS.get(plans.key_of(views, others, window, options))) is None:
            return None
        plan = plans.keep(plans.PLANS, key, plan._replace(backward=[]))
    return None if plan.bare is None else plan


def repeater(plan: Plan, q: Tensor, k: Tensor, v: Tensor, others: Others) -> Repeater:
    """`run` for heads-first tensors like these. It returns None for others, and in other modes of torch."""
    assert plan.bare is not None
    params, recognises = plans.completed(plan, plan.bare, others), plans.call_recogniser(q, k, v)
    call = plan, params, others, True

    def repeat(q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
        if in_a_mode() or not recognises(q, k, v):
            return None
        return _apply(q, k, v, call) if plan.trains else _forward(plan, q, k, v, params, True).out

    return repeat


def _forward(plan: Plan, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, heads_first: bool) -> Result:
    assert plan.launch is not None
    result = launch_on(q, plan.launch, q, k, v, params)
    if heads_first and params.varlen is not None:
        batch, heads, seqlen, _ = q.shape
        result.out.resize_(batch, seqlen, heads, v.shape[3])
    return result


def _views(varlen: bool, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """Heads-first tensors as `attention` or `attend_sequences` takes them, or None if that needs a copy."""
    if any(x.ndim != 4 or (varlen and len(x) > 1 and x.stride(0) != x.shape[2] * x.stride(2)) for x in (q, k, v)):
        return None
    q, k, v = (_in_one_row(x.transpose(1, 2), varlen) for x in (q, k, v))
    return q, k, v


def _in_one_row(x: Tensor, varlen: bool) -> Tensor:
    return x.reshape(1, x.shape[0] * x.shape[1], *x.shape[2:]) if varlen else x


class PreparedBackward(NamedTuple):
    """It serves as long as dO and the saved tensors keep their layouts. Hooks for saved tensors may change those."""

    recognises: Callable[..., bool]
    run: Backward
    no_stats: Tensor
    layouts: Layouts | None  # of the gradients, if they are heads-first


class RepeatedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, call: tuple[Plan, AttentionParams, Others, bool]) -> Tensor:
        ctx.plan, params, others, ctx.heads_first = call
        out, lse, _, low_bits = _forward(ctx.plan, q, k, v, params, ctx.heads_first)
        ctx.save_for_backward(out, lse, low_bits, *map(savable, (q, k, v, *others)))
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        dq, dk, dv, layouts = _start_backward(ctx.plan, ctx.heads_first, dout, ctx.saved_tensors)
        gradients = free_saved_and_finish(ctx, dq), dk, dv
        if layouts is not None:
            for gradient, layout in zip(gradients, layouts, strict=True):
                gradient.as_strided_(*layout)
        return *gradients, None


def _start_backward(
    plan: Plan, heads_first: bool, dout: Tensor, saved: tuple[Tensor, ...]
) -> tuple[DeferredDq, Tensor, Tensor, Layouts | None]:
    """The gradients, and the layouts that they have yet to be given."""
    assert plan.bare is not None
    if (prepared := _prepared_backward(plan, heads_first, dout, saved)) is None:
        return *_general_backward(plan, heads_first, dout, saved), None
    out, lse, low_bits, q, k, v, *others = saved
    result, params = Result(out, lse, prepared.no_stats, low_bits), plans.completed(plan, plan.bare, others)
    return *launch_on(q, prepared.run, dout, None, q, k, v, result, params)[:3], prepared.layouts


def _prepared_backward(
    plan: Plan, heads_first: bool, dout: Tensor, saved: tuple[Tensor, ...]
) -> PreparedBackward | None:
    """The plan's own if it fits these tensors, or else a new one. It is None if the backward is more than a launch."""
    if in_a_mode() or torch.is_grad_enabled() or torch.are_deterministic_algorithms_enabled():
        return None
    is_known = plan.backward and plan.backward[0].recognises(dout, *saved[:RECOGNISED])
    if not (is_known or is_eager(dout, *saved)):
        return None
    out, _, low_bits, q, k, v, *others = saved
    addresses = dout.data_ptr() | out.data_ptr() | low_bits.data_ptr() | q.data_ptr() | k.data_ptr() | v.data_ptr()
    if addresses % 16 or (len(others) == 2 and not (others[0].is_contiguous() and others[1].is_contiguous())):
        return None
    if is_known:
        return plan.backward[0]

    assert plan.bare is not None
    views, result = _tokens_first(heads_first, dout, saved)
    if any(x.data_ptr() != view.data_ptr() for x, view in zip((dout, q, k, v, out), (*views, result.out), strict=True)):
        return None
    if (launch := dispatch.backward_for(*views, result, plans.completed(plan, plan.bare, others))) is None:
        return None
    layouts = [_heads_first_layout(x.shape) for x in (q, k, v)] if heads_first else None
    plan.backward[:] = [PreparedBackward(recogniser(dout, *saved[:RECOGNISED]), launch, result.stats, layouts)]
    return plan.backward[0]


def _heads_first_layout(shape: torch.Size) -> tuple[torch.Size, tuple[int, ...]]:
    """Of a heads-first view of a contiguous (batch, seqlen, heads, head_dim)."""
    _, heads, seqlen, head_dim = shape
    return shape, (seqlen * heads * head_dim, head_dim, heads * head_dim, 1)


def _tokens_first(
    heads_first: bool, dout: Tensor, saved: tuple[Tensor, ...]
) -> tuple[tuple[Tensor, Tensor, Tensor, Tensor], Result]:
    """dO, q, k and v as `attention` or `attend_sequences` takes them, and the forward's result."""
    out, lse, low_bits, q, k, v, *others = saved
    if heads_first:
        swapped = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        dout, out, q, k, v = (_in_one_row(x, len(others) == 2) for x in (dout, out, *swapped))
    return (dout, q, k, v), Result(out, lse, lse.new_empty(0), low_bits)


def _general_backward(
    plan: Plan, heads_first: bool, dout: Tensor, saved: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """It takes any tensors in any mode."""
    (dout, q, k, v), result = _tokens_first(heads_first, dout, saved)
    dq, dk, dv, *_ = gradients_of(dout, None, q, k, v, result, False, plans.completed(plan, plan.params, saved[6:]))
    dq = finished(dq)
    if heads_first:
        pairs = zip((dq, dk, dv), saved[3:6], strict=True)
        dq, dk, dv = (gradient.view(x.transpose(1, 2).shape).transpose(1, 2) for gradient, x in pairs)
    return dq, dk, dv


# Function.apply first looks through its arguments for torch.func's wrappers, which a plan has ruled out.
_apply = super(torch.autograd.Function, RepeatedAttention).apply
