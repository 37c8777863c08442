"""The FP8 forward, against float64 on the inputs as they were rounded."""

import pytest
import torch
from support.backends import DEVICE, causal_or_not, kernels_need_gpu
from support.checks import fresh_memory_is_nan
from support.fp8 import E4M3, assert_as_rounding_explains, both_kinds, normal, on_hopper, placed, prepared

import flashtrio
from flashtrio.reference import exact_attention
from flashtrio.v3.fp8.config import forward_tiles

pytestmark = on_hopper


def check(kind, q, k, v, dtype=torch.bfloat16, **options):
    argument, rounded = prepared(kind, q, k, v, dtype)
    with fresh_memory_is_nan():
        out, lse = flashtrio.attention_fp8(argument, return_lse=True, **options)
    assert (out.shape, out.dtype, out.is_contiguous(), lse.dtype) == (q.shape, dtype, True, torch.float32)
    assert_as_rounding_explains(out, lse, *rounded, **options)
    return out.cpu()


@both_kinds
@causal_or_not
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_ragged_lengths_and_grouped_heads(kind, causal, head_dim):
    kernels_need_gpu(3, unless=((kind == "plain") + causal + head_dim // 128) % 2 == 0)  # every pair still occurs
    for seqlen_q, seqlen_k in ((1, 1), (129, 127), (270, 70), (64, 257)):
        check(kind, *normal(seqlen_q, seqlen_k, head_dim, batch=2, heads=4, kv_heads=2), causal=causal)


@both_kinds
@causal_or_not
@pytest.mark.parametrize("head_dim", [64, 128])
def test_the_tiles_of_long_sequences(two_sms, monkeypatch, kind, causal, head_dim):
    tiles = forward_tiles(head_dim, causal, 2**20)
    monkeypatch.setattr("flashtrio.v3.fp8.launch.forward_tiles", lambda *_, **__: tiles)
    for seqlen_q, seqlen_k in ((1, 1), (400, 70), (200, 1200)):
        check(kind, *normal(seqlen_q, seqlen_k, head_dim, heads=2), causal=causal)


@both_kinds
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_sums_that_go_through_shared_memory_job_after_job(kind, head_dim):
    q, k, v = normal(300, 2200, head_dim, heads=2)
    k *= torch.linspace(2, 0.5, 2200)[:, None, None]  # keys are visited last to first, so the maximum keeps rising
    check(kind, q, k, v + 1, causal=True)


@both_kinds
@pytest.mark.parametrize("seqlen_k", [1024, 1025, 2048, 2049])
def test_lengths_at_the_edge_of_a_span(kind, seqlen_k):
    check(kind, *normal(20, seqlen_k, heads=3))


@both_kinds
@pytest.mark.parametrize("head_dim", [1, 40, 100, 200])
def test_other_head_dims(kind, head_dim):
    q, k, v = normal(30, 150, head_dim)
    check(kind, q, k, v + 3)


@pytest.mark.parametrize("head_dim", [128, 256])
def test_each_block_has_its_own_scales(head_dim):
    tensors = normal(300, 1300, head_dim, batch=2, heads=2, kv_heads=2)
    for x, decades in zip(tensors, (1, 0.5, 8), strict=True):
        sizes = 10 ** -(decades * torch.rand(2, 11, 2, 1))
        x *= sizes.repeat_interleave(128, 1)[:, : x.shape[1]]
    check("quantised", *tensors, causal=True)


@pytest.mark.parametrize("zeros", [slice(0, 128), slice(128, 256), slice(256, None), slice(None)], ids=str)
def test_blocks_of_zeros(zeros):
    q, k, v = normal(300, 300)
    q[:, zeros] = k[:, zeros] = v[:, zeros] = 0
    check("quantised", q, k, v * 1e30)


def test_float16_comes_back_as_float16():
    check("quantised", *normal(70, 200), torch.float16)


@both_kinds
@pytest.mark.parametrize("scale", [0, -0.1, 1e-20])
def test_unusual_scales(kind, scale):
    check(kind, *normal(70, 200), scale=scale, causal=True)


@pytest.mark.parametrize("scale", [30.0, 1e4 / 3, 1e7 / 3, 1e20])
def test_with_huge_logits_the_best_key_takes_all(scale):
    _, k, v = normal(0, 300, heads=1)
    argument, (_, _, v) = prepared("plain", k, k, v)
    assert torch.equal(flashtrio.attention_fp8(argument, scale=scale).cpu().double(), v)


@pytest.mark.parametrize("shape", [(), (2,), (3, 1), (3, 2), (3, 4)], ids=str)
def test_descales(shape):
    argument, rounded = prepared("plain", *normal(40, 200, batch=3, heads=4, kv_heads=2))
    descales = [0.2 + torch.rand(shape), *(0.2 + torch.rand(2, 3, 2).mT.contiguous().mT)]
    for x, descale in zip(rounded, descales, strict=True):
        per_head = torch.atleast_2d(descale)
        x *= per_head.repeat_interleave(x.shape[2] // per_head.shape[1], 1)[:, None, :, None]
    options = {f"{name}_descale": descale.to(DEVICE) for name, descale in zip("qkv", descales, strict=True)}
    assert_as_rounding_explains(*flashtrio.attention_fp8(argument, return_lse=True, **options), *rounded)


@causal_or_not
def test_a_negative_descale_changes_the_sign(causal):
    """The eight heads have every combination of signs."""
    argument, rounded = prepared("plain", *normal(70, 200, heads=8, kv_heads=8))
    signs = torch.cartesian_prod(*[torch.tensor([1.0, -1.0])] * 3).T
    options = {f"{name}_descale": sign.to(DEVICE) for name, sign in zip("qkv", signs, strict=True)}
    signed = [x * sign[:, None] for x, sign in zip(rounded, signs, strict=True)]
    results = flashtrio.attention_fp8(argument, causal=causal, return_lse=True, **options)
    assert_as_rounding_explains(*results, *signed, causal=causal)


@pytest.mark.parametrize(("name", "factor", "allowed"), [("v", 1e3, 1.05), ("v", 1e4, 1.3), ("k", 1e3, 1.3)])
def test_a_large_token_leaves_its_block_accurate_up_to_the_documented_factor(name, factor, allowed):
    tensors = dict(zip("qkv", (x.bfloat16() for x in normal(128, 128)), strict=True))
    exact = exact_attention(*(x.double() for x in tensors.values()), causal=True)[:, :-1]

    def error_of_earlier_rows():
        out = flashtrio.attention(*(x.to(DEVICE) for x in tensors.values()), causal=True, fp8=True).cpu()
        return (out[:, :-1] - exact).norm() / exact.norm()

    before = error_of_earlier_rows()
    tensors[name][:, -1] *= factor
    assert before < 0.06
    assert error_of_earlier_rows() < allowed * before


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_descale_gives_nan_in_its_head_alone(bad):
    argument, _ = prepared("plain", *normal(20, 1100, heads=4, kv_heads=4))
    out = flashtrio.attention_fp8(argument, k_descale=torch.tensor([bad, 1, 1, 1], device=DEVICE))
    assert out[:, :, 0].isnan().all()
    assert out[:, :, 1:].isfinite().all()


@pytest.mark.parametrize(("name", "spoilt"), [("q", (5,)), ("k", (slice(None),)), ("v", (slice(None), 7))])
@both_kinds
def test_nan_reaches_what_it_would_in_exact_attention(kind, name, spoilt):
    tensors = dict(zip("qkv", normal(20, 1100, heads=3, kv_heads=3), strict=True))
    tensors[name][0, 5, 0, 7] = torch.nan
    expected = torch.zeros(1, 20, 3, 128, dtype=torch.bool)
    expected[0, :, 0][spoilt] = True
    assert torch.equal(flashtrio.attention_fp8(prepared(kind, *tensors.values())[0]).isnan().cpu(), expected)


def test_a_v_whose_keys_are_contiguous():
    q, k, v = (placed(x, E4M3) for x in normal(20, 200))
    by_column = v.transpose(1, 3).contiguous().transpose(1, 3)
    assert torch.equal(flashtrio.attention_fp8((q, k, by_column)), flashtrio.attention_fp8((q, k, v)))


@both_kinds
@pytest.mark.parametrize(("batch", "seqlen_q", "seqlen_k"), [(0, 4, 4), (1, 0, 4), (1, 4, 0)])
def test_nothing_to_attend(kind, batch, seqlen_q, seqlen_k):
    tensors = [
        x.to(E4M3 if kind == "plain" else torch.bfloat16).to(DEVICE) for x in normal(seqlen_q, seqlen_k, 80, batch)
    ]
    argument = tensors if kind == "plain" else flashtrio.quantize_fp8(*tensors, block_scales=False)
    out, lse = flashtrio.attention_fp8(argument, return_lse=True)
    assert torch.equal(out.cpu(), torch.zeros(batch, seqlen_q, 2, 80))
    assert torch.equal(lse.cpu(), torch.full((batch, 2, seqlen_q), -torch.inf))
