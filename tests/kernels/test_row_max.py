"""`return_max`: each row's largest score."""

import math
from functools import partial

import pytest
import torch
from support.backends import DEVICE, causal_or_not, featured_versions, take_turns, v3_needs_gpu
from support.checks import compare, filled, incoming, inputs, leaves, ramp
from support.features import random, score_changes
from support.varlen import bounds

import flashtrio
from flashtrio.reference import standard_attention


def exact_max(q, k, *, causal=False, window=(None, None), softcap=None, alibi_slopes=None, sinks=None, scale=None):
    q, k = q.double(), k.double().repeat_interleave(q.shape[2] // k.shape[2], 2)
    s = torch.einsum("bihd,bjhd->bhij", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    ahead = (
        torch.arange(k.shape[1], device=DEVICE)
        - torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=DEVICE)[:, None]
    )
    if softcap is not None:
        s = softcap * (s / softcap).tanh()
    if alibi_slopes is not None:
        s = s - alibi_slopes[:, None, None] * ahead.abs()
    left, right = (math.inf if side is None else side for side in window)
    s = s.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -math.inf).amax(3)
    return s if sinks is None else s.maximum(sinks[:, None])


def assert_close(got, exact, atol=1e-4):
    assert got.dtype == torch.float32
    torch.testing.assert_close(got.double(), exact, rtol=1e-5, atol=atol)


@featured_versions
def test_slowly_rising_scores(version):
    """Each block's maximum is a little above the last, whichever way the keys are visited. A lazy maximum would lag."""
    k = ramp(300) / 256
    for keys in (k, k.flip(1)):
        _, row_max = flashtrio.attention(filled(20, 1 / 64), keys, keys, scale=1.0, return_max=True, version=version)
        assert row_max.unique().tolist() == [300 / 256]


@featured_versions
@causal_or_not
def test_the_other_results_keep_their_accuracy(version, causal):
    """With more queries than keys, the first causal rows see none."""
    take_turns(version, causal, 0)
    q, k, v = inputs(150, 140, heads=4, kv_heads=2, batch=1)
    found = []

    def attend(q, k, v, return_lse):
        out, lse, row_max = flashtrio.attention(
            q, k, v, causal=causal, return_lse=True, return_max=True, version=version
        )
        found.append(row_max)
        return out, lse

    compare(attend, partial(standard_attention, causal=causal), q, k, v, *incoming(q, v, through_lse=False))
    assert_close(found[0], exact_max(q, k, causal=causal))
    assert not found[0].requires_grad


@featured_versions
def test_varlen_with_every_change_to_the_scores(version):
    lengths_q, lengths_k = [30, 5, 0, 70], [40, 0, 9, 70]
    q, k, v = (x[0] for x in inputs(sum(lengths_q), sum(lengths_k), batch=1))
    options = score_changes(2) | {"sinks": torch.tensor([0.5, -math.inf], device=DEVICE).requires_grad_()}
    cu_seqlens = torch.tensor([bounds(lengths_q), bounds(lengths_k)], dtype=torch.int32, device=DEVICE)
    call = partial(flashtrio.attention_varlen, q, k, v, *cu_seqlens, 70, 70, **options)
    out, row_max = call(return_max=True, version=version)
    sinks = options["sinks"]
    exact = [
        exact_max(a[None], b[None], **options)[0] if len(b) else sinks.double()[:, None].expand(-1, len(a))
        for a, b in zip(q.split(lengths_q), k.split(lengths_k), strict=True)
    ]
    assert_close(row_max, torch.cat(exact, 1).detach(), atol=2e-3)  # The GPU's tanh has 11 bits.
    got, expected = (torch.autograd.grad(x.float().sum(), sinks)[0] for x in (out, call(version="portable")))
    torch.testing.assert_close(got, expected, rtol=0.02, atol=0.02)


@featured_versions
def test_a_mask_and_a_bias(version):
    v3_needs_gpu(version)
    q, k, v = inputs(20, 40)
    bias, mask = random(2, 20, 40), random(20, 40) > 0
    scores = torch.einsum("bihd,bjhd->bhij", q.double(), k.double()) / 8 + bias
    _, row_max = flashtrio.attention(q, k, v, bias=bias, mask=mask, return_max=True, version=version)
    assert_close(row_max, scores.masked_fill(~mask, -math.inf).amax(3))


@pytest.mark.parametrize("scale", [-0.5, 0.0])
def test_a_scale_that_is_not_positive(scale):
    q, k, v = inputs(5, 9, dtype=torch.float32)
    assert_close(flashtrio.attention(q, k, v, scale=scale, return_max=True)[1], exact_max(q, k, scale=scale))


def test_without_keys_it_is_the_sink():
    (q, k, v), sinks = inputs(3, 0), random(2)
    assert flashtrio.attention(q, k, v, return_max=True)[1].isneginf().all()
    assert torch.equal(flashtrio.attention(q, k, v, sinks=sinks, return_max=True)[1], sinks[:, None].expand(2, 2, 3))


@pytest.mark.parametrize("way", ["compiled", "vmap", "jvp"])
def test_under_a_transform(way):
    q, k, v = inputs(20, 30)
    attend = partial(flashtrio.attention, k=k, v=v, return_max=True)
    if way == "compiled":
        torch.compiler.reset()
        out, row_max = torch.compile(attend, backend="aot_eager", fullgraph=True)(*leaves(q))
        assert out.requires_grad and not row_max.requires_grad
    elif way == "vmap":
        row_max = torch.vmap(attend)(torch.stack([q * 2, q]))[1][1]
    else:
        (_, row_max), _ = torch.func.jvp(attend, (q.contiguous(),), (torch.ones_like(q),))
    assert_close(row_max, exact_max(q, k))


@pytest.mark.parametrize("options", [{"version": 1}, {"fp8": True}], ids=str)
def test_the_kernels_that_lack_it_refuse(options):
    with pytest.raises(ValueError, match="takes no return_max"):
        flashtrio.attention(*inputs(4, 4), return_max=True, **options)
