"""Sizes beyond the launch grid's limits and beyond 32-bit offsets."""

from functools import partial

import pytest
import torch
from support.backends import (
    DEVICE,
    GPU,
    V1,
    V2,
    V3,
    every_version,
    featured_versions,
    needs_gpu,
    needs_memory,
)
from support.checks import check, everything, inputs, leaves
from support.varlen import bounds, check_varlen, packed_inputs, varlen

import flashtrio
from flashtrio.reference import exact_attention

pytestmark = pytest.mark.xdist_group("large")  # one at a time, so that they fit the card


@pytest.fixture(autouse=True)
def memory_returned():
    yield
    torch.cuda.empty_cache()


@needs_gpu
@every_version
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536), (4096, 17)])
def test_more_than_65535_heads_in_all(version, batch, heads):
    check(version, *inputs(4, 4, batch=batch, heads=heads))


@featured_versions
def test_more_than_65535_sequences(version):
    if version != "portable" and not GPU:
        pytest.skip("needs a CUDA GPU")
    q, k, v = packed_inputs(70_000, 70_000, heads=1)
    dout, cu_seqlens = torch.randn_like(q), bounds([1] * 70_000)
    got = everything(varlen(cu_seqlens, cu_seqlens, version=version), q, k, v, dout)
    assert torch.equal(got["out"], v)
    assert torch.equal(got["dv"], dout)
    torch.testing.assert_close(got["lse"], (q.float() * k).sum(2).T / 8, rtol=1e-5, atol=1e-4)
    assert max(got["dq"].abs().max(), got["dk"].abs().max()) < 1e-4


@needs_memory(40)
@pytest.mark.parametrize("version", [V1, V2, V3])
def test_offsets_beyond_32_bits(version):
    buffer = torch.empty(4 * 2**30 + 16 * 64, dtype=torch.float16, device="cuda")
    by_batch = buffer.as_strided((5, 16, 1, 64), (2**30, 64, 64, 1)).normal_()
    check(version, by_batch, by_batch, by_batch)
    by_row = by_batch.transpose(0, 1)
    check(version, by_row, by_row, by_row)


@needs_memory(40)
@featured_versions
def test_packed_offsets_beyond_32_bits(version):
    buffer = torch.empty(4 * 2**30 + 2 * 64, dtype=torch.float16, device=DEVICE)
    by_token = buffer.as_strided((5, 2, 64), (2**30, 64, 1)).normal_()
    check_varlen(version, by_token, by_token, by_token, [0, 2, 5], [0, 4, 5])
    by_head = by_token.transpose(0, 1)
    check_varlen(version, by_head, by_head, by_head, [0, 2], [0, 2])


@needs_memory(40)
@featured_versions
@pytest.mark.parametrize("axis", range(3), ids=["batch", "head", "row"])
def test_a_bias_with_strides_beyond_32_bits(version, axis):
    buffer = torch.empty(4 * 2**30 + 25 * 16, dtype=torch.float16, device=DEVICE)
    bias = buffer.as_strided((5, 5, 5, 16), (2**30, 80, 16, 1)).normal_().movedim(0, axis)
    check(version, *inputs(5, 16, batch=5, heads=5), bias=bias)


@needs_memory(70)
@pytest.mark.parametrize("version", [V2, V3])
def test_packed_workspaces_beyond_32_bits(version):
    x, results = torch.randn(512, 16, 128, dtype=torch.float16, device=DEVICE), []
    for batch in (1, 2049):
        (many,), cu_seqlens = leaves(x.repeat(batch, 1, 1)), bounds([512] * batch)
        out = varlen(cu_seqlens, cu_seqlens, version=version)(many, many, many)
        results.append([y[-512:].clone() for y in (out, *torch.autograd.grad(out, many, out))])
    torch.testing.assert_close(*results, rtol=4e-3, atol=4e-3)


