"""The experiment on windows, biases and the other features, on the CPU at a toy size."""

import pandas as pd
import pytest
import torch
from torch.nn.attention.flex_attention import AuxOutput, create_block_mask

from experiments.harness import benchmark
from experiments.harness.baselines import IMPLEMENTATIONS
from experiments.variants import findings, flex, speed, workloads
from flashtrio.reference import standard_attention

SHAPE = workloads.Shape(batch=2, seqlen=256, heads=2)


def flex_by_definition(q, k, v, score_mod=None, block_mask=None, return_aux=None):
    """FlexAttention has no backward on the CPU."""
    places = torch.arange(q.shape[2])
    indices = 0, torch.arange(q.shape[1])[:, None, None], places[:, None], places
    s = q.float() @ k.float().mT * q.shape[3] ** -0.5
    s = score_mod(s, *indices) if score_mod else s
    s = s.masked_fill(~block_mask.mask_mod(*indices), -torch.inf) if block_mask else s
    out = (s.softmax(3) @ v.float()).to(v.dtype)
    return (out, AuxOutput(lse=s.logsumexp(3))) if return_aux else out


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setattr(benchmark, "DEVICE", "cpu")
    monkeypatch.setattr(benchmark, "rested", lambda calls: dict.fromkeys(calls, 1.0))
    monkeypatch.setattr(speed, "SHAPE", SHAPE)
    monkeypatch.setattr(workloads, "SEQUENCES", 3)
    monkeypatch.setattr(flex, "compiled", lambda function: function)
    monkeypatch.setattr(flex, "flex_attention", flex_by_definition)
    monkeypatch.setattr(flex, "_fast_tanh", lambda: torch.tanh)


@pytest.mark.filterwarnings("ignore::UserWarning")  # SDPA says why it declines
@pytest.mark.parametrize("case", speed.CASES, ids=lambda case: "-".join(map(str, case.values())))
def test_ours_and_flex_compute_the_feature_and_dense_attention_is_caught(case):
    rows = {row["impl"]: row for row in speed.measure(**case)}
    assert {rows[name]["outcome"] for name in ("ours", "dense", "flex") if name in rows} == {"ok"}
    assert rows["ours"]["kernel"] == "portable"
    if case["feature"] != "192 with 128":
        work = workloads.workload(**case, shape=SHAPE)
        tensors = [*list(work.inputs.values())[:3], work.dout]
        gradients = benchmark.prepare(standard_attention, benchmark.BOTH, tensors, causal=case["causal"])()
        with pytest.raises(ArithmeticError, match=r"dense \(dq\) is wrong"):
            workloads.checker(work)("dense", gradients)


def test_a_wrong_rival_is_recorded_and_a_wrong_kernel_of_ours_stops_the_run(monkeypatch):
    def without_dropout(q, k, v, **_):
        return standard_attention(q, k, v)

    monkeypatch.setitem(IMPLEMENTATIONS, "fa2", without_dropout)
    (row,) = (row for row in speed.measure("dropout", False) if row["impl"] == "fa2")
    assert row["outcome"].startswith("skipped: fa2 (dq) is wrong")
    monkeypatch.setattr("flashtrio.attention", without_dropout)
    with pytest.raises(ArithmeticError, match="ours"):
        speed.measure("dropout", False)


@pytest.mark.parametrize("feature", ["packed", "window"])
def test_flex_gets_the_blocks_that_it_would_choose_and_only_visible_pairs_count(feature):
    work = workloads.workload(feature, True, workloads.Shape(1, 2304, 1))
    rule, tokens = flex.mask_rule(work), work.dout.shape[1]
    ours, theirs = flex.block_mask(rule, tokens, "cpu"), create_block_mask(rule, None, None, tokens, tokens, "cpu")
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name))
    visible = rule(0, 0, torch.arange(tokens)[:, None], torch.arange(tokens)).sum().item()
    assert work.flops == pytest.approx(3.5 * 4 * 128 * visible, rel=1e-3)


def test_a_goal_is_met_missed_or_not_run():
    rates = {
        "packed": {"ours": 91, "dense": 100},
        "dropout": {"ours": 139, "fa2": 100},
        "sinks": {"ours": 1},
        "alibi": {"ours": 1, "flex": None},
    }
    rows = [(feature, impl, rate) for feature, each in rates.items() for impl, rate in each.items()]
    table = pd.DataFrame(rows, columns=["feature", "impl", "tflops"]).assign(causal=True, kernel="v3")
    assert findings.goals(table).verdict.tolist() == ["met", "missed", "not run"]
