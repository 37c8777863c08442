"""FP8's passes, and each as a torch.library op for the calls that are not eager. They have no derivative.

e4m3 travels as uint8, which every torch op can handle.
"""

from typing import Any

import torch
from torch import Tensor

from .._torch import add_autograd_kernels, on_device_of
from ..params import AttentionParams
from ..v3.fp8.config import SCALE_ROWS
from ..v3.fp8.layout import Blocks, empty_blocks
from .dispatch import launcher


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


quantize_op = torch.library.custom_op("flashtrio::quantize_fp8", quantize, mutates_args=())
forward_blocks_op = torch.library.custom_op("flashtrio::forward_fp8_blocks", forward_blocks, mutates_args=())
forward_plain_op = torch.library.custom_op("flashtrio::forward_fp8_plain", forward_plain, mutates_args=())
quantize_op.register_fake(lambda q, k, *rest: list(empty_blocks(q, k)))
forward_blocks_op.register_fake(_result_of_blocks)
forward_plain_op.register_fake(_result_of_plain)
add_autograd_kernels(quantize_op, forward_blocks_op, forward_plain_op)
