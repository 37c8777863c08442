"""A bias, and its gradient."""

import itertools
import math
from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import DEVICE, V3, featured_versions, kernels_need_gpu, needs_gpu, runs_triton
from support.checks import check, everything, filled, inputs, leaves, ramp
from support.features import random

import flashtrio
from flashtrio.api import dispatch

# Triton compiles one kernel for strides of 0 and for multiples of 16. The other tests have unaligned rows.
SHAPES = [*itertools.product((1, 2), (1, 2), (1, 48), (1, 80)), (), (80,), (48, 80), (2, 1, 80)]


@featured_versions
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_broadcast_shape(version, shape):
    kernels_need_gpu(version, unless=shape in ((2, 2, 48, 80), (48, 80), (2, 1, 80)))
    got, _ = check(version, *inputs(48, 80, kv_heads=1), bias=random(*shape), through_lse=True)
    assert got["dbias"].shape == shape


@pytest.mark.parametrize("shape", [(530, 600), (2, 1, 1, 600), (530, 1)], ids=str)
def test_portable_over_many_tiles(shape):
    check("portable", *inputs(530, 600, 8, heads=1), bias=random(*shape), causal=True, through_lse=True)


@featured_versions
def test_one_for_all_keys_moves_weight_from_a_sink(version):
    kernels_need_gpu(version)
    got, _ = check(version, *inputs(37, 70), bias=random(2, 37, 1), sinks=random(2) + 4, through_lse=True)
    assert got["dbias"].abs().max() > 1


@featured_versions
def test_any_strides(version):
    kernels_need_gpu(version)
    q, k, v = inputs(37, 70)
    check(version, q, k, v, bias=random(70, 74).T[::2])
    check(version, q, k, v, bias=random(70).expand(2, 2, 37, 70))


@featured_versions
@pytest.mark.parametrize(
    ("dtype", "bias_dtype"), [(torch.float16, torch.bfloat16), (torch.float32, torch.float16)], ids=["fp16", "fp32"]
)
def test_a_dtype_of_its_own(version, dtype, bias_dtype):
    if version == 3 and dtype == torch.float32:
        pytest.skip("v3 takes no float32")
    kernels_need_gpu(version)
    got, _ = check(version, *inputs(37, 70, dtype=dtype), bias=random(2, 37, 70, dtype=bias_dtype))
    assert got["dbias"].dtype == bias_dtype


@featured_versions
@pytest.mark.parametrize(
    ("dtype", "bias_dtype"), [(torch.float16, torch.float32), (torch.bfloat16, torch.bfloat16)], ids=["fp32", "bf16"]
)
def test_a_row_masked_with_the_most_negative_number(version, dtype, bias_dtype):
    """The bias times log2(e) overflows, and the LSE swallows ln 8."""
    bias = torch.full((8,), torch.finfo(bias_dtype).min, dtype=bias_dtype, device=DEVICE)
    q, k, v = filled(1, 0, dtype), filled(8, 0, dtype), ramp(8, dtype)
    got = everything(partial(flashtrio.attention, version=version), q, k, v, torch.ones_like(q), bias=bias)
    assert got["out"].eq(4.5).all()
    assert got["dv"].eq(0.125).all()
    assert got["dbias"].tolist() == pytest.approx([8 * (j - 4.5) for j in range(1, 9)])
    assert got["lse"].item() == pytest.approx(bias[0].item())


@featured_versions
def test_minus_infinity_hides_a_key(version):
    """Some rows lose every key, and all lose their first block."""
    bias = random(37, 200)
    bias[bias < -0.5] = bias[30:] = bias[:, :130] = -math.inf
    got, _ = check(version, *inputs(37, 200), bias=bias, through_lse=True)
    assert got["lse"][..., 30:].isneginf().all()
    assert not got["out"][:, 30:].any()
    assert not got["dbias"][bias.isneginf()].any()
    check(version, *inputs(37, 200), bias=bias[:, -1:], through_lse=True)


@featured_versions
@pytest.mark.parametrize("seqlen", [129, 1025])
def test_a_ragged_last_tile_under_a_steep_bias(version, seqlen):
    kernels_need_gpu(version, unless=seqlen == 129)
    places = torch.arange(seqlen, device=DEVICE)
    bias = (places[:, None] - places).bfloat16()
    got, _ = check(version, *inputs(seqlen, seqlen, dtype=torch.bfloat16, batch=1, heads=1), bias=bias, causal=True)
    assert not got["dbias"].triu(1).any()


@featured_versions
def test_with_masks_and_dropout(version):
    kernels_need_gpu(version)
    blocks = flashtrio.BlockMask(torch.rand(2, 1, 3, 5, device=DEVICE) > 0.3, 32)
    mask, bias = torch.rand(2, 1, 1, 140, device=DEVICE) > 0.2, random(2, 70, 140)
    check(version, *inputs(70, 140), causal=True, mask=mask, block_mask=blocks, bias=bias, dropout_p=0.25)


@runs_triton
@pytest.mark.parametrize("version", [V3])
def test_v2_computes_the_gradient_from_v3s_rows(version, monkeypatch):
    """Where Triton only interprets, `portable` would."""
    monkeypatch.setattr(dispatch.platform, "triton_can_build", lambda: True)
    bias = random(37, 70)
    bias[30:] = -math.inf
    with mock.patch.object(dispatch, "launcher", wraps=dispatch.launcher) as launcher:
        check(version, *inputs(37, 70), bias=bias, through_lse=True)
    launcher.assert_any_call("v2.bias_gradient", "gradient_of_bias")


@needs_gpu
@featured_versions
def test_neither_it_nor_its_gradient_is_expanded(version):
    q, k, v, bias = leaves(*inputs(8192, 8192), random(1, 2, 1, 8192))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    flashtrio.attention(q, k, v, bias=bias, version=version).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 2 * 2 * 8192**2 * 3 // 4  # under a byte for each score
