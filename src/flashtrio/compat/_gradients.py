"""Inputs that flash-attn takes with gradients on, though it has no gradient for them."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from ._arguments import AS_IT_IS

OF_CACHE = "flash_attn_with_kvcache has no gradient. Train with flash_attn_func"


def without_gradients() -> contextlib.AbstractContextManager[Any]:
    """Entering torch.no_grad() costs a server's step several microseconds, and a server has mostly entered it."""
    return torch.no_grad() if torch.is_grad_enabled() else AS_IT_IS


def refusing_backward(out: Tensor, lse: Tensor, *inputs: Tensor | None, why: str = OF_CACHE) -> tuple[Tensor, Tensor]:
    """The same values, tied to the inputs that require a gradient by a step whose backward raises.

    flash-attn gives those inputs no gradient, so inference works with gradients left on, and training silently fails.
    """
    trained = [x for x in inputs if x is not None and x.requires_grad] if torch.is_grad_enabled() else []
    if not trained:
        return out, lse
    zero = _zero(torch.stack([x[(slice(1),) * x.ndim].float().sum() for x in trained]), why, False).sum()
    return out + zero, lse + zero


@torch.library.custom_op("flashtrio::no_gradient", mutates_args=())
def _zero(x: Tensor, why: str, backward: bool) -> Tensor:
    """An op, so that a compiled backward raises when it runs, and not when it is traced."""
    if backward:
        raise NotImplementedError(why)
    return x.new_zeros(x.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.why = inputs[1]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    return _zero(gradient, ctx.why, True), None, None


_zero.register_fake(lambda x, why, backward: x.new_empty(x.shape))
_zero.register_autograd(_differentiate, setup_context=_remember)
