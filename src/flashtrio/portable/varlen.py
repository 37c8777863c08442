"""The passes over varlen sequences: gather a chunk into a batch, run it, and scatter its results back.

A sequence that exceeds max_seqlen does not fit its batch. Only the CPU can raise for that, so its results are NaN.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..params import AttentionParams, Direction, Gradients, Result, finished
from . import batched, derivatives
from .chunks import Chunk, Plan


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
    return Result(as_batch(out, invalid), as_batch(lse, invalid, -1), as_batch(stats, invalid, -1))


def backward(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result, params: AttentionParams
) -> Gradients:
    plan = Plan(q, k, params)
    stats = result.stats[0].movedim(-1, 0)
    dq, dk, dv = (x.new_zeros(x.shape[1] + 1, *x.shape[2:]) for x in (q, k, v))
    delta = stats.new_zeros(dq.shape[:2])
    dtrained = None if params.trained is None else torch.zeros_like(params.trained)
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
        queries.scatter(finished(chunk.dq), dq)
        queries.scatter(chunk.delta.mT, delta)
        keys.scatter(chunk.dk, dk)
        keys.scatter(chunk.dv, dv)
        if dtrained is not None and chunk.dtrained is not None:
            dtrained += chunk.dtrained

    invalid_q, invalid_k = plan.invalid(0), plan.invalid(1)
    dq = as_batch(dq, invalid_q)
    dk = as_batch(dk, invalid_k)
    dv = as_batch(dv, invalid_k)
    return Gradients(dq, dk, dv, None, as_batch(delta, invalid_q, -1), dtrained)


def tangents(
    run: Callable[..., tuple[Tensor, Tensor]], q: Tensor, k: Tensor, v: Tensor, directions: list[Direction],
    params: AttentionParams, without_keys: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`run` gives a batch's tangents of O and of the LSE. `without_keys` is the latter for a row that has no keys."""
    plan = Plan(q, k, params)
    _, tokens, heads, _ = q.shape
    tout = q.new_zeros(tokens + 1, heads, v.shape[3])
    tlse = q.new_zeros(tokens + 1, heads, dtype=torch.promote_types(q.dtype, torch.float32))
    if without_keys is not None:
        tlse.copy_(without_keys)

    for chunk in plan:
        inputs, *moves = (_gathered(chunk, each) for each in (Direction(q, k, v), *directions))
        chunk_tout, chunk_tlse = run(*inputs[:3], *moves, chunk.params, chunk.places)
        chunk.queries.scatter(chunk_tout, tout)
        chunk.queries.scatter(chunk_tlse.mT, tlse)

    invalid = plan.invalid(0)
    return as_batch(tout, invalid), as_batch(tlse, invalid, -1)


def hessian_product(
    dout: Tensor, dlse: Tensor, q: Tensor, k: Tensor, v: Tensor, direction: Direction, params: AttentionParams
) -> Direction:
    plan = Plan(q, k, params)
    tdq, tdk, tdv = (x.new_zeros(x.shape[1] + 1, *x.shape[2:]) for x in (q, k, v))
    tdsinks = None if params.sinks is None else torch.zeros_like(params.sinks)

    for chunk in plan:
        seeds = chunk.queries.gather(dout[0]), chunk.queries.gather(dlse[0].mT).mT  # The padding's zeros add nothing.
        inputs, move = (_gathered(chunk, each) for each in (Direction(q, k, v), direction))
        product = derivatives.hessian_product(*seeds, inputs.q, inputs.k, inputs.v, move, chunk.params, chunk.places)
        chunk.queries.scatter(product.q, tdq)
        chunk.keys.scatter(product.k, tdk)
        chunk.keys.scatter(product.v, tdv)
        if tdsinks is not None and product.sinks is not None:
            tdsinks += product.sinks

    invalid_q, invalid_k = plan.invalid(0), plan.invalid(1)
    return Direction(as_batch(tdq, invalid_q), as_batch(tdk, invalid_k), as_batch(tdv, invalid_k), None, tdsinks)


def _gathered(chunk: Chunk, x: Direction) -> Direction:
    return x._replace(q=chunk.queries.gather(x.q[0]), k=chunk.keys.gather(x.k[0]), v=chunk.keys.gather(x.v[0]))


def as_batch(x: Tensor, invalid: Tensor, token_axis: int = 1) -> Tensor:
    """Turns (tokens + 1, ...) into a batch of 1 without the spare token. Invalid tokens become NaN."""
    x = x[:-1].masked_fill_(invalid.view(-1, *[1] * (x.ndim - 1)), torch.nan)
    return x[None].movedim(1, token_axis).clone(memory_format=torch.contiguous_format)
