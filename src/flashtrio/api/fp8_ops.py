"""The 8-bit passes, and each as a torch.library op for the calls that are not eager or that need a gradient.

e4m3 travels as uint8, which every torch op can handle.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._torch import add_autograd_kernels, in_forward_mode, on_device_of, savable
from ..params import AttentionParams
from ..v3.fp8.config import SCALE_ROWS, padded_head_dim
from ..v3.fp8.layout import Blocks, empty_blocks, rotation_signs, with_channels
from . import dispatch
from .checks import check_limits
from .derivatives import apply, padded
from .dispatch import launcher
from .ops import QKV, SCHEMA, TENSORS, unflattened
from .varlen_checks import check_values


def quantize(q: Tensor, k: Tensor, v: Tensor, block_scales: bool, rotate: bool, seed: int) -> list[Tensor]:
    run = launcher("v3.fp8.quantize", "quantize")
    return list(on_device_of(q, run, q, k, v, SCALE_ROWS if block_scales else None, rotate, seed))


def forward_blocks(
    blocks: list[Tensor], seqlen_q: int, seqlen_k: int, head_dim: int, dtype: torch.dtype, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    if blocks[0].numel() == 0 or seqlen_k == 0:
        return _nothing_seen(*_result_of_blocks(blocks, seqlen_q, seqlen_k, head_dim, dtype))
    run = launcher("v3.fp8.launch", "forward_blocks")
    out, lse = on_device_of(blocks[0], run, Blocks(*blocks), seqlen_q, seqlen_k, dtype, AttentionParams(scale, causal))
    return _without_padding(out, head_dim), lse


def forward_plain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    scale: float,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    if q.numel() == 0 or k.numel() == 0:
        return _nothing_seen(*_result_of_plain(q))
    run = launcher("v3.fp8.launch", "forward_per_head")
    out, lse = on_device_of(q, run, q, k, v, (q_descale, k_descale, v_descale), AttentionParams(scale, causal))
    return _without_padding(out, q.shape[3]), lse


def attend(q: Tensor, k: Tensor, v: Tensor, int8: bool, params: AttentionParams) -> tuple[Tensor, Tensor]:
    """`attention(fp8=...)`: the quantiser, and then the forward."""
    check_limits(q, k, params.varlen)
    if q.numel() == 0 or k.numel() == 0:
        return dispatch.forward(q, k, v, params)[:2]
    if params.varlen is not None and q.is_cpu:
        check_values(params.varlen, q.shape[1], k.shape[1])
    params = dispatch.fitted(params, q.shape[1], k.shape[1])
    out, lse = on_device_of(q, launcher("v3.fp8.launch", "quantize_and_forward"), q, k, v, params, int8)
    return _without_padding(out, q.shape[3]), lse


def backward(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, int8: bool, params: AttentionParams
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of 16-bit attention on the numbers that the forward multiplied. The rounding is ignored.

    It computes its own O and LSE. The 8-bit forward's scores differ from these in their last digits, so where they are
    large, its LSE would give weights that are off by any factor.
    Rotating back before the backward would round again, so it runs on rotated channels, and dQ and dK are rotated back.
    """
    head_dim, width = q.shape[3], padded_head_dim(q.shape[3])
    fitted, params = dispatch.fitted(params, q.shape[1], k.shape[1]), params._replace(saves_low_bits=True)
    q, k, v = on_device_of(q, launcher("v3.fp8.quantize", "dequantised"), q, k, v, fitted, int8)
    result = dispatch.forward(q, k, v, params)
    dq, dk, dv, _, dsinks, _ = dispatch.backward(with_channels(dout, width), dlse, q, k, v, result, False, params)
    dq, dk = (on_device_of(q, _rotated_back, x, head_dim) for x in (dq, dk))
    return dq, dk, _without_padding(dv, head_dim), result.lse.new_empty(0) if dsinks is None else dsinks


def _rotated_back(x: Tensor, head_dim: int) -> Tensor:
    rows, matrix = x.flatten(0, 2), rotation_signs(x.shape[3], 0, x).mT[:, :head_dim]
    return torch.addmm(rows[:, :head_dim], rows, matrix, beta=0, alpha=x.shape[3] ** -0.5).view(*x.shape[:3], head_dim)


