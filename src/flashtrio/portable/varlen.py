"""The passes over packed sequences: gather a chunk into a batch, run it, and scatter its results back.

A sequence that exceeds max_seqlen does not fit its batch. Only the CPU can raise for that, so its results are NaN.
"""

import torch
from torch import Tensor

from ..params import AttentionParams, Gradients, Result
from . import batched
from .chunks import Plan


def forward(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Result:
    plan, (_, tokens, heads, _) = Plan(q, k, params), q.shape
    lse = q.new_full((tokens + 1, heads), -torch.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    out = lse.new_zeros(tokens + 1, heads, v.shape[3])
    if params.sinks is not None:
        lse.copy_(params.sinks)
    stats = torch.stack([lse, torch.ones_like(lse)], 2)

    for queries, keys, own, places in plan:
        part = batched.forward(queries.gather(q[0]), keys.gather(k[0]), keys.gather(v[0]), own, places)
        queries.scatter(part.out, out)
        queries.scatter(part.lse.movedim(-1, 1), lse)
        queries.scatter(part.stats.movedim(-1, 1), stats)

    spoiled = plan.spoiled(0)
    return Result(_finished(out, spoiled), _finished(lse, spoiled, -1), _finished(stats, spoiled, -1))


def backward(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result, params: AttentionParams
) -> Gradients:
    plan, stats = Plan(q, k, params), result.stats[0].movedim(-1, 0)
    dq, dk, dv = (x.new_zeros(x.shape[1] + 1, *x.shape[2:]) for x in (q, k, v))
    delta = stats.new_zeros(dq.shape[:2])
    if dlse is not None:
        delta[:-1] = -dlse[0].mT

    for queries, keys, own, places in plan:
        own_dout, own_q, own_out = (queries.gather(x[0]) for x in (dout, q, result.out))
        own_dlse = None if dlse is None else queries.gather(dlse[0].mT).mT
        own_stats = queries.gather(stats, torch.inf).movedim(1, -1)  # which gives the padding weights of zero
        own_k, own_v = keys.gather(k[0]), keys.gather(v[0])
        part = batched.backward(own_dout, own_dlse, own_q, own_k, own_v, own_out, own_stats, own, places)
        assert part.delta is not None
        queries.scatter(part.dq, dq)
        queries.scatter(part.delta.mT, delta)
        keys.scatter(part.dk, dk)
        keys.scatter(part.dv, dv)

    spoiled_q, spoiled_k = plan.spoiled(0), plan.spoiled(1)
    dq, dk, dv = _finished(dq, spoiled_q), _finished(dk, spoiled_k), _finished(dv, spoiled_k)
    return Gradients(dq, dk, dv, None, _finished(delta, spoiled_q, -1))


def _finished(x: Tensor, spoiled: Tensor, token_axis: int = 1) -> Tensor:
    """(tokens + 1, ...) without its spare token, as a batch of 1."""
    x = x[:-1].masked_fill_(spoiled.view(-1, *[1] * (x.ndim - 1)), torch.nan)
    return x[None].movedim(1, token_axis).clone(memory_format=torch.contiguous_format)
