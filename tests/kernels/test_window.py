"""Sliding windows."""

from functools import partial

import pytest
import torch
from support.backends import DEVICE, GPU, featured_versions, kernels_need_gpu, needs_gpu
from support.checks import check, everything, filled, inputs, ramp

import flashtrio


@featured_versions
@pytest.mark.parametrize(
    ("seqlen_q", "window", "causal", "expected"),
    [
        (8, (3, 0), True, [1, 1.5, 2, 2.5, 3.5, 4.5, 5.5, 6.5]),
        (8, (4, 0), True, [1, 1.5, 2, 2.5, 3, 4, 5, 6]),
        (8, (4, 2), True, [1, 1.5, 2, 2.5, 3, 4, 5, 6]),
        (8, (0, 0), False, [1, 2, 3, 4, 5, 6, 7, 8]),
        (3, (2, 1), False, [5.5, 6.5, 7]),
        (3, (1, None), False, [6.5, 7, 7.5]),
        (3, (None, 1), False, [4, 4.5, 4.5]),
        (1, (6, 0), False, [5]),  # the widest that hides a key
        (1, (7, 0), False, [4.5]),
        (2, (2**40, 2**70), False, [4.5, 4.5]),
        (11, (0, 1), False, [0, 0, 1, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5, 8]),
    ],
    ids=str,
)
def test_the_edges(version, seqlen_q, window, causal, expected):
    out = flashtrio.attention(filled(seqlen_q, 0), filled(8, 1), ramp(8), window=window, causal=causal, version=version)
    assert out[0, :, 0, 0].tolist() == expected


@featured_versions
@pytest.mark.parametrize(
    ("seqlen_q", "seqlen_k", "window"),
    [
        (300, 300, (128, 0)),
        (257, 257, (127, 129)),
        (70, 400, (5, None)),
        (1, 300, (200, 0)),
        (330, 70, (20, 64)),
        (200, 129, (None, 1)),
    ],
    ids=str,
)
def test_accuracy(version, seqlen_q, seqlen_k, window):
    kernels_need_gpu(version, unless=seqlen_q in (70, 330))
    check(version, *inputs(seqlen_q, seqlen_k, batch=2 if GPU else 1, kv_heads=1), window=window, through_lse=True)


@pytest.mark.parametrize("window", [(0, 0), (511, 1), (513, None), (None, 513)], ids=str)
def test_portable_over_many_tiles(window):
    check("portable", *inputs(1030, 1100, 8, batch=1, heads=1), window=window)


@featured_versions
def test_within_a_mask_and_a_block_mask(version):
    kernels_need_gpu(version)
    blocks = flashtrio.BlockMask(torch.rand(2, 1, 5, 7, device=DEVICE) > 0.3, 32)
    mask = torch.rand(200, device=DEVICE) > 0.2
    check(version, *inputs(150, 200), window=(70, 20), mask=mask, block_mask=blocks)


@featured_versions
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_unseen_blocks_are_skipped(version):
    """A block that is only masked would spread NaN, as 0 * NaN. Here it lies at both ends of every input."""
    seqlen = 3584 if GPU or version == "portable" else 1024  # three tiles or more on each side of the middle
    tensors = inputs(seqlen, seqlen, batch=1, heads=1)
    tensors.append(torch.randn_like(tensors[0]))
    attend, middle = partial(flashtrio.attention, window=(5, 5), version=version), slice(seqlen // 2, seqlen // 2 + 16)
    expected = everything(attend, *(x[:, middle.start - 64 : middle.stop + 64] for x in tensors))
    for x in tensors:
        x[:, 0] = x[:, -1] = torch.nan
    got = everything(attend, *tensors)
    assert got["out"][:, 0].isnan().all()
    for name in ("out", "dq", "dk", "dv"):
        torch.testing.assert_close(got[name][:, middle], expected[name][:, 64:80], rtol=4e-3, atol=4e-3)


@needs_gpu
@featured_versions
@pytest.mark.parametrize("window", [(1023, 0), (300, 700)], ids=str)
def test_long_sequences_and_more_jobs_than_sms(version, window):
    check(version, *inputs(2500, 2700, 128, torch.bfloat16, batch=2, heads=6, kv_heads=2), window=window)
