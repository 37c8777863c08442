"""Our kernels and their baselines share one signature here: attend(q, k, v, causal=...), in flashtrio's layout."""

import functools
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import flashtrio
from flashtrio.api.fp8 import QuantizedFP8
from flashtrio.params import AttentionParams
from flashtrio.reference import standard_attention
from flashtrio.v3.fp8.config import forward_tiles
from flashtrio.v3.fp8.layout import Blocks

Attend = Callable[..., Any]
FLEX_IMPORTS = ("torch._inductor.compile_fx", "torch._inductor.lowering")


class UnavailableError(Exception):
    """This machine cannot run the implementation. The message says why."""


def ours(version: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    try:
        return flashtrio.attention(q, k, v, version=version, **options)
    except ValueError as refusal:
        raise UnavailableError(str(refusal)) from refusal


def sdpa(
    backend: SDPBackend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    with sdpa_kernel(backend):
        gqa = q.shape[2] != k.shape[2]
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(q, k, v, bias, dropout_p, causal, enable_gqa=gqa).transpose(1, 2)


@functools.cache
def compiled(function: Attend) -> Attend:
    """Compile the function for each shape, which is fastest. It fails rather than fall back to eager mode."""
    torch._dynamo.config.recompile_limit = 256
    # The backward is timed repeatedly on one graph, so it must not overwrite its saved tensors.
    torch._functorch.config.donated_buffer = False
    return torch.compile(function, dynamic=False, fullgraph=True)


@functools.cache
def _causal_blocks(seqlen: int) -> BlockMask:
    return create_block_mask(lambda batch, head, row, col: row >= col, None, None, seqlen, seqlen, device="cuda")


@functools.lru_cache(maxsize=16)
def _whole_blocks(block_mask: flashtrio.BlockMask) -> BlockMask:
    """Convert a block mask for FlexAttention. Every block is declared full, so that no mask function is evaluated."""
    counts, order = listed(block_mask.blocks)
    return BlockMask.from_kv_blocks(0 * counts, 0 * order, counts, order, block_mask.block_size)


def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Convert a boolean matrix to FlexAttention's form: the number of blocks in each row, and their indices."""
    blocks = blocks[None, None].int()
    return blocks.sum(3).int(), blocks.argsort(dim=3, descending=True, stable=True).int()


def flex(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, block_mask: flashtrio.BlockMask | None = None
) -> Tensor:
    """Run compiled FlexAttention, which here can be causal or block-sparse, but not both."""
    blocks = _whole_blocks(block_mask) if block_mask else _causal_blocks(q.shape[1]) if causal else None
    return compiled(flex_attention)(*(x.transpose(1, 2) for x in (q, k, v)), block_mask=blocks).transpose(1, 2)


def fa3_function() -> Attend:
    try:
        from flash_attn_interface import flash_attn_func
    except ImportError as error:
        raise UnavailableError("flash_attn_interface cannot be imported") from error
    return flash_attn_func


def official_fa3(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, deterministic: bool = False) -> Tensor:
    """Run the official FA3, which computes in FP8 if the tensors are FP8."""
    return fa3_function()(q, k, v, causal=causal, deterministic=deterministic)


def official_fa4(
    q: Tensor, k: Tensor, v: Tensor, *varlen: Any, window: tuple[int, int] | None = None, sinks: Tensor | None = None,
    **options: Any,
) -> Tensor:  # fmt: skip
    """Run FlashAttention-4, from the flash-attn-4 package. `varlen` is attention_varlen's four further arguments."""
    # Without its cache on disk, it would compile again what the warm-ups have compiled.
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    try:
        from flash_attn.cute import flash_attn_func, flash_attn_varlen_func
    except ImportError as error:
        raise UnavailableError("flash_attn.cute cannot be imported") from error
    options |= dict(zip(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), varlen, strict=False))
    options |= {"window_size": window or (None, None), "learnable_sink": None if sinks is None else sinks.to(q.dtype)}
    try:
        return (flash_attn_varlen_func if varlen else flash_attn_func)(q, k, v, **options)[0]
    except (AssertionError, ValueError) as refusal:
        raise UnavailableError(str(refusal)) from refusal


def efficient(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Run SDPA's memory-efficient kernel. It takes no grouped heads, so they are repeated, as its users must."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) if x.shape[2] < q.shape[2] else x for x in (k, v))
    return sdpa(SDPBackend.EFFICIENT_ATTENTION, q, k, v, **options)


def as_e4m3(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q.to(torch.float8_e4m3fn), k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)


def fp8_without_float32_sums(quantized: QuantizedFP8) -> Tensor:
    """Run attention_fp8 without two-level accumulation: as in the official FA3, the tensor cores sum all of P V."""
    from flashtrio.v3.fp8.launch import forward_blocks

    head_dim, seqlens = quantized._head_dim, (quantized._seqlen_q, quantized._seqlen_k)
    tiles = forward_tiles(head_dim, False, seqlens[1], block_scales=True)._replace(span=0)
    return forward_blocks(
        Blocks(*quantized._blocks), *seqlens, quantized._dtype, AttentionParams(head_dim**-0.5), tiles
    )[0]


IMPLEMENTATIONS: dict[str, Attend] = {
    "v1": partial(ours, 1),
    "v2": partial(ours, 2),
    "v3": partial(ours, 3),
    "fa2": partial(sdpa, SDPBackend.FLASH_ATTENTION),
    "cudnn": partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    "flex": flex,
    "fa3": official_fa3,
    "fa4": official_fa4,
    # This one runs last, so that the others' small tensors do not split its huge cached blocks.
    "standard": standard_attention,
}
# Rivals are the baselines from other libraries. They refuse a card or a shape with a bare RuntimeError.
RIVALS = ("fa2", "cudnn", "efficient", "flex", "fa3", "fa4")
HOPPER_RIVALS = ("cudnn", "fa3", "fa4")  # These have kernels of their own for Hopper.
