"""Autograd's rules beyond the plain backward: forward mode, and second derivatives by any pair of modes.

Let J be the Jacobian of (O, LSE) in the inputs, and H(g) the Hessian of their product with g = (dO, dLSE).
A direction t is a tangent for each input. Every rule is made of four products, and none keeps a matrix of scores.

    Tangent           J t, the Jacobian-vector product
    Backward          J^T g, the vector-Jacobian product
    HessianProduct    H(g) t, the Hessian-vector product
    SecondTangent     how J t changes along another direction

`call` stands for the arguments of `flashtrio::forward`, of which the first five are differentiable. The sixth holds the
tensors that a score_mod trains, which have only their first gradient. Dynamo cannot trace these Functions, so every way
into them from a compiled region is closed to it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import savable, without_dynamo
from ..params import Direction

OPS = torch.ops.flashtrio
DIFFERENTIABLE = len(Direction._fields)  # q, k, v, the bias and the sinks
BIAS, SINKS, TRAINED = 3, 4, 5  # These are their places in a call. A direction has the first two.
BEFORE_CALL = 7  # `flashtrio::backward` first takes dO, dLSE, `of_bias` and the forward's four results.
THIRD = "attention has first and second derivatives, and this asks for a third"
OF_TRAINED = "a tensor that score_mod captures has a gradient, but no second derivative. Detach it, or pass a bias"
Tensors = Sequence[Tensor | None]


@without_dynamo
def apply(function: Any, *inputs: Any) -> Any:
    return function.apply(*inputs)


class _OpFunction(torch.autograd.Function):
    """torch.func cannot differentiate an op, and an op has no rule for forward mode. A Function around it has both."""

    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        tensors = [savable(x) if isinstance(x, Tensor) else None for x in inputs]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.numbers = [None if isinstance(x, Tensor) else x for x in inputs]
        ctx.set_materialize_grads(False)


def _inputs(ctx: Any) -> list[Any]:
    return [number if x is None else x for x, number in zip(ctx.saved_tensors, ctx.numbers, strict=True)]


def _any(tensors: Tensors) -> bool:
    return any(x is not None for x in tensors)


def padded(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    """One gradient for each input, which is None unless it is wanted."""
    rest = (None,) * (len(ctx.needs_input_grad) - len(gradients))
    return tuple(x if wanted else None for x, wanted in zip(gradients + rest, ctx.needs_input_grad, strict=True))


def _as_direction(tensors: Tensors, of_bias: bool, call: Sequence[Any]) -> Tensors:
    """Leaves out the tangents of the empty tensors that an op returns in place of None."""
    return *tensors[:BIAS], tensors[BIAS] if of_bias else None, None if call[SINKS] is None else tensors[SINKS]


def _refuse_trained(call: Sequence[Any]) -> None:
    if call[TRAINED] is not None:
        raise NotImplementedError(OF_TRAINED)


def _total(parts: Sequence[Sequence[Tensor]]) -> tuple[Tensor, ...]:
    return tuple(sum(rest, first) for first, *rest in zip(*parts, strict=True))


class Tangent(_OpFunction):
    """Its inputs are a direction, a call, and that call's output and low bits, which count as constants."""

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, Tensor]:
        return OPS.tangent(*inputs)

    @staticmethod
    @without_dynamo
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, wanted = _inputs(ctx), ctx.needs_input_grad
        direction, call = inputs[:DIFFERENTIABLE], inputs[DIFFERENTIABLE:-2]
        _refuse_trained(call)
        q, _, v = call[:3]
        dout = q.new_zeros(*q.shape[:3], v.shape[3]) if dout is None else dout
        of_direction: Tensors = (None,) * DIFFERENTIABLE
        of_call: Tensors = ()
        if any(wanted[:DIFFERENTIABLE]):
            results = OPS.forward(*[x.detach() if isinstance(x, Tensor) else x for x in call])
            of_direction = Backward.apply(dout, dlse, wanted[BIAS], *results, *call)[:DIFFERENTIABLE]
        if any(wanted[DIFFERENTIABLE:]):
            of_call = _hessian_product(dout, dlse, wanted[DIFFERENTIABLE + BIAS], direction, call)
        return padded(ctx, *of_direction, *of_call)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        inputs = _inputs(ctx)
        direction, call = inputs[:DIFFERENTIABLE], inputs[DIFFERENTIABLE:-2]
        parts = []
        if _any(tangents[:DIFFERENTIABLE]):
            parts.append(Tangent.apply(*tangents[:DIFFERENTIABLE], *inputs[DIFFERENTIABLE:]))
        if _any(tangents[DIFFERENTIABLE:]):
            parts.append(SecondTangent.apply(*direction, *tangents[DIFFERENTIABLE : 2 * DIFFERENTIABLE], *call))
        return _total(parts)


