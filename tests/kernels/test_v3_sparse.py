"""v3's lists of tiles, and the ways in which its kernels get a mask's bits and a bias."""

import contextlib
from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import DEVICE, kernels_need_gpu, needs_hopper, runs_v3
from support.checks import check, everything, inputs
from support.plans import without_plans
from support.v3_tiles import late_but_for_one_group, rings

import flashtrio
from flashtrio import BlockMask
from flashtrio.v3 import geometry

pytestmark = runs_v3


def patchy(*shape):
    """Random, but for an empty tile, a full one, a query that sees nothing and four keys that no query sees."""
    mask = torch.rand(shape, device=DEVICE) < 0.7
    mask[..., :128, 128:256], mask[..., 128:256, :128] = False, True
    mask[..., 3:4, :], mask[..., 5:9] = False, False
    return mask


@contextlib.contextmanager
def extras_with(**changes):
    chosen = geometry._extras_of
    with without_plans(), mock.patch.object(geometry, "_extras_of", lambda *call: chosen(*call)._replace(**changes)):
        yield


@pytest.mark.parametrize(
    ("head_dim", "shape", "options"),
    [
        (64, (2, 1, 270, 300), {}),
        (128, (1, 4, 270, 300), {"causal": True}),
        (256, (2, 1, 1, 300), {}),
        (32, (2, 4, 270, 1), {}),
        (96, (270, 300), {"window": (150, 20)}),
        (192, (270, 300), {"deterministic": True}),
    ],
    ids=str,
)
def test_a_mask_hides_even_nan_in_keys_that_no_query_sees(two_sms, head_dim, shape, options):
    kernels_need_gpu(3, unless=head_dim in (64, 128, 256))
    q, k, v = inputs(270, 300, head_dim, torch.bfloat16, heads=4, kv_heads=2)
    mask = patchy(*shape)
    check(3, q, k, v, mask=mask, through_lse=True, **options)
    unseen = ~mask.expand(2, 4, 270, 300).any(2).any(1)
    attend = partial(flashtrio.attention, mask=mask, version=3, **options)
    clean = everything(attend, q, k, v, q)
    k[unseen] = v[unseen] = torch.nan
    torch.testing.assert_close(everything(attend, q, k, v, q), clean)


def test_bits_that_a_kernel_works_out_are_the_stored_ones(two_sms):
    q, k, v = inputs(270, 300, 128, torch.bfloat16)
    attend = partial(flashtrio.attention, mask=patchy(2, 1, 270, 300), deterministic=True, version=3)
    stored = everything(attend, q, k, v, q)
    with extras_with(stored_bits=False):
        torch.testing.assert_close(everything(attend, q, k, v, q), stored, rtol=0, atol=0)


@pytest.mark.parametrize(("seqlen", "planes", "stored"), [(8192, 1, True), (2**17, 1, False), (8192, 16, False)])
def test_the_bits_are_stored_only_if_they_take_no_more_memory_than_q(seqlen, planes, stored):
    layout = geometry.new_layout((1, seqlen, 16, 64))
    mask = torch.empty(1, planes, 1, seqlen, dtype=torch.bool, device="meta")
    call = geometry.Geometry(layout, layout, layout, 0, False, None, 0)
    extras = geometry.features_of(flashtrio.params.AttentionParams(1.0, mask=mask), call, torch.bfloat16, True).extras
    assert (extras.sparse, extras.stored_bits) == (True, stored)


def test_an_empty_tile_is_never_read(two_sms):
    """The second block of keys is NaN, which only the last queries may notice. The middle ones have no block."""
    blocks = torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 1]], device=DEVICE).bool()
    q, k, v = inputs(270, 300, 128, torch.bfloat16)
    clean, _ = check(3, q, k, v, block_mask=BlockMask(blocks))
    k[:, 128:256] = v[:, 128:256] = torch.nan
    got = everything(partial(flashtrio.attention, block_mask=BlockMask(blocks), version=3), q, k, v, q)
    assert torch.equal(got["out"][:, :256], clean["out"][:, :256])
    assert got["dq"][:, :256].isfinite().all()


def test_with_the_ring_and_the_late_preprocess(two_sms):
    tensors = inputs(70, 140, 64, torch.bfloat16, batch=14)
    with rings() as made, late_but_for_one_group():
        check(3, *tensors, mask=patchy(14, 1, 1, 140))
    assert made[0] is not None


@pytest.mark.parametrize(
    ("head_dim", "shape", "dtype", "options"),
    [
        (128, (1, 2, 140, 197), torch.bfloat16, {}),
        (64, (2, 1, 140, 197), torch.bfloat16, {"window": (70, 0), "softcap": 5.0, "dropout_p": 0.1}),
        (64, (2, 1, 1, 197), torch.float32, {}),
        (80, (140, 197), torch.float16, {"causal": True}),
    ],
    ids=["by TMA", "with features", "by key", "another dtype"],
)
def test_a_bias(two_sms, head_dim, shape, dtype, options):
    kernels_need_gpu(3, unless=dtype != torch.float16 and not options)
    bias = torch.randn(shape, device=DEVICE).to(dtype)
    check(3, *inputs(140, 197, head_dim, torch.bfloat16), bias=bias, through_lse=True, **options)


@needs_hopper
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_a_busy_card_gives_what_v2_does(head_dim):
    q, k, v = inputs(2000, 2100, head_dim, torch.bfloat16, batch=6, heads=8, kv_heads=4)
    blocks = (torch.rand(6, 1, 16, 17, device=DEVICE) < 0.4).repeat_interleave(128, 2).repeat_interleave(128, 3)
    mask = blocks[:, :, 37:2037, 11:2111] & (torch.rand(6, 1, 1, 2100, device=DEVICE) < 0.999)
    attend = partial(flashtrio.attention, mask=mask)
    expected = everything(partial(attend, version=2), q, k, v, q)
    for deterministic in (False, True) * 3:
        got = everything(partial(attend, deterministic=deterministic, version=3), q, k, v, q)
        for name in ("out", "dq", "dk", "dv"):
            assert (got[name] - expected[name]).float().norm() < 0.01 * expected[name].float().norm(), name
