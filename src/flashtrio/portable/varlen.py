"""The passes over varlen sequences: gather a chunk into a batch, run it, and scatter its results back.

A sequence that exceeds max_seqlen does not fit its batch. Only the CPU can raise for that, so its results are NaN.
"""

import torch
from torch import Tensor

from ..params import AttentionParams, Gradients, Result
from . import batched
from .chunks import Plan


def forward(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Result:
    plan = Plan(q, k, params)
    _, tokens, heads, _ = q.shape
    lse = q.new_full((tokens + 1, heads), -torch.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    out = lse.new_zeros(tokens + 1, heads, v.shape[3])
    if params.sinks is not None:
        lse.copy_(params.sinks)
    stats = torch.stack([lse, torch.ones_like(lse)], 2)

    for queries, keys, chunk_params, places in plan:
        chunk = batched.forward(queries.gather(q[0]), keys.gather(k[0]), keys.gather(v[0]), chunk_params, places)
        queries.scatter(chunk.out, out)
        queries.scatter(chunk.lse.movedim(-1, 1), lse)
        queries.scatter(chunk.stats.movedim(-1, 1), stats)

    invalid = plan.invalid(0)
    return Result(_as_batch(out, invalid), _as_batch(lse, invalid, -1), _as_batch(stats, invalid, -1))


def backward(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result, params: AttentionParams
) -> Gradients:
    plan = Plan(q, k, params)
    stats = result.stats[0].movedim(-1, 0)
    dq, dk, dv = (x.new_zeros(x.shape[1] + 1, *x.shape[2:]) for x in (q, k, v))
    delta = stats.new_zeros(dq.shape[:2])
    if dlse is not None:
        delta[:-1] = -dlse[0].mT

    for queries, keys, chunk_params, places in plan:
        chunk_dout, chunk_q, chunk_out = (queries.gather(x[0]) for x in (dout, q, result.out))
        chunk_dlse = None if dlse is None else queries.gather(dlse[0].mT).mT
        chunk_stats = queries.gather(stats, torch.inf).movedim(1, -1)  # With m = inf the padding's weights are zero.
        chunk_k, chunk_v = keys.gather(k[0]), keys.gather(v[0])
        chunk = batched.backward(
            chunk_dout, chunk_dlse, chunk_q, chunk_k, chunk_v, chunk_out, chunk_stats, chunk_params, places
        )
        assert chunk.delta is not None
        queries.scatter(chunk.dq, dq)
        queries.scatter(chunk.delta.mT, delta)
        keys.scatter(chunk.dk, dk)
        keys.scatter(chunk.dv, dv)

    invalid_q, invalid_k = plan.invalid(0), plan.invalid(1)
    dq = _as_batch(dq, invalid_q)
    dk = _as_batch(dk, invalid_k)
    dv = _as_batch(dv, invalid_k)
    return Gradients(dq, dk, dv, None, _as_batch(delta, invalid_q, -1))


def _as_batch(x: Tensor, invalid: Tensor, token_axis: int = 1) -> Tensor:
    """Turns (tokens + 1, ...) into a batch of 1 without the spare token. Invalid tokens become NaN."""
    x = x[:-1].masked_fill_(invalid.view(-1, *[1] * (x.ndim - 1)), torch.nan)
    return x[None].movedim(1, token_axis).clone(memory_format=torch.contiguous_format)
