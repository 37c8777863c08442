"""The kernels that switch off v2's ideas one by one, and their experiments."""

import re
from functools import partial

import pandas as pd
import pytest
import torch
from support.backends import CAPABILITY, DEVICE, GPU, needs_model, needs_nvrtc, runs_triton
from support.checks import assert_lse_is_close, assert_within_rule, compiled_afresh, fresh_memory_is_nan, inputs

import flashtrio
from experiments.harness import benchmark, counters, store
from experiments.v2 import findings, late_normalisation, parallelism, warp_split
from flashtrio.reference import exact_attention, standard_attention
from flashtrio.v2.ablation.config import GENERAL, HEAD_DIMS, HOPPER, Split, WarpTiles

runs_mma = pytest.mark.skipif(CAPABILITY < (8, 0), reason="needs a GPU from Ampere on") if GPU else needs_model
ON_HOPPER = CAPABILITY == (9, 0) or not GPU
TABLE = HOPPER if ON_HOPPER else GENERAL
each_setting = pytest.mark.parametrize(("split", "head_dim"), TABLE, ids=[f"{s.name}-{d}" for s, d in TABLE])
halves = partial(inputs, dtype=torch.bfloat16)


def assert_accurate(out, q, k, v):
    assert_within_rule("out", out, standard_attention(q, k, v), exact_attention(q, k, v))


@pytest.fixture
def warps(hopper, monkeypatch):
    from flashtrio.v2.ablation import codegen, warps

    if not GPU:
        monkeypatch.setattr(codegen, "architecture", lambda device: "sm_90")
    return warps


@runs_triton
@pytest.mark.parametrize("late", [True, False], ids=["late", "every step"])
@pytest.mark.parametrize("parallel", [True, False], ids=["by block", "by head"])
def test_each_switch_of_the_loops_is_accurate(late, parallel):
    from flashtrio.v2.ablation.loops import forward

    q, k, v = inputs(256 if GPU else 128, 192, spread=2.0)
    with fresh_memory_is_nan():
        out, lse = forward(q, k, v, late=late, parallel=parallel)
    assert_accurate(out, q, k, v)
    assert_lse_is_close(lse, exact_attention(q, k, v, return_lse=True)[1])
    # The interpreter fuses nothing, so there the same arithmetic gives the same bits.
    if late and not GPU:
        assert torch.equal(out[:1], flashtrio.attention(q[:1], k[:1], v[:1], version=2))


@runs_triton
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: (q[:, :100], k, v), "whole blocks"),
        (lambda q, k, v: (q, k[:, :0], v[:, :0]), "at least one"),
        (lambda q, k, v: (q, k[:, :, :1], v[:, :, :1]), "differ only in q's seqlen"),
        (lambda q, k, v: (q, k, v.bfloat16()), "one dtype"),
        (lambda q, k, v: (q.float(), k.float(), v.float()), "16-bit"),
    ],
)
def test_the_loops_refuse_what_they_cannot_take(change, message):
    from flashtrio.v2.ablation.loops import forward

    with pytest.raises(ValueError, match=message):
        forward(*change(*inputs(128, 128)))


@runs_mma
@each_setting
def test_each_split_is_accurate(warps, split, head_dim):
    """Large scores make the warps' maxima differ widely. With one step, nothing is left to prefetch."""
    tiles = TABLE[split, head_dim]
    for batch, blocks, steps, spread in ((2, 2, 3, 1.0), (1, 1, 3, 5.0), (1, 1, 1, 1.0)):
        q, k, v = halves(blocks * tiles.block_q, steps * tiles.block_k, head_dim, batch=batch, spread=spread)
        with fresh_memory_is_nan():
            assert_accurate(warps.forward(q, k, v, tiles), q, k, v)


@needs_model
@each_setting
def test_operands_are_read_as_counted_and_without_bank_conflicts(warps, split, head_dim):
    tiles = TABLE[split, head_dim]
    q, k, v = halves(tiles.block_q, 2 * tiles.block_k, head_dim, batch=1)
    warps.forward(q, k, v, tiles)
    wavefronts = warps._warps_kernel(tiles, 2, head_dim, q.device).last_matrix_wavefronts()
    assert 128 * wavefronts == 2 * tiles.traffic(head_dim, q.shape[1], k.shape[1]).operands


