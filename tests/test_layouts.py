"""Strides, alignment and sizes."""

from functools import partial

import pytest
import torch
from backends import DEVICE, V1, V2, V3, causal_or_not, every_version, needs_gpu, needs_memory
from checks import check, everything, inputs, leaves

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


@needs_gpu
@every_version
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536), (4096, 17)])
def test_more_than_65535_heads_in_all(version, batch, heads):
    check(version, *inputs(4, 4, batch=batch, heads=heads))


@needs_memory(40)
@pytest.mark.parametrize("version", [V1, V2, V3])
def test_offsets_beyond_32_bits(version):
    buffer = torch.empty(4 * 2**30 + 16 * 64, dtype=torch.float16, device="cuda")
    by_batch = buffer.as_strided((5, 16, 1, 64), (2**30, 64, 64, 1)).normal_()
    check(version, by_batch, by_batch, by_batch)
    by_row = by_batch.transpose(0, 1)
    check(version, by_row, by_row, by_row)


@needs_memory(70)
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("version", [V1, V2, V3])
def test_workspaces_beyond_32_bits(version):
    (x,) = leaves(torch.randn(1, 64, 16, 128, dtype=torch.float16, device="cuda"))
    (many,) = leaves(x.repeat(16385, 1, 1, 1))
    results = []
    for tensor in (x, many):
        out = flashtrio.attention(tensor, tensor, tensor, version=version)
        results.append([y[-1].clone() for y in (out, *torch.autograd.grad(out, tensor, out))])
    del many, tensor, out
    torch.cuda.empty_cache()
    torch.testing.assert_close(*results, rtol=4e-3, atol=4e-3)


@needs_memory(40)
@pytest.mark.parametrize("version", [V1, V2])
def test_mask_offsets_beyond_32_bits(version):
    q, k, v = inputs(73728, 73728, batch=1, heads=1)
    mask = torch.zeros(73728, 73728, dtype=torch.bool, device="cuda")
    mask.diagonal().fill_(True)
    assert torch.equal(flashtrio.attention(q, k, v, mask=mask, version=version), v)


@needs_gpu
@pytest.mark.parametrize("version", [V1, V2])
def test_dropout_counters_beyond_32_bits(version):
    q, k, v = (x.repeat(1, 1, 2, 1) for x in inputs(65536, 65536, batch=1, heads=1))
    out = flashtrio.attention(q, k, v, dropout_p=0.5, version=version)
    assert (out[0, :, 0] != out[0, :, 1]).any(-1).all()
