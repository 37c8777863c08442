"""Argument checks, and the choice of version."""

import pytest
import torch
from support.backends import DEVICE, GPU, needs_hopper, needs_nvrtc, runs_triton
from support.checks import inputs

import flashtrio
from flashtrio.api import platform


def zeros(*shape, **options):
    return torch.zeros(shape, **{"dtype": torch.float16, "device": DEVICE} | options)


BAD_ARGUMENTS = [
    (lambda: {"q": [1.0]}, TypeError, "q must be a torch.Tensor, got list"),
    (lambda: {"k": zeros(2, 6, 64)}, ValueError, r"k must have shape \(batch, .*\), got \(2, 6, 64\)"),
    (lambda: {"k": zeros(2, 6, 2, 64).to_sparse()}, TypeError, "k must be a dense tensor"),
    (lambda: {"q": zeros(2, 5, 4, 64, dtype=torch.int32)}, TypeError, "q must be float16, .* got torch.int32"),
    (lambda: {"v": zeros(2, 6, 2, 64, dtype=torch.float32)}, TypeError, "v must have q's dtype, torch.float16, got"),
    (lambda: {"k": zeros(2, 6, 2, 64, device="meta")}, ValueError, "k must be on q's device, .* got meta"),
    (lambda: {"q": zeros(3, 5, 4, 64)}, ValueError, "k must have q's batch size, 3, got 2"),
    (lambda: {"q": zeros(2, 5, 4, 32)}, ValueError, "k must have q's head dim, 32, got 64"),
    (lambda: {"q": zeros(2, 5, 4, 0)}, ValueError, "q must have a head dim of at least 1"),
    (lambda: {"q": zeros(2, 5, 3, 64)}, ValueError, "k's number of heads must divide q's 3, got 2"),
    (lambda: {"q": zeros(2, 1, 4, 64).expand(2, 2**30 + 1, 4, 64)}, ValueError, "q may have at most 1073741824 tokens"),
    (lambda: {"q": zeros(1).expand(2, 17, 2**26 + 2, 64)}, ValueError, "q and k are too large .* got 268435464"),
    (lambda: dict.fromkeys("kv", zeros(1).expand(2, 2**30, 2, 64)), ValueError, "at most 268435456, got 536870912"),
    (lambda: {"v": zeros(2, 7, 2, 64)}, ValueError, r"v must have k's \(batch, seqlen, heads\), \(2, 6, 2\), got"),
    (lambda: {"causal": "no"}, TypeError, "causal must be True or False, got 'no'"),
    (lambda: {"deterministic": 1}, TypeError, "deterministic must be True or False, got 1"),
    (lambda: {"return_lse": None}, TypeError, "return_lse must be True or False"),
    (lambda: {"scale": torch.tensor(1.0)}, TypeError, "scale must be a Python number, got Tensor"),
    (lambda: {"scale": torch.nan}, ValueError, "scale must be finite"),
    (lambda: {"scale": 1e-50}, ValueError, "scale must be 0 or between"),
    (lambda: {"scale": 10**400}, ValueError, "scale must be 0 or between"),
    (lambda: {"k": zeros(2, 6, 0, 64), "v": zeros(2, 6, 0, 64)}, ValueError, "k must have at least one head"),
    (lambda: {"dropout_p": 1}, ValueError, "dropout_p must be at least 0 and below 1, got 1"),
    (lambda: {"dropout_p": -0.1}, ValueError, "dropout_p must be at least 0"),
    (lambda: {"dropout_p": True}, TypeError, "dropout_p must be a Python number, got bool"),
    (lambda: {"mask": zeros(5, 6)}, TypeError, "mask must be torch.bool, .* got torch.float16.* as bias"),
    (lambda: {"mask": zeros(2, 6, dtype=torch.bool)}, ValueError, r"mask must .*\(2, 4, 5, 6\), got \(2, 6\)"),
    (lambda: {"mask": zeros(1, 1, 1, 1, 6, dtype=torch.bool)}, ValueError, "mask must broadcast"),
    (lambda: {"mask": zeros(6, dtype=torch.bool, device="meta")}, ValueError, "mask must be on q's device"),
    (lambda: {"version": 4}, ValueError, "version must be None, 1, 2, 3 or 'portable', got 4"),
    (lambda: {"version": True}, ValueError, "version must be None"),
    (lambda: {"version": [2]}, ValueError, "version must be None"),
    (
        lambda: {"version": 3, "bias": zeros(6), "v": zeros(2, 6, 2, 136)},
        ValueError,
        "version=3 cannot .* no bias above head dim 128. Use .*version='portable'",
    ),
    (lambda: {"version": 1, "v": zeros(2, 6, 2, 32)}, ValueError, "version=1 .* head dim to be k's, 64, not 32"),
    (lambda: {"version": 2, "v": zeros(2, 6, 2, 513)}, ValueError, "version=2 .* head dims up to 512, not 513"),
    (lambda: {"version": 3, "v": zeros(2, 6, 2, 44)}, ValueError, "version=3 .* multiples of 8, not 44"),
    (lambda: {"version": 1, "window": (1, 0), "softcap": 5}, ValueError, "version=1 .* no window; it takes no softcap"),
    (lambda: {"window": 4}, TypeError, r"window must be a pair \(left, right\), .* got 4"),
    (lambda: {"window": (1, 2, 3)}, TypeError, "window must be a pair"),
    (lambda: {"window": (4.0, 0)}, TypeError, "window must hold Python ints or None, got float"),
    (lambda: {"window": (4, True)}, TypeError, "window must hold Python ints or None, got bool"),
    (lambda: {"window": (-1, 0)}, ValueError, r"window's sides must be at least 0, or None .* got \(-1, 0\)"),
    (lambda: {"softcap": 0.0}, ValueError, "softcap must be between .* or None for no cap, got 0.0"),
    (lambda: {"softcap": -30}, ValueError, "softcap must be between .* got -30"),
    (lambda: {"softcap": torch.inf}, ValueError, "softcap must be finite"),
    (lambda: {"softcap": torch.tensor(30.0)}, TypeError, "softcap must be a Python number, got Tensor"),
    (lambda: {"softcap": 1e20, "scale": 1e-20}, ValueError, "scale / softcap must be between"),
    (lambda: {"alibi_slopes": [0.5] * 4}, TypeError, "alibi_slopes must be a torch.Tensor, got list"),
    (lambda: {"alibi_slopes": zeros(2)}, ValueError, r"alibi_slopes must have shape .*\(2, 4\), got \(2,\)"),
    (lambda: {"alibi_slopes": zeros(3, 4)}, ValueError, r"alibi_slopes must have shape .* got \(3, 4\)"),
    (lambda: {"alibi_slopes": zeros()}, ValueError, r"alibi_slopes must have shape .* got \(\)"),
    (lambda: {"alibi_slopes": zeros(4, dtype=torch.int64)}, TypeError, "alibi_slopes must be float16, .*int64"),
    (lambda: {"alibi_slopes": zeros(4, device="meta")}, ValueError, "alibi_slopes must be on q's device"),
    (lambda: {"alibi_slopes": zeros(4, requires_grad=True)}, ValueError, "alibi_slopes requires a gradient"),
    (lambda: {"sinks": 0.0}, TypeError, "sinks must be a torch.Tensor, got float"),
    (lambda: {"sinks": zeros(2)}, ValueError, r"sinks must have shape \(heads,\) = \(4,\), got \(2,\)"),
    (lambda: {"sinks": zeros(1, 4)}, ValueError, r"sinks must have shape .* got \(1, 4\)"),
    (lambda: {"sinks": zeros(4, dtype=torch.bool)}, TypeError, "sinks must be float16, .* got torch.bool"),
    (lambda: {"sinks": zeros(4, device="meta")}, ValueError, "sinks must be on q's device"),
    (lambda: {"bias": 1.0}, TypeError, "bias must be a torch.Tensor, got float"),
    (lambda: {"bias": zeros(6, dtype=torch.bool)}, TypeError, "bias must be float16, .* got torch.bool"),
    (lambda: {"bias": zeros(6, dtype=torch.float64)}, TypeError, "bias must be .* or float32, got torch.float64"),
    (lambda: {"bias": zeros(2, 6)}, ValueError, r"bias must broadcast .*\(2, 4, 5, 6\), got \(2, 6\)"),
    (lambda: {"bias": zeros(2, 5, 6)}, ValueError, r"bias must broadcast .* got \(2, 5, 6\)"),
    (lambda: {"bias": zeros(6, device="meta")}, ValueError, "bias must be on q's device"),
]  # fmt: skip