def test_only_split_k_exchanges_at_every_step():
    """Each merge: 4 warps write and read 64 x 64 floats. Each statistic: they write 64 floats and read 4 x 64."""
    exchanged = [WarpTiles(split, 64, 128).traffic(64, 64, 384).exchanged for split in Split]
    assert exchanged == [0, 3 * 131072 + 4 * 5120, 131072 + 2 * 5120]


@needs_model
@pytest.mark.parametrize(
    ("file", "step"),
    [("exchange.cuh", "if (slab > 0) {\n      __syncthreads();\n    }"), ("warps.cu", "  await_own_copies();\n")],
)
def test_the_model_notices_a_missing_wait(warps, monkeypatch, file, step):
    files = warps.codegen.cuda_files(*warps.codegen.FOLDERS)
    assert files[file].count(step) == 1
    monkeypatch.setattr(warps.codegen, "cuda_files", lambda *_: files | {file: files[file].replace(step, "")})
    monkeypatch.setattr(warps, "_warps_kernel", warps._warps_kernel.__wrapped__)
    q, k, v = halves(32, 64, batch=1)
    with pytest.raises(AssertionError, match="out: "):
        assert_accurate(warps.forward(q, k, v, WarpTiles(Split.K, 32, 64)), q, k, v)


@runs_mma
@pytest.mark.parametrize(
    ("tensors", "tiles", "message"),
    [
        (partial(halves, 100, 128), WarpTiles(Split.Q, 64, 64), "whole blocks of 64 queries"),
        (partial(halves, 64, 64, 96), WarpTiles(Split.Q, 64, 64), "head dims"),
        (partial(inputs, 64, 64), WarpTiles(Split.Q, 64, 64), "bfloat16"),
        (partial(halves, 64, 64), WarpTiles(Split.K, 64, 32), "powers of two from 16"),
        (partial(halves, 64, 128), WarpTiles(Split.K, 16, 128, warps=8), "16 bytes"),
    ],
)
def test_the_warps_refuse_what_they_cannot_take(warps, tensors, tiles, message):
    with pytest.raises(ValueError, match=message):
        warps.forward(*tensors(), tiles)


@needs_nvrtc
def test_the_warps_refuse_cpu_tensors():
    from flashtrio.v2.ablation.warps import forward

    with pytest.raises(ValueError, match="need a GPU"):
        forward(*(x.cpu() for x in halves(64, 64, heads=3)), WarpTiles(Split.Q, 64, 64))


@runs_mma
def test_the_peaks_kernel_adds_up_every_round(warps):
    a, b = (torch.randint(-8, 9, (8, *shape), device=DEVICE).bfloat16() for shape in (warps.PEAK_A, warps.PEAK_B))
    assert torch.equal(warps.repeated_product(a, b, 7).double(), 7 * a.double() @ b.double().mT)


@needs_nvrtc
@pytest.mark.parametrize(
    ("arch", "table", "room", "head_dim"), [("sm_80", GENERAL, 99, 64), ("sm_90", HOPPER, 227, 128)]
)
@pytest.mark.parametrize("split", Split, ids=lambda split: split.name)
def test_the_warps_compile_and_fit(arch, table, room, head_dim, split):
    """128 floats of O and 64 of S leave the widest tiles a few registers short."""
    from flashtrio.v2.ablation.codegen import warps_program

    log = compiled_afresh(warps_program(table[split, head_dim], 16, head_dim, arch)).log
    assert "warning" not in log
    assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= 128
    assert all(table[split, each].shared_bytes(each) <= room * 1024 for each in HEAD_DIMS)


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(benchmark, "DEVICE", DEVICE)
    for module in (benchmark, warp_split):
        monkeypatch.setattr(module, "rested", lambda calls: dict.fromkeys(calls, 1e-9))


