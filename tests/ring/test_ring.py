"""Ring attention's results, on gloo ranks. With a GPU, the ranks that run kernels share it."""

import itertools
from functools import partial
from unittest import mock

import pytest
import torch
from support import ring_jobs as jobs
from support.backends import DEVICE, V1, V2, V3, causal_or_not, every_version, kernels_need_gpu, needs_hopper
from support.checks import assert_lse_is_close, assert_within_rule, everything, incoming, inputs, leaves
from support.ring_ranks import Ranks, ring_marks
from support.tied_keys import assert_dq_has_no_bias, tied_keys

from flashtrio.reference import standard_attention

pytestmark = ring_marks
ALONE, CROSSED, THREE = ((0,), (1,), (2,), (3,)), ((0, 2), (1, 3)), ((0, 1, 3), (2,))


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with Ranks(2, tmp_path_factory.mktemp("two")) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    with Ranks(4, tmp_path_factory.mktemp("four")) as ranks:
        yield ranks


def host_inputs(*sizes, **options):
    """For `portable`, which the ranks run on the CPU even beside a GPU."""
    with mock.patch("support.checks.DEVICE", "cpu"):
        return inputs(*sizes, **options)


def check_ring(ranks, q, k, v, *, through_lse=True, sinks=None, causal=False, scale=None, softcap=None, **how):
    """Hold what each rank finds to the rule. Standard attention runs on the device that the ranks use."""
    device, options = how.get("device", "cpu"), {"causal": causal, "scale": scale, "softcap": softcap}
    tensors = [x if x is None else x.cpu() for x in (q, k, v, *incoming(q, v, through_lse), sinks)]
    results = ranks.run(jobs.attend, *tensors, **options, **how)

    def reference(dtype):
        *given, sinks = (x if x is None else x.to(device, dtype or x.dtype) for x in tensors)
        found = everything(partial(standard_attention, **options), *given, **{} if sinks is None else {"sinks": sinks})
        return {name: x.cpu() for name, x in found.items()}

    standard, exact = reference(None), reference(torch.float64)
    for got in results:
        assert got.keys() == exact.keys()
        for name in got.keys() - {"lse"}:
            assert_within_rule(name, got[name], standard[name], exact[name], q)
        assert_lse_is_close(got["lse"], exact["lse"])
    return results[0]


@causal_or_not
@pytest.mark.parametrize(
    ("size", "dtype"),
    [("two", torch.float16), ("two", torch.float32), ("four", torch.bfloat16), ("four", torch.float32)],
    ids=str,
)
def test_outputs_and_gradients_meet_the_rule(request, size, dtype, causal):
    tensors = host_inputs(132, 132, 32, dtype, heads=4, kv_heads=2, value_dim=24)
    check_ring(request.getfixturevalue(size), *tensors, causal=causal)


@causal_or_not
@pytest.mark.parametrize(
    ("version", "dtype"),
    [pytest.param(*V1.values, torch.float16, marks=V1.marks, id="v1-fp16")]
    + [
        pytest.param(*V2.values, dtype, marks=V2.marks, id=f"v2-fp{dtype.itemsize * 8}")
        for dtype in (torch.float16, torch.float32)
    ],
)
def test_the_triton_kernels(two, version, dtype, causal):
    kernels_need_gpu(version, unless=(version, dtype, causal) == (2, torch.float16, True))
    check_ring(two, *inputs(64, 64, 64, dtype), causal=causal, version=version, device=DEVICE)


@causal_or_not
@pytest.mark.parametrize("version", [V3])
def test_v3(two, version, causal):
    kernels_need_gpu(version)
    tensors, sinks = inputs(526, 526, 128, torch.bfloat16, heads=4, kv_heads=2), torch.randn(4)
    check_ring(two, *tensors, causal=causal, sinks=sinks if causal else None, version=version, device=DEVICE)


@needs_hopper
def test_v3_on_long_shards_repeats_its_bits(two):
    tensors = inputs(4096, 4096, 128, torch.bfloat16, batch=1)
    options = {"causal": True, "deterministic": True, "version": 3, "device": DEVICE, "through_lse": False}
    runs = []
    for nccl in (False, True):
        torch.manual_seed(1)
        runs.append(check_ring(two, *tensors, nccl=nccl, **options))
    assert all(torch.equal(runs[0][name], runs[1][name]) for name in runs[0])


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.4}, {"scale": -0.2}, {"scale": 0}, {"softcap": 1.5}, {"sinks": torch.tensor([2.0, -torch.inf])},
        {"through_lse": False}, {"deterministic": True}, {"nccl": True},
        {"teams": ALONE}, {"teams": CROSSED}, {"teams": THREE},
    ],
    ids=str,
)  # fmt: skip
def test_options_and_groups(two, four, options):
    ranks = four if options.keys() & {"teams", "nccl"} else two
    check_ring(ranks, *host_inputs(60, 60, 16, torch.float32), causal=True, **options)


