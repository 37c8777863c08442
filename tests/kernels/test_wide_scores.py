"""Scores as wide as a trained model's. v3's lazy maximum then lags far behind, which must cost no accuracy."""

import pytest
import torch
from support.backends import GPU, both_halves, causal_or_not, kernels_need_gpu, runs_v3
from support.checks import check, inputs
from support.v3_tiles import forward_choices, forward_with
from support.varlen import bounds, varlen

import flashtrio
from flashtrio.reference import exact_attention

pytestmark = [runs_v3, pytest.mark.usefixtures("hopper")]
each_kind_of_maximum = pytest.mark.parametrize("head_dim", [64, 128, 512])  # speculative, lazy and sliced


def spread_out(spread, head_dim, dtype, seqlen_q=330, seqlen_k=600):
    q, k, v = inputs(seqlen_q, seqlen_k, head_dim, dtype, batch=1, heads=1)
    return q * spread, k, v


@both_halves
@causal_or_not
@each_kind_of_maximum
@pytest.mark.parametrize("spread", [1, 3, 8, 30])
def test_the_rule_holds(dtype, causal, head_dim, spread):
    kernels_need_gpu(3, unless=spread > 3 and causal == (dtype == torch.float16) and (head_dim < 512 or causal))
    check(3, *spread_out(spread, head_dim, dtype), causal=causal)


@both_halves
@each_kind_of_maximum
@pytest.mark.parametrize("rise", [-200, -30, 30, 200])
def test_the_rule_holds_for_rising_scores(dtype, head_dim, rise):
    kernels_need_gpu(3, unless=rise < 0 and head_dim < 512)  # v3 starts from the last keys.
    q, k, v = spread_out(1, head_dim, dtype, seqlen_q=70)
    q[..., 0], k[0, :, 0, 0] = head_dim**0.5, torch.linspace(0, rise, k.shape[1])
    check(3, q, k, v)


@both_halves
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("spread", [8, 30])
def test_rows_that_one_key_dominates_have_the_error_of_a_true_maximum(dtype, head_dim, spread):
    """A normaliser that ignored the rounding of the largest weight would give an error a third larger."""
    tensors = spread_out(spread, head_dim, dtype, seqlen_q=6000 if GPU else 330)
    exact = exact_attention(*tensors)
    for tiles in forward_choices(head_dim, causal=False):
        errors = []
        for each in (tiles, tiles._replace(lazy_max=False, speculative_max=False)):
            with forward_with(each):
                errors.append((flashtrio.attention(*tensors, version=3) - exact).norm())
        assert errors[0] < 1.08 * errors[1]


def assert_close_along(axes, out, exact):
    error, size = (torch.linalg.vector_norm(x, dim=axes) for x in (out - exact, exact))
    assert (error < 0.005 * size).all()


@each_kind_of_maximum
@pytest.mark.parametrize(
    ("size", "spread"), [(1e-34, 1), (1e-34, 18), (1e-25, 18), (1e-15, 18), (1e30, 18), (1e35, 18)]
)
def test_bfloat16_values_keep_their_range(head_dim, size, spread):
    q, k, v = spread_out(spread, head_dim, torch.bfloat16, seqlen_q=64)
    out, exact = flashtrio.attention(q, k, v * size, version=3), exact_attention(q, k, v * size)
    assert (out - exact).norm() < 0.004 * exact.norm()


@pytest.mark.parametrize("head_dim", [40, 128, 256])
@pytest.mark.parametrize("tiny", ["sequence", "head", "channel", "channel that starts with a zero"])
def test_tiny_values_beside_ordinary_ones_are_kept(head_dim, tiny):
    q, k, v = inputs(130, 130, head_dim, torch.bfloat16, heads=4, kv_heads=2)
    part = {
        "sequence": v[1],
        "head": v[:, :, 1],
    }.get(tiny, v[..., -3])
    part *= 1e-30
    if tiny.endswith("zero"):
        part[:, 0] = 0
    assert_close_along(1, flashtrio.attention(q, k, v, causal=True, version=3), exact_attention(q, k, v, causal=True))


@pytest.mark.parametrize("head_dim", [40, 128, 256])
def test_only_tiny_values_give_up_the_wide_headroom(head_dim):
    """A power of two in V changes no other bit, unless the exponents are rounded from another start."""
    q, k, v = spread_out(1, head_dim, torch.bfloat16, seqlen_q=130)
    v[:, 0] = 1
    out, scaled, tiny = (flashtrio.attention(q, k, v * size, version=3) / size for size in (1, 2**-20, 2**-50))
    assert torch.equal(scaled, out)
    assert not torch.equal(tiny, out)


def test_tiny_values_are_kept_where_the_first_is_out_of_sight():
    q, k, v = inputs(200, 200, 64, torch.bfloat16, batch=1)
    v[:, 70:] *= 1e-30
    exact = exact_attention(q, k, v, window=(20, 0))
    assert_close_along(3, flashtrio.attention(q, k, v, window=(20, 0), version=3)[:, 90:], exact[:, 90:])
    packed = varlen(*[bounds([70, 130])] * 2, version=3)(q[0], k[0], v[0])
    assert_close_along(2, packed[70:], exact_attention(q[:, 70:], k[:, 70:], v[:, 70:])[0])
