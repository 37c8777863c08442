"""The two passes apart, for callers such as ring attention that write their own autograd function.

Tensors are (batch, seqlen, heads, head_dim), or with `sequences` (tokens, heads, head_dim).
"""

from typing import Any

import torch
from torch import Tensor

from .._torch import is_plain
from ..api import ops, passes
from ..api.call import kernel_for, options_of
from ..api.checks import check_device, check_dtype, check_inputs, lse_dtype
from ..api.options import SCHEMA, Options
from ..api.request import Request, describe
from ..api.varlen_checks import check_packed, check_sequences
from ..sequences import Sequences
from ._arguments import check_axes

Buffers = tuple[Tensor | None, Tensor | None, Tensor | None]


def forward(
    q: Tensor, k: Tensor, v: Tensor, request: Request, sequences: Sequences | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, the LSE, and with dropout the seed of its draw."""
    q, k, v, options = _prepared(q, k, v, request, sequences)
    out, lse, *_ = ops.forward(q, k, v, *options)
    if options.dropout_p:
        out = out * (1 / (1 - options.dropout_p))
    return (out, lse, options.seed) if sequences is None else (out[0], lse[0], options.seed)


@torch.no_grad()
def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, request: Request,
    sequences: Sequences | None = None, seed: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """dQ, dK and dV, for tensors that have passed `check_backward`. `out` and `lse` may cover more keys than `k`."""
    # Left in the request, dropout would draw a seed and advance the generator.
    q, k, v, options = _prepared(q, k, v, request, sequences, draws=False)
    if sequences is not None:
        dout, out, lse = dout[None], out[None], lse[None]
    if request.dropout_p:  # the kernels leave dropout's gain to their caller
        options, kept = options._replace(seed=seed, dropout_p=float(request.dropout_p)), 1 - float(request.dropout_p)
        dout, out = dout / kept, out * kept
    dq, dk, dv = _backward_op(dout, q, k, v, out, lse, *options)
    if request.scale is not None and request.scale <= 0:  # its sign had moved into q
        dq = -dq if request.scale else dq * 0
    return (dq, dk, dv) if sequences is None else (dq[0], dk[0], dv[0])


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
    q: Tensor, k: Tensor, v: Tensor, request: Request, sequences: Sequences | None, draws: bool = True
) -> tuple[Tensor, Tensor, Tensor, Options]:
    if sequences is not None:
        for name, x in (("q", q), ("k", k), ("v", v)):
            check_packed(name, x)
        q, k, v = q[None], k[None], v[None]
    check_inputs(q, k, v, packed=sequences is not None)
    if sequences is None:
        problem = describe(q, k, v, request, q.shape[0])
    else:
        check_sequences(sequences, q, k)
        problem = describe(q, k, v, request, sequences.cu_seqlens_q.shape[0] - 1)
        problem = problem._replace(features=(*problem.features, "packed sequences"))
    kernel = kernel_for(problem, request.version, is_plain(q, k, v))
    q, options = options_of(q, request if draws else request._replace(dropout_p=0.0), kernel, sequences)
    return q, k, v, options


def _backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *options: Any) -> Any:
    return tuple(x.contiguous() for x in passes.backward_from_lse(dout, q, k, v, out, lse, Options(*options)))


_backward_op = torch.library.custom_op(
    "flashtrio::backward_from_lse", _backward, mutates_args=(),
    schema=f"(Tensor dout, {ops.QKV}, Tensor out, Tensor lse, {SCHEMA}) -> (Tensor, Tensor, Tensor)",
)  # fmt: skip
_backward_op.register_fake(lambda dout, *rest: tuple(x.new_empty(x.shape) for x in rest[:3]))
