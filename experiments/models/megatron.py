"""This causal baseline follows Megatron-LM: S and P go to HBM, but scale, mask and softmax are one kernel.

Megatron-LM's kernel is CUDA, with a row in a warp's registers, and its backward works in place. Its sequence-first
layout also spares the copies of Q, K and V that the matmuls here begin with. Dropout is a kernel of its own in both.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 4096  # Each program takes this many scores, which is 32 for each thread.


@triton.jit
def _rows(count: tl.tensor, seqlen: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's offsets, then which of them exist, are visible, and are worth reading."""
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    query, exists = rows % seqlen, (rows < count) & (cols < seqlen)
    # Reading on to a multiple of 16 keeps the loads vectorised.
    return rows.to(tl.int64) * seqlen + cols, exists, cols <= query, exists & (cols < (query // 16 + 1) * 16)


@triton.jit(do_not_specialize=["count"])
def softmax_forward(
    S: tl.tensor, P: tl.tensor, scale: tl.tensor, count: tl.tensor, seqlen: tl.tensor,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    # [excerpt: megatron softmax]
    at, exists, visible, wanted = _rows(count, seqlen, ROWS, WIDTH)
    s = tl.where(visible, tl.load(S + at, wanted, other=0.0).to(tl.float32) * scale, float("-inf"))
    p = tl.exp(s - tl.max(s, 1)[:, None])
    tl.store(P + at, p * (1 / tl.sum(p, 1))[:, None], exists)


@triton.jit(do_not_specialize=["count"])
def softmax_backward(
    P: tl.tensor, dP: tl.tensor, dS: tl.tensor, scale: tl.tensor, count: tl.tensor, seqlen: tl.tensor,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    at, exists, _, wanted = _rows(count, seqlen, ROWS, WIDTH)
    p = tl.load(P + at, wanted, other=0.0).to(tl.float32)
    dp = tl.load(dP + at, wanted, other=0.0).to(tl.float32)
    tl.store(dS + at, p * (dp - tl.sum(p * dp, 1)[:, None]) * scale, exists)


def _launch(kernel: Any, scale: float, *inputs: Tensor) -> Tensor:
    inputs = tuple(x.contiguous() for x in inputs)
    out = torch.empty_like(inputs[0])
    seqlen = inputs[0].shape[-1]
    count = out.numel() // seqlen
    width = triton.next_power_of_2(seqlen)
    rows = max(TILE // width, 1)
    warps = min(4 * rows * width // TILE, 32)
    kernel[(triton.cdiv(count, rows),)](*inputs, out, scale, count, seqlen, rows, width, num_warps=warps)
    return out


class CausalSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, s: Tensor, scale: float) -> Tensor:
        p = _launch(softmax_forward, scale, s)
        ctx.save_for_backward(p)
        ctx.scale = scale
        return p

    @staticmethod
    def backward(ctx: Any, dp: Tensor) -> tuple[Tensor, None]:
        return _launch(softmax_backward, ctx.scale, *ctx.saved_tensors, dp), None


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float, mask: Tensor | None = None, dropout_p: float = 0.0
) -> Tensor:
    """Compute causal attention on tensors in flashtrio's layout."""
    if not causal or mask is not None or q.shape[1] != k.shape[1]:
        raise ValueError("the Megatron-style baseline takes only causal self-attention, with no other mask")
    # The copies go row by row, because the matmul transposes K for free.
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    p = CausalSoftmax.apply(q @ k.mT, scale)
    return (torch.nn.functional.dropout(p, dropout_p) @ v).transpose(1, 2)
