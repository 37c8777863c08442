"""The two passes apart, for callers such as ring attention that write their own autograd function.

Tensors are (batch, seqlen, heads, head_dim), or with `varlen` (tokens, heads, head_dim).
"""

from typing import Any

import torch
from torch import Tensor

from .._torch import is_eager
from ..api import dispatch, ops
from ..api.checks import check_device, check_dtype, check_inputs, check_limits, checked_params, lse_dtype
from ..api.seed import draw_seed
from ..api.varlen_checks import checked_varlen, with_a_batch
from ..params import AttentionParams, Result, Varlen
from ._arguments import check_axes

Buffers = tuple[Tensor | None, Tensor | None, Tensor | None]


def forward(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], varlen: Varlen | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, the LSE, and with dropout the seed of its draw. `options` are keywords of `attention`."""
    q, k, v, params = _prepared(q, k, v, options, varlen)
    seed = None if params.dropout_p is None else draw_seed(q.device)
    out, lse, *_ = ops.forward(q, k, v, *ops.flattened(params._replace(seed=seed)))
    if params.dropout_p is not None:
        out = out * (1 / (1 - params.dropout_p))
    return (out, lse, seed) if varlen is None else (out[0], lse[0], seed)


@torch.no_grad()
def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, options: dict[str, Any],
    varlen: Varlen | None = None, seed: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """dQ, dK and dV, for tensors that have passed `check_backward`. `out` and `lse` may cover more keys than `k`."""
    q, k, v, params = _prepared(q, k, v, options, varlen)
    if varlen is not None:
        dout, out, lse = dout[None], out[None], lse[None]
    if params.dropout_p is not None:  # The kernels leave dropout's gain to their caller.
        dout, out = dout / (1 - params.dropout_p), out * (1 - params.dropout_p)
    dq, dk, dv = _backward_op(dout, q, k, v, out, lse, *ops.flattened(params._replace(seed=seed)))
    if (scale := options["scale"]) is not None and scale <= 0:  # Its sign had moved into q.
        dq = -dq if scale else dq * 0
    return (dq, dk, dv) if varlen is None else (dq[0], dk[0], dv[0])


def check_backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, buffers: Buffers) -> None:
    """For a q of three or four axes."""
    check_axes("v", v, *k.shape[:-1], "head_dim")
    shape = (*q.shape[:-1], v.shape[-1])
    wanted = [("dout", dout, shape, q.dtype), ("out", out, shape, q.dtype)]
    wanted.append(("softmax_lse", lse, (*q.shape[:-3], q.shape[-2], q.shape[-3]), lse_dtype(q.dtype)))
    for name, buffer, x in zip(("dq", "dk", "dv"), buffers, (q, k, v), strict=True):
        wanted += [] if buffer is None else [(name, buffer, x.shape, x.dtype)]
    for name, x, axes, dtype in wanted:
        check_axes(name, x, *axes)
        check_dtype(name, x.dtype, (dtype,))
        check_device(name, x, q)


@torch.no_grad()
def delivered(gradients: tuple[Tensor, Tensor, Tensor], buffers: Buffers, dout: Tensor, out: Tensor) -> Tensor:
    """Writes the gradients into the caller's buffers. Returns rowsum(dO * O), shaped as the LSE."""
    delta = (dout.to(lse_dtype(out.dtype)) * out).sum(-1).mT.contiguous()
    for buffer, gradient in zip(buffers, gradients, strict=True):
        if buffer is not None:
            buffer.copy_(gradient.view(buffer.shape))
    return delta


def _prepared(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], varlen: Varlen | None
) -> tuple[Tensor, Tensor, Tensor, AttentionParams]:
    if varlen is not None:
        q, k, v = with_a_batch(q, k, v)
        varlen = checked_varlen(q, k, v, varlen)
        check_limits(q, k, varlen)
    check_inputs(q, k, v)
    params = checked_params(q, k, varlen=varlen, **options)
    params = dispatch.select(q, k, v, params, dispatch.problem_of(q, v, params), None, is_eager(q, k, v))
    params = params._replace(may_decode=False, saves_low_bits=False, applies_gain=False)
    q, params = dispatch.with_positive_scale(q, params)
    return q, k, v, params


def _backward_from_lse(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, params: AttentionParams
) -> tuple[Tensor, Tensor, Tensor]:
    """dQ, dK and dV for a caller that has kept only the output and the LSE, as flash-attn's own backward takes them.

    Both may have been merged over more keys than `k`. The result is then these keys' share of the gradients.
    """
    lse = lse.masked_fill(lse == torch.inf, -torch.inf)  # flash-attn 2's mark for a row that sees no key
    if not dispatch.saves_stats(q, params):
        return dispatch.backward(dout, None, q, k, v, Result(out.contiguous(), lse, lse.new_empty(0)), False, params)[
            :3
        ]

    # Such a kernel needs its own row maxima and sums, so it gets the gradients that a merge would send to these keys.
    own = dispatch.forward(q, k, v, params)
    weight = (own.lse - lse).exp_().masked_fill_(own.lse == -torch.inf, 0)
    dlse = weight * ((own.out.to(lse.dtype) - out) * dout).sum(3).mT
    return dispatch.backward((dout * weight.mT[..., None]).to(q.dtype), dlse, q, k, v, own, False, params)[:3]


def _backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *flat: Any) -> Any:
    return tuple(x.contiguous() for x in _backward_from_lse(dout, q, k, v, out, lse, ops.unflattened(flat)))


_backward_op = torch.library.custom_op(
    "flashtrio::backward_from_lse", _backward, mutates_args=(),
    schema=f"(Tensor dout, {ops.QKV}, Tensor out, Tensor lse, {ops.SCHEMA}) -> (Tensor, Tensor, Tensor)",
)  # fmt: skip
_backward_op.register_fake(lambda dout, *rest: tuple(x.new_empty(x.shape) for x in rest[:3]))
