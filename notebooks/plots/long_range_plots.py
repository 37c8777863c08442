"""This module draws the figures of the notebook on the Long Range Arena."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .common import COLOURS, NAMES, PAPER, legend_below, side_by_side

LABELS = NAMES | {"v1 sparse": "block-sparse v1", "v2 sparse": "block-sparse v2", "none": "no attention"}
SHADES = COLOURS | {"none": "#2b2b2b"}


def _bars(axes: Axes, values: pd.DataFrame, label: str, table: pd.DataFrame) -> dict[str, float]:
    """Draw a group for each task and a bar for each attention. Return where the last group's bars stand."""
    outcomes = table.set_index(["task", "impl"]).outcome
    width, offsets = side_by_side(list(values))
    for impl, offset in offsets.items():
        x = np.arange(len(values)) + offset
        hatch = "///" if impl.endswith("sparse") else None
        bars = axes.bar(x, values[impl], width, color=SHADES[impl.split()[0]], hatch=hatch, label=LABELS[impl])
        axes.bar_label(bars, fmt=lambda y: f"{y:.1f}" if y < 100 else f"{y:.0f}", fontsize=8, padding=2)
        for at, task in zip(x, values.index, strict=True):
            if (why := outcomes.get((task, impl), "ok").partition(":")[0]) != "ok":
                axes.text(at, 0.02, why, rotation=90, ha="center", fontsize=8, transform=axes.get_xaxis_transform())
    axes.set_xticks(range(len(values)), values.index)
    axes.set(ylabel=label, xlim=(-0.55, len(values) - 0.45), ymargin=0.15)
    axes.grid(axis="x", visible=False)
    return {impl: len(values) - 1 + offset for impl, offset in offsets.items()}


def arena(gains: pd.DataFrame, paper: dict[str, float], table: pd.DataFrame) -> Figure:
    """Draw the speed-ups by task. The paper's are marked on the last row, which is the mean."""
    figure, axes = plt.subplots(figsize=(11, 4.4))
    places = _bars(axes, gains.drop(columns=["standard", "none"]), "speed-up over standard attention", table)
    axes.axhline(1, color="black", linewidth=1, linestyle=":", zorder=0.9)
    axes.plot([places[impl] for impl in paper], list(paper.values()), label="the paper (A100)", **PAPER)
    legend_below(figure, axes)
    return figure


def paths(ms: pd.DataFrame, gib: pd.DataFrame, table: pd.DataFrame) -> Figure:
    figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.2))
    _bars(left, ms, "step time (ms)", table)
    left.set(yscale="log", ylim=(1, None))
    left.yaxis.set_major_formatter("{x:,.0f}")
    _bars(right, gib, "peak memory (GiB)", table)
    legend_below(figure, left)
    return figure


def listops_curves(curves: pd.DataFrame, paper: dict[str, float]) -> Figure:
    first = curves.iloc[0]
    figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.2))
    for impl, curve in curves.groupby("impl", sort=False):
        style = {"linewidth": 5 if impl == "standard" else 2, "linestyle": "--" if "sparse" in impl else "-"}
        left.plot(curve.step, 100 * curve.accuracy, color=SHADES[impl.split()[0]], label=LABELS[impl], **style)
        right.plot(curve.step, curve.loss, color=SHADES[impl.split()[0]], **style)
    left.axhline(
        100 * first.by_operator, color="black", linewidth=1, linestyle="-.", label="guess from the first token"
    )
    left.axhline(100 * first.commonest, color="black", linewidth=1, linestyle=":", label="guess the commonest answer")
    left.plot([curves.step.max()] * len(paper), list(paper.values()), label="the paper", **PAPER)
    left.set(xlabel="step", ylabel="held-out accuracy (%)", ylim=(0, None))
    right.set(xlabel="step", ylabel="held-out loss (nats)")
    legend_below(figure, left)
    return figure
