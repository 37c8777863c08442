"""The part of the backward's preprocess that runs on a few SMs beside the main kernel."""

import pytest
import torch
from support.backends import causal_or_not, kernels_need_gpu, needs_hopper, runs_v3
from support.checks import check, fresh_memory_is_nan, inputs, leaves
from support.features import random
from support.v3_tiles import late_but_for_one_group, late_share, without_a_ring

import flashtrio
from flashtrio.v3.backward import schedule

pytestmark = runs_v3


@causal_or_not
@pytest.mark.parametrize("head_dim", [24, 64, 80, 128, 192, 256])
def test_each_tile(two_sms, causal, head_dim):
    kernels_need_gpu(3, unless=causal == (head_dim in (24, 80, 192)))
    dtype = torch.float16 if causal else torch.bfloat16
    with late_but_for_one_group():
        check(3, *inputs(70, 140, head_dim, dtype, batch=3, heads=4, kv_heads=2), causal=causal, through_lse=True)


def test_without_a_ring_it_zeroes_the_sums(two_sms):
    with late_but_for_one_group(), without_a_ring():
        check(3, *inputs(300, 140, 128, torch.bfloat16), causal=True)


def test_with_sinks_and_the_float32_fallback(two_sms):
    with late_but_for_one_group():
        check(3, *inputs(70, 140), softcap=3.0, sinks=random(2))


def test_only_a_large_call_gets_it_and_never_at_the_cost_of_a_wave():
    def share(groups, tiles, steps):
        return schedule.late_share(schedule.Work(groups, tiles, steps, False, 0, 132), int(steps * 64 * 128))

    groups, sms = share(256, 8, 16)
    assert 200 < groups < 256 - 132 / 8
    assert 8 < sms < 33
    assert share(32, 8, 16) == (0, 0)
    assert share(32, 64, 128)[0] > 0
    assert share(33, 64, 128) == (0, 0)  # These tiles fill 16 waves exactly.


@needs_hopper
@pytest.mark.parametrize("in_a_graph", [False, True])
@pytest.mark.parametrize(("head_dim", "seqlen", "causal"), [(128, 512, False), (64, 1024, True), (256, 2048, True)])
def test_the_main_kernel_waits_for_it(head_dim, seqlen, causal, in_a_graph):
    """On one SM it falls far behind. dK depends on delta, and has no order of additions that could vary."""
    q, k, v = leaves(*inputs(seqlen, seqlen, head_dim, torch.bfloat16, batch=16384 // seqlen, heads=2048 // head_dim))
    dout = torch.randn_like(q)

    def gradients():
        return torch.autograd.grad(flashtrio.attention(q, k, v, causal=causal, version=3), (q, k), dout)

    def captured():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = gradients()
        return lambda: graph.replay() or results

    with late_share(lambda *_: (0, 0)):
        dq, dk = gradients()
    for rule in (schedule.late_share, lambda work, _: (work.groups - 1, 1)):
        with late_share(rule) as chosen, fresh_memory_is_nan():
            gradients()
            run = captured() if in_a_graph else gradients
            for _ in range(5):
                got_dq, got_dk = run()
                assert torch.equal(got_dk, dk)
                assert (got_dq - dq).norm() < 1e-3 * dq.norm()
        assert chosen[0][0] > 0
