"""`attention(fp8=...)` in both modes: features, packed sequences and gradients, and what is peculiar to INT8."""

import math
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import DEVICE, EVERY_CASE, causal_or_not, kernels_need_gpu
from support.checks import fresh_memory_is_nan, leaves
from support.drop_in import compiled, ints
from support.fp8 import normal, on_hopper, placed, relative_error, rotation
from torch.autograd import forward_ad

from flashtrio import attention, attention_varlen
from flashtrio.params import AttentionParams
from flashtrio.reference import exact_attention
from flashtrio.v3.fp8.config import INT8_TILES

pytestmark = on_hopper
both_modes = pytest.mark.parametrize("mode", [True, "int8"], ids=["e4m3", "int8"])


def rounded(q, k, v, mode):
    """The float64 q, k and v that the kernel multiplies, by the definition, with q and k rotated back."""
    width = next(width for width in (64, 128, 256) if width >= q.shape[3])
    turn = rotation(width, 0)[: q.shape[3]].to(DEVICE)

    def in_blocks(x, rows, top, in_powers=False):
        parts = []
        for block in x.split(rows, 1):
            scale = block.abs().amax((1, 3), keepdim=True).clamp(min=1e-30) / top
            scale = scale.log2().ceil().exp2() if in_powers else scale
            small = (block / scale).round() if top == 127 else (block / scale).to(torch.float8_e4m3fn).double()
            parts.append(small * scale)
        return torch.cat(parts, 1) if x.shape[1] else x

    q, k, v = (x.detach().double() for x in (q, k, v))
    if mode == "int8":
        q = in_blocks((q @ turn).flatten(0, 1)[:, None], 1, 127).view(*q.shape[:3], width)
    else:
        q = in_blocks(q @ turn, 128, 448)
    return q @ turn.T, in_blocks(k @ turn, 128, 127 if mode == "int8" else 448) @ turn.T, in_blocks(v, 128, 448, True)


def assert_near(out, lse, q, k, v, mode, **options):
    """Only P's rounding is left: under 3.5% of the whole output, and under 8% of any row's typical size."""
    exact, exact_lse = exact_attention(*rounded(q, k, v, mode), return_lse=True, **options)
    assert relative_error(out, exact.cpu()) < 0.035
    assert ((out - exact).norm(dim=3) <= 0.08 * exact.norm(dim=3) + 0.01 * exact.norm(dim=3).mean()).all()
    # The INT8 mode sums its rounded weights.
    torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-3, atol=0.06 if mode == "int8" else 0.02)


def check(mode, q, k, v, dtype=torch.bfloat16, **options):
    q, k, v = (placed(x, dtype) for x in (q, k, v))
    with fresh_memory_is_nan():
        out, lse = attention(q, k, v, fp8=mode, return_lse=True, **options)
    assert (out.shape, out.dtype) == (q.shape, dtype)
    assert_near(out, lse, q, k, v, mode, **options)
    return out


@causal_or_not
@pytest.mark.parametrize("head_dim", [64, 128, 256, 40])
def test_int8_at_ragged_lengths(two_sms, causal, head_dim):
    kernels_need_gpu(3, unless=causal == (head_dim != 128))
    for seqlen_q, seqlen_k in ((1, 1), (129, 127), (270, 70), (200, 1300)):
        check("int8", *normal(seqlen_q, seqlen_k, head_dim, batch=2 - (seqlen_k > 999), heads=2), causal=causal)


@pytest.mark.parametrize(("head_dim", "causal"), [(40, False), (128, True), (256, False)])
def test_the_late_quantiser_changes_no_bit(two_sms, head_dim, causal):
    q, k, v = (placed(x, torch.bfloat16) for x in normal(70, 300, head_dim, batch=2, heads=4, kv_heads=2))
    want = attention(q, k, v, causal=causal, fp8="int8", return_lse=True)
    for share in ((1, 2), (3, 1)):
        with fresh_memory_is_nan(), mock.patch("flashtrio.v3.fp8.int8_quantize.late_share", return_value=share):
            got = attention(q, k, v, causal=causal, fp8="int8", return_lse=True)
        assert all(map(torch.equal, got, want))