def test_a_causal_call_on_chunks_must_name_its_layout(two):
    q, k, v = host_inputs(16, 16, 8, torch.float64)
    assert all("layout must say which tokens each rank holds" in str(x) for x in two.outcomes(jobs.on_chunks, q, k, v))
    out = torch.cat(two.run(jobs.on_chunks, q, k, v, layout="contiguous"), 1)
    torch.testing.assert_close(out, standard_attention(q, k, v, causal=True))


@pytest.mark.parametrize(("seqlen", "dtype"), [(132, torch.bfloat16), (4, torch.float32)], ids=str)
def test_the_contiguous_layout_meets_the_rule(four, seqlen, dtype):
    tensors = host_inputs(seqlen, seqlen, 32, dtype, heads=4, kv_heads=2)
    check_ring(four, *tensors, causal=True, layout="contiguous", sinks=torch.randn(4))


@pytest.mark.parametrize("version", [V1, V2, V3])
def test_the_contiguous_layout_on_each_kernel(two, version):
    kernels_need_gpu(version)
    check_ring(two, *inputs(70, 70), causal=True, layout="contiguous", version=version, device=DEVICE)


@every_version
def test_tied_keys_give_dq_no_bias(two, version):
    kernels_need_gpu(version)
    q, k, v, dout = tied_keys(torch.bfloat16)
    device = "cpu" if version == "portable" else DEVICE
    got = two.run(jobs.attend, q.cpu(), k.cpu(), v.cpu(), dout.cpu(), None, version=version, device=device)[0]
    assert_dq_has_no_bias(got["dq"].to(DEVICE), q, k, v, dout)


def test_checkpointing(two):
    kernels_need_gpu(None)  # it imports Dynamo on each rank
    check_ring(two, *host_inputs(20, 20, 16, torch.float32), causal=True, wrap=jobs.checkpointed)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_large_logits(four, dtype):
    check_ring(four, *host_inputs(128, 128, 32, dtype, spread=6.0), causal=True)


@pytest.mark.parametrize(
    ("seqlen_q", "seqlen_k", "causal"), [(4, 4, True), (8, 8, True), (4, 44, False), (36, 4, False), (8, 0, False)]
)
def test_short_and_unequal_lengths(four, seqlen_q, seqlen_k, causal):
    check_ring(four, *host_inputs(seqlen_q, seqlen_k, 16, torch.float32), causal=causal)


def test_no_queries_give_the_keys_zero_gradients(two):
    q, k, v = host_inputs(0, 6, 16, torch.float32)
    got = two.run(jobs.attend, q, k, v, q, None)[0]
    assert got["out"].shape == q.shape
    assert torch.equal(got["dk"], torch.zeros_like(k))


def test_float64_keeps_its_digits_through_the_lse_alone(four):
    tensors, dlse = host_inputs(28, 28, 8, torch.float64), torch.randn(2, 2, 28, dtype=torch.float64)
    q, k, v = leaves(*tensors)
    standard_attention(q, k, v, causal=True, return_lse=True)[1].backward(dlse)
    got = four.run(jobs.only_through_lse, *tensors, dlse)[0]
    torch.testing.assert_close(got, [q.grad, k.grad, torch.zeros_like(v)], rtol=0, atol=1e-13)


def test_autocast_narrows_the_inputs_and_nothing_else(two):
    for under_autocast, narrowed in two.run(jobs.under_autocast):
        torch.testing.assert_close(under_autocast, narrowed, rtol=0, atol=0)


def test_shards_lie_in_zigzag_order(four):
    shards = [shard.tolist() for shard, _ in four.run(jobs.there_and_back, torch.arange(16), 0)]
    assert shards == [[0, 1, 14, 15], [2, 3, 12, 13], [4, 5, 10, 11], [6, 7, 8, 9]]


