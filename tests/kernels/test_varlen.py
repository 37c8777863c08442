"""Packed sequences."""

import itertools
from functools import partial

import pytest
import torch
from support.backends import DEVICE, causal_or_not, featured_versions, kernels_need_gpu, needs_gpu
from support.checks import compare, everything, filled, incoming, inputs, ramp
from support.features import random, score_changes
from support.varlen import bounds, check_varlen, one_by_one, packed_inputs, varlen

import flashtrio
from flashtrio.api import dispatch
from flashtrio.params import AttentionParams, Varlen
from flashtrio.portable import attention as portable
from flashtrio.portable import chunks, scores

# Lengths on both sides of tile edges, empty ones, and tokens before the first sequence.
CU_Q, CU_K = bounds([1, 129, 0, 64, 33, 5], first=3), bounds([130, 63, 9, 128, 0, 1], first=5)
INT_MIN, INT_MAX = -(2**31), 2**31 - 1
WRONG = {
    "falling": ([0, 30, 10, 40], [0, 20, 45, 25], "cu_seqlens_q must never fall, got 30 and then 10"),
    "negative": ([0, 10, 20, 40], [-9, -2, 30, 50], "cu_seqlens_k must lie between 0 and k's 50 tokens, got -9 to 50"),
    "past_the_end": ([0, 10, 41, 900], [0, 20, 45, 51], "cu_seqlens_q must lie .* 40 tokens, got 0 to 900"),
    "extremes": ([INT_MIN, 7, INT_MAX, INT_MIN], [0, INT_MAX, INT_MIN, 5], "cu_seqlens_q must never fall"),
    "all_past_the_end": ([INT_MAX] * 4, [INT_MAX] * 4, "cu_seqlens_q must lie between"),
}


@pytest.fixture
def unchecked(monkeypatch):
    """As on a GPU, the values in cu_seqlens are neither checked nor read by the host."""
    monkeypatch.setattr(dispatch, "check_values", lambda *arguments: None)
    monkeypatch.setattr(chunks, "may_read", lambda x: False)


@featured_versions
def test_causal_is_aligned_by_each_sequences_own_lengths(version):
    attend = varlen([0, 2, 7], [0, 5, 7], causal=True, return_lse=True, version=version)
    out, lse = attend(filled(7, 0)[0], filled(7, 1)[0], ramp(7)[0])
    assert out[:, 0, 0].tolist() == [2.5, 3, 0, 0, 0, 6, 6.5]
    assert lse.exp()[0].tolist() == pytest.approx([4, 5, 0, 0, 0, 1, 2], abs=1e-4)


@featured_versions
@causal_or_not
def test_accuracy(version, causal):
    kernels_need_gpu(version, unless=causal)
    tensors = packed_inputs(CU_Q[-1] + 2, CU_K[-1] + 7, kv_heads=1)
    check_varlen(version, *tensors, CU_Q, CU_K, causal=causal, through_lse=True)


@featured_versions
def test_everything_at_once(version):
    tensors = packed_inputs(CU_Q[-1] + 2, CU_K[-1] + 7, kv_heads=1)
    options = score_changes(6, 2) | {"sinks": random(2), "dropout_p": 0.25}
    check_varlen(version, *tensors, CU_Q, CU_K, through_lse=True, **options)


@featured_versions
@pytest.mark.parametrize("head_dim", [128, 256])
def test_sequences_of_length_zero(version, head_dim):
    kernels_need_gpu(version, unless=version == 2 and head_dim == 128)
    tensors = packed_inputs(9, 33, head_dim, heads=4, kv_heads=1)
    got, _ = check_varlen(version, *tensors, [0, 0, 5, 9, 9], [0, 7, 7, 20, 33])
    for name in ("out", "dq"):
        assert not got[name][:5].any()
    for name in ("dk", "dv"):
        assert not got[name][:7].any()
        assert not got[name][20:].any()


