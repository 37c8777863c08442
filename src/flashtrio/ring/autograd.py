"""The two rounds as one differentiable function."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api.eager import on_device_of
from ..api.options import Options
from ..api.problem import refuse_tangent
from . import rounds
from .agreement import agreed, check_ordinary
from .link import Link
from .merge import Merged


class Call(NamedTuple):
    causal: bool
    options: Options
    link: Link
    number: int  # of the forward's agreement


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: Call) -> tuple[Tensor, Tensor]:
        with call.link.in_step():
            merged, has_stats = on_device_of(q, rounds.forward, q, k, v, sinks, call.causal, call.options, call.link)
            out = merged.out.to(q.dtype)
        ctx.save_for_backward(q, k, v, sinks, *(merged if has_stats else merged._replace(out=out)))
        ctx.call, ctx.has_stats = call, has_stats
        ctx.set_materialize_grads(False)
        return out, merged.lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        causal, options, link, number = ctx.call
        with agreed(link, "ring_attention's backward", dlse if dout is None else dout) as agreement:
            q, k, v, sinks, *saved = ctx.saved_tensors
            if torch.is_grad_enabled():
                raise RuntimeError("ring_attention is differentiable once, so it takes no create_graph=True")
            for name, x in (("the output's gradient", dout), ("the LSE's gradient", dlse)):
                check_ordinary(name, x)
                refuse_tangent(name, x)
            agreement.facts["the call that they differentiate"] = f"number {number}"

        with link.in_step():
            merged, dsinks = Merged(*saved), None
            dout = q.new_zeros(merged.out.shape) if dout is None else dout
            dlse = None if dlse is None else dlse.masked_fill(merged.lse == -torch.inf, 0)
            grads = on_device_of(q, rounds.backward, dout, dlse, q, k, v, merged, ctx.has_stats, causal, options, link)
            if ctx.needs_input_grad[3]:
                dsinks = merged.gradients_of_part(dout, dlse, 0.0, sinks[:, None])[1].sum((0, 2))
        return *grads, dsinks, None
