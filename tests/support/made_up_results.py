"""These results are MADE UP FOR TESTS. Nothing here was measured, and each record says so."""

import json
from pathlib import Path

import pandas as pd

from experiments.__main__ import EXPERIMENTS
from experiments.harness import store
from experiments.masks import gallery
from experiments.masks import speed as masks
from experiments.v1 import standard_steps
from experiments.v1.sparse import fixed_keys
from experiments.v3 import ablation, fp16_error

H100 = store.DEFAULT_GPU
A100 = "NVIDIA A100-SXM4-80GB (made up for a test)"


def _store(results: Path, name: str, table: pd.DataFrame, **changes: object) -> None:
    record = json.loads((results / H100 / "memory.json").read_text(encoding="utf-8")) | changes
    text = table.to_csv(index=False, lineterminator="\n")
    record |= {"table_hash": store._hash(text), "note": "Made up for a test. Nothing here was measured."}
    path = results / store.folder_name(record["card"]) / name
    store.write_atomically(path.with_suffix(".csv"), text)
    store.write_atomically(path.with_suffix(".json"), json.dumps(record))


def add_a100(results: Path, best_forward_tflops: float) -> None:
    """Store what `make reproduce` would on an A100 without Nsight Compute: the H100's tables, slowed and without v3."""
    forward = pd.read_csv(results / H100 / "grid.csv").query("impl == 'v2' and `pass` == 'forward' and head_dim <= 128")
    speed = best_forward_tflops / forward.tflops.max()
    for name, experiment in EXPERIMENTS.items():
        path = results / H100 / f"{name}.csv"
        if experiment.needs != "ampere" or experiment.on_request or not path.exists():
            continue
        table = pd.read_csv(path)
        rates = table.filter(regex="tflops$").columns
        times = table.filter(["ms"]).columns
        table[rates] *= speed
        table[times] /= speed
        if "impl" in table:
            table.loc[table.impl.isin(["v3", "fa3"]), [*rates, *times]] = None
            table.loc[table.impl.isin(["v3", "fa3"]), "outcome"] = "skipped: it needs a Hopper GPU"
        if "measured_gb" in table:
            table = table.assign(measured_gb=None, counters="unavailable: Nsight Compute (ncu) is not installed")
        _store(results, name, table, card=A100, sms=108)


def add_later_experiments(results: Path) -> None:
    """Store the experiments and rows that results of the first release lack, and a baseline that dips at 4k."""
    ms = {"v1 sparse": 4, "v2 sparse": 2, "linformer": 5}
    rows = [case | {"impl": impl, "outcome": "ok", "ms": ms[impl]} for case in fixed_keys.CASES for impl in ms]
    _store(results, "sparse_fixed_keys", pd.DataFrame(rows))

    variants = ("v3", "standard, scales Q", "standard, scales the scores")
    rmse = {64: (1, 1.2, 1.2), 128: (1, 1.5, 2)}
    rows = [
        case | {"variant": variant, "rmse": error}
        for case in fp16_error.CASES
        for variant, error in zip(variants, rmse[case["head_dim"]], strict=True)
    ]
    _store(results, "fp16_error", pd.DataFrame(rows))

    tflops = dict.fromkeys(ablation.VARIANTS, 1000) | {"no overlap": 800, "no overlap" + ablation.EAGER: 500}
    _store(results, "ablation", pd.DataFrame(tflops.items(), columns=["impl", "tflops"]))

    grid = pd.read_csv(results / H100 / "grid.csv")
    grid.loc[(grid.impl == "standard") & (grid.seqlen == 4096), "tflops"] = 1
    _store(results, "grid", grid)
    rows = [
        case | {"step": step, "counted_gb": 1, "ms": 9 if (step, case["seqlen"]) == ("softmax", 4096) else 1}
        for case in standard_steps.CASES
        for step in ("scores", "softmax", "values")
    ]
    _store(results, "standard_steps", pd.DataFrame(rows))


def add_masks(results: Path) -> None:
    """Store the same rates for every pattern, except that FA4's back end trains no table."""
    tflops = {masks.OURS: 500, masks.DROP_IN: 450, masks.FLEX: 250, masks.FLEX_FA4: 400, masks.DENSE: 600}
    refused = {"outcome": "skipped: this back end cannot train a captured tensor", "tflops": None}
    rows = [
        case
        | {"visible": 0.5, "impl": impl, "outcome": "ok", "tflops": tflops[impl]}
        | (refused if (case["pattern"], impl) == (gallery.TABLE, masks.FLEX_FA4) else {})
        for case in masks.CASES
        for impl in masks.contenders(case["pattern"])
    ]
    _store(results, "masks", pd.DataFrame(rows))


def mark_fresh(results: Path) -> None:
    for path in results.glob("*/*.json"):
        record = json.loads(path.read_text(encoding="utf-8"))
        store.write_atomically(path, json.dumps(record | {"source_hash": store.source_hash()}))
