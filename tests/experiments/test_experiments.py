"""The logic of the experiments, and the notebooks under papermill."""

import itertools
import pickle
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from support.backends import DEVICE, GPU, needs_hopper, needs_model

from experiments import __main__ as command
from experiments.harness import benchmark, counters, store
from experiments.harness.baselines import IMPLEMENTATIONS, UnavailableError
from experiments.harness.timer import Sustained
from experiments.v1 import standard_steps
from experiments.v2 import peak
from experiments.v3 import ablation, costs, fp8_emulation, off_grid
from flashtrio.api import platform
from flashtrio.reference import standard_attention

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("capability", "nvrtc_fault", "measured"),
    [
        (None, None, {"cpu"}),
        ((7, 5), None, {"cpu"}),
        ((8, 0), None, {"cpu", "ampere"}),
        ((9, 0), None, {"cpu", "ampere", "hopper"}),
        ((9, 0), "it needs NVRTC", {"cpu", "ampere"}),
        ((10, 0), None, {"cpu", "ampere"}),
    ],
)
def test_a_machine_measures_what_it_can_and_names_the_rest(
    monkeypatch, capsys, tmp_path, capability, nvrtc_fault, measured
):
    ran = []
    monkeypatch.setattr(platform, "capability", lambda _: capability)
    monkeypatch.setattr(platform, "is_hopper", lambda _: capability == (9, 0))
    monkeypatch.setattr(platform, "nvrtc_fault", lambda: nvrtc_fault)
    quick = {name: replace(experiment, warm_ups=()) for name, experiment in command.EXPERIMENTS.items()}
    monkeypatch.setattr(platform, "installed", lambda _: True)
    monkeypatch.setattr(store, "_record", lambda _: {})
    monkeypatch.setattr(store, "record_file", lambda *_: ROOT / "README.md")
    monkeypatch.setattr(store, "run", lambda experiment, *_: ran.append(experiment))
    command.measure(list(quick.values()), scratch=tmp_path)
    said = "\n" + capsys.readouterr().err
    assert {experiment.needs for experiment in ran} == measured
    for name, experiment in quick.items():
        assert (experiment in ran) == (experiment.needs in measured) != (f"\n{name}: not measured" in said)


@pytest.mark.parametrize(
    ("arguments", "names"), [([], command.KERNELS), (["--all"], command.EXPERIMENTS), (["bert"], ["bert"])]
)
def test_whole_models_are_measured_only_on_request(monkeypatch, arguments, names):
    asked = []
    monkeypatch.setattr(command, "measure", asked.extend)
    monkeypatch.setattr(sys, "argv", ["experiments", *arguments])
    command.main()
    assert [experiment.name for experiment in asked] == list(names)
    assert "gpt3" not in command.KERNELS


def test_every_warm_up_can_be_sent_to_another_process():
    warm_ups = [warm_up for experiment in command.EXPERIMENTS.values() for warm_up in experiment.warm_ups]
    assert sum(map(callable, pickle.loads(pickle.dumps(warm_ups)))) == len(warm_ups) > 0


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(benchmark, "rested", lambda calls: dict.fromkeys(calls, 1.0))
    monkeypatch.setattr(benchmark, "CHECKED_ROWS", 48)
    return list(torch.randn(4, 2, 128, 2, 64))


@pytest.mark.parametrize("direction", benchmark.WORK)
@pytest.mark.parametrize("options", [{"causal": True}, {"dropout_p": 0.1}], ids=str)
def test_an_implementation_that_skips_work_is_never_timed(untimed, direction, options):
    (row,) = benchmark.run_benchmark({"honest": standard_attention}, direction, untimed, **options)
    assert row["outcome"] == "ok"
    with pytest.raises(ArithmeticError, match=r"lazy .* is wrong"):
        benchmark.run_benchmark(
            {"lazy": lambda q, k, v, **_: standard_attention(q, k, v)}, direction, untimed, **options
        )


