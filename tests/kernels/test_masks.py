"""Which keys a query sees."""

import math

import pytest
import torch
from support.backends import (
    DEVICE,
    both_halves,
    causal_or_not,
    every_version,
    take_turns,
    v3_needs_gpu,
)
from support.checks import check, filled, inputs, leaves, ramp

import flashtrio

MASK_SHAPES = [(), (270,), (70, 1), (70, 270), (2, 1, 1, 270), (4, 1, 270), (2, 4, 70, 270)]


@every_version
@causal_or_not
@pytest.mark.parametrize("shape", MASK_SHAPES, ids=str)
def test_masks_broadcast(version, causal, shape):
    v3_needs_gpu(version, unless=not causal)
    take_turns(version, causal, MASK_SHAPES.index(shape))
    mask = torch.rand(shape, device=DEVICE) > 0.3
    check(version, *inputs(70, 270, heads=4, kv_heads=2), mask=mask, causal=causal)


@every_version
def test_masks_with_any_strides(version):
    q, k, v = inputs(70, 90)
    check(version, q, k, v, mask=(torch.rand(90, 140, device=DEVICE) > 0.5).T[::2])
    check(version, q, k, v, mask=(torch.rand(2, 1, 1, 90, device=DEVICE) > 0.5).expand(2, 2, 70, 90))


@every_version
@both_halves
def test_rows_that_see_no_key_give_zeros(version, dtype):
    v3_needs_gpu(version, unless=dtype == torch.float16)
    mask = torch.ones(8, 8, dtype=torch.bool, device=DEVICE)
    mask[4:] = False
    got, _ = check(version, *inputs(8, 8, dtype=dtype), mask=mask, through_lse=True)
    assert not got["out"][:, 4:].any()
    assert not got["dq"][:, 4:].any()
    assert got["lse"][..., 4:].isneginf().all()


@every_version
@pytest.mark.parametrize("visible", [slice(384, 512), slice(0, 128)], ids=["last", "first"])
def test_whole_blocks_masked(version, visible):
    mask = torch.zeros(512, dtype=torch.bool, device=DEVICE)
    mask[visible] = True
    got, _ = check(version, *inputs(4, 512), mask=mask)
    assert not got["dk"][:, ~mask].any()
    assert not got["dv"][:, ~mask].any()


@every_version
@both_halves
@pytest.mark.parametrize(("seqlen_k", "expected"), [(5, [2.5, 3]), (2, [0, 0, 0, 1, 1.5])])
def test_causal_is_aligned_at_the_bottom_right(version, dtype, seqlen_k, expected):
    q, k = filled(len(expected), 0, dtype), filled(seqlen_k, 1, dtype)
    out = flashtrio.attention(q, k, ramp(seqlen_k, dtype), causal=True, version=version)
    assert out[0, :, 0, 0].tolist() == expected


@every_version
def test_lse_of_a_row_without_keys_is_minus_infinity(version):
    _, lse = flashtrio.attention(filled(5, 0), filled(2, 1), ramp(2), causal=True, return_lse=True, version=version)
    assert lse.flatten().tolist() == pytest.approx([-math.inf] * 3 + [0, math.log(2)], abs=1e-6)


@every_version
def test_merging_lses_of_rows_without_keys_leaves_gradients_finite(version):
    q, k, v = leaves(*inputs(5, 2))
    lse = flashtrio.attention(q, k, v, causal=True, return_lse=True, version=version)[1]
    merged = torch.autograd.grad(torch.logaddexp(lse, lse)[..., 3:].sum(), (q, k), retain_graph=True)
    torch.testing.assert_close(merged, torch.autograd.grad(lse[..., 3:].sum(), (q, k)))
