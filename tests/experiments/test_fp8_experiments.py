"""The FP8 experiments, on cases small enough for the model of Hopper."""

import pytest
import torch
from support.backends import DEVICE, runs_triton
from support.fp8 import on_hopper

from experiments.harness import benchmark
from experiments.v3 import fp8_drift, fp8_error, fp8_speed, fp16_error

pytestmark = on_hopper


@runs_triton
def test_table_3_from_kernels_is_close_to_its_emulation(monkeypatch):
    monkeypatch.setattr(fp8_error, "DEVICE", DEVICE)
    monkeypatch.setattr(fp8_error, "TOKENS", 1024)
    rows = {(row["source"], row["variant"]): row["median_row"] for row in fp8_error.measure(128, 512, 10, 256)}
    for variant in ("fp16 standard", "fp16 fused", *fp8_error.FP8_VARIANTS):
        assert rows["kernel", variant] == pytest.approx(rows["emulation", variant], rel=0.1), variant


@pytest.mark.parametrize(("head_dim", "exact_scale"), [(64, True), (128, False)])
def test_float16s_baselines_differ_only_where_the_scale_is_rounded(monkeypatch, head_dim, exact_scale):
    monkeypatch.setattr(benchmark, "DEVICE", DEVICE)
    monkeypatch.setattr(fp16_error, "SEQLEN", 256)
    monkeypatch.setattr(fp16_error, "HEADS", 2)
    scaled_q, scaled_scores, ours = (row["rmse"] for row in fp16_error.measure(head_dim, 0))
    assert ours < min(scaled_q, scaled_scores)
    assert (scaled_q == pytest.approx(scaled_scores, rel=1e-3)) == exact_scale


@pytest.mark.parametrize(("mean", "centring_cures"), [("one", True), ("ramp", True), ("step", False)])
def test_float32_sums_cure_every_mean_and_centring_some(monkeypatch, mean, centring_cures):
    monkeypatch.setattr(fp8_drift, "DEVICE", DEVICE)
    monkeypatch.setattr(fp8_drift, "QUERIES", 16)
    errors = {row["impl"]: row.get("error") for row in fp8_drift.measure(128, mean, 16384)}
    assert errors["float32 sums"] < 0.03 < errors["no cure"]
    assert (errors["centred V"] < 0.03) == centring_cures


def test_each_time_comes_with_its_error_and_a_wrong_kernel_has_none(monkeypatch):
    monkeypatch.setattr(fp8_speed.grid, "inputs", lambda *_: torch.randn(4, 2, 128, 2, 128, device=DEVICE).bfloat16())
    monkeypatch.setattr(fp8_speed, "rested", lambda calls: dict.fromkeys(calls, 1.0))
    rows = {row["impl"]: row for row in fp8_speed.measure(128, True, 128)}
    assert rows["v3"]["error"] < 0.005 < rows["v3 fp8"]["error"] == rows["v3 fp8 with quantiser"]["error"]
    assert rows["v3 fp8"]["tflops"] == pytest.approx(2 * 2 * 2 * 128**3 / 1e9)
    monkeypatch.setattr(fp8_speed, "official_fa3", lambda q, *_: q.bfloat16())
    with pytest.raises(ArithmeticError, match="fa3 fp8 is wrong"):
        fp8_speed.measure(128, True, 128)


@pytest.mark.parametrize(
    ("causal", "seqlen", "priced"), [(False, 2048, True), (False, 1024, False), (True, 2048, False)]
)
def test_the_float32_sums_are_priced_only_where_they_cost_most(causal, seqlen, priced):
    q, k, v = (torch.randn(1, rows, 1, 128, device=DEVICE).bfloat16() for rows in (16, seqlen, seqlen))
    assert ("v3 fp8 without float32 sums" in fp8_speed.timed_calls(q, k, v, causal)) == priced