@pytest.mark.parametrize("function", [flashtrio.attention, flashtrio.explain])
@pytest.mark.parametrize(("change", "error", "message"), BAD_ARGUMENTS, ids=[case[2][:30] for case in BAD_ARGUMENTS])
def test_bad_arguments_are_named(function, change, error, message):
    with pytest.raises(error, match=message):
        function(**{"q": zeros(2, 5, 4, 64), "k": zeros(2, 6, 2, 64), "v": zeros(2, 6, 2, 64)} | change())


def ints(*values, **options):
    return torch.tensor(values, **{"dtype": torch.int32, "device": DEVICE} | options)


BAD_PACKED_ARGUMENTS = [
    (lambda: {"v": None}, TypeError, "v must be a torch.Tensor, got NoneType"),
    (lambda: {"q": zeros(1, 5, 4, 64)}, ValueError, r"q must have shape \(tokens, .*\), got \(1, 5, 4, 64\)"),
    (lambda: {"v": zeros(7, 2, 64)}, ValueError, r"v must have k's \(tokens, heads\), \(6, 2\), got \(7, 2\)"),
    (lambda: {"q": zeros(5, 3, 64)}, ValueError, r"must divide q's 3, got 2. The layout is \(tokens, heads"),
    (lambda: {"q": zeros(5, 4, 0)}, ValueError, "q must have a head dim of at least 1, got 0"),
    (lambda: {"cu_seqlens_q": [0, 2, 5]}, TypeError, "cu_seqlens_q must be a torch.Tensor, got list"),
    (lambda: {"cu_seqlens_k": ints(0, 3, 6).long()}, TypeError, "cu_seqlens_k must be torch.int32, got torch.int64"),
    (lambda: {"cu_seqlens_q": ints(0, 2, 5, device="cpu" if GPU else "meta")}, ValueError, "_q must be on q's device"),
    (lambda: {"cu_seqlens_q": ints()}, ValueError, r"cu_seqlens_q must have shape \(batch \+ 1,\), got \(0,\)"),
    (lambda: {"cu_seqlens_k": ints([0, 3, 6])}, ValueError, r"cu_seqlens_k must have shape .* got \(1, 3\)"),
    (lambda: {"cu_seqlens_k": ints(0, 6)}, ValueError, "cu_seqlens_k must have cu_seqlens_q's 3 entries, got 2"),
    (lambda: {"max_seqlen_q": ints(3)[0]}, TypeError, "max_seqlen_q must be a Python int, got Tensor"),
    (lambda: {"max_seqlen_k": True}, TypeError, "max_seqlen_k must be a Python int, got bool"),
    (lambda: {"max_seqlen_k": -1}, ValueError, "max_seqlen_k must be at least 0, got -1"),
    (lambda: {f"cu_seqlens_{x}": ints(0).expand(2**26) for x in "qk"}, ValueError, "for one call: heads .* batch"),
    (lambda: {"alibi_slopes": zeros(3, 4)}, ValueError, r"alibi_slopes must have shape .*\(2, 4\), got \(3, 4\)"),
    (lambda: {"mask": zeros(6, dtype=torch.bool)}, TypeError, "unexpected keyword argument 'mask'"),
    (lambda: {"version": 1}, ValueError, "version=1 cannot .* it takes no varlen"),
]  # fmt: skip


