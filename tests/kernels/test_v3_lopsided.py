"""v3 on calls with few queries or few keys, which it cuts up in other ways to fill the SMs."""

import collections
import importlib
import itertools
from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import DEVICE, both_halves, causal_or_not, runs_v3
from support.checks import check, everything, filled, inputs
from support.tied_keys import assert_dq_has_no_bias, tied_keys
from support.varlen import check_varlen, packed_inputs

import flashtrio
from flashtrio.jit import driver

pytestmark = runs_v3


@pytest.fixture
def launched(hopper, monkeypatch):
    """The names of the kernels that run, on a card of eight SMs."""
    names, launch = [], driver.Kernel.launch
    monkeypatch.setattr("flashtrio.v3.arguments.processors", lambda device: 8)
    monkeypatch.setattr(driver.Kernel, "launch", lambda self, *rest: names.append(self.name) or launch(self, *rest))
    return names


@causal_or_not
@pytest.mark.parametrize("head_dim", [24, 128, 512])
def test_few_queries_split_their_keys(launched, causal, head_dim):
    tensors = inputs(20, 2100, head_dim, torch.bfloat16, batch=1, heads=2, kv_heads=1, spread=1.5)
    check(3, *tensors, causal=causal, through_lse=True)
    assert "v3_combine" in launched


def test_split_keys_with_the_features_that_know_their_positions(launched):
    slopes = torch.tensor([0.002, 0.3], device=DEVICE)
    check(3, *inputs(20, 2100), causal=True, softcap=4.0, alibi_slopes=slopes, dropout_p=0.2)
    assert "v3_combine" in launched


def test_a_split_that_early_queries_cannot_see(launched):
    check(3, *inputs(530, 2130, 32, batch=1, heads=1), causal=True)
    assert "v3_combine" in launched


@both_halves
def test_split_keys_keep_the_outputs_low_bits(launched, dtype):
    q, k, v, dout = tied_keys(dtype, seqlen=2100)
    tensors = q[:, :64], k, v, dout[:, :64]
    assert_dq_has_no_bias(everything(partial(flashtrio.attention, version=3), *tensors)["dq"], *tensors)
    assert "v3_combine" in launched


@both_halves
def test_huge_tied_scores_weigh_a_short_split_by_its_keys(launched, dtype):
    v = filled(2100, 0, dtype)
    v[:, -180:] = 1
    out = flashtrio.attention(filled(70, 3000, dtype), filled(2100, 3000, dtype), v, version=3)
    torch.testing.assert_close(out, filled(70, 180 / 2100, dtype))
    assert "v3_combine" in launched


@both_halves
def test_large_gradients_that_cancel_over_the_queries_do_not_overflow(launched, dtype):
    q, k, dout = filled(2048, 0, dtype), filled(2, 0, dtype), filled(2048, 1024, dtype)
    dout[:, 1024:] = -1024
    assert not everything(partial(flashtrio.attention, version=3), q, k, k, dout)["dv"].any()


def test_a_deterministic_call_splits_neither_keys_nor_queries(launched):
    check(3, *inputs(20, 2100, batch=1, heads=1), deterministic=True)
    check(3, *inputs(2100, 20, dtype=torch.bfloat16, batch=1, heads=1), deterministic=True)
    assert not {"v3_combine", "v3_sum_terms"} & {*launched}


@pytest.mark.parametrize(
    ("keys", "head_dim", "value_dim"), [(77, 64, 64), (130, 128, 40), (60, 256, 256), (60, 384, 264)]
)
def test_few_keys_split_their_queries(launched, keys, head_dim, value_dim):
    check(3, *inputs(1500, keys, head_dim, torch.bfloat16, batch=1, heads=1, value_dim=value_dim))
    assert "v3_sum_terms" in launched


@causal_or_not
@pytest.mark.parametrize(("seqlen_q", "head_dim"), [(49, 32), (90, 64), (128, 64), (100, 80), (128, 128)])
def test_keys_that_fit_one_tile_need_no_sums_of_dq(launched, causal, seqlen_q, head_dim):
    with mock.patch("flashtrio.v3.arguments.processors", return_value=2):
        check(3, *inputs(seqlen_q, max(seqlen_q, 77), head_dim, batch=3), causal=causal, through_lse=True)
    assert launched == ["v3_forward", "v3_preprocess", "v3_backward"]


@causal_or_not
@pytest.mark.parametrize("head_dim", [32, 128, 512])
def test_packed_sequences_with_and_without_sums_take_turns(two_sms, causal, head_dim):
    """The third has more queries than keys, and the fourth has no keys."""
    cu_q, cu_k = [0, 30, 170, 310, 320, 448], [0, 128, 257, 260, 260, 388]
    check_varlen(3, *packed_inputs(448, 388, head_dim, torch.bfloat16), cu_q, cu_k, causal=causal)


@both_halves
def test_all_lengths_together_compile_at_most_three_of_each_kernel(hopper, monkeypatch, dtype):
    """No kernel runs, so a CPU has time for the lengths that a full card is tested on."""
    programs = collections.defaultdict(set)

    def record(program, name, threads, shared_bytes):
        programs[name].add(program.files["variant.cuh"])
        return mock.Mock()

    monkeypatch.setattr("flashtrio.v3.arguments.processors", lambda device: 132)
    monkeypatch.setattr(driver, "Kernel", record)
    for module, name in (("forward.launch", "_kernel"), ("forward.combine", "_kernel"), ("backward.launch", "_kernel"),
                         ("backward.key_tiles", "_sum_kernel"), ("backward.workspace", "side_kernel"),
                         ("backward.launch", "side_kernel")):  # fmt: skip
        owner = importlib.import_module(f"flashtrio.v3.{module}")
        monkeypatch.setattr(owner, name, getattr(owner, name).__wrapped__)
    for lengths in itertools.product((1, 60, 90, 130, 400, 2900), repeat=2):
        q, k, v = inputs(*lengths, dtype=dtype)
        everything(partial(flashtrio.attention, version=3), q, k, v, q)
    assert max(map(len, programs.values())) == 3