@featured_versions
@pytest.mark.parametrize("cu_seqlens", [[0, 10, 32], [0], [32, 32]], ids=str)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_tokens_in_no_sequence_get_zeros_whatever_they_hold(version, cu_seqlens):
    kernels_need_gpu(version, unless=len(cu_seqlens) == 3)
    tensors = packed_inputs(40, 40)
    dout = torch.randn_like(tensors[0])
    reference = partial(one_by_one, cu_q=cu_seqlens, cu_k=cu_seqlens)
    expected, _ = compare(varlen(cu_seqlens, cu_seqlens, version=version), reference, *tensors, dout, None)
    for x in (*tensors, dout):
        x[32:] = torch.nan
    got = everything(varlen(cu_seqlens, cu_seqlens, 2**40, 1000, version=version), *tensors, dout)
    torch.testing.assert_close(got, expected)
    assert not any(got[name][32:].any() for name in ("out", "dq", "dk", "dv"))
    assert got["lse"][:, 32:].isneginf().all()


@featured_versions
@causal_or_not
@pytest.mark.parametrize(("clean", "poisoned"), [(slice(5), slice(5, 12)), (slice(5, 12), slice(5))], ids=["0", "1"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_in_one_sequence_never_reaches_another(version, causal, clean, poisoned):
    kernels_need_gpu(version, unless=causal == (clean.stop == 5))
    tensors = packed_inputs(12, 12)
    tensors.append(torch.randn_like(tensors[0]))
    attend = varlen([0, 5, 12], [0, 5, 12], causal=causal, version=version)
    expected = everything(attend, *tensors)
    for x in tensors:
        x[poisoned] = torch.nan
    got = everything(attend, *tensors)
    assert got["out"][poisoned].isnan().all()
    torch.testing.assert_close(got["lse"][:, clean], expected["lse"][:, clean])
    for name in ("out", "dq", "dk", "dv"):
        torch.testing.assert_close(got[name][clean], expected[name][clean])


@pytest.mark.parametrize(
    ("cu_q", "cu_k", "message"),
    [*WRONG.values(), ([0, 40], [0, 50], "max_seqlen_k must be at least the longest length, 50, got 49")],
    ids=[*WRONG, "max_seqlen"],
)
def test_the_cpu_names_wrong_cu_seqlens(cu_q, cu_k, message):
    q, k, v = (x.cpu() for x in packed_inputs(40, 50))
    with pytest.raises(ValueError, match=message):
        flashtrio.attention_varlen(q, k, v, *torch.tensor([cu_q, cu_k], dtype=torch.int32), 40, 49)


@featured_versions
@pytest.mark.parametrize("deterministic", [False, True], ids=["default", "deterministic"])
@pytest.mark.parametrize("fault", WRONG)
def test_elsewhere_wrong_cu_seqlens_are_clamped(version, deterministic, fault, unchecked):
    kernels_need_gpu(version, unless=fault == "extremes" or (fault == "falling" and deterministic))
    (q, k, v), (cu_q, cu_k, _) = packed_inputs(40, 50), WRONG[fault]
    attend = varlen(cu_q, cu_k, 40, 50, causal=True, deterministic=deterministic, version=version)
    cu_q, cu_k = (
        list(itertools.accumulate((min(max(bound, 0), tokens) for bound in cu), max))
        for cu, tokens in ((cu_q, 40), (cu_k, 50))
    )
    compare(attend, partial(one_by_one, cu_q=cu_q, cu_k=cu_k, causal=True), q, k, v, *incoming(q, v, True))


@featured_versions
@pytest.mark.parametrize("longest", [(5, 150), (135, 20)], ids=["q", "k"])
def test_too_small_a_max_seqlen_cuts_nothing_short(version, longest, unchecked):
    """The kernels have no use for it. `portable` has, and answers with NaN for the sequence that does not fit."""
    kernels_need_gpu(version, unless=longest[0] == 5)
    q, k, v = packed_inputs(140, 170, heads=1)
    cu_q, cu_k = [0, 5, 140], [0, 20, 170]
    expected = everything(varlen(cu_q, cu_k, version=version), q, k, v, q)
    if version == "portable":
        expected["out"][5:] = expected["lse"][:, 5:] = expected["dq"][5:] = torch.nan
        expected["dk"][20:] = expected["dv"][20:] = torch.nan
    got = everything(varlen(cu_q, cu_k, *longest, version=version), q, k, v, q)
    torch.testing.assert_close(got, expected, rtol=2e-3, atol=1e-3, equal_nan=True)


@featured_versions
def test_dropout_draws_what_a_batch_would(version):
    q, k, v = inputs(20, 40)
    options, outs = score_changes(2) | {"sinks": random(2), "dropout_p": 0.25}, []
    torch.manual_seed(1)
    outs.append(flashtrio.attention(q, k, v, version="portable", **options).flatten(0, 1))
    torch.manual_seed(1)
    outs.append(varlen([0, 20, 40], [0, 40, 80], version=version, **options)(*(x.flatten(0, 1) for x in (q, k, v))))
    torch.testing.assert_close(*outs, rtol=4e-3, atol=4e-3)


@pytest.mark.parametrize("read", [True, False], ids=["lengths-read", "lengths-unread"])
@pytest.mark.parametrize("deterministic", [False, True], ids=["default", "deterministic"])
def test_portable_over_many_chunks_and_tiles(read, deterministic, monkeypatch):
    monkeypatch.setattr(chunks, "may_read", lambda x: read)
    monkeypatch.setattr(scores, "TILE_ELEMENTS", 2**13)
    cu_q, cu_k = bounds([3, 100, 20, 1, 0, 7, 30, *[2] * 9]), bounds([9, 70, 30, 90, 4, 1, 5, *[3] * 9])
    options = score_changes(16, 2) | {"sinks": random(2), "dropout_p": 0.25, "deterministic": deterministic}
    check_varlen("portable", *packed_inputs(cu_q[-1], cu_k[-1], 8), cu_q, cu_k, through_lse=True, **options)


@pytest.mark.parametrize("read", [True, False], ids=["lengths-read", "lengths-unread"])
def test_portable_does_not_pad_many_short_sequences_to_one_long_one(read, monkeypatch):
    monkeypatch.setattr(chunks, "may_read", lambda x: read)
    cu_seqlens = torch.tensor(bounds([1] * 5000 + [5000]), dtype=torch.int32, device=DEVICE)
    x = torch.empty(1, 10_000, 1, 1, device=DEVICE)
    plan = chunks.Plan(x, x, AttentionParams(1.0, varlen=Varlen(cu_seqlens, cu_seqlens, 5000, 5000)))
    padded = sum(chunk.queries.tokens.numel() * chunk.keys.tokens.shape[1] for chunk in plan)
    assert 5000**2 < padded < (1.01 if read else 9) * 5000**2


@pytest.mark.parametrize("deterministic", [False, True], ids=["default", "deterministic"])
def test_portable_reads_no_value_on_another_device(deterministic):
    """A meta tensor has none to give."""
    with torch.device("meta"):
        x, cu_seqlens, seed = torch.empty(1, 40, 2, 8), torch.empty(3, dtype=torch.int32), torch.tensor([1])
        options = {"alibi_slopes": torch.empty(2, 2), "sinks": torch.empty(2), "deterministic": deterministic}
    params = AttentionParams(1.0, dropout_p=0.5, seed=seed, varlen=Varlen(cu_seqlens, cu_seqlens, 30, 30), **options)
    result = portable.forward(x, x, x, params)
    assert portable.backward(x, result.lse, x, x, x, result, params).dq.shape == x.shape


@needs_gpu
@featured_versions
@causal_or_not
def test_long_sequences_and_more_jobs_than_sms(version, causal):
    lengths = torch.randint(0, 1500, (2, 12)).tolist()
    cu_q, cu_k = bounds([*lengths[0], 2100]), bounds([*lengths[1], 2300])
    tensors = packed_inputs(cu_q[-1], cu_k[-1], 128, torch.bfloat16, heads=6, kv_heads=2)
    check_varlen(version, *tensors, cu_q, cu_k, causal=causal, through_lse=True)