@pytest.mark.parametrize(
    ("error", "outcome"), [(torch.OutOfMemoryError(), "out of memory"), (UnavailableError("why"), "skipped: why")]
)
def test_what_cannot_run_is_recorded(untimed, error, outcome):
    def failing(*_):
        raise error

    assert benchmark.run_benchmark({"x": failing}, benchmark.FORWARD, untimed) == [
        {"pass": "forward", "impl": "x", "outcome": outcome}
    ]


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_gqa_is_checked_over_the_whole_group(untimed, kv_heads):
    def first_of_each_group_learns_nothing(q, k, v):
        k, v = (x.repeat_interleave(4 // kv_heads, 2) for x in (k, v))
        learns = (torch.arange(4) % (4 // kv_heads) > 0)[:, None]
        return standard_attention(q, k.where(learns, k.detach()), v.where(learns, v.detach()))

    tensors = [torch.randn(2, 100, heads, 64) for heads in (4, kv_heads, kv_heads, 4)]
    assert (
        benchmark.run_benchmark({"fa2": IMPLEMENTATIONS["fa2"]}, benchmark.BACKWARD, tensors, causal=True)[0]["outcome"]
        == "ok"
    )
    with pytest.raises(ArithmeticError, match=r"lazy .* is wrong"):
        benchmark.run_benchmark({"lazy": first_of_each_group_learns_nothing}, benchmark.BACKWARD, tensors)


@pytest.fixture
def stand_ins(monkeypatch, untimed):
    """Standard attention on the CPU under each implementation's name. The list gathers who was called, and how."""
    calls = []

    def attend(name, q, k, v, causal=False, deterministic=False):
        calls.append((name, deterministic))
        return standard_attention(q.float(), k.float(), v.float(), causal=causal)

    monkeypatch.setattr(benchmark, "DEVICE", "cpu")
    for name in IMPLEMENTATIONS:
        monkeypatch.setitem(IMPLEMENTATIONS, name, partial(attend, name))
    return calls


@pytest.mark.parametrize("case", off_grid.CASES, ids=lambda case: case["case"])
def test_off_the_grid_only_equal_work_is_compared(stand_ins, case):
    rows = off_grid.measure(**case | {"batch": 1, "seqlen": 50})
    timed = {row["impl"] for row in rows if row["outcome"] == "ok"}
    assert ("fa3" in timed) == (case["head_dim"] in (64, 128, 256))
    assert ("cudnn" in timed) != case["deterministic"]
    assert set(stand_ins) == {(name, case["deterministic"]) for name in timed}
    assert {row["impl"] for row in rows if row["outcome"].startswith("skipped: ")} == {"v3", "cudnn", "fa3"} - timed


def test_a_sustained_backward_counts_the_backwards_flops(monkeypatch, stand_ins, untimed):
    monkeypatch.setattr(peak, "GEMM_SIZE", 64)
    monkeypatch.setattr(peak.grid, "inputs", lambda *_: untimed)
    monkeypatch.setattr(peak, "rested", benchmark.rested)
    monkeypatch.setattr(peak, "sustained", lambda _: Sustained(2.0, 1500, 700))
    rates = {(row["pass"], row["impl"]): row["sustained_tflops"] for row in peak.measure(peak.BACKWARD_HEAD_DIM)}
    assert rates["backward", "v3"] == pytest.approx(2.5 * benchmark.flops(untimed[0]) / 2e9)
    assert rates["forward", "v3"] == pytest.approx(benchmark.flops(untimed[0]) / 2e9)


@(needs_hopper if GPU else needs_model)
@pytest.mark.usefixtures("hopper")
def test_every_kernel_of_the_ablation_is_right_and_has_its_own_switches(monkeypatch, untimed):
    monkeypatch.setattr(benchmark, "DEVICE", DEVICE)
    rows = ablation.measure(batch=1, seqlen=300, heads=1, head_dim=128)
    assert [row["outcome"] for row in rows] == 12 * ["ok"]
    assert len({ablation.tiles_with(switches, 128, 300) for switches in ablation.VARIANTS.values()}) == 12


def test_the_steps_of_standard_attention_move_the_scores_four_times(monkeypatch, untimed):
    monkeypatch.setattr(standard_steps.grid, "inputs", lambda *_: untimed)
    monkeypatch.setattr(standard_steps, "rested", lambda calls: {name: call().numel() for name, call in calls.items()})
    rows = standard_steps.measure(128)
    assert [row["ms"] for row in rows] == [4 * 128 * 128, 4 * 128 * 128, untimed[0].numel()]
    assert sum(row["counted_gb"] for row in rows) == pytest.approx(4 * 4 * (4 * 128 * 128 + untimed[0].numel()) / 1e9)


def test_host_time_is_per_call(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(costs.time, "perf_counter", lambda: next(ticks) * 1e-6)
    assert costs.host_microseconds({"x": lambda: next(ticks)}) == {"x": pytest.approx(1, rel=0.01)}


def test_compile_times_cover_every_kernel_of_both_passes(monkeypatch):
    compiler = pytest.importorskip("flashtrio.jit.compiler")
    options = []
    monkeypatch.setattr(compiler, "compile_program", lambda _: options.append(compiler.OPTIONS[-1]))
    assert [row["pass"] for row in costs.measure("compile")] == ["forward", "backward"]
    assert options == 5 * ["--no-cache"]
    assert "--no-cache" not in compiler.OPTIONS


def test_counters_are_summed_for_each_call(monkeypatch):
    launches = [("a", "1,000"), ("b", "20"), ("at::spin_kernel(long)", "7"), ("a", "3"), ("at::spin_kernel(long)", "7")]
    lines = [
        f'"{kernel}","{metric}","{value}"' for kernel, value in launches for metric in counters.HBM_METRICS.values()
    ]
    report = "\n".join(["==PROF== Connected", '"Kernel Name","Metric Name","Metric Value"', *lines])
    monkeypatch.setattr(counters, "_report", lambda *_: report)
    assert counters.hbm_rows("module", 2) == [{"measured_gb": count / 1e9, "counters": "ok"} for count in (2040, 6)]


def test_missing_counters_are_recorded_for_each_call(monkeypatch):
    monkeypatch.setattr(counters.shutil, "which", lambda *_, **__: None)
    row = {"measured_gb": None, "counters": "unavailable: Nsight Compute (ncu) is not installed"}
    assert counters.hbm_rows("module", 2) == [row, row]


def test_the_emulations_rotation_is_orthogonal_and_spreads_an_outlier():
    rotation = fp8_emulation.rotation(64)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(64))
    assert rotation.abs().unique().tolist() == [1 / 8]


def test_block_scales_save_small_rows_beside_large_ones():
    x = torch.randn(1, 4, 64) * torch.tensor([1e-6, 1e-6, 1e3, 1e3])[:, None]
    assert not fp8_emulation.quantised(x, None)[0, :2].any()
    assert ((fp8_emulation.quantised(x, 2) - x).norm(dim=-1) < 0.05 * x.norm(dim=-1)).all()
