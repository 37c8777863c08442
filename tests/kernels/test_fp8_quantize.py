"""The quantiser, against the same steps in float64."""

import pytest
import torch
from support.backends import DEVICE, both_halves
from support.checks import fresh_memory_is_nan
from support.fp8 import E4M3, decoded, normal, on_hopper, placed, rotation
from torch.nn.functional import pad

import flashtrio

pytestmark = on_hopper


def quantize(*tensors, **options):
    with fresh_memory_is_nan():
        return flashtrio.quantize_fp8(*tensors, **options)._blocks


def assert_matches(blocks, tensors, block_scales=True, rotate=True, seed=0):
    for name, got, scales, x in zip("qkv", decoded(blocks), blocks[3:], tensors, strict=True):
        width = got.shape[4]
        x = pad(x.cpu().double().transpose(1, 2), (0, width - x.shape[3], 0, -x.shape[1] % 128)).unflatten(2, (-1, 128))
        x = x @ rotation(width, seed) if rotate and name != "v" else x
        largest = x.abs().amax((3, 4)) if block_scales else x.abs().max().expand(x.shape[:3])
        expected = largest / 448
        if name == "v":
            expected = expected.log2().ceil().exp2()
        torch.testing.assert_close(scales.cpu().double(), expected, rtol=1e-5, atol=0)
        # Where float32's error decides a tie, either neighbour is right.
        x = (x / expected[..., None, None]).nan_to_num()
        low, high = (
            (x + nudge * (1e-4 + 1e-5 * x.abs())).clamp(-448, 448).float().to(E4M3).float() for nudge in (-1, 1)
        )
        assert ((low <= got) & (got <= high)).all(), name


@both_halves
@pytest.mark.parametrize("head_dim", [1, 59, 64, 80, 128, 192, 256])
def test_ragged_blocks_and_any_head_dim(dtype, head_dim):
    tensors = [placed(x, dtype) for x in normal(129, 255, head_dim, batch=2, heads=3)]
    assert_matches(quantize(*tensors), tensors)


@pytest.mark.parametrize("block_scales", [False, True])
@pytest.mark.parametrize("rotate", [False, True])
def test_each_switch(block_scales, rotate):
    tensors = [placed(x * torch.rand(2, 300, 1, 1) ** -1, torch.bfloat16) for x in normal(300, 300, batch=2)]
    options = {"block_scales": block_scales, "rotate": rotate, "seed": 2**62}
    assert_matches(quantize(*tensors, **options), tensors, **options)


def test_a_scale_for_several_blocks():
    from flashtrio.v3.fp8.quantize import quantize

    tensors = [placed(x, torch.bfloat16) for x in normal(300, 300)]
    own, shared = (quantize(*tensors, rows, True, 0).k_scales[0, 0].tolist() for rows in (128, 256))
    assert shared == [max(own[:2]), max(own[:2]), own[2]]


@pytest.mark.parametrize("size", [0, 1e-20, 1e35])
def test_a_block_of_zeros_or_of_extreme_size(size):
    tensors = [placed(x, torch.bfloat16) for x in normal(300, 300)]
    for x in tensors:
        x[:, 128:256] *= size
    assert_matches(quantize(*tensors), tensors)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("block_scales", [False, True])
def test_what_is_not_finite_becomes_nan_and_spares_other_tokens(bad, block_scales):
    tensors = [placed(x, torch.bfloat16) for x in normal(200, 200, heads=1)]
    for x in tensors:
        x[0, 130, 0, 7] = bad
    blocks = quantize(*tensors, block_scales=block_scales)
    q, k, v = (x.flatten(0, 3).isnan().nonzero().tolist() for x in decoded(blocks))
    assert q == k == [[130, channel] for channel in range(128)]
    assert v == [[130, 7]]
    assert all(((scales > 0.001) & (scales < 0.02)).all() for scales in blocks[3:])


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.mT.contiguous().mT,
        lambda x: x[:1].expand(2, -1, -1, -1),
        lambda x: pad(x, (1, 0))[..., 1:],
    ],
    ids=["heads first", "channels apart", "expanded", "misaligned"],
)
def test_any_strides(view):
    tensors = [view(x.bfloat16().to(DEVICE)) for x in normal(70, 140, batch=2, kv_heads=2)]
    assert_matches(quantize(*tensors), tensors)


def test_only_the_seed_decides_the_rotation():
    tensors = [placed(x, torch.bfloat16) for x in normal(8, 8)]
    state = torch.get_rng_state()
    first, again, other = (quantize(*tensors, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), state)
    assert [torch.equal(*pair) for pair in zip(first, again, strict=True)] == [True] * 6
    assert [torch.equal(*pair) for pair in zip(first[:3], other[:3], strict=True)] == [False, False, True]
