"""The ring in which v3's backward finishes and clears the sums of dQ while it runs."""

from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import causal_or_not, kernels_need_gpu, needs_hopper, runs_v3
from support.checks import check, everything, inputs, leaves
from support.v3_tiles import backward_with, rings, without_a_ring

import flashtrio
from flashtrio.v3.backward import schedule
from flashtrio.v3.backward.config import LONG_128

pytestmark = runs_v3


@causal_or_not
@pytest.mark.parametrize("head_dim", [32, 64, 80, 128, 192, 256])
def test_each_tile(two_sms, causal, head_dim):
    """The heads go round the ring at least twice."""
    kernels_need_gpu(3, unless=causal == (head_dim in (64, 80, 192)))
    with rings() as made:
        check(3, *inputs(70, 140, head_dim, torch.bfloat16, batch=7, heads=4), causal=causal, through_lse=True)
    assert made[0].groups >= 2 * made[0].size


@causal_or_not
def test_pieces_of_five_runs(two_sms, causal):
    with rings() as made, backward_with(LONG_128):
        check(3, *inputs(150, 140, 128, torch.bfloat16, batch=7, heads=4), causal=causal)
    assert made[0].groups >= 2 * made[0].size


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"seqlen_q": 270, "seqlen_k": 270, "heads": 4, "kv_heads": 2}, {"window": (30, 5)}),
        ({"seqlen_q": 300, "seqlen_k": 130, "head_dim": 128}, {"causal": True}),
        ({"seqlen_q": 5, "seqlen_k": 400}, {}),
        ({"seqlen_q": 70, "seqlen_k": 140}, {"softcap": 3.0, "dropout_p": 0.2}),
        ({"seqlen_q": 70, "seqlen_k": 140, "head_dim": 192, "value_dim": 128}, {"softcap": 3.0}),
    ],
    ids=["grouped heads and a window", "rows that see no key", "tiles without a duty", "narrow", "wide"],
)
def test_with_other_shapes_and_features(two_sms, shape, options):
    with rings() as made:
        check(3, *inputs(**shape, batch=14), **options)
    assert made[0] is not None


@pytest.mark.parametrize(("head_dim", "causal"), [(64, True), (256, False)])
def test_it_changes_no_bit_of_a_deterministic_backward(two_sms, head_dim, causal):
    tensors = inputs(70, 140, head_dim, torch.bfloat16, batch=14)
    attend = partial(flashtrio.attention, causal=causal, deterministic=True, version=3)
    with rings() as made:
        got = everything(attend, *tensors, tensors[0])
    with without_a_ring():
        torch.testing.assert_close(got, everything(attend, *tensors, tensors[0]), rtol=0, atol=0)
    assert made[0] is not None


@pytest.mark.parametrize("head_dim", [128, 256])
def test_the_smallest_ring_does_not_deadlock(two_sms, head_dim):
    def smallest(work, pairs):
        return schedule.Ring(work.groups, size=2, lag=1, tail=work.tail, pairs_per_group=pairs, pairs_per_tile=pairs)

    with mock.patch.object(schedule, "ring_for", smallest):
        check(3, *inputs(130, 130, head_dim, batch=4), causal=True)


@needs_hopper
@pytest.mark.parametrize(("head_dim", "seqlen", "causal"), [(128, 4096, False), (64, 512, True), (256, 1024, True)])
def test_a_busy_card_gives_equal_bits_every_time(head_dim, seqlen, causal):
    """Here the tensor cores keep shared memory so busy that a stage could be refilled before its sums are read."""
    q, k, v = leaves(*inputs(seqlen, seqlen, head_dim, torch.bfloat16, batch=16384 // seqlen, heads=2048 // head_dim))
    out = flashtrio.attention(q, k, v, causal=causal, deterministic=True, version=3)
    dq = partial(torch.autograd.grad, out, q, torch.randn_like(out), retain_graph=True)
    with without_a_ring():
        (expected,) = dq()
    with rings() as made:
        assert all(torch.equal(dq()[0], expected) for _ in range(10))
    assert made[0] is not None
