"""This module makes the figures and tables of the notebook on whole models."""

import math

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from experiments.models.findings import speeds
from experiments.models.gpt2 import CONTEXT

from .common import COLOURS, NAMES, PAPER, legend_below, short, side_by_side

LABELS = NAMES | {
    "eager": "Hugging Face eager",
    "megatron": "Megatron-style",
    "none": "the rest of the step",
}
SHADES = COLOURS | {"eager": COLOURS["standard"], "megatron": "#555555", "none": "#dddddd"}


def ran(table: pd.DataFrame) -> pd.DataFrame:
    return table.query("outcome == 'ok'").astype({"batch": int, "recomputed": bool})


def _bars(axes: Axes, rows: pd.DataFrame, value: str, impls: list[str], marks: dict[str, list[float]]) -> None:
    """Draw a group of bars for each length, with the batch size at the foot of each bar."""
    lengths = sorted(rows.seqlen.unique())
    width, offsets = side_by_side(impls)
    for impl, offset in offsets.items():
        x = {length: group + offset for group, length in enumerate(lengths)}
        for row in rows[rows.impl == impl].itertuples():
            if row.outcome == "ok":
                axes.bar(x[row.seqlen], getattr(row, value), width, color=SHADES[impl], linewidth=0)
            note = f"{row.batch:.0f}{'R' * bool(row.recomputed)}" if row.outcome == "ok" else "no result"
            style = {"color": "white", "fontweight": "bold"} if row.outcome == "ok" else {"rotation": 90}
            axes.annotate(note, (x[row.seqlen], 0), (0, 2), textcoords="offset points", ha="center", size=8, **style)
        axes.plot(list(x.values())[: len(marks.get(impl, []))], marks.get(impl, []), **PAPER)
    axes.set_xticks(range(len(lengths)), [short(length) for length in lengths])
    axes.set_xlim(-0.5, len(lengths) - 0.5)
    axes.grid(axis="x", visible=False)


def _legend(figure: Figure, impls: list[str], marks_label: str) -> None:
    handles: list[Artist] = [Patch(color=SHADES[impl], label=LABELS[impl]) for impl in impls]
    handles.append(Line2D([], [], label=marks_label, **PAPER))
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)


def gpt2_gains(table: pd.DataFrame, days: dict) -> pd.DataFrame:
    """Return the speed-ups that the paper claims, beside ours. Each baseline runs at a context of 1k, with dropout."""
    speed = speeds(table)
    claims = [(model, CONTEXT, baseline) for baseline in ("eager", "megatron") for model in days]
    rows = {}
    for model, context, baseline in [*claims, ("small", 4 * CONTEXT, "megatron")]:
        base = speed[baseline][True, model, CONTEXT]
        rows[model, context, baseline] = {
            "v1": speed.v1[True, model, context] / base,
            "v1 without dropout": speed.v1[False, model, context] / base,
            "v2": speed.v2[True, model, context] / base,
            "paper": days[model][baseline][0] / days[model]["v1"][int(math.log2(context / CONTEXT))],
        }
    return pd.DataFrame(rows).T.rename_axis(["model", "context", "baseline"])


def gpt2_bars(gains: pd.DataFrame) -> Figure:
    figure, axes = plt.subplots(figsize=(10, 5.6))
    labels = {"v1": "our v1", "v1 without dropout": "our v1, with its dropout off", "v2": "our v2"}
    width, offsets = side_by_side(list(labels))
    groups = np.arange(len(gains))
    for name, label in labels.items():
        hatch = "//" if "without" in name else None
        axes.barh(groups + offsets[name], gains[name], width, label=label, color=COLOURS[name[:2]], hatch=hatch)
        plate = {"facecolor": "white", "edgecolor": "none", "pad": 0.6}
        for y, gain in zip(groups + offsets[name], gains[name], strict=True):
            axes.text(0.04, y, "no result" if pd.isna(gain) else f"{gain:.2f}x", va="center", size=9, bbox=plate)
    axes.plot(gains.paper, groups + offsets["v1"], label="the paper's v1 (A100)", **PAPER)
    axes.axvline(1, color="black", linewidth=1, linestyle=":")
    names = [f"GPT-2 {model} at {short(n)}\nover {LABELS[baseline]} at 1k" for model, n, baseline in gains.index]
    axes.set_yticks(groups, names)
    axes.set(xlabel="speed-up in tokens a second (1 is the baseline's speed)", ylim=(len(gains) - 0.5, -0.5))
    axes.grid(axis="y", visible=False)
    legend_below(figure, axes)
    return figure


def gpt3_bars(table: pd.DataFrame, paper: dict) -> Figure:
    impls = ["standard", "v1", "v2", "v3"]
    figure, panels = plt.subplots(1, 2, figsize=(11, 4.4), sharey=True)
    for axes, (model, rows) in zip(panels, table.groupby("model"), strict=True):
        _bars(axes, rows, "tflops", impls, paper[model])
        axes.set(title=f"GPT-3 {model}", xlabel="context (tokens); batch at the foot, R if attention is recomputed")
    panels[0].set_ylabel("model TFLOP/s")
    _legend(figure, impls, "the paper's Table 1 (A100)")
    return figure


def step_times(rows: pd.DataFrame) -> pd.Series:
    """Return the milliseconds for one case's full batch, by attention, slowest first."""
    rows = ran(rows).set_index("impl")
    return (rows.ms * rows.batch.max() / rows.batch).sort_values(ascending=False)


def split_steps(steps: dict[str, pd.Series]) -> Figure:
    """Draw each step as the time that it takes with no attention, and what attention adds."""
    figure, panels = plt.subplots(1, len(steps), figsize=(4 + 4 * len(steps), 3.6), squeeze=False)
    for axes, (title, ms) in zip(panels[0], steps.items(), strict=True):
        rest = ms["none"]
        added = ms.drop("none") - ms["none"]
        names = [LABELS[impl] for impl in added.index]
        axes.barh(names, rest, color=SHADES["none"], linewidth=0)
        bars = axes.barh(names, added, left=rest, color=[SHADES[impl] for impl in added.index], linewidth=0)
        axes.bar_label(bars, [f"{share:.0%}" for share in added / (rest + added)], padding=3)
        axes.set(title=title, xlabel="step (ms): the rest in pale grey, then attention and its share")
        axes.set(xlim=(0, 1.12 * ms.max()), ylim=(len(names) - 0.5, -0.5))
        axes.grid(axis="y", visible=False)
    return figure


def amdahl(ms: pd.Series, baseline: str) -> dict[str, float | str]:
    attention = ms - ms["none"]
    return {
        "baseline": LABELS[baseline],
        "f: attention's share": attention[baseline] / ms[baseline],
        "s: v1's gain on attention": attention[baseline] / attention["v1"],
        "gain on the step": ms[baseline] / ms["v1"],
        "ceiling, 1 / (1 - f)": ms[baseline] / ms["none"],
    }


def details(table: pd.DataFrame) -> pd.DataFrame:
    """Return one line for each case, with "batch: milliseconds, GiB" for each attention."""
    rows = ran(table).query("impl != 'none'")
    text = [f"{row.batch}{'R' * row.recomputed}: {row.ms:.0f} ms, {row.gib:.0f} GiB" for row in rows.itertuples()]
    case = [name for name in ("model", "seqlen", "dropout") if name in rows]
    cells = rows.assign(text=text).pivot(index=case, columns="impl", values="text")
    return cells.rename(columns=LABELS).reset_index().rename(columns={"seqlen": "context"})