@causal_or_not
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_the_forward_waits_for_a_late_quantiser_that_falls_behind(causal, head_dim):
    """Each round has new values in the same memory, so reading too early would find the last round's."""
    kernels_need_gpu(3, unless=False)
    for seqlen, share in ((1000, (120, 1)), (1000, (127, 9)), (4000, None)):
        for _ in range(3):
            q, k, v = (torch.randn(8, seqlen, 16, head_dim, device=DEVICE).bfloat16() * torch.rand(()) for _ in "qkv")
            with (
                mock.patch("flashtrio.v3.fp8.int8_quantize.late_share", return_value=share) if share else nullcontext()
            ):
                got = attention(q, k, v, causal=causal, fp8="int8")
            with mock.patch("flashtrio.v3.fp8.int8_quantize.late_share", return_value=(0, 0)):
                assert torch.equal(got, attention(q, k, v, causal=causal, fp8="int8"))
            attention(k, v, q, causal=causal, fp8="int8")


@both_modes
@pytest.mark.parametrize("names", [["window"], ["softcap"], ["sinks"], ["window", "softcap", "sinks"]], ids=", ".join)
def test_features(mode, names):
    kernels_need_gpu(3, unless=False)
    options = {"window": (150, 3), "softcap": 1.5, "sinks": torch.tensor([3.0, -1.0], device=DEVICE)}
    check(mode, *normal(300, 700, 64), dtype=torch.float16, scale=-0.2, **{name: options[name] for name in names})


CU_Q, CU_K = [2, 2, 150, 151, 400, 420], [0, 9, 300, 430, 700, 700]


@both_modes
@pytest.mark.parametrize("head_dim", [64, 128, 256] if EVERY_CASE else [64])
def test_packed_sequences_with_every_feature(mode, head_dim):
    q, k, v = (placed(x, torch.bfloat16) for x in normal(425, 710, head_dim))
    k[:, 700:] = v[:, 700:] = torch.nan
    options = {"window": (140, 0), "softcap": 3.0, "sinks": torch.tensor([3.0, -1.0], device=DEVICE)}
    with fresh_memory_is_nan():
        out, lse = attention_varlen(
            q[0], k[0], v[0], ints(CU_Q), ints(CU_K), 249, 291, fp8=mode, return_lse=True, **options
        )
    assert (out[:2] == 0).all() and (out[400:] == 0).all()
    for b in (1, 2, 3):
        rows, keys = slice(*CU_Q[b : b + 2]), slice(*CU_K[b : b + 2])
        assert_near(out[None, rows], lse[None, :, rows], q[:, rows], k[:, keys], v[:, keys], mode, **options)


@both_modes
@pytest.mark.parametrize("kind", ["batch", "packed", "compiled"])
def test_gradients_are_those_of_attention_on_the_rounded_inputs(mode, kind):
    """The scores are large, so a backward on the unrounded inputs would be far off."""
    kernels_need_gpu(3, unless=(kind == "batch") == (mode is True) or kind == "compiled")
    q, k, v = (placed(x, torch.bfloat16) for x in normal(200, 200, 48 if kind == "batch" else 64))
    q, sinks = 5 * q, torch.tensor([9.0, 7.0], device=DEVICE)
    dout, dlse = (torch.randn(x.shape).to(DEVICE, torch.bfloat16) for x in (q, q[..., 0].mT))

    def packed(q, k, v, **options):
        results = attention_varlen(q[0], k[0], v[0], ints([0, 200]), ints([0, 200]), 200, 200, **options)
        return [x[None] for x in results]

    def gradients(attend, *inputs):
        *tensors, sinks = inputs = leaves(*inputs)
        results = attend(*tensors, causal=True, sinks=sinks, return_lse=True)
        return torch.autograd.grad(results, inputs, (dout.to(results[0].dtype), dlse.to(results[1].dtype)))

    ours = {"batch": attention, "packed": packed, "compiled": compiled(attention)}[kind]
    got = gradients(partial(ours, fp8=mode), q, k, v, sinks)
    want = gradients(exact_attention, *rounded(q, k, v, mode), sinks.double())
    # A sink's gradient is one sum over all rows, in which most terms cancel.
    for mine, exact, limit in zip(got, want, (0.03, 0.03, 0.03, 0.06), strict=True):
        assert relative_error(mine, exact.cpu()) < limit


