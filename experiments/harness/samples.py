"""Calls that launch every kernel variant that the experiments measure, for fingerprint.py to record.

The tensors are uninitialised and live on the CPU, because no kernel runs.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

import flashtrio
import flashtrio.compat

from .. import serving
from ..masks import gallery
from ..masks import speed as masks
from ..v2 import parallelism
from ..v3 import ablation, model_shapes, off_grid
from .baselines import listed

HEADS = 4
GRID_LENGTHS = (512, 1024, 2048, 4096, 16384)


def _inputs(
    head_dim: int, seqlen: int = 2048, dtype: torch.dtype = torch.bfloat16, kv_heads: int = HEADS
) -> list[Tensor]:
    return [torch.empty(2, seqlen, heads, head_dim, dtype=dtype) for heads in (HEADS, kv_heads, kv_heads)]


def _train(inputs: list[Tensor], attend: Callable[..., Any] = flashtrio.attention, **options: Any) -> None:
    """Launches the forward and the backward."""
    leaves = [x.requires_grad_() for x in inputs[:3]]
    out = attend(*leaves, *inputs[3:], **options)
    torch.autograd.grad(out, leaves, torch.empty_like(out))


def _infer_and_train(inputs: list[Tensor], **options: Any) -> None:
    flashtrio.attention(*inputs, **options)
    _train(inputs, **options)


def _varlen(head_dim: int, **options: Any) -> None:
    cu_seqlens = torch.tensor([0, 1000, 4096], dtype=torch.int32)
    inputs: list[Any] = [x.flatten(0, 1) for x in _inputs(head_dim)] + [cu_seqlens, cu_seqlens, 3096, 3096]
    flashtrio.attention_varlen(*inputs, **options)
    _train(inputs, flashtrio.attention_varlen, **options)


def _variants(heads: int = HEADS) -> list[dict[str, Any]]:
    per_head = torch.ones(heads)
    return [{"window": (255, 0)}, {"softcap": 30.0}, {"alibi_slopes": per_head}, {"sinks": per_head}]


def _padding(seqlen: int = 2048) -> Tensor:
    return torch.ones(2, 1, 1, seqlen, dtype=torch.bool)


def v1() -> None:
    for head_dim, causal in itertools.product((64, 128), (False, True)):
        _infer_and_train(_inputs(head_dim), causal=causal, version=1)
    _train(_inputs(64, dtype=torch.float16), mask=_padding(), dropout_p=0.1, version=1)
    _train(_inputs(64), block_mask=flashtrio.BlockMask.local(2048), version=1)


def v2() -> None:
    for head_dim, causal in itertools.product((64, 128, 256), (False, True)):
        _infer_and_train(_inputs(head_dim), causal=causal, version=2)
    _train(_inputs(64, dtype=torch.float16), mask=_padding(), dropout_p=0.1, version=2)
    _train(_inputs(64), block_mask=flashtrio.BlockMask.local(2048), version=2)
    _train(_inputs(64, dtype=torch.float32), version=2)
    bias = torch.empty(1, HEADS, 2048, 2048, dtype=torch.bfloat16, requires_grad=True)
    _train(_inputs(128, kv_heads=2), bias=bias, deterministic=True, version=2)
    every_variant = {name: value for variant in _variants() for name, value in variant.items()}
    _varlen(128, causal=True, version=2, **every_variant)


def v2_ablation() -> None:
    from flashtrio.v2.ablation import config, loops, warps

    for head_dim, late in itertools.product((64, 128), (True, False)):
        loops.forward(*_inputs(head_dim), late=late)
    for tiles in (None, parallelism.HOPPER_WIDE):
        loops.forward(*_inputs(128), parallel=False, tiles=tiles)
    for (_, head_dim), warp_tiles in config.HOPPER.items():
        q, k, v = _inputs(head_dim)
        warps.forward(q, k, v, warp_tiles)
    a, b = (torch.empty(warps.PEAK_WARPS, *shape, dtype=torch.bfloat16) for shape in (warps.PEAK_A, warps.PEAK_B))
    warps.repeated_product(a, b, 1)


def v3() -> None:
    for head_dim, causal, seqlen in itertools.product((64, 128, 256), (False, True), GRID_LENGTHS):
        _infer_and_train(_inputs(head_dim, seqlen), causal=causal, version=3)
    for head_dim in (64, 128, 256):  # Only a large call has a late preprocess.
        _train([torch.empty(16, 1024, 2048 // head_dim, head_dim, dtype=torch.bfloat16) for _ in "qkv"], version=3)
    for head_dim in (80, 96, 192):
        _infer_and_train(_inputs(head_dim), version=3)
    for batch, queries, keys, heads, kv_heads, head_dim, causal in model_shapes.SHAPES.values():
        sizes = (queries, heads), (keys, kv_heads), (keys, kv_heads)
        inputs = [torch.empty(batch, *size, head_dim, dtype=torch.bfloat16) for size in sizes]
        _infer_and_train(inputs, causal=causal, version=3)
    for head_dim in (64, 128, 256):
        _train(_inputs(head_dim, kv_heads=1), causal=head_dim == 128, deterministic=True, version=3)
    _infer_and_train(_inputs(128, dtype=torch.float16), version=3)
    for switches in ablation.VARIANTS.values():
        ablation.attend(switches, *_inputs(128, dtype=torch.float16))


def v3_float16() -> None:
    for head_dim, causal in itertools.product((64, 128), (False, True)):
        flashtrio.attention(*_inputs(head_dim, 4096, torch.float16), causal=causal, version=3)


def v3_deterministic() -> None:
    for case in off_grid.CASES:
        if case["deterministic"]:
            shape = case["batch"], case["seqlen"], case["heads"], case["head_dim"]
            inputs = [torch.empty(shape, dtype=torch.bfloat16) for _ in "qkv"]
            _train(inputs, causal=case["causal"], deterministic=True, version=3)


def v3_variants() -> None:
    for variant in [*_variants(), {"dropout_p": 0.1}]:
        _infer_and_train(_inputs(128), causal=True, version=3, **variant)
    _varlen(128, causal=True, version=3)
    _train(_inputs(64), causal=True, dropout_p=0.1, version=3)
    every_variant = {name: value for variant in _variants() for name, value in variant.items()}
    for head_dim in (64, 256):
        _varlen(head_dim, causal=True, dropout_p=0.1, version=3, **every_variant)


def v3_extras() -> None:
    """Masks, block masks, biases and mods."""
    _train(_inputs(64), mask=_padding(), version=3)
    for head_dim, seqlen, size in ((64, 4096, 128), (64, 16384, 128), (64, 16384, 256), (128, 16384, 128)):
        blocks = flashtrio.BlockMask.local(seqlen, block_size=size)
        _train(_inputs(head_dim, seqlen, torch.float16), block_mask=blocks, version=3)
    for causal, trained in itertools.product((False, True), repeat=2):
        bias = torch.empty(1, HEADS, 8192, 8192, dtype=torch.bfloat16, requires_grad=trained)
        _train(_inputs(128, 8192), bias=bias, causal=causal, version=3)

    for case in masks.CASES:
        seqlen = case["seqlen"]
        table = torch.empty(masks.HEADS, gallery.DISTANCES, requires_grad=True)
        score_mod = gallery.relative_positions(table) if case["pattern"] == gallery.TABLE else None
        mask_mod = gallery.MASKS[case["pattern"]](seqlen, "cpu")
        inputs = [torch.empty(masks.BATCH, seqlen, masks.HEADS, masks.HEAD_DIM, dtype=torch.bfloat16) for _ in "qkv"]
        _train(inputs, score_mod=score_mod, mask_mod=mask_mod, version=3)
        lists = listed(torch.eye(seqlen // 128))  # No launch depends on which blocks are listed.
        theirs = BlockMask.from_kv_blocks(*lists, *lists, 128, mask_mod)
        heads_first = [x.detach().transpose(1, 2) for x in inputs]
        _train(heads_first, flashtrio.compat.flex_attention, score_mod=score_mod, block_mask=theirs)


def fp8() -> None:
    for head_dim, causal, seqlen in itertools.product((64, 128, 256), (False, True), GRID_LENGTHS):
        flashtrio.attention(*_inputs(head_dim, seqlen), causal=causal, fp8=True)
        flashtrio.attention(*_inputs(head_dim, seqlen), causal=causal, fp8="int8")
        q, k, v = _inputs(head_dim, seqlen, torch.float8_e4m3fn)
        flashtrio.attention_fp8((q, k, v), causal=causal)
    q, k, v = _inputs(128, dtype=torch.float16)
    flashtrio.attention_fp8(flashtrio.quantize_fp8(q, k, v, block_scales=False, rotate=False))


def decode() -> None:
    for (batch, seqlen), page_size in itertools.product(((1, 32768), (16, 8192), (64, 2048)), (None, 16, 256)):
        pages = 1 if page_size is None else seqlen // page_size
        q = torch.empty(batch, 1, 32, 128, dtype=torch.bfloat16)
        k, v = (q.new_empty(batch * pages, seqlen // pages, 8, 128) for _ in range(2))
        config = None if page_size is None else torch.arange(batch * pages, dtype=torch.int32).view(batch, pages)
        lengths = torch.full((batch,), seqlen - 1, dtype=torch.int32)
        flashtrio.attention_with_kvcache(q, k, v, lengths, page_table=config, version=2)

    # An append with RoPE, and a deterministic call, which runs in Triton.
    new, angles = q.new_empty(batch, 1, 8, 128), torch.ones(seqlen, 64)
    options: dict[str, Any] = {"k": new, "v": new, "rotary_cos": angles, "rotary_sin": angles, "page_table": config}
    options |= {name: value for variant in _variants(32) for name, value in variant.items()}
    for deterministic in (False, True):
        flashtrio.attention_with_kvcache(q, k, v, lengths, deterministic=deterministic, version=2, **options)


def paged() -> None:
    for name in serving.BATCHES:
        batch = serving.BATCHES[name]
        arguments = serving.arguments(
            batch._replace(lengths=[min(n, 2048) for n in batch.lengths[:4]]), "cpu", torch.empty
        )
        flashtrio.attention_with_kvcache(**arguments, version=3)


SAMPLES = {
    sample.__name__: sample
    for sample in (v3, v2, v3_variants, v3_extras, v3_float16, v3_deterministic, v1, fp8, v2_ablation, decode, paged)
}
