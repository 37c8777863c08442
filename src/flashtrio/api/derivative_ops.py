"""The ops for forward mode and second derivatives. derivatives.py composes them into autograd's rules.

Each takes its own tensors first, and then the arguments of `flashtrio::forward`. A direction is a tangent, or None, for
each of q, k, v, the bias and the sinks. `tangent` also takes, last, the forward's output and its low bits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import add_autograd_kernels, on_device_of
from ..params import AttentionParams, Direction
from ..portable import attention as portable
from . import dispatch
from .checks import lse_dtype
from .derivatives import DIFFERENTIABLE
from .ops import QKV, SCHEMA, empty_gradients, unflattened

CALL = f"{QKV}, {SCHEMA}"


def _schema_of_direction(prefix: str) -> str:
    return ", ".join(f"Tensor? {prefix}_{name}" for name in Direction._fields)


def _call(arguments: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor, AttentionParams]:
    q, k, v, *flat = arguments
    return q, k, v, dispatch.fitted(unflattened(flat), q.shape[1], k.shape[1])


def _direction(tangents: Sequence[Any], *qkv: Tensor) -> Direction:
    """Kernels always get tangents of q, k and v, in the inputs' dtype. Autograd accepts any."""
    tq, tk, tv = (torch.zeros_like(x) if t is None else t.to(x.dtype) for t, x in zip(tangents, qkv, strict=False))
    tbias, tsinks = tangents[3:DIFFERENTIABLE]
    return Direction(tq, tk, tv, tbias, None if tsinks is None else tsinks.to(lse_dtype(tq.dtype)).contiguous())


def _empty_tangents(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> tuple[Tensor, Tensor]:
    return dispatch.empty_result(q, k, v, AttentionParams(1.0))[:2]


def _with_gain(x: Tensor, params: AttentionParams) -> Tensor:
    return x if params.gain is None else x * params.gain


def _tangent(*arguments: Any) -> tuple[Tensor, Tensor]:
    *call, out, low_bits = arguments[DIFFERENTIABLE:]
    q, k, v, params = _call(call)
    direction = _direction(arguments, q, k, v)
    if q.numel() == 0 or k.numel() == 0:  # The LSE is then the sink.
        tout, tlse = (x.zero_() for x in _empty_tangents(q, k, v))
        return tout, tlse if direction.sinks is None else tlse.copy_(direction.sinks[:, None])
    if dispatch.has_tangent_kernel(q, v, params):
        if not params.saves_low_bits:  # A traced graph did not know that a tangent would follow.
            out, _, _, low_bits = dispatch.forward(q, k, v, params._replace(saves_low_bits=True, may_decode=False))
        low_bits = dispatch.low_bits_in_order(low_bits, out, params.kernel)
        run = dispatch.launcher("v2.tangent", "tangent")
        tout, tlse = on_device_of(q, run, q, k, v, direction, params, out, low_bits)
    else:
        tout, tlse = on_device_of(q, portable.tangent, q, k, v, direction, params)
    return _with_gain(tout, params), tlse


def _second_tangent(*arguments: Any) -> tuple[Tensor, Tensor]:
    q, k, v, params = _call(arguments[2 * DIFFERENTIABLE :])
    if q.numel() == 0 or k.numel() == 0:
        ttout, ttlse = _empty_tangents(q, k, v)
        return ttout.zero_(), ttlse.zero_()
    one, other = (_direction(arguments[first:], q, k, v) for first in (0, DIFFERENTIABLE))
    ttout, ttlse = on_device_of(q, portable.second_tangent, q, k, v, one, other, params)
    return _with_gain(ttout, params), ttlse


def _empty_products(dout: Tensor, dlse: Tensor | None, of_bias: bool, *arguments: Any) -> tuple[Tensor, ...]:
    return empty_gradients(dout, of_bias, arguments[DIFFERENTIABLE:])[:DIFFERENTIABLE]


def _hessian_product(dout: Tensor, dlse: Tensor | None, of_bias: bool, *arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, params = _call(arguments[DIFFERENTIABLE:])
    if q.numel() == 0 or k.numel() == 0:
        return tuple(x.zero_() for x in _empty_products(dout, dlse, of_bias, *arguments))
    dlse = _empty_tangents(q, k, v)[1].zero_() if dlse is None else dlse
    inputs = _with_gain(dout, params), dlse, q, k, v, _direction(arguments, q, k, v)
    products = on_device_of(q, portable.hessian_product, *inputs, params._replace(bias_gradient=of_bias))
    return tuple(dout.new_empty(0) if x is None else x for x in products)


tangent = torch.library.custom_op(
    "flashtrio::tangent", _tangent, mutates_args=(),
    schema=f"({_schema_of_direction('t')}, {CALL}, Tensor out, Tensor low_bits) -> (Tensor, Tensor)",
)  # fmt: skip
second_tangent = torch.library.custom_op(
    "flashtrio::second_tangent", _second_tangent, mutates_args=(),
    schema=f"({_schema_of_direction('t')}, {_schema_of_direction('other')}, {CALL}) -> (Tensor, Tensor)",
)  # fmt: skip
hessian_product = torch.library.custom_op(
    "flashtrio::hessian_product", _hessian_product, mutates_args=(),
    schema=f"(Tensor dout, Tensor? dlse, bool of_bias, {_schema_of_direction('t')}, {CALL})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)  # fmt: skip
tangent.register_fake(lambda *arguments: _empty_tangents(*arguments[DIFFERENTIABLE:]))
second_tangent.register_fake(lambda *arguments: _empty_tangents(*arguments[2 * DIFFERENTIABLE :]))
hessian_product.register_fake(_empty_products)
add_autograd_kernels(tangent, second_tangent, hessian_product)
