"""Small ragged cases that reach every kernel, for `make sanitize` to run under compute-sanitizer."""

from functools import partial

import pytest
import torch
from backends import V1, V2, V3, causal_or_not, needs_gpu, needs_hopper
from checks import everything
from fp8 import E4M3, both_kinds, normal, relative_error

import flashtrio
from flashtrio.scoring import Scoring
from flashtrio.v3.table import forward_tiles

pytestmark = needs_gpu


def run(version, head_dim, seqlen_q=200, seqlen_k=300, heads=2, dtype=torch.bfloat16, mask=None, **options):
    """Tensors end where their allocations do, so that a stray access shows. The CPU gives the expected values."""
    q, dout = torch.randn(2, 1, seqlen_q, heads, head_dim).to(dtype)
    k, v = torch.randn(2, 1, seqlen_k, 1, head_dim).to(dtype)
    attend = partial(flashtrio.attention, mask=None if mask is None else mask.cuda(), version=version, **options)
    got = everything(attend, *(x.cuda() for x in (q, k, v, dout)))
    assert all(got[name].cpu().isfinite().all() for name in ("out", "dq", "dk", "dv"))
    if "dropout_p" not in options:
        expected = everything(partial(flashtrio.attention, mask=mask, **options), q, k, v, dout)
        for name in ("out", "dq", "dk", "dv"):
            assert (got[name].cpu() - expected[name]).float().norm() < 0.01 * expected[name].float().norm(), name


@pytest.mark.parametrize("version", [V1, V2, V3])
@causal_or_not
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_dense(version, causal, head_dim):
    run(version, head_dim, causal=causal)


@pytest.mark.parametrize("version", [V1, V2])
@pytest.mark.parametrize("mask_shape", [(300,), (200, 300)], ids=["keys", "pairs"])
def test_mask_and_dropout_by_pointer(version, mask_shape):
    run(version, 59, causal=True, mask=torch.rand(mask_shape) > 0.2, dropout_p=0.1)


@pytest.mark.parametrize("version", [V2])
def test_float32(version):
    run(version, 40, 50, 70, dtype=torch.float32)


@needs_hopper
@causal_or_not
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_v3_with_each_tile_and_several_jobs_for_a_block(causal, head_dim):
    from flashtrio.v3.forward import forward

    q, k = torch.randn(1, 5, 140, head_dim).bfloat16(), torch.randn(1, 260, 1, head_dim).bfloat16()
    expected = flashtrio.attention(q, k, k, causal=causal).float()
    for tiles in {forward_tiles(head_dim, causal, 2**power) for power in range(20)}:
        out = forward(q.cuda(), k.cuda(), k.cuda(), Scoring(head_dim**-0.5, causal), tiles).out.cpu()
        assert (out - expected).norm() < 0.01 * expected.norm()


@needs_hopper
@both_kinds
@pytest.mark.parametrize(("head_dim", "causal"), [(64, False), (59, True), (128, True), (256, False)])
def test_v3_in_fp8(kind, head_dim, causal):
    """The first shape has several jobs for a block, and the second has sums that go through shared memory."""
    for seqlen_q, seqlen_k, heads in ((5, 130, 140), (140, 1100, 1)):
        q, k, v = (x.to(E4M3) for x in normal(seqlen_q, seqlen_k, head_dim, heads=heads))
        if kind == "plain":
            out = flashtrio.attention_fp8((q.cuda(), k.cuda(), v.cuda()), causal=causal, v_descale=torch.ones(1).cuda())
        else:
            out = flashtrio.attention(*(x.bfloat16().cuda() for x in (q, k, v)), causal=causal, fp8=True)
        assert relative_error(out, flashtrio.attention(q.double(), k.double(), v.double(), causal=causal)) < 0.07