class Backward(_OpFunction):
    """Its inputs are those of `flashtrio::backward`. The forward's results count as constants, since H covers them."""

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        return OPS.backward(*inputs)

    @staticmethod
    @without_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, wanted = _inputs(ctx), ctx.needs_input_grad
        (dout, dlse, of_bias, out, _, _, low_bits), call = inputs[:BEFORE_CALL], inputs[BEFORE_CALL:]
        _refuse_trained(call)
        direction = _as_direction(gradients, of_bias, call)
        of_gradients = Tangent.apply(*direction, *call, out, low_bits) if any(wanted[:2]) else (None, None)
        of_call: Tensors = ()
        if any(wanted[BEFORE_CALL:]):
            of_call = _hessian_product(dout, dlse, wanted[BEFORE_CALL + BIAS], direction, call)
        return padded(ctx, *of_gradients, *[None] * (BEFORE_CALL - 2), *of_call)

    @staticmethod
    def jvp(ctx: Any, tdout: Tensor | None, tdlse: Tensor | None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        dout, dlse, of_bias, *rest = inputs = _inputs(ctx)
        direction = tangents[BEFORE_CALL - 2 :][:DIFFERENTIABLE]
        _refuse_trained(inputs[BEFORE_CALL:])
        parts = []
        if _any(direction):
            parts.append((*_hessian_product(dout, dlse, of_bias, direction, inputs[BEFORE_CALL:]), dout.new_empty(0)))
        if _any((tdout, tdlse)):
            parts.append(Backward.apply(torch.zeros_like(dout) if tdout is None else tdout, tdlse, of_bias, *rest))
        return _total(parts)


class _SecondOrder(_OpFunction):
    """A Function that has no derivative, because that would be attention's third."""

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> Any:
        raise NotImplementedError(THIRD)

    @staticmethod
    def jvp(ctx: Any, *_: Tensor | None) -> Any:
        raise NotImplementedError(THIRD)


class SecondTangent(_SecondOrder):
    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, Tensor]:
        return OPS.second_tangent(*inputs)


class _RefuseThirdDerivative(_SecondOrder):
    """The identity, whose backward raises. Autograd runs that only if it needs a gradient that passes through."""

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)


def _hessian_product(
    dout: Tensor, dlse: Tensor | None, of_bias: bool, direction: Tensors, call: Sequence[Any]
) -> tuple[Tensor, ...]:
    """torch.autograd.functional.hvp differentiates this in the direction alone, which is still a second derivative."""
    held = [None if x is None else _RefuseThirdDerivative.apply(x) for x in (dout, dlse, *call[:DIFFERENTIABLE])]
    return HessianProduct.apply(*held[:2], of_bias, *direction, *held[2:], *call[DIFFERENTIABLE:])


class HessianProduct(_SecondOrder):
    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        return OPS.hessian_product(*inputs)

    @staticmethod
    @without_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        """H is symmetric, so the gradient of its direction is one more product."""
        dout, dlse, of_bias, *rest = _inputs(ctx)
        direction = _as_direction(gradients, of_bias, rest[DIFFERENTIABLE:])
        products = HessianProduct.apply(dout, dlse, ctx.needs_input_grad[3 + BIAS], *direction, *rest[DIFFERENTIABLE:])
        return padded(ctx, None, None, None, *products)
