"""Values at which attention kernels are known to overflow, underflow or lose a NaN."""

import math
from functools import partial

import pytest
import torch
from support.backends import (
    PORTABLE,
    V1,
    V2,
    V3,
    both_halves,
    every_version,
    featured_versions,
    hurried,
    kernels_need_gpu,
    needs_gpu,
)
from support.checks import check, everything, filled, inputs, leaves, ramp
from support.features import random, score_changes

import flashtrio
from flashtrio.reference import exact_attention


@every_version
@pytest.mark.parametrize("scale", [0.0, -1.0])
def test_scale_of_zero_or_below(version, scale):
    out = flashtrio.attention(filled(4, 0), filled(4, 0), ramp(4), causal=True, scale=scale, version=version)
    assert out[0, :, 0, 0].tolist() == [1, 1.5, 2, 2.5]
    check(version, *inputs(200, 200), causal=True, scale=scale / 8)


@featured_versions
@pytest.mark.parametrize("scale", [0.0, -0.125])
def test_scale_of_zero_or_below_turns_nothing_else_round(version, scale):
    kernels_need_gpu(version)
    trained = {"sinks": random(2), "bias": random(40, 70)}
    check(version, *inputs(40, 70), scale=scale, **score_changes(2), **trained)


@featured_versions
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_logits_under_a_cap(version, sign):
    """Every score is at the cap, whose slope is 0 there. e ** (2 s / cap) overflows."""
    q, k, v = filled(4, 3e4), filled(4, sign * 3e4), ramp(4)
    got = everything(partial(flashtrio.attention, softcap=50.0, version=version), q, k, v, torch.ones_like(q))
    assert got["out"].eq(2.5).all()
    assert got["lse"].flatten().tolist() == pytest.approx([sign * 50 + math.log(4)] * 4)
    torch.testing.assert_close(got["dv"], torch.ones_like(v))
    assert not got["dq"].any()
    assert not got["dk"].any()


@featured_versions
@pytest.mark.parametrize("size", [50, 700, 3e4])
@pytest.mark.parametrize("option", ["window", "alibi_slopes", "sinks"])
def test_huge_logits_pick_the_largest_under_an_option(version, option, size):
    kernels_need_gpu(version, unless=version == 3 and size == 3e4)
    _, k, v = inputs(140, 140, batch=1)
    k, dout = k.sign() * size, torch.randn_like(v)
    options = {option: (20, 3) if option == "window" else random(2).abs()}
    got = everything(partial(flashtrio.attention, scale=0.1, version=version, **options), k, k, v, dout)
    torch.testing.assert_close(got["out"], v)
    torch.testing.assert_close(got["dv"], dout)


@every_version
@pytest.mark.parametrize("seqlen", [1, 128, 300])
def test_huge_equal_logits(version, seqlen):
    x = filled(seqlen, 133120, torch.bfloat16)
    got = everything(partial(flashtrio.attention, version=version), x, x, x, torch.ones_like(x))
    assert torch.equal(got["out"], x)
    assert all(value.isfinite().all() for value in got.values())
    if version in (1, "portable"):  # they save m and l apart. A float32 LSE of 1e11 cannot hold log(l): see the docs
        torch.testing.assert_close(got["dv"], torch.ones_like(x))


@pytest.mark.parametrize(
    ("version", "head_dim"),
    [pytest.param(*each.values, 64, marks=each.marks, id=each.id) for each in (PORTABLE, V1, V2, V3)]
    + [pytest.param(3, 256, marks=V3.marks, id="v3-wide")],  # v3's backward has another kernel for wide heads
)
@pytest.mark.parametrize("size", [50, 700, 5e3, 1e5, 1e12])
def test_huge_logits_pick_the_largest(version, head_dim, size):
    """Query i is key i, scaled up until the softmax is one-hot. Neither factor is a power of two."""
    seqlen = 56 if version == 2 and hurried(version) else 200  # v2's interpreted bfloat16 has tiles of 16 by 16
    _, k, v = inputs(seqlen, seqlen, head_dim, torch.bfloat16, batch=1)
    k, dout = k.sign() * size, torch.randn_like(v)
    got = everything(partial(flashtrio.attention, scale=0.1, version=version), k, k, v, dout)
    torch.testing.assert_close(got["out"], v)
    torch.testing.assert_close(got["dv"], dout)