@both_modes
@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("sinks", [None, [1.0, -2.0]], ids=["joined", "one by one"])
def test_torch_func_gives_each_sample_the_gradients_that_it_gets_alone(mode, sinks):
    kernels_need_gpu(3, unless=(mode == "int8") == (sinks is None))
    samples = [placed(x, torch.bfloat16)[:, None] for x in normal(40, 100, 64, batch=2)]
    sinks = sinks and torch.tensor(sinks, device=DEVICE)

    def loss(q, k, v):
        return attention(q, k, v, causal=True, sinks=sinks, fp8=mode).float().square().sum()

    got = torch.vmap(torch.func.grad(loss, (0, 1, 2)))(*samples)
    for sample in range(2):
        inputs = leaves(*(x[sample] for x in samples))
        for mine, want in zip(got, torch.autograd.grad(loss(*inputs), inputs), strict=True):
            torch.testing.assert_close(mine[sample], want)


@both_modes
@pytest.mark.parametrize("scale", [30.0, 1e3, 1e4])
def test_the_backwards_weights_sum_to_one_however_large_the_scores(mode, scale):
    q, k, v = leaves(*(placed(x, torch.bfloat16) for x in normal(150, 300, 64, heads=1)))
    dq, dk, dv = torch.autograd.grad(attention(q, k, v, scale=scale, fp8=mode).sum(), (q, k, v))
    torch.testing.assert_close(dv.float().sum(1), torch.full_like(dv[:, 0], 150).float(), rtol=0.01, atol=0)
    assert dq.isfinite().all() and dk.isfinite().all()


def test_an_offset_that_all_keys_share_does_not_reach_dq():
    q, k, v = normal(150, 300, 64, heads=1)
    q, k, v = leaves(*(placed(x, torch.bfloat16) for x in (q / 4, k + 8, v)))
    exact, dout = leaves(*rounded(q, k, v, "int8")), torch.randn_like(q)
    (want,) = torch.autograd.grad(exact_attention(*exact), exact[0], dout.double())
    (got,) = torch.autograd.grad(attention(q, k, v, fp8="int8"), q, dout)
    assert relative_error(got, want.cpu()) < 0.03


def test_a_second_derivative_is_refused():
    q, k, v = (placed(x, torch.bfloat16) for x in normal(40, 100, 64))

    def loss(q):
        return attention(q, k, v, fp8="int8").float().square().sum()

    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.func.grad(lambda q: torch.func.grad(loss)(q).float().sum())(q)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(loss(q.requires_grad_()), q, create_graph=True)[0].sum().backward()
    out = attention(q, k, v, fp8="int8")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(out, q, forward_ad.make_dual(out.detach(), out.detach()))


@pytest.mark.parametrize("scale", [0.0, 1e-12, 1e-6])
def test_int8_gives_a_masked_key_no_weight_however_flat_the_scores(scale):
    """The seen keys have the lowest products that there are, and the masked ones the highest."""
    q, k, v = (x.zero_() for x in normal(100, 100, 256, heads=1))
    q[:], k[:, :50], v[:, 50:] = rotation(256, 0).sum(1), -rotation(256, 0).sum(1), 1
    k[:, 50:] = q[:, 50:]
    out = attention(*(placed(x, torch.bfloat16) for x in (q, k, v)), causal=True, scale=scale, fp8="int8")
    assert (out[:, :50] == 0).all()
    assert abs(out[0, 99, 0, 0] - 0.5) < 0.03


