"""The two roads from autograd to the passes: registered ops, which all of torch understands, and a short one.

Both take q, k, v and then the fields of `Options`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..scoring import Result
from . import passes
from .eager import is_plain
from .options import SCHEMA, TENSORS, Options
from .problem import refuse_tangent

QKV = "Tensor q, Tensor k, Tensor v"
DIFFERENTIABLE = 5  # q, k, v, bias and sinks


def _forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return tuple(passes.forward(q, k, v, Options(*options)))


def _plain_backward(dout: Tensor, dlse: Tensor | None, of_bias: bool, *saved: Any) -> Sequence[Tensor | None]:
    out, lse, stats, q, k, v, *options = saved
    return passes.backward(dout, dlse, q, k, v, Result(out, lse, stats), of_bias, Options(*options))


def _backward(dout: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """An op cannot return None."""
    return tuple(dout.new_empty(0) if x is None else x for x in _plain_backward(dout, *rest))


forward = torch.library.custom_op(
    "flashtrio::forward", _forward, mutates_args=(), schema=f"({QKV}, {SCHEMA}) -> (Tensor, Tensor, Tensor)"
)
backward = torch.library.custom_op(
    "flashtrio::backward", _backward, mutates_args=(),
    schema=f"(Tensor dout, Tensor? dlse, bool of_bias, Tensor out, Tensor lse, Tensor stats, {QKV}, {SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)  # fmt: skip


@forward.register_fake
def _empty_result(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return tuple(passes.empty_result(q, k, v, Options(*options)))


@backward.register_fake
def _empty_gradients(dout: Tensor, dlse: Tensor | None, of_bias: bool, *saved: Any) -> tuple[Tensor, ...]:
    _, _, _, q, k, v, bias, sinks, *_ = saved
    inputs = q, k, v, bias if of_bias else None, sinks
    return tuple(dout.new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs)


def save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[: 3 + TENSORS])
    ctx.numbers = inputs[3 + TENSORS :]
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def differentiate(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: Tensor | None, *, run: Callable[..., Any] | None = None
) -> tuple[Tensor | None, ...]:
    saved, wanted = ctx.saved_tensors, ctx.needs_input_grad
    dout = torch.zeros_like(saved[0]) if dout is None else dout
    refuse_tangent("the output's gradient", dout)
    refuse_tangent("the LSE's gradient", dlse)
    if run is None:  # under create_graph the op records itself, and raises if a second derivative reaches it
        run = _plain_backward if not torch.is_grad_enabled() and is_plain(dout, dlse, *saved) else backward
    dq, dk, dv, dbias, dsinks = run(dout, dlse, wanted[3], *saved, *ctx.numbers)
    rest = [None] * (len(wanted) - DIFFERENTIABLE)
    return dq, dk, dv, dbias if wanted[3] else None, dsinks if wanted[4] else None, *rest


forward.register_autograd(differentiate, setup_context=save)


class Attention(torch.autograd.Function):
    """In the old style: with `setup_context`, each call would inspect the signature."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        output = _forward(*inputs)
        save(ctx, inputs, output)
        return output

    backward: Any = staticmethod(differentiate)


# Function.apply first looks through its arguments for torch.func's wrappers, which `is_plain` has ruled out.
_apply = super(torch.autograd.Function, Attention).apply


def plain_forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Sequence[Tensor]:
    """`forward`, for a call that `is_plain`."""
    if torch.is_grad_enabled() and torch._C._any_requires_grad(q, k, v, options.bias, options.sinks):
        return _apply(q, k, v, *options)
    return passes.forward(q, k, v, options)
