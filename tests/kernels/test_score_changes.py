"""Softcap and ALiBi, alone and with everything else."""

import math

import pytest
import torch
from support.backends import DEVICE, featured_versions, kernels_need_gpu, needs_gpu
from support.checks import check, filled, inputs, ramp
from support.features import random, score_changes

import flashtrio


@featured_versions
def test_softcap_by_hand(version):
    """The scores are 0 and 8, and a cap of 2 leaves 0 and 2 tanh(4)."""
    k = ramp(2) - 1
    out, lse = flashtrio.attention(filled(1, 1), k, k, softcap=2.0, return_lse=True, version=version)
    weight = math.exp(2 * math.tanh(4))
    assert out[0, 0, 0, 0].item() == pytest.approx(weight / (1 + weight), abs=1e-3)
    assert lse.item() == pytest.approx(math.log(1 + weight), abs=1e-4)


@featured_versions
@pytest.mark.parametrize(("softcap", "spread"), [(0.5, 1), (30.0, 3), (1e4, 1)])
def test_softcap(version, softcap, spread):
    """Under a wide cap, any absolute error of the tanh is multiplied by it."""
    kernels_need_gpu(version, unless=softcap == 30)
    check(version, *inputs(70, 140, kv_heads=1, spread=spread), softcap=softcap, through_lse=True)


@featured_versions
def test_alibi_by_hand(version):
    """Each step away halves a weight, in both directions. The two queries stand at keys 1 and 2."""
    slopes = torch.tensor([math.log(2)], device=DEVICE)
    out, lse = flashtrio.attention(
        filled(2, 0), filled(3, 0), ramp(3), alibi_slopes=slopes, return_lse=True, version=version
    )
    assert out[0, :, 0, 0].tolist() == pytest.approx([2, 17 / 7], abs=2e-3)
    assert lse.exp().flatten().tolist() == pytest.approx([2, 1.75], abs=1e-4)


@featured_versions
@pytest.mark.parametrize(
    ("seqlen_q", "seqlen_k", "shape", "size", "dtype"),
    [
        (70, 270, (4,), 0.1, torch.float32),
        (140, 33, (2, 4), 1, torch.bfloat16),
        (20, 140, (1, 4), -0.05, torch.float64),
    ],
)
def test_alibi(version, seqlen_q, seqlen_k, shape, size, dtype):
    kernels_need_gpu(version, unless=shape == (2, 4))
    slopes = random(*shape, dtype=dtype).abs() * size
    check(version, *inputs(seqlen_q, seqlen_k, heads=4, kv_heads=2), alibi_slopes=slopes, through_lse=True)


@featured_versions
@pytest.mark.parametrize(("seqlen_q", "seqlen_k", "dropout_p"), [(70, 150, 0.1), (140, 70, 0.25)])
def test_everything_at_once(version, seqlen_q, seqlen_k, dropout_p):
    kernels_need_gpu(version, unless=seqlen_q == 140)
    options = score_changes(2, 2) | {"sinks": random(2), "dropout_p": dropout_p}
    if version != 3:  # A bias would take v3 to other code, which test_v3_sparse.py runs with these features.
        options["bias"] = random(seqlen_q, seqlen_k)
    check(version, *inputs(seqlen_q, seqlen_k, kv_heads=1), through_lse=True, **options)


@needs_gpu
@featured_versions
def test_alibi_keeps_its_precision_far_into_a_sequence(version):
    """Adding slope * j in place of -slope * |p - j| gives the same softmax, but rounds at the size of slope * j."""
    slopes = torch.tensor([0.84, 0.004], device=DEVICE)
    check(version, *inputs(130, 40_000, batch=1), alibi_slopes=slopes, through_lse=True)