@pytest.mark.parametrize("seqlen_k", [39 * 128, 43 * 128 + 5, 48 * 128])
def test_int8_counts_every_key_once_when_the_consumers_stagger_their_spans(seqlen_k):
    """Each block of keys has a channel of its own."""
    kernels_need_gpu(3, unless=seqlen_k % 128)
    q, k, v = (x.zero_() for x in normal(192, seqlen_k, 128, heads=1))
    v[0, :, 0] = torch.nn.functional.one_hot(torch.arange(seqlen_k) // 128, 128)
    out = attention(*(placed(x, torch.bfloat16) for x in (q, k, v)), fp8="int8")
    torch.testing.assert_close(
        out.cpu().double(), v.double().mean(1, keepdim=True).expand(out.shape), rtol=0.01, atol=0
    )


@pytest.mark.parametrize(("shape", "adds_a_wave"), [((2, 8192, 8, 256), False), ((16, 1024, 16, 128), True)])
def test_the_late_quantiser_adds_a_wave_only_where_that_pays(shape, adds_a_wave):
    from flashtrio.v3.fp8 import late

    q, block_q = torch.empty(shape, device="meta"), INT8_TILES[shape[3]].block_q
    with mock.patch("flashtrio.v3.arguments.processors", return_value=132):
        heads, sms = late.late_share(q, q, AttentionParams(1.0))
    tiles = shape[0] * shape[2] * math.ceil(shape[1] / block_q)
    missed = sms * math.ceil(heads * late.COST_IN_QUERIES / (sms * block_q))
    assert heads > 0
    assert (math.ceil((tiles + missed) / 132) > math.ceil(tiles / 132)) == adds_a_wave


def test_int8_halves_the_error_where_scores_are_wide():
    q, k, v = (placed(x, torch.bfloat16) for x in normal(200, 400, 64))
    exact = exact_attention(4 * q, k, v, causal=True).cpu()
    e4m3, int8 = (relative_error(attention(4 * q, k, v, causal=True, fp8=mode), exact) for mode in (True, "int8"))
    assert int8 < 0.5 * e4m3


@both_modes
def test_queries_that_see_no_key_give_zeros_whatever_they_hold(mode):
    kernels_need_gpu(3, unless=mode == "int8")
    q, k, v = (x[0].to(DEVICE, torch.bfloat16) for x in normal(200, 200, 64))
    outside = torch.cat([torch.arange(10), torch.arange(150, 200)])
    q[outside] = torch.nan
    bounds = ints([10, 70, 150])
    out, lse = attention_varlen(q, k, v, bounds, bounds, 80, 80, fp8=mode, return_lse=True)
    assert (out[outside] == 0).all()
    assert (lse[:, outside] == -torch.inf).all()
    assert out.isfinite().all()


def test_int8_passes_over_a_later_block_of_nan_beside_blocks_of_zeros():
    q, k, v = normal(192, 320, 64, heads=1)
    v[:, 128:256], v[:, 300] = 0, torch.nan
    q, k, v = (placed(x, torch.bfloat16) for x in (q, k, v))
    out, lse = attention(q, k, v, causal=True, fp8="int8", return_lse=True)
    assert_near(out[:, :128], lse[..., :128], q[:, :128], k[:, :256], v[:, :256], "int8", causal=True)


def test_int8_keeps_a_long_tail_of_small_weights():
    """Each of the tail's weights is 2^-17 of the last key's, and 8192 of them hold all of the output."""
    q, k, v = (x.zero_() for x in normal(1, 8193, 64, heads=1))
    q[..., 0], k[:, -1, :, 0], v[:, :-1] = 8, 17 * 0.6931, 1
    out = attention(*(placed(x, torch.bfloat16) for x in (q, k, v)), causal=True, fp8="int8")
    torch.testing.assert_close(out.float(), torch.full_like(out, 1 / 17).float(), rtol=0.06, atol=0)


@pytest.mark.parametrize(("size", "scale"), [(0, None), (1, 0.0), (1e-15, None), (300, None)], ids=str)
def test_int8_at_any_size_of_scores(size, scale):
    q, k, v = normal(70, 300, 64)
    q, k, v = (placed(x, torch.bfloat16) for x in (size * q, max(size, 1e-3) * k, v))
    out = attention(q, k, v, causal=True, scale=scale, fp8="int8")
    assert relative_error(out, exact_attention(*rounded(q, k, v, "int8"), causal=True, scale=scale).cpu()) < 0.035


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", "qkv")
def test_int8_never_hides_a_number_that_is_not_finite(name, bad):
    tensors = dict(zip("qkv", normal(300, 300, 64, heads=1), strict=True))
    tensors[name][0, 200, 0, 5] = bad
    out = attention(*(placed(x, torch.bfloat16) for x in tensors.values()), causal=True, fp8="int8")[0, :, 0]
    assert out[200, 5].isnan() and out[:128].isfinite().all()
    assert out.isnan().any(1).sum() == 1 if name == "q" else out[200:, 5].isnan().all()


@both_modes
def test_the_backward_reads_what_the_forward_multiplied(mode):
    from flashtrio.v3.fp8.quantize import dequantised

    q, k, v = (placed(x, torch.bfloat16) for x in normal(200, 200, 64))
    back = rotation(64, 0).T.to(DEVICE)
    got = dequantised(q, k, v, AttentionParams(1.0), mode == "int8")
    for mine, want in zip(
        (got[0].double() @ back, got[1].double() @ back, got[2]), rounded(q, k, v, mode), strict=True
    ):
        assert relative_error(mine, want.cpu()) < 0.003