@pytest.mark.parametrize("layout", ["zigzag", "contiguous"])
@pytest.mark.parametrize(("tokens", "dtype"), [(0, torch.int64), (4, torch.bool), (20, torch.bfloat16)], ids=str)
def test_unsharding_undoes_sharding(four, tokens, dtype, layout):
    x = torch.randint(0, 2 if dtype == torch.bool else 99, (tokens, 3, 2)).to(dtype).movedim(0, 2)
    for shard, whole in four.run(jobs.there_and_back, x, -1, layout=layout):
        assert shard.shape == (3, 2, tokens // 4)
        torch.testing.assert_close(whole, x, rtol=0, atol=0)


@causal_or_not
def test_a_kernel_runs_between_each_post_and_its_wait(four, causal):
    step = ["post", "kernel", "wait"]
    for passes in four.run(jobs.traced, 8, causal):
        forward, backward = ([name for name, _ in itertools.groupby(name for name, _ in events)] for events in passes)
        assert forward == [*step * 3, "kernel"]
        assert backward == step * 5


def test_gloo_delivers_while_the_sender_computes(two, tmp_path):
    assert two.run(jobs.arrives_during_the_kernel, str(tmp_path / "flags")) == [(1, 8, 2, 8)] * 2


def test_causal_work_is_equal_on_all_ranks_at_every_step(four):
    for passes in four.run(jobs.traced, 8, True):
        forward, backward = ([scores for name, scores in events if name == "kernel"] for events in passes)
        assert forward == [10, 26, 32, 32, 32]
        assert backward == [10, 32, 32, 32, 26]
        assert 4 * sum(forward) == 32 * 33 / 2


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"inputs": {"tokens": 6}}, "q's shape, got (1, 8, 2, 8) on ranks [0, 1, 3] and (1, 6, 2, 8) on ranks [2]"),
        ({"inputs": {"tokens": 4, "heads": 4}}, "q's shape"),  # as many bytes
        ({"k": jobs.small(heads=1), "v": jobs.small(heads=1)}, "k's shape"),
        ({"v": torch.zeros(1, 8, 2, 4)}, "v's shape"),
        ({"inputs": {"dtype": torch.float16}}, "the dtype"),
        ({"inputs": {"grad": False}}, "needing gradients"),
        ({"sinks": torch.zeros(2)}, "having sinks"),
        ({"layout": "contiguous"}, "layout"),
        *(({name: value}, name) for name, value in {"scale": 0.5, "softcap": 9, "version": "portable"}.items()),
        *(({name: True}, name) for name in ("causal", "deterministic", "return_lse")),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "",
)
def test_ranks_that_disagree_all_raise(four, odd, message):
    for error in four.outcomes(jobs.call, 2, **odd):
        assert isinstance(error, ValueError)
        assert f"needs the group's ranks to agree on {message}" in str(error)


@pytest.mark.parametrize(
    ("odd", "kind", "message"),
    [
        ({"q": None}, TypeError, "q must be a torch.Tensor"),
        ({"causal": 1}, TypeError, "causal must be True or False"),
        ({"causal": True, "q": jobs.small(4)}, ValueError, "with causal=True, k must have q's length, 4, got 8"),
        ({"layout": "striped"}, ValueError, "layout must be 'zigzag' or 'contiguous', got 'striped'"),
        ({"version": 3}, ValueError, "version=3 cannot run this call"),
        ({"version": '"é' * 999}, ValueError, "version must be"),
        (dict.fromkeys("qkv", torch.empty(1, 8, 2, 8, device="meta")), TypeError, "q must be an ordinary tensor"),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "",
)
def test_one_ranks_bad_argument_is_named_on_all(two, odd, kind, message):
    other, own = two.outcomes(jobs.call, 1, **odd)
    assert (type(own), type(other)) == (kind, ValueError)
    assert message in str(own)
    assert f"rank 1 of the group raised {kind.__name__}: {message}" in str(other)
    assert all(two.run(jobs.call))


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (jobs.backwards_in_two_orders, "agree on the call that they differentiate"),
        (jobs.one_backward_left_out, "got ring_attention on ranks [0] and ring_attention's backward on ranks [1]"),
        (jobs.with_create_graph, "differentiable once"),
        (partial(jobs.call, "all", group="world"), "group must be a torch.distributed.ProcessGroup or None, got str"),
        (jobs.unshard_by_rank, "agree on x's shape"),
        (partial(jobs.there_and_back, torch.zeros(1, 5), 1), "must be a multiple of the 2 ranks, got 5"),
        (partial(jobs.there_and_back, torch.zeros(4), 1), "dim must be an axis of x"),
        (partial(jobs.there_and_back, jobs.small(), 1), "x requires a gradient, and gets none"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_other_mistakes_leave_the_group_usable(two, job, message):
    assert all(isinstance(error, Exception) and message in str(error) for error in two.outcomes(job))
    assert all(two.run(jobs.call))


def test_a_rank_outside_the_group_is_told(two):
    member, outsider = two.outcomes(jobs.outside_the_group)
    assert member == (1, 8, 2, 8)
    assert "group does not hold this rank, 1" in str(outsider)
