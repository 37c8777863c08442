"""This module implements each feature in compiled FlexAttention. Block masks are made once, outside the timed call."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from ..harness.baselines import Attend, compiled, listed
from .workloads import FLEX_BLOCK, Workload

Rule = Callable[..., Tensor]
BAND = 16 * FLEX_BLOCK


@functools.cache
def _fast_tanh() -> Rule:
    """Return a tanh that is one GPU instruction. torch.tanh would compile to many, and hold FlexAttention back."""
    from torch._inductor import lowering, virtualized

    @torch.library.custom_op("experiments::tanh", mutates_args=())
    def instruction(x: Tensor) -> Tensor:
        return x.tanh()

    instruction.register_fake(torch.empty_like)
    instruction.register_vmap(lambda _, axes, x: (instruction(x), axes[0]))
    emit = functools.partial(virtualized.ops.inline_asm_elementwise, asm="tanh.approx.f32 $0, $1;")
    lowering.register_lowering(torch.ops.experiments.tanh)(lowering.make_pointwise(emit))

    class Tanh(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x: Tensor) -> Tensor:
            return torch.ops.experiments.tanh(x)

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
            ctx.save_for_backward(output)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            (y,) = ctx.saved_tensors
            return dy * (1 - y * y)

    return lambda x: Tanh.apply(x)


def score_rule(
    causal: bool, softcap: float | None = None, alibi_slopes: Any = None, bias: Any = None, **_: Any
) -> Rule | None:
    if softcap:
        tanh = _fast_tanh()
        return lambda score, batch, head, row, col: softcap * tanh(score * (1 / softcap))
    if alibi_slopes is not None and causal:
        return lambda score, batch, head, row, col: score - alibi_slopes[head] * (row - col)
    if alibi_slopes is not None:
        return lambda score, batch, head, row, col: score - alibi_slopes[head] * (row - col).abs()
    if bias is not None:
        table = bias.squeeze(0)
        return lambda score, batch, head, row, col: score + table[head, row, col]
    return None


def mask_rule(work: Workload) -> Rule | None:
    causal = work.options["causal"]
    window = work.options.get("window")
    if work.lengths:
        owner = torch.repeat_interleave(work.cu_seqlens.diff())
        if causal:
            return lambda batch, head, row, col: (owner[row] == owner[col]) & (row >= col)
        return lambda batch, head, row, col: owner[row] == owner[col]
    if window:
        left = window[0]
        return lambda batch, head, row, col: (row >= col) & (row - col <= left)
    return (lambda batch, head, row, col: row >= col) if causal else None


def block_mask(rule: Rule, tokens: int, device: torch.device) -> BlockMask:
    """Build what create_block_mask would, a band of rows at a time. Uncompiled, it needs tens of GB for varlen."""
    places = torch.arange(tokens, dtype=torch.int32, device=device)
    some = []
    every = []
    for rows in places.split(BAND):
        visible = rule(0, 0, rows[:, None], places).view(-1, FLEX_BLOCK, tokens // FLEX_BLOCK, FLEX_BLOCK)
        some.append(visible.any(3).any(1))
        every.append(visible.all(3).all(1))
    full = torch.cat(every)
    return BlockMask.from_kv_blocks(*listed(torch.cat(some) & ~full), *listed(full), FLEX_BLOCK, rule)


def _with_sinks(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, blocks: BlockMask | None) -> Tensor:
    """Apply sinks after FlexAttention, using the LSE to find the share of each row that the sink takes."""
    result: Any = flex_attention(q, k, v, block_mask=blocks, return_aux=AuxRequest(lse=True))
    out, aux = result
    return (out * (aux.lse - sinks[:, None]).sigmoid()[..., None]).to(out.dtype)


def flex(work: Workload) -> Attend:
    rule = mask_rule(work)
    blocks = block_mask(rule, work.dout.shape[1], work.dout.device) if rule else None

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None, **options: Any) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if sinks is not None:
            return compiled(_with_sinks)(q, k, v, sinks, blocks).transpose(1, 2)
        return compiled(flex_attention)(q, k, v, score_rule(**options), blocks).transpose(1, 2)

    return attend
