"""The experiments on models' shapes, on wide scores and on small eager models, at sizes that a CPU can run."""

import sys
from unittest import mock

import pytest
import torch
from support.backends import DEVICE, needs_package

from experiments.harness import benchmark
from experiments.harness.baselines import official_fa4
from experiments.models import eager
from experiments.report import practice
from experiments.v3 import model_shapes, scores
from flashtrio.api.platform import installed

needs_transformers = needs_package(installed("transformers"), "needs transformers")


@pytest.fixture(autouse=True)
def on_this_device(monkeypatch):
    monkeypatch.setattr(benchmark, "DEVICE", DEVICE)


@pytest.fixture
def tiny_models(monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    monkeypatch.setattr(eager, "VIT", sizes)
    monkeypatch.setattr(eager, "LLAMA", sizes | {"vocab_size": 32, "num_key_value_heads": 2})
    monkeypatch.setattr(eager, "NEW_TOKENS", 2)
    monkeypatch.setattr(eager, "ROUNDS", 1)


def test_a_lopsided_call_counts_its_own_keys():
    q, k, v, dout = model_shapes.inputs(model_shapes.Shape(2, 8, 3, 4, 1, 16))
    assert q.shape == dout.shape == (2, 8, 4, 16)
    assert k.shape == v.shape == (2, 3, 1, 16)
    assert benchmark.flops(q, keys=3) == 4 * 2 * 4 * 8 * 3 * 16


def test_the_spread_of_normal_inputs_is_the_factor_on_q():
    q, k = torch.randn(2, 1, 4096, 1, 512)
    assert scores.spread_of(8 * q, k) == pytest.approx(8, rel=0.1)


@needs_transformers
@pytest.mark.parametrize("task", eager.TASKS)
def test_each_eager_task_times_both_attentions(tiny_models, task):
    assert [(row["impl"], row["ms"] > 0) for row in eager.measure(task, 2, 17)] == [("sdpa", True), ("trio", True)]


@needs_transformers
def test_a_wrong_attention_stops_the_eager_experiment(tiny_models):
    wrong = mock.patch("flashtrio.compat.transformers._layer.attention", lambda q, k, v, **_: 3 * q)
    with wrong, pytest.raises(ArithmeticError, match="trio is wrong"):
        eager.measure("Llama, training", 2, 17)


def test_the_tables_have_a_row_for_each_stored_case():
    assert practice.model_standings().call.tolist() == list(model_shapes.SHAPES)
    assert practice.spread_standings().shape == (8, 3 + len(scores.SPREADS))
    assert practice.activation_standings().layer.tolist() == list(scores.LAYERS)
    assert len(practice.eager_standings()) == len(eager.CASES)


def test_fa4_gets_each_option_by_its_own_name(monkeypatch):
    cute = mock.Mock(
        **{f"{name}.return_value": (name, "lse") for name in ("flash_attn_func", "flash_attn_varlen_func")}
    )
    monkeypatch.setitem(sys.modules, "flash_attn.cute", cute)
    monkeypatch.setenv("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "0")
    x, neither = torch.ones(1), {"window_size": (None, None), "learnable_sink": None}
    assert official_fa4(x, x, x, causal=True, window=(7, 0), softcap=5.0, sinks=x) == "flash_attn_func"
    cute.flash_attn_func.assert_called_with(x, x, x, causal=True, softcap=5.0, window_size=(7, 0), learnable_sink=x)
    assert official_fa4(x, x, x, "q", "k", 3, 4) == "flash_attn_varlen_func"
    lengths = {"cu_seqlens_q": "q", "cu_seqlens_k": "k", "max_seqlen_q": 3, "max_seqlen_k": 4}
    cute.flash_attn_varlen_func.assert_called_with(x, x, x, **lengths, **neither)
