"""The output's low bits, which make dQ as accurate as standard attention's."""

from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import V2, both_halves, every_version, featured_versions, name_of, runs_v3
from support.checks import everything, fresh_memory_is_nan, inputs, leaves
from support.plans import without_plans
from support.tied_keys import assert_dq_has_no_bias, tied_keys
from support.varlen import varlen

import flashtrio
from flashtrio.api import dispatch, plans
from flashtrio.low_bits import low_bits_of, with_low_bits
from flashtrio.params import AttentionParams


@both_halves
def test_a_byte_gives_back_seven_more_bits(dtype):
    """Ties, their neighbours and the numbers just below a power of two are where the rounding carries."""
    info = torch.finfo(dtype)
    ties = 1 + info.eps * (torch.arange(round(1 / info.eps)) + 0.5)
    edges = torch.cat([ties, torch.tensor([1.0, 2.0, 2 * info.tiny, info.max / 2])])
    wide = torch.cat([edges, edges * (1 + 2**-23), edges * (1 - 2**-23), (3 * torch.rand(10_000)).exp()])
    wide = torch.cat([wide, -wide])
    restored = with_low_bits(wide.to(dtype), low_bits_of(wide, dtype))
    assert ((restored - wide).abs() <= wide.abs() * info.eps / 256).all()


@both_halves
def test_zeros_subnormals_and_infinities_stay(dtype):
    wide = torch.tensor([0.0, -0.0, torch.finfo(dtype).tiny / 3, 1e-44, torch.inf, -torch.inf, torch.nan])
    restored = with_low_bits(wide.to(dtype), low_bits_of(wide, dtype))
    torch.testing.assert_close(restored, wide.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


@every_version
@both_halves
@pytest.mark.parametrize("head_dim", [40, 128])
def test_each_element_gets_its_own_low_bits(version, dtype, head_dim):
    """With four equal weights the output is a sum that float32 holds exactly."""
    q, k, v = inputs(70, 4, head_dim, dtype)
    v = (v.sign() + v / 4).clone()
    params = AttentionParams(1.0, kernel=name_of(version), saves_low_bits=True)
    with fresh_memory_is_nan():
        result = dispatch.forward(torch.zeros_like(q), k, v, params)
    exact = v.float().mean(1, keepdim=True).expand_as(q)
    eps, tiny = torch.finfo(dtype).eps, torch.finfo(dtype).tiny
    assert not torch.equal(result.out.float(), exact)
    torch.testing.assert_close(dispatch.unrounded_output(result, params.kernel), exact, rtol=eps / 256, atol=tiny * eps)


@every_version
@both_halves
def test_tied_keys_give_dq_no_bias(version, dtype):
    tensors = tied_keys(dtype)
    assert_dq_has_no_bias(everything(partial(flashtrio.attention, version=version), *tensors)["dq"], *tensors)


@featured_versions
@pytest.mark.parametrize("head_dim", [72, 256])
def test_tied_keys_in_packed_sequences(version, head_dim):
    cases = [tied_keys(torch.bfloat16, head_dim, seqlen, heads=2) for seqlen in (23, 70)]
    packed = [torch.cat(each, 1)[0] for each in zip(*cases, strict=True)]
    dq = everything(varlen([0, 23, 93], [0, 23, 93], version=version), *packed)["dq"]
    for own, case in zip(dq[None].split([23, 70], 1), cases, strict=True):
        assert_dq_has_no_bias(own, *case)


@pytest.mark.parametrize("version", [V2])
def test_tied_keys_at_the_widest_heads(version):
    tensors = tied_keys(torch.float16, 512, 20)
    assert_dq_has_no_bias(everything(partial(flashtrio.attention, version=version), *tensors)["dq"], *tensors)


def traced_without_gradients(attend):
    tensors = tuple(tied_keys(torch.bfloat16)[:3])
    return torch.fx.experimental.proxy_tensor.make_fx(lambda q, k, v: attend(q, k, v))(*tensors)


WAYS = {
    "compiled": partial(torch.compile, backend="aot_eager", fullgraph=True),
    "vmap": lambda attend: lambda *tensors: torch.vmap(attend)(*(x[None] for x in tensors))[0],
    "traced": traced_without_gradients,
}


@pytest.mark.parametrize("way", WAYS)
def test_tied_keys_where_the_forward_cannot_see_that_a_backward_follows(way):
    *tensors, dout = tied_keys(torch.bfloat16)
    q, k, v = leaves(*tensors)
    torch.compiler.reset()
    WAYS[way](flashtrio.attention)(q, k, v).backward(dout)
    assert_dq_has_no_bias(q.grad, *tensors, dout)


@every_version
def test_only_a_call_that_needs_a_gradient_saves_them(version):
    q, k, v = inputs(70, 70)
    results, forward = [], dispatch.forward
    with mock.patch.object(dispatch, "forward", lambda *given: results.append(forward(*given)) or results[-1]):
        plain = flashtrio.attention(q, k, v, version=version)
        with torch.no_grad(), without_plans():  # With a plan, this call would go around dispatch.
            flashtrio.attention(*leaves(q, k, v), version=version)
        trained = flashtrio.attention(*leaves(q, k, v), version=version)
    assert [result.low_bits is None for result in results] == [True, True, False]
    assert results[2].low_bits.nbytes == q.numel()
    assert torch.equal(plain, trained)


@runs_v3
def test_a_plan_for_inference_saves_none(hopper):
    tensors = leaves(*inputs(70, 70))
    plans.PLANS.clear()
    with torch.no_grad():
        flashtrio.attention(*tensors, version=3)
    (plan,) = plans.PLANS.values()
    assert plan.launch(*tensors, plan.bare).low_bits is None