def _without_padding(out: Tensor, head_dim: int) -> Tensor:
    return out if out.shape[3] == head_dim else out[..., :head_dim].clone(memory_format=torch.contiguous_format)


def _nothing_seen(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    return out.zero_(), lse.fill_(-torch.inf)


def _result_of_blocks(
    blocks: list[Tensor], seqlen_q: int, seqlen_k: int, head_dim: int, dtype: torch.dtype, *options: Any
) -> tuple[Tensor, Tensor]:
    q = blocks[0]
    batch, heads = q.shape[:2]
    out = q.new_empty((batch, seqlen_q, heads, head_dim), dtype=dtype)
    return out, q.new_empty((batch, heads, seqlen_q), dtype=torch.float32)


def _result_of_plain(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    batch, seqlen_q, heads, _ = q.shape
    return q.new_empty(q.shape, dtype=torch.bfloat16), q.new_empty((batch, heads, seqlen_q), dtype=torch.float32)


def _empty_gradients(dout: Tensor, dlse: Tensor | None, *call: Any) -> tuple[Tensor, ...]:
    sinks = unflattened(call[4:]).sinks
    return *(x.new_empty(x.shape) for x in call[:3]), dout.new_empty(
        0 if sinks is None else sinks.shape, dtype=torch.float32
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, ctx.int8, *flat = inputs
    ctx.save_for_backward(*map(savable, (q, k, v, *flat[:TENSORS])))
    ctx.numbers = flat[TENSORS:]
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, transformed: bool = False
) -> tuple[Tensor | None, ...]:
    q, k, v, *tensors = ctx.saved_tensors
    dout = torch.zeros_like(q) if dout is None else dout
    gradients: Any = partial(apply, _TransformedBackward) if transformed or in_forward_mode() else backward_op
    dq, dk, dv, dsinks = gradients(dout, dlse, q, k, v, ctx.int8, *tensors, *ctx.numbers)
    has_sinks = unflattened([*tensors, *ctx.numbers]).sinks is not None
    return padded(ctx, dq, dk, dv, None, None, dsinks if has_sinks else None)


def _refuse_second_derivative(ctx: Any, *_: Tensor | None) -> Any:
    raise NotImplementedError("attention with fp8 has no second derivative. Leave fp8 out")


class TransformedAttention(torch.autograd.Function):
    """torch.func.grad cannot differentiate an op, so there each pass has a Function around it."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save)
    backward = staticmethod(partial(_differentiate, transformed=True))

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, Tensor]:
        return attend_op(*inputs)


class _TransformedBackward(torch.autograd.Function):
    generate_vmap_rule = True
    backward = jvp = staticmethod(_refuse_second_derivative)

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        return backward_op(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing has to be saved."""


quantize_op = torch.library.custom_op("flashtrio::quantize_fp8", quantize, mutates_args=())
forward_blocks_op = torch.library.custom_op("flashtrio::forward_fp8_blocks", forward_blocks, mutates_args=())
forward_plain_op = torch.library.custom_op("flashtrio::forward_fp8_plain", forward_plain, mutates_args=())
attend_op = torch.library.custom_op(
    "flashtrio::forward_8bit", lambda q, k, v, int8, *flat: attend(q, k, v, int8, unflattened(flat)), mutates_args=(),
    schema=f"({QKV}, bool int8, {SCHEMA}) -> (Tensor, Tensor)",
)  # fmt: skip
backward_op = torch.library.custom_op(
    "flashtrio::backward_8bit", lambda *given: backward(*given[:6], unflattened(given[6:])), mutates_args=(),  # type: ignore[call-arg]
    schema=f"(Tensor dout, Tensor? dlse, {QKV}, bool int8, {SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
)  # fmt: skip
attend_op.register_fake(lambda q, k, v, int8, *flat: dispatch.empty_result(q, k, v, unflattened(flat))[:2])
backward_op.register_fake(_empty_gradients)
attend_op.register_autograd(_differentiate, setup_context=_save)
backward_op.register_autograd(_refuse_second_derivative)
quantize_op.register_fake(lambda q, k, *rest: list(empty_blocks(q, k)))
forward_blocks_op.register_fake(_result_of_blocks)
forward_plain_op.register_fake(_result_of_plain)
add_autograd_kernels(quantize_op, forward_blocks_op, forward_plain_op, attend_op, backward_op)