@every_version
@both_halves
@pytest.mark.parametrize(("seqlen_q", "seqlen_k"), [(5, 1), (1, 128), (5, 129)])
def test_very_negative_lse(version, dtype, seqlen_q, seqlen_k):
    q, k, v = filled(seqlen_q, 4, dtype), filled(seqlen_k, -4, dtype), filled(seqlen_k, 2, dtype)
    got = everything(partial(flashtrio.attention, version=version), q, k, v, torch.ones_like(q))
    assert torch.equal(got["out"], torch.full_like(q, 2))
    torch.testing.assert_close(got["lse"], torch.full_like(got["lse"], seqlen_k).log() - 128)
    torch.testing.assert_close(got["dv"], torch.full_like(v, seqlen_q / seqlen_k))
    assert not got["dq"].any()
    assert not got["dk"].any()


@every_version
def test_wide_inputs(version):
    """Standard attention is poor here, so the rule alone would allow too much."""
    got, exact = check(version, *inputs(1024, 1024, 128, batch=1, heads=1, spread=3), causal=True)
    for name in ("out", "dq", "dk", "dv"):
        assert (got[name] - exact[name]).norm() < 2e-3 * exact[name].norm(), name


@every_version
def test_a_loss_on_the_lse_alone(version):
    q, k, v = leaves(filled(4, 0), filled(8, 1), ramp(8))
    flashtrio.attention(q, k, v, return_lse=True, version=version)[1].sum().backward()
    assert torch.equal(q.grad, torch.full_like(q, 0.125))
    assert not k.grad.any()
    assert not v.grad.any()


@every_version
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poisoned", [0, 1, 2], ids=["q", "k", "v"])
def test_nan_reaches_the_results_that_depend_on_it_and_no_others(version, poisoned):
    tensors = inputs(70, 140)
    tensors[poisoned][1, 50, 1, 7] = torch.nan
    got, _ = check(version, *tensors)
    assert got["out"][1, :, 1].isnan().any()


@pytest.mark.parametrize("version", [PORTABLE, V2])
@pytest.mark.parametrize("deterministic", [False, True], ids=["default", "deterministic"])
def test_float32_weights_do_not_inherit_the_rounding_of_the_lse(version, deterministic):
    """Three keys tie at a logit of 2**21, where a float32 LSE has steps of a quarter."""
    q, k, v = leaves(filled(1, 512, torch.float32), filled(3, 512, torch.float32), ramp(3, torch.float32))
    flashtrio.attention(q, k, v, deterministic=deterministic, version=version).sum().backward()
    torch.testing.assert_close(v.grad, torch.full_like(v, 1 / 3))
    torch.testing.assert_close(k.grad, (v.detach() - 2) * (64 * 512 / 8 / 3))


@pytest.mark.parametrize("version", [PORTABLE, V2])
@pytest.mark.parametrize("deterministic", [False, True], ids=["default", "deterministic"])
@pytest.mark.parametrize("seqlen_k", [1, 2])
def test_float32_gradients_where_one_key_has_all_the_weight(version, deterministic, seqlen_k):
    """The scores are 16 and 32. So dP - delta is 0 for a single key, and else about as small as dP's rounding."""
    q, k = filled(20, 1, torch.float32), 2 * ramp(seqlen_k, torch.float32)
    v, dout = torch.randn_like(k), torch.randn_like(q)
    got = everything(partial(flashtrio.attention, deterministic=deterministic, version=version), q, k, v, dout)
    exact = everything(exact_attention, q.double(), k.double(), v.double(), dout)
    for name in ("dq", "dk"):
        assert (got[name] - exact[name]).norm() <= 1e-3 * exact[name].norm(), name


@pytest.mark.parametrize("version", [PORTABLE, V2])
def test_float32_sinks_do_not_inherit_the_rounding_of_the_lse(version):
    """The sink ties with three keys at a logit of 2**21. Its weight is 1 / 4, and delta is 64 * 6 / 4."""
    q, k, v = filled(1, 512, torch.float32), filled(3, 512, torch.float32), ramp(3, torch.float32)
    attend = partial(flashtrio.attention, version=version)
    got = everything(attend, q, k, v, torch.ones_like(q), sinks=q.new_full((1,), 2**21))
    assert got["dsinks"].item() == pytest.approx(-24)


@needs_gpu
@pytest.mark.parametrize("version", [V2])
def test_float32_sums_are_taken_in_short_chains(version):
    """In one chain, every 1 that follows 2**24 is lost. The sums are over Q's channels and over dO's rows."""
    q, k, dout = (filled(seqlen, 1, torch.float32) for seqlen in (64, 1, 64))
    q[..., 0] = dout[:, 0] = 2**24
    got = everything(partial(flashtrio.attention, version=version), q, k, k, dout)
    for total in (8 * got["lse"], got["dv"]):
        assert (total - 2**24 - 63).abs().max() < 16
