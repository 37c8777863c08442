"""Each variant of v3's forward, on the card or in its model, with several jobs for every thread block."""

import pytest
import torch
from support.backends import causal_or_not, runs_v3
from support.checks import check_forward, inputs
from support.v3_tiles import ablations, forward_choices, forward_with

import flashtrio
from flashtrio.v3.config import HEAD_DIMS

pytestmark = [runs_v3, pytest.mark.usefixtures("two_sms")]


@causal_or_not
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_each_tile_with_ragged_lengths(causal, head_dim):
    for seqlen_q, seqlen_k in ((200, 530), (270, 70), (1, 1)):
        tensors = inputs(seqlen_q, seqlen_k, head_dim, torch.bfloat16, batch=1, heads=4, kv_heads=2)
        for tiles in forward_choices(head_dim, causal):
            with forward_with(tiles):
                check_forward(3, *tensors, causal=causal)


@pytest.mark.parametrize(
    ("off", "causal"), [*((off, False) for off in ablations()), ("specialised", True), ("overlap", True)]
)
def test_an_ablation_switch_changes_no_bit(off, causal):
    for seqlen_q, seqlen_k in ((140, 400), (270, 70), (1, 1)):
        tensors = inputs(seqlen_q, seqlen_k, 128, batch=1, heads=3)
        expected = flashtrio.attention(*tensors, causal=causal, return_lse=True, version=3)
        with forward_with(ablations()[off]):
            got = check_forward(3, *tensors, causal=causal)
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@causal_or_not
def test_the_maximum_need_not_be_lazy(causal):
    tensors = inputs(270, 400, 128, batch=1, heads=2)
    lazy = flashtrio.attention(*tensors, causal=causal, version=3)
    with forward_with(forward_choices(128, causal)[0]._replace(lazy_max=False)):
        eager, _ = check_forward(3, *tensors, causal=causal)
    assert not torch.equal(eager, lazy)  # Weights under another maximum round differently.
