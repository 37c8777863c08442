"""How much FP8 loses: to the tensor cores' short accumulator, and to rounding on the third paper's outliers."""

from functools import partial

import pytest
import torch
from support.backends import DEVICE, GPU, kernels_need_gpu, needs_gpu
from support.fp8 import both_kinds, normal, on_hopper, placed, prepared, relative_error, rotation

import flashtrio
from experiments.v3 import fp8_emulation as emulation
from flashtrio.params import AttentionParams
from flashtrio.reference import exact_attention
from flashtrio.v3.fp8.config import forward_tiles

pytestmark = on_hopper
long_sums = pytest.mark.parametrize("seqlen_k", [1024, 16384, pytest.param(131072, marks=needs_gpu)])
each_width_of_vault = pytest.mark.parametrize("head_dim", [128, 256])


@both_kinds
@long_sums
@each_width_of_vault
def test_a_constant_v_comes_back(kind, seqlen_k, head_dim):
    """Without a GPU, this test and the next share out the four kernels' long sums."""
    kernels_need_gpu(3, unless=seqlen_k == 1024 or (kind == "plain") == (head_dim == 128))
    q, k, v = normal(128, seqlen_k, head_dim, heads=1)
    out = flashtrio.attention_fp8(prepared(kind, q * 0, k, v.fill_(1.75))[0])
    assert (out / 1.75 - 1).abs().max() < 0.01


@both_kinds
@long_sums
@each_width_of_vault
def test_a_v_with_a_mean_does_not_drift(kind, seqlen_k, head_dim):
    kernels_need_gpu(3, unless=seqlen_k == 1024 or (kind == "plain") != (head_dim == 128))
    q, k, v = normal(128, seqlen_k, head_dim, heads=1)
    out = flashtrio.attention_fp8(prepared(kind, q, k, v + 1)[0])
    assert relative_error(out, exact_attention(q, k, v + 1)) < 0.03


def test_left_to_the_tensor_cores_it_would():
    """The official FA3 gives 1.0 and 18% here on an H100. This also holds the model's accumulator to the card's."""
    from flashtrio.v3.fp8.launch import forward_per_head

    def unaided(*tensors):
        argument, rounded = prepared("plain", *tensors)
        tiles = forward_tiles(128, False, 16384)._replace(span=0)
        out, _ = forward_per_head(
            *(x.view(torch.uint8) for x in argument), [None] * 3, AttentionParams(128**-0.5), tiles
        )
        return out, exact_attention(*rounded)

    q, k, v = normal(128, 16384, heads=1)
    assert 0.13 < relative_error(*unaided(q, k, v + 1)) < 0.23
    assert (unaided(q * 0, k, v.fill_(1.75))[0] - 1).abs().max() < 0.01


@both_kinds
@pytest.mark.parametrize("place", [0, 4095])
def test_a_tail_of_small_weights_is_kept(kind, place):
    q, k, v = torch.zeros(1, 1, 1, 128), torch.zeros(1, 4096, 1, 128), torch.ones(1, 4096, 1, 128)
    q[..., 0], k[:, place, :, 0], v[:, place] = 1, 8, 0
    out = flashtrio.attention_fp8(prepared(kind, q, k, v)[0], scale=1.0)
    assert (out - 0.5787).abs().max() < 0.01  # 4095 / (4095 + e^8)


def test_per_head_descales_lose_only_what_e4m3_explains():
    q, k, v = (
        normal(4096, 4096, batch=2, heads=32, kv_heads=2) if GPU else normal(64, 1024, batch=2, heads=4, kv_heads=2)
    )
    tensors = [x.to(DEVICE) for x in (q, k, v)]

    def rounded(dtype):
        descales = [x.abs().amax((1, 3)) / torch.finfo(dtype).max for x in tensors]
        narrow = [(x / descale[:, None, :, None]).to(dtype) for x, descale in zip(tensors, descales, strict=True)]
        return narrow, descales, [x.float() * d[:, None, :, None] for x, d in zip(narrow, descales, strict=True)]

    def error(attend, q, k, v):
        """Of the last query head, which reads the last head of keys."""
        return relative_error(attend(*(x[:, :, -1].cpu() for x in (q, k, v))), exact)

    exact = emulation.exact(*(x[:, :, -1].double() for x in (q, k, v)))
    narrow, descales, wide = rounded(torch.float8_e4m3fn)
    out = flashtrio.attention_fp8(narrow, **{f"{name}_descale": d for name, d in zip("qkv", descales, strict=True)})
    ours = relative_error(out[:, :, -1], exact)
    assert ours == pytest.approx(error(partial(emulation.fused, fp8=True), *wide), rel=0.1)
    assert ours < error(emulation.exact, *rounded(torch.float8_e5m2)[2])


def test_on_outliers_the_error_is_the_emulations():
    q, k, v = (emulation.with_outliers(1, rows, 128).half() for rows in (4096 if GPU else 1024, 8192, 8192))
    exact = emulation.exact(q.double(), k.double(), v.double())
    turned = [(x.double() @ rotation(128, 0)).float() for x in (q, k)]
    emulated = emulation.fused(*(emulation.quantised(x, 128) for x in (*turned, v.float())), fp8=True)
    out = flashtrio.attention(*(placed(x[:, :, None], torch.float16) for x in (q, k, v)), fp8=True)[:, :, 0]
    assert relative_error(out, exact) == pytest.approx(relative_error(emulated, exact), rel=0.1)