@runs_mma
def test_the_race_of_warps_reports_traffic_and_the_peak(warps, untimed, monkeypatch):
    monkeypatch.setattr(warp_split.grid, "inputs", lambda *_: benchmark.random_inputs(1, 256, 2, 64, torch.bfloat16))
    monkeypatch.setattr(warp_split, "_read_counters", warp_split._read_counters.__wrapped__)
    monkeypatch.setattr(counters, "read", lambda _, metrics: [dict.fromkeys(metrics, call) for call in range(8)])
    monkeypatch.setattr(warp_split, "PEAK_ROUNDS", 3)
    table = pd.DataFrame(warp_split.measure(64, 256)).set_index("impl")
    assert table.outcome.tolist() == 6 * ["ok"]
    assert table.load_wavefronts[:4].tolist() == [0, 1, 2, 3]
    assert table.copied_gb["split K"] == table.copied_gb["split Q, K's tile"]
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    assert table.tflops[warp_split.PEAK] == pytest.approx(sms * 8 * 4 * 3 * 16 * (2 * 16 * 8 * 16))


@runs_triton
def test_the_races_of_the_loops(untimed, monkeypatch):
    monkeypatch.setattr(
        late_normalisation.grid, "inputs", lambda *_: benchmark.random_inputs(1, 128, 1, 64, torch.float16)
    )
    monkeypatch.setattr(parallelism, "DTYPE", torch.float16)
    monkeypatch.setattr(parallelism.platform, "is_hopper", lambda _: ON_HOPPER)
    assert [row["outcome"] for row in late_normalisation.measure(64, 128)] == 3 * ["ok"]
    rows = parallelism.measure(batch=1, heads=2, seqlen=128)
    assert [row["outcome"] for row in rows] == 4 * ["ok"]
    assert [row["programs"] for row in rows] == ([4, 4, 2, 2] if ON_HOPPER else [2, 2, 2, 2])


def test_one_program_too_many_halves_the_busy_share():
    assert [parallelism.busy_share(programs, 100) for programs in (25, 100, 101, 300)] == [0.25, 1, 0.505, 1]


def test_counters_are_kept_apart_by_metric():
    launches = [("a", 1, 2), ("b", 10, 20), ("spin_kernel", 7, 7), ("a", 3, 4), ("spin_kernel", 7, 7)]
    lines = [f'"{kernel}","{name}","{n}"' for kernel, *values in launches for name, n in zip("xy", values, strict=True)]
    report = "\n".join(['"Kernel Name","Metric Name","Metric Value"', *lines])
    assert counters.sums_between_dividers(report, ["y", "x"]) == [{"x": 11, "y": 22}, {"x": 3, "y": 4}]
    with pytest.raises(counters.NoCountersError, match="no counter y"):
        counters.sums_between_dividers(report.replace('"20"', '"n/a"'), ["x", "y"])


def test_the_smallest_gain_over_the_better_rival_is_judged(monkeypatch):
    def table(by, cells, rates):
        rows = [{by: cell, "impl": impl, "tflops": rates[impl][i]} for impl in rates for i, cell in enumerate(cells)]
        return pd.DataFrame(rows).assign(heads=2)

    by_heads = {"by block": [90, 90, 90], "by head": [10, 30, 95], "by head, wide": [20, 25, 95]}
    split = {"split Q": [300, 360], "split K": [200, 120], warp_split.PEAK: [600, 590]}
    tables = {
        "v2_late": table("head_dim", HEAD_DIMS, {"late": [110, 98], "every step": [100, 100]}),
        "v2_parallel": table("batch", (10, 25, 26), by_heads),
        "v2_warps": table("head_dim", HEAD_DIMS, split),
    }
    record = {"card": "H100", "sms": 100}
    monkeypatch.setattr(store, "load", lambda experiment, _: store.Measured(tables[experiment.name], record, False))
    found = {name: finding.value for name, finding in findings.findings().items()}
    assert found == {"v2-late": 0.98, "v2-parallel": 3, "v2-warps": 1.5, "v2-mma-utilisation": 60}
