"""These tables show v3 beyond the papers' grid: on models' shapes, on wide scores, and inside small eager models."""

import pandas as pd

from ..harness import store
from ..harness.baselines import HOPPER_RIVALS
from ..harness.benchmark import BACKWARD, FORWARD
from ..models import eager
from ..v3 import model_shapes, scores
from .findings import by_impl
from .scoreboard import NAMES


def _lead(ms: pd.Series) -> str:
    """Return our speed over that of the fastest rival which ran, and its name."""
    rivals = ms.reindex([*HOPPER_RIVALS, "efficient"]).dropna()
    return f"{rivals.min() / ms.v3:.2f}x {NAMES[rivals.idxmin()]}" if len(rivals) and pd.notna(ms.v3) else "not run"


def model_standings(gpu: str | None = None) -> pd.DataFrame:
    table = store.load(model_shapes.EXPERIMENT, gpu).table
    ms, rates = (by_impl(table, ["model", "pass"], column) for column in ("ms", "tflops"))
    rows = []
    for model, shape in model_shapes.SHAPES.items():
        heads = f"{shape.heads}" + f" on {shape.kv_heads}" * (shape.kv_heads != shape.heads)
        sizes = f"{shape.batch}, {heads}, {shape.queries} x {shape.keys}, {shape.head_dim}"
        row = {"call": model, "B, H, queries x keys, d": sizes}
        for direction in (FORWARD, BACKWARD):
            row[f"{direction} TFLOP/s"] = f"{rates.v3[model, direction]:.0f}"
            row[f"{direction} over the fastest rival"] = _lead(ms.loc[model, direction])
        rows.append(row)
    return pd.DataFrame(rows)


def spread_standings(gpu: str | None = None) -> pd.DataFrame:
    """Return our speed over the fastest rival's on normal inputs, with a column for each spread."""
    table = store.load(scores.EXPERIMENT, gpu).table.query("source == 'normal'")
    ms = by_impl(table, ["dtype", "head_dim", "causal", "level"], "ms")
    lead = (ms[list(HOPPER_RIVALS)].min(axis="columns") / ms.v3).map("{:.2f}x".format, na_action="ignore")
    lead = lead.fillna("not run").unstack().rename(columns="spread {}".format).rename(index={False: "no", True: "yes"})
    return lead.rename_axis(index=["dtype", "head dim", "causal"], columns=None).reset_index()


def activation_standings(gpu: str | None = None) -> pd.DataFrame:
    table = store.load(scores.EXPERIMENT, gpu).table.query("source == 'GPT-2'")
    ms, ours = by_impl(table, ["level"], "ms"), table.query("impl == 'v3'")
    rows = [
        (row.level, f"{row.largest_spread:.0f}", f"{row.tflops:.0f}", _lead(ms.loc[row.level]))
        for row in ours.itertuples()
    ]
    return pd.DataFrame(rows, columns=["layer", "largest spread", "TFLOP/s", "over the fastest rival"])


def eager_standings(gpu: str | None = None) -> pd.DataFrame:
    ms = by_impl(store.load(eager.EXPERIMENT, gpu).table, ["task", "batch", "tokens"], "ms")
    cells = ms.map("{:.1f}".format).rename(columns={"sdpa": "SDPA, ms", "trio": "ours, ms"})
    cells["our speed"] = (ms.sdpa / ms.trio).map("{:.2f}x".format)
    return cells.rename_axis(columns=None).reset_index()
