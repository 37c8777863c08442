"""The two rounds as one differentiable function."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import on_device_of, savable
from ..api.checks import refuse_tangent
from ..low_bits import low_bits_of, with_low_bits
from ..params import AttentionParams
from . import rounds
from .agreement import agreed, check_ordinary
from .layouts import Part
from .link import Link
from .merge import Merged


class Call(NamedTuple):
    parts: list[Part]
    params: AttentionParams
    link: Link
    number: int  # of the forward's agreement


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: Call) -> tuple[Tensor, Tensor]:
        with call.link.in_step():
            merged, has_stats = on_device_of(q, rounds.forward, q, k, v, sinks, call.parts, call.params, call.link)
            out = merged.out.to(q.dtype)
        low_bits = None
        if call.params.saves_low_bits:
            merged, low_bits = merged._replace(out=out), low_bits_of(merged.out, q.dtype)
        ctx.save_for_backward(*map(savable, (q, k, v, sinks)), low_bits, *merged)
        ctx.call, ctx.has_stats = call, has_stats
        ctx.set_materialize_grads(False)
        return out, merged.lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        parts, params, link, number = ctx.call
        with agreed(link, "ring_attention's backward", dlse if dout is None else dout) as agreement:
            q, k, v, sinks, low_bits, *saved = ctx.saved_tensors
            if torch.is_grad_enabled():
                raise RuntimeError("ring_attention is differentiable once, so it takes no create_graph=True")
            for name, x in (("the output's gradient", dout), ("the LSE's gradient", dlse)):
                check_ordinary(name, x)
                refuse_tangent(name, x)
            agreement.facts["the call that they differentiate"] = f"number {number}"

        with link.in_step():
            merged, dsinks = Merged(*saved), None
            if low_bits is not None:
                merged = merged._replace(out=with_low_bits(merged.out, low_bits))
            dout = q.new_zeros(merged.out.shape) if dout is None else dout
            dlse = None if dlse is None else dlse.masked_fill(merged.lse == -torch.inf, 0)
            grads = on_device_of(q, rounds.backward, dout, dlse, q, k, v, merged, ctx.has_stats, parts, params, link)
            if ctx.needs_input_grad[3]:
                dsinks = merged.gradients_of_part(dout, dlse, 0.0, sinks[:, None])[1].sum((0, 2))
        return *grads, dsinks, None
