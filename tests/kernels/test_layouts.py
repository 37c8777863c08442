"""Strides, alignment and empty tensors."""

from functools import partial

import pytest
import torch
from support.backends import DEVICE, causal_or_not, every_version, featured_versions, kernels_need_gpu
from support.checks import check, everything, inputs
from support.features import batch_or_packed, random, with_everything
from support.varlen import check_varlen

import flashtrio


def shifted(x, elements):
    return x.new_empty(x.numel() + elements)[elements:].view(x.shape).copy_(x)


LAYOUTS = {
    "heads_first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "channels_first": lambda x: x.transpose(1, 3).contiguous().transpose(1, 3),
    "packed": lambda x: torch.stack([x * torch.nan, x, x * torch.nan], dim=2)[:, :, 1],
    "shared_over_batch": lambda x: x[:1].expand_as(x),
    "shifted_by_1": partial(shifted, elements=1),
    "shifted_by_2": partial(shifted, elements=2),
    "shifted_by_3": partial(shifted, elements=3),
}


@every_version
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(version, layout):
    q, k, v = inputs(70, 90)
    flashtrio.attention(q, k, v, version=version)  # an aligned call of the same shape comes first
    check(version, *map(LAYOUTS[layout], (q, k, v)))


@every_version
@pytest.mark.parametrize("layout", [*LAYOUTS, "all_strides_zero"])
def test_any_strides_of_the_incoming_gradient(version, layout):
    q, k, v = inputs(32, 32)
    dout = LAYOUTS.get(layout, lambda x: x.new_ones(()).expand_as(x))(torch.randn_like(q))
    attend = partial(flashtrio.attention, version=version)
    expected = everything(attend, q, k, v, dout.clone(memory_format=torch.contiguous_format))
    torch.testing.assert_close(everything(attend, q, k, v, dout), expected, rtol=2e-3, atol=1e-3)


@featured_versions
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "shared_over_batch"])
def test_any_strides_of_packed_tensors(version, layout):
    kernels_need_gpu(version, unless=layout == "heads_first")
    q, k, v = (LAYOUTS[layout](x)[0] for x in inputs(20, 30, batch=1))
    check_varlen(version, q, k, v, [0, 7, 20], [0, 21, 30])


@featured_versions
@batch_or_packed
@pytest.mark.parametrize(
    "move", [partial(shifted, elements=1), lambda x: torch.stack([-x, x], -1)[..., 1]], ids=["shifted", "strided"]
)
def test_any_strides_of_options_and_incoming_gradients(version, packed, move):
    kernels_need_gpu(version)
    attend, (q, k, v), trained = with_everything(version, packed)
    seeds = torch.randn_like(q), random(*q.shape[:-1]).mT
    expected = everything(attend, q, k, v, *seeds, **trained)
    moved = partial(attend, **{name: move(x) for name, x in attend.keywords.items() if isinstance(x, torch.Tensor)})
    got = everything(moved, q, k, v, *map(move, seeds), **{name: move(x) for name, x in trained.items()})
    torch.testing.assert_close(got, expected, rtol=2e-3, atol=1e-3)


@every_version
@causal_or_not
@pytest.mark.parametrize(("batch", "seqlen_q", "seqlen_k"), [(0, 16, 16), (2, 4, 0), (2, 0, 4)])
def test_empty_inputs(version, causal, batch, seqlen_q, seqlen_k):
    q, k, v = inputs(seqlen_q, seqlen_k, batch=batch)
    got = everything(partial(flashtrio.attention, causal=causal, version=version), q, k, v, torch.ones_like(q))
    assert torch.equal(got.pop("lse"), torch.full((batch, 2, seqlen_q), -torch.inf, device=DEVICE))
    for name, like in zip(got, (q, q, k, v), strict=True):
        assert torch.equal(got[name], torch.zeros_like(like)), name


@featured_versions
@pytest.mark.parametrize(("batch", "seqlen_q", "seqlen_k"), [(0, 16, 16), (2, 4, 0), (2, 0, 4), (2, 0, 0)])
@batch_or_packed
def test_empty_inputs_with_every_option(version, packed, batch, seqlen_q, seqlen_k):
    attend, (q, k, v), trained = with_everything(version, packed, batch, seqlen_q, seqlen_k)
    dlse = torch.ones_like(q[..., 0]).mT
    got = everything(attend, q, k, v, torch.ones_like(q), dlse, **trained)
    assert torch.equal(got.pop("lse"), trained["sinks"][:, None].expand(dlse.shape))
    assert got.pop("dsinks").tolist() == [batch * seqlen_q] * 2
    for name, x in got.items():
        like = {"out": q, "dq": q, "dk": k, "dv": v, "dbias": trained.get("bias")}[name]
        assert torch.equal(x, torch.zeros_like(like)), name