@needs_memory(70)
@pytest.mark.parametrize("version", [V1, V2, V3])
def test_workspaces_beyond_32_bits(version):
    (x,) = leaves(torch.randn(1, 64, 16, 128, dtype=torch.float16, device="cuda"))
    (many,) = leaves(x.repeat(16385, 1, 1, 1))
    results = []
    for tensor in (x, many):
        out = flashtrio.attention(tensor, tensor, tensor, version=version)
        results.append([y[-1].clone() for y in (out, *torch.autograd.grad(out, tensor, out))])
    torch.testing.assert_close(*results, rtol=4e-3, atol=4e-3)


@needs_memory(40)
@pytest.mark.parametrize("version", [V2, V3])
def test_a_million_tokens(version):
    """A query's results need only its own row. A key's need every later query's LSE and output, so ours are used."""
    seqlen = 2**20
    q, k, v, dout = torch.randn(4, 1, seqlen, 1, 128, dtype=torch.bfloat16, device="cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    got = everything(partial(flashtrio.attention, causal=True, version=version), q, k, v, dout)
    needed = 6 * q.nbytes + q.numel()  # O, three gradients, dQ in float32, and a byte of low bits for each element of O
    assert torch.cuda.max_memory_allocated() - before < needed + 0.5 * q.nbytes

    def assert_close(name, token, exact):
        assert (got[name][0, token, 0] - exact).norm() < 0.01 * exact.norm(), (name, token)

    q, k, v, dout = (x.double() for x in (q, k, v, dout))
    lse, delta = got["lse"][0, 0].double(), (dout * got["out"]).sum(3)[0, :, 0]
    for i in (1000, 2**16, 2**19 + 1, seqlen - 1, *torch.randint(1000, seqlen, (8,)).tolist()):
        (row,) = leaves(q[:, i : i + 1])
        out, exact_lse = exact_attention(row, k[:, : i + 1], v[:, : i + 1], return_lse=True)
        assert lse[i].item() == pytest.approx(exact_lse.item(), abs=1e-4)
        assert_close("out", i, out.flatten())
        assert_close("dq", i, torch.autograd.grad(out, row, dout[:, i : i + 1])[0].flatten())
        p = (q[0, i:, 0] @ k[0, i, 0] * 128**-0.5 - lse[i:]).exp()
        assert_close("dv", i, p @ dout[0, i:, 0])
        assert_close("dk", i, p * (dout[0, i:, 0] @ v[0, i, 0] - delta[i:]) @ q[0, i:, 0] * 128**-0.5)


@needs_memory(40)
@pytest.mark.parametrize("version", [V1, V2, V3])
def test_mask_offsets_beyond_32_bits(version):
    q, k, v = inputs(73728, 73728, batch=1, heads=1)
    mask = torch.zeros(73728, 73728, dtype=torch.bool, device="cuda")
    mask.diagonal().fill_(True)
    assert torch.equal(flashtrio.attention(q, k, v, mask=mask, version=version), v)


@needs_memory(70)
@pytest.mark.parametrize("version", [V2, V3])
def test_a_bias_and_its_gradient_beyond_32_bits(version):
    """The gradient of the LSE with respect to the bias is the weights."""
    q, k, v = inputs(73728, 73728, batch=1, heads=1)
    bias = torch.full((73728, 73728), -torch.inf, dtype=torch.float16, device=DEVICE)
    bias.diagonal().zero_()
    out, lse = flashtrio.attention(q, k, v, bias=bias.requires_grad_(), return_lse=True, version=version)
    assert torch.equal(out, v)
    (weights,) = torch.autograd.grad(lse.sum(), bias)
    weights.diagonal().sub_(1)
    assert weights.abs_().amax(1).max() < 1e-3


@needs_gpu
@pytest.mark.parametrize("version", [V1, V2, V3])
def test_dropout_counters_beyond_32_bits(version):
    q, k, v = (x.repeat(1, 1, 2, 1) for x in inputs(65536, 65536, batch=1, heads=1))
    out = flashtrio.attention(q, k, v, dropout_p=0.5, version=version)
    assert (out[0, :, 0] != out[0, :, 1]).any(-1).all()
