"""The two torch.library ops, and the autograd formula that joins them. `kernel` names a subpackage."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..scoring import Gradients, Result, Scoring
from . import platform


class Passes(NamedTuple):
    forward: str  # the modules that hold them, imported on first use: a CPU needs neither Triton nor CUDA
    backward: str
    saves_stats: bool


PASSES = {
    "v3": Passes("v3.forward", "v2.backward", saves_stats=False),  # v3 borrows v2's backward
    "v2": Passes("v2.forward", "v2.backward", saves_stats=False),
    "v1": Passes("v1.forward", "v1.backward", saves_stats=True),
    "portable": Passes("portable.attention", "portable.attention", saves_stats=True),
}


@torch.library.custom_op("flashtrio::forward", mutates_args=())
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    scale: float,
    causal: bool,
    dropout_p: float,
    kernel: str,
) -> tuple[Tensor, Tensor, Tensor]:
    if q.numel() == 0 or k.numel() == 0:
        out, lse, stats = _empty_result(q, k, v, mask, seed, scale, causal, dropout_p, kernel)
        return out.zero_(), lse.fill_(-torch.inf), stats.zero_()
    module = PASSES[kernel].forward
    with _on_device_of(q):
        inputs = _widened(module, q, k, v)
        out, lse, stats = _function(module, "forward")(*inputs, Scoring(scale, causal, mask, dropout_p, seed))
    return out.to(q.dtype), lse, stats


@torch.library.custom_op("flashtrio::backward", mutates_args=())
def backward(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    stats: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    scale: float,
    causal: bool,
    dropout_p: float,
    kernel: str,
) -> tuple[Tensor, Tensor, Tensor]:
    if q.numel() == 0 or k.numel() == 0:
        return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    module, dtype = PASSES[kernel].backward, q.dtype
    with _on_device_of(q):
        dout, q, k, v, out = _widened(module, dout, q, k, v, out)
        if dlse is not None:  # arithmetic on an LSE of -inf sends back NaN, which must not reach the keys
            dlse = dlse.masked_fill(lse == -torch.inf, 0).contiguous()
        result, scoring = (
            Result(out, lse.contiguous(), stats.contiguous()),
            Scoring(scale, causal, mask, dropout_p, seed),
        )
        dq, dk, dv = _function(module, "backward")(dout, dlse, q, k, v, result, scoring)
    return dq.to(dtype), dk.to(dtype), dv.to(dtype)


def _empty_result(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, seqlen_q, heads, _ = q.shape
    lse = q.new_empty((batch, heads, seqlen_q), dtype=torch.promote_types(q.dtype, torch.float32))
    stats = lse.new_empty((batch, heads, 2, seqlen_q) if PASSES[options[-1]].saves_stats else (0,))
    return q.new_empty((batch, seqlen_q, heads, v.shape[3])), lse, stats


def _empty_gradients(dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Gradients:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    q, k, v, mask, seed, *ctx.options = inputs
    ctx.save_for_backward(q, k, v, *output, mask, seed)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    dout = torch.zeros_like(saved[3]) if dout is None else dout
    return *backward(dout, dlse, *saved, *ctx.options), *[None] * 6


forward.register_fake(_empty_result)
backward.register_fake(_empty_gradients)
forward.register_autograd(_differentiate, setup_context=_save)


@functools.cache
def _function(module: str, name: str) -> Callable[..., Any]:
    return getattr(importlib.import_module(f"..{module}", __package__), name)


def _widened(module: str, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Triton's interpreter multiplies bfloat16 wrongly, so there the Triton kernels get it as float32."""
    if tensors[0].dtype == torch.bfloat16 and module.startswith(("v1", "v2")) and platform.interpreting():
        return tuple(x.float() for x in tensors)
    return tensors


@contextlib.contextmanager
def _on_device_of(x: Tensor) -> Iterator[None]:
    """Make x's device current, and keep autocast from narrowing the float32 matmuls of `portable`."""
    kind = x.device.type
    with contextlib.ExitStack() as stack:
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if kind == "cuda":
            stack.enter_context(torch.cuda.device(x.device))
            torch.cuda.set_device(x.device)  # a new thread, such as autograd's, has no CUDA context until this call
        yield
