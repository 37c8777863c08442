"""The two roads from autograd to the passes: registered ops, which all of torch understands, and a short one.

Both take q, k, v and then the fields of `Options`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import is_plain
from ..low_bits import SHIFT
from ..params import Result
from . import passes
from .checks import refuse_tangent
from .options import SCHEMA, TENSORS, Options

QKV = "Tensor q, Tensor k, Tensor v"
RESULT = "Tensor out, Tensor lse, Tensor stats, Tensor low_bits"
DIFFERENTIABLE = 5  # q, k, v, bias and sinks


def _forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return _as_tensors(passes.forward(q, k, v, Options(*options)))


def _as_tensors(result: Result) -> tuple[Tensor, ...]:
    """An op cannot return None."""
    out, lse, stats, low_bits = result
    return out, lse, stats, out.new_empty(0, dtype=torch.int8) if low_bits is None else low_bits


def _plain_backward(dout: Tensor, dlse: Tensor | None, of_bias: bool, *saved: Any) -> Sequence[Tensor | None]:
    out, lse, stats, low_bits, q, k, v, *rest = saved
    options = Options(*rest)
    if q.dtype in SHIFT and not options.saves_low_bits:
        # The forward could not tell that a backward would follow: vmap hides that, and a traced graph does not know.
        result = passes.forward(q, k, v, options._replace(saves_low_bits=True, may_decode=False))
    else:
        result = Result(out, lse, stats, low_bits if options.saves_low_bits else None)
    return passes.backward(dout, dlse, q, k, v, result, of_bias, options)


def _backward(dout: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """An op cannot return None."""
    return tuple(dout.new_empty(0) if x is None else x for x in _plain_backward(dout, *rest))


forward = torch.library.custom_op(
    "flashtrio::forward", _forward, mutates_args=(), schema=f"({QKV}, {SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)"
)
backward = torch.library.custom_op(
    "flashtrio::backward", _backward, mutates_args=(),
    schema=f"(Tensor dout, Tensor? dlse, bool of_bias, {RESULT}, {QKV}, {SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)  # fmt: skip


@forward.register_fake
def _empty_result(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return _as_tensors(passes.empty_result(q, k, v, Options(*options)))


@backward.register_fake
def _empty_gradients(dout: Tensor, dlse: Tensor | None, of_bias: bool, *saved: Any) -> tuple[Tensor, ...]:
    _, _, _, _, q, k, v, bias, sinks, *_ = saved
    inputs = q, k, v, bias if of_bias else None, sinks
    return tuple(dout.new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs)


def save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*output, *map(savable, inputs[: 3 + TENSORS]))
    ctx.numbers = inputs[3 + TENSORS :]
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def savable(x: Tensor | None) -> Tensor | None:
    """Autograd cannot save a tensor that was made under torch.inference_mode(), so it gets a copy."""
    if x is None or not x.is_inference():
        return x
    unexpanded = x[tuple(slice(1) if stride == 0 else slice(None) for stride in x.stride())]
    return unexpanded.clone().expand(x.shape)


def differentiate(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: Tensor | None, run: Callable[..., Any] | None = None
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


def plain_forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Sequence[Any]:
    """`forward`, for a call that `is_plain`."""
    if torch.is_grad_enabled() and torch._C._any_requires_grad(q, k, v, options.bias, options.sinks):
        return _apply(q, k, v, *options)
    return passes.forward(q, k, v, options)