@pytest.mark.parametrize(
    ("change", "error", "message"), BAD_PACKED_ARGUMENTS, ids=[case[2][:30] for case in BAD_PACKED_ARGUMENTS]
)
def test_bad_packed_arguments_are_named(change, error, message):
    tensors = {"q": zeros(5, 4, 64), "k": zeros(6, 2, 64), "v": zeros(6, 2, 64)}
    sequences = {"cu_seqlens_q": ints(0, 2, 5), "cu_seqlens_k": ints(0, 3, 6), "max_seqlen_q": 3, "max_seqlen_k": 3}
    with pytest.raises(error, match=message):
        flashtrio.attention_varlen(**tensors | sequences | change())


@runs_triton
def test_a_refusal_names_the_versions_that_would_work():
    with pytest.raises(ValueError, match=r"not torch\.float32\. Use version=2 or version='portable'$"):
        flashtrio.attention(*inputs(4, 4, dtype=torch.float32), version=1)


def test_a_cpu_gets_portable():
    text = flashtrio.explain(*(x.cpu() for x in inputs(4, 4)))
    assert text.startswith("forward: portable\nbackward: portable\nnot v3: it needs a Hopper GPU")


@needs_hopper
def test_explain_on_hopper():
    assert flashtrio.explain(*inputs(17, 17, 96)) == "forward: v3\nbackward: v3"
    assert (
        flashtrio.explain(*inputs(17, 17, 36))
        == "forward: v2\nbackward: v2\nnot v3: it takes head dims from 16 to 512 that are multiples of 8, not 36"
    )


@needs_nvrtc
@pytest.mark.parametrize("head_dim", [64, 80, 96, 128, 192, 256])
def test_v3_needs_no_triton(monkeypatch, head_dim):
    monkeypatch.setattr(platform, "is_hopper", lambda device: True)
    monkeypatch.setattr(platform, "installed", lambda module: module != "triton")
    monkeypatch.setattr(platform, "triton_can_build", platform.triton_can_build.__wrapped__)
    assert flashtrio.explain(*inputs(4, 4, head_dim)) == "forward: v3\nbackward: v3"


@runs_triton
@pytest.mark.parametrize("lookalike", [True, 1.0])
def test_a_remembered_choice_lets_no_bad_version_through(lookalike):
    flashtrio.attention(*inputs(4, 4), version=1)
    with pytest.raises(ValueError, match="version must be None"):
        flashtrio.attention(*inputs(4, 4), version=lookalike)


def test_the_public_names():
    assert sorted(flashtrio.__all__) == [
        "BlockMask",
        "attention",
        "attention_fp8",
        "attention_varlen",
        "attention_with_kvcache",
        "explain",
        "merge_attention",
        "quantize_fp8",
        "ring_attention",
        "ring_shard",
        "ring_unshard",
    ]
