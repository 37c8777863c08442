"""Sinks: one more logit in each row's denominator."""

import math
from functools import partial

import pytest
import torch
from support.backends import DEVICE, featured_versions, kernels_need_gpu
from support.checks import check, everything, filled, inputs, ramp
from support.features import random

import flashtrio
from flashtrio.reference import exact_attention


@featured_versions
def test_by_hand(version):
    """Beside a sink of weight 2, the rows see no key, one and two."""
    q, k, sinks = filled(3, 0), filled(2, 0), torch.tensor([math.log(2)], device=DEVICE)
    attend = partial(flashtrio.attention, causal=True, version=version)
    got = everything(attend, q, k, ramp(2), filled(3, 1 / 64), sinks=sinks)
    assert got["out"][0, :, 0, 0].tolist() == pytest.approx([0, 1 / 3, 3 / 4], abs=5e-4)
    assert got["lse"].exp().flatten().tolist() == pytest.approx([2, 3, 4], abs=1e-4)
    assert got["dsinks"].item() == pytest.approx(-2 / 3 * 1 / 3 - 2 / 4 * 3 / 4, abs=5e-4)


@featured_versions
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_accuracy(version, dtype):
    kernels_need_gpu(version)
    sinks = random(4, dtype=dtype) * 2 + 3
    check(version, *inputs(40, 140, heads=4, kv_heads=2), sinks=sinks, through_lse=True)


@featured_versions
def test_far_above_and_below_the_scores(version):
    """The first rows see no key."""
    sinks = torch.tensor([-math.inf, -200, 200, 0], device=DEVICE)
    got, _ = check(version, *inputs(40, 30, heads=4), causal=True, sinks=sinks, through_lse=True)
    torch.testing.assert_close(got["lse"][0, :, 0], sinks)
    assert got["dsinks"][0] == 0


@featured_versions
def test_huge_sinks(version):
    """The one takes no weight and the other all of it."""
    sinks = torch.tensor([-1e30, 1e30, 3e9, 7e20, 1.3e13, -5e10], device=DEVICE)
    got, _ = check(version, *inputs(40, 30, heads=6, batch=1), causal=True, sinks=sinks)
    assert not got["out"][:, :, 1:5].any()


def test_parts_merge_if_one_of_them_has_the_sinks():
    (q, k, v), sinks = inputs(5, 20, 8, torch.float64), random(2, dtype=torch.float64)
    attend = partial(flashtrio.attention, q, return_lse=True)
    parts = attend(k[:, :7], v[:, :7], sinks=sinks), attend(k[:, 7:], v[:, 7:])
    merged = flashtrio.merge_attention(*zip(*parts, strict=True))
    torch.testing.assert_close(merged, exact_attention(q, k, v, sinks=sinks, return_lse=True))
