"""deterministic=True: as accurate as the default, with equal bits in every run and in every batch."""

import contextlib
import hashlib
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from support.backends import (
    CAPABILITY,
    DEVICE,
    GPU,
    V2,
    V3,
    every_version,
    featured_versions,
    kernels_need_gpu,
    needs_gpu,
    v3_needs_gpu,
)
from support.checks import check, everything, inputs, leaves
from support.features import batch_or_packed, random, score_changes, with_everything
from support.varlen import bounds, packed_inputs, varlen

import flashtrio
from flashtrio.api import dispatch
from flashtrio.portable import chunks
from flashtrio.v3.config import HEAD_DIMS

REPEATS = 1000


@contextlib.contextmanager
def torchs_switch(on=True, warn_only=False):
    torch.use_deterministic_algorithms(on, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.fixture
def told(monkeypatch):
    """The value of AttentionParams.deterministic that each pass got. v3's forward gets it in `forward_for`."""
    values, launcher = {}, dispatch.launcher

    def spy(module, name):
        def run(*arguments):
            values[name.removesuffix("_for")] = arguments[-1].deterministic
            return launcher(module, name)(*arguments)

        return run

    monkeypatch.setattr(dispatch, "launcher", spy)
    return values


def bits(x):
    return x.view({2: torch.int16, 4: torch.int32}[x.element_size()])


@pytest.mark.parametrize("road", [contextlib.nullcontext, partial(torch.device, DEVICE)], ids=["direct", "op"])
@pytest.mark.parametrize(
    ("flag", "in_forward", "in_backward", "warn_only", "expected"),
    [
        (False, False, False, False, (False, False)),
        (True, False, False, False, (True, True)),
        (False, True, False, False, (True, True)),
        (False, False, True, False, (False, True)),
        (False, True, True, True, (True, True)),
        (False, False, True, True, (False, True)),
    ],
    ids=["default", "flag", "switch-in-forward", "switch-in-backward", "warn-only", "warn-only-in-backward"],
)
def test_what_turns_it_on(told, road, flag, in_forward, in_backward, warn_only, expected):
    q, k, v = leaves(*inputs(4, 4))
    with road(), torchs_switch(in_forward, warn_only):
        out = flashtrio.attention(q, k, v, deterministic=flag)
    with torchs_switch(in_backward, warn_only):
        out.sum().backward()
    assert (told["forward"], told["backward"]) == expected


def test_a_compiled_call_follows_the_flag_and_the_switch(told):
    torch.compiler.reset()
    attend = torch.compile(flashtrio.attention, backend="eager", fullgraph=True)
    for flag, on, warn_only, expected in [
        (True, False, False, True),
        (False, False, False, False),
        (False, True, True, True),
        (False, True, False, True),
    ]:
        with torchs_switch(on, warn_only):
            attend(*leaves(*inputs(4, 4)), deterministic=flag).sum().backward()
        assert told == {"forward": expected, "backward": expected}


@every_version
def test_explain_says_so(version):
    explain = partial(flashtrio.explain, *leaves(*inputs(4, 4)), version=version)
    with torchs_switch():
        assert explain().endswith(", deterministic")
    assert explain(deterministic=True) == explain() + ", deterministic"


@featured_versions  # v1 ignores the flag
@pytest.mark.parametrize(
    ("head_dim", "seqlen_q", "seqlen_k", "causal"), [(64, 70, 129, False), (128, 130, 65, True), (256, 33, 95, True)]
)
def test_accuracy(version, head_dim, seqlen_q, seqlen_k, causal):
    tensors = inputs(seqlen_q, seqlen_k, head_dim, kv_heads=1)
    check(version, *tensors, causal=causal, deterministic=True, through_lse=True)


@featured_versions
@pytest.mark.parametrize(
    ("head_dim", "dtype", "mask_shape", "dropout_p"),
    [
        (20, torch.float16, (2, 1, 1, 70), 0.2),
        (64, torch.bfloat16, (1, 2, 20, 70), 0),
        (8, torch.float32, (2, 1, 20, 70), 0),
    ],
)
def test_accuracy_with_masks_and_dropout(version, head_dim, dtype, mask_shape, dropout_p):
    if version == 3 and dtype == torch.float32:
        pytest.skip("v3 takes no float32")
    v3_needs_gpu(version)
    head_dim += -head_dim % 8 if version == 3 else 0
    mask = torch.rand(mask_shape, device=DEVICE) < 0.7
    check(version, *inputs(20, 70, head_dim, dtype), causal=True, mask=mask, dropout_p=dropout_p, deterministic=True)


@every_version
def test_a_sequence_gets_the_bits_that_it_would_get_alone(version):
    # `portable` would take smaller tiles for this batch than for one sequence. The interpreter has time for less.
    seqlen, batch, heads = (520, 5, 8) if GPU or version == "portable" else (40, 2, 2)
    tensors = inputs(seqlen, seqlen, batch=batch, heads=heads, kv_heads=heads // 2)
    tensors.append(torch.randn_like(tensors[0]))
    attend = partial(flashtrio.attention, causal=True, deterministic=True, version=version)
    together, alone = everything(attend, *tensors), everything(attend, *(x[-1:] for x in tensors))
    assert [name for name, x in alone.items() if not torch.equal(bits(x), bits(together[name][-1:]))] == []


@featured_versions
@pytest.mark.parametrize("bias_batch", [1, 2])
def test_accuracy_with_a_bias_and_slopes_for_each_sequence(version, bias_batch):
    kernels_need_gpu(version)
    options = score_changes(2, 2) | {"bias": random(bias_batch, 1, 20, 70), "sinks": random(2)}
    check(version, *inputs(20, 70), deterministic=True, through_lse=True, **options)


def assert_neighbours_change_no_bit(version, seqlen_q, seqlen_k, neighbours, **options):
    """The neighbour comes first, so it also moves the sequence in memory."""
    shape = {"dtype": torch.bfloat16, "heads": 14, "kv_heads": 2} if GPU else {"kv_heads": 1}
    q, k, v = packed_inputs(seqlen_q + max(neighbours), seqlen_k + 2 * max(neighbours), **shape)
    dout, results = torch.randn_like(q), []
    for other in neighbours:
        cu_q, cu_k = bounds([other, seqlen_q]), bounds([2 * other, seqlen_k])
        attend = varlen(cu_q, cu_k, other * 3 + seqlen_q, other * 3 + seqlen_k, version=version, **options)
        got = everything(attend, q[-cu_q[-1] :], k[-cu_k[-1] :], v[-cu_k[-1] :], dout[-cu_q[-1] :])
        got["lse"] = got["lse"].T
        results.append({name: x[-(seqlen_k if name in ("dk", "dv") else seqlen_q) :] for name, x in got.items()})
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@featured_versions
@pytest.mark.parametrize("seqlen_q", [1, 70])
def test_a_packed_sequence_has_the_same_bits_beside_any_neighbour(version, seqlen_q):
    kernels_need_gpu(version, unless=seqlen_q == 1)
    seqlen_k, neighbours = (4096, (0, 1, 9, 10, 300)) if GPU or version == "portable" else (140, (0, 9, 65))
    assert_neighbours_change_no_bit(version, seqlen_q, seqlen_k, neighbours, causal=True, deterministic=True)


def test_and_so_it_has_where_portable_may_not_read_the_lengths(monkeypatch):
    monkeypatch.setattr(chunks, "may_read", lambda x: False)
    assert_neighbours_change_no_bit("portable", 70, 600, (0, 9, 160), window=(550, 3), deterministic=True)


def digest(version):
    torch.manual_seed(0)
    q, k, v = inputs(2048, 2048, 128, torch.bfloat16, heads=16, kv_heads=2)
    got = everything(partial(flashtrio.attention, deterministic=True, version=version), q, k, v, q)
    return hashlib.sha256(b"".join(bits(x).cpu().numpy().tobytes() for x in got.values())).hexdigest()


@needs_gpu
def test_another_process_gets_the_same_bits():
    versions = ["portable", *([1, 2] if CAPABILITY >= (8, 0) else []), *([3] if CAPABILITY == (9, 0) else [])]
    code = f"import {__name__} as test; print(*map(test.digest, {versions}))"
    expected, environment = list(map(digest, versions)), os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split() == expected


def unequal_repeats(attend, q, k, v, repeats=REPEATS, **trained):
    """The names of the results whose bits ever change. The host waits for the device only at the end."""
    dout = torch.randn_like(q)
    first = {name: bits(x) for name, x in everything(attend, q, k, v, dout, **trained).items()}
    changes = torch.zeros(len(first), dtype=torch.int64, device=DEVICE)
    graph = torch.cuda.CUDAGraph()  # a replay costs the host next to nothing
    with torch.cuda.graph(graph):
        again = everything(attend, q, k, v, dout, **trained)
        changes += torch.stack([(bits(again[name]) != x).any() for name, x in first.items()])
    for _ in range(repeats):
        graph.replay()
    return {name for name, count in zip(first, changes.tolist(), strict=True) if count}


@needs_gpu
@pytest.mark.parametrize(
    ("version", "head_dim", "causal"),
    [pytest.param(3, head_dim, causal, marks=V3.marks) for head_dim in HEAD_DIMS for causal in (False, True)]
    # Each case compiles several Triton kernels, so v2's head dims take turns at being causal.
    + [pytest.param(2, head_dim, turn % 2 == 1, marks=V2.marks) for turn, head_dim in enumerate(HEAD_DIMS)],
)
def test_a_thousand_repeats_give_equal_bits(version, head_dim, causal):
    # 24 heads of 7 or more key blocks outnumber an H100's 132 SMs, and several blocks add into each row of dQ.
    tensors = inputs(400, 800, head_dim, batch=6, heads=8, kv_heads=4)
    attend = partial(flashtrio.attention, causal=causal, version=version)
    assert unequal_repeats(attend, *tensors) <= {"dq"}
    assert unequal_repeats(partial(attend, deterministic=True), *tensors) == set()


@needs_gpu
@featured_versions
@batch_or_packed
def test_repeats_give_equal_bits_with_every_option(version, packed):
    attend, tensors, trained = with_everything(version, packed, 12, 400, 800, window=(500, 100), deterministic=True)
    assert unequal_repeats(attend, *tensors, repeats=5 if version == "portable" else 200, **trained) == set()


@every_version
def test_equal_bits_with_a_mask_and_dropout(version):
    v3_needs_gpu(version)
    seqlen_k, repeats = (1100, 20) if GPU else (70, 1)
    q, k, v = inputs(20, seqlen_k, 24 if version == 3 else 20)
    mask, dout = torch.rand(2, 1, 1, seqlen_k, device=DEVICE) < 0.7, torch.randn_like(q)

    def run():
        torch.manual_seed(1)
        attend = partial(
            flashtrio.attention, causal=True, mask=mask, dropout_p=0.2, deterministic=True, version=version
        )
        return everything(attend, q, k, v, dout)

    first = run()
    for _ in range(repeats):
        torch.testing.assert_close(run(), first, rtol=0, atol=0)
