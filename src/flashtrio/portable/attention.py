"""The entry points of the forward and of its derivatives. They choose between a batch and varlen sequences."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..low_bits import with_low_bits
from ..params import AttentionParams, BlockLists, Direction, Gradients, Result
from . import batched, derivatives, varlen
from .dropout import Places


def forward(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Result:
    if _needs_single_sequences(params):
        return Result(*_by_sequence(_forward, (q, k, v), params))
    return _forward(q, k, v, params)


def backward(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result, params: AttentionParams
) -> Gradients:
    inputs = dout, dlse, q, k, v, result
    if not _needs_single_sequences(params):
        return _backward(*inputs, params)
    shares_bias = params.bias_gradient and params.bias is not None and len(params.bias) == 1
    if shares_bias or params.trained is not None:
        # All sequences add to these gradients, so the whole batch computes them at once.
        shared = _backward(*inputs, params)
        own = backward(*inputs, params._replace(bias_gradient=params.bias_gradient and not shares_bias, trained=None))
        return own._replace(dbias=shared.dbias if shares_bias else own.dbias, dtrained=shared.dtrained)
    return Gradients(*_by_sequence(_backward, inputs, params))


def tangent(q: Tensor, k: Tensor, v: Tensor, direction: Direction, params: AttentionParams) -> tuple[Tensor, Tensor]:
    if params.varlen is None:
        return derivatives.tangent(q, k, v, direction, params)
    return varlen.tangents(derivatives.tangent, q, k, v, [direction], params, direction.sinks)


def second_tangent(
    q: Tensor, k: Tensor, v: Tensor, one: Direction, other: Direction, params: AttentionParams
) -> tuple[Tensor, Tensor]:
    if params.varlen is None:
        return derivatives.second_tangent(q, k, v, one, other, params)
    return varlen.tangents(derivatives.second_tangent, q, k, v, [one, other], params)


def hessian_product(
    dout: Tensor, dlse: Tensor, q: Tensor, k: Tensor, v: Tensor, direction: Direction, params: AttentionParams
) -> Direction:
    run = derivatives.hessian_product if params.varlen is None else varlen.hessian_product
    return run(dout, dlse, q, k, v, direction, params)


def _forward(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, places: Places | None = None) -> Result:
    result = batched.forward(q, k, v, params, places) if params.varlen is None else varlen.forward(q, k, v, params)
    return result.rounded_to(q.dtype, params.saves_low_bits)


def _backward(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result, params: AttentionParams,
    places: Places | None = None,
) -> Gradients:  # fmt: skip
    if result.low_bits is not None:
        result = result._replace(out=with_low_bits(result.out, result.low_bits))
    if params.varlen is None:
        return batched.backward(dout, dlse, q, k, v, result.out, result.stats, params, places)
    return varlen.backward(dout, dlse, q, k, v, result, params)


def _needs_single_sequences(params: AttentionParams) -> bool:
    """Whether each sequence must run alone.

    The tiles and the order of torch's own sums depend on the batch size, and a deterministic result must not. Dropout
    is drawn by position in the batch, so with it the batch stays whole. varlen.py separates its sequences itself.
    """
    return params.deterministic and params.seed is None and params.varlen is None


def _by_sequence(run: Callable[..., Any], inputs: tuple[Any, ...], params: AttentionParams) -> list[Any]:
    """Calls `run` once for each sequence, and concatenates the results."""

    def input_of(x: Any, index: int) -> Any:
        if isinstance(x, Result):
            return Result(*(input_of(field, index) for field in x))
        # BLAS also picks its kernel by alignment, which a copy makes the same for every sequence.
        return None if x is None else x[index : index + 1].clone()

    def option_of(x: Any, index: int) -> Any:
        if isinstance(x, BlockLists):
            return BlockLists(option_of(x.keys, index), option_of(x.queries, index), x.size)
        return x if x is None or len(x) == 1 else x[index : index + 1]

    names = "mask", "bias", "alibi_slopes", "block_mask"
    results = []
    for index in range(len(inputs[0])):
        options = {name: option_of(getattr(params, name), index) for name in names}
        sequence = torch.full((1,), index, device=inputs[0].device)
        places = Places(sequence, sequence * 0, sequence * 0)
        results.append(run(*(input_of(x, index) for x in inputs), params._replace(**options), places))
    return [None if each[0] is None else torch.cat(each) for each in zip(*results, strict=True)]
