"""Strides, alignment and empty tensors."""

from functools import partial

import pytest
import torch
from backends import DEVICE, causal_or_not, every_version
from checks import check, everything, inputs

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


@every_version
@causal_or_not
@pytest.mark.parametrize(("batch", "seqlen_q", "seqlen_k"), [(0, 16, 16), (2, 4, 0), (2, 0, 4)])
def test_empty_inputs(version, causal, batch, seqlen_q, seqlen_k):
    q, k, v = inputs(seqlen_q, seqlen_k, batch=batch)
    got = everything(partial(flashtrio.attention, causal=causal, version=version), q, k, v, torch.ones_like(q))
    assert torch.equal(got.pop("lse"), torch.full((batch, 2, seqlen_q), -torch.inf, device=DEVICE))
    for name, like in zip(got, (q, q, k, v), strict=True):
        assert torch.equal(got[name], torch.zeros_like(like)), name
