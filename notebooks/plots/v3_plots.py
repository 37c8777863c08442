"""This module draws the measured figures of the third notebook's 16-bit sections."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.report.findings import by_impl

from .common import COLOURS, NAMES, PAPER, legend_below, short, side_by_side

PLOTTED = ["cudnn", "fa3", "v3"]


def ablation(table: pd.DataFrame, paper: Mapping[str, float]) -> Figure:
    figure, axes = plt.subplots(figsize=(9, 3.9))
    bars = axes.barh(table.impl, table.tflops, color=COLOURS["v3"], label=NAMES["v3"])
    axes.bar_label(bars, fmt="%.0f", label_type="center", color="white")
    axes.plot(list(paper.values()), list(paper), label="the paper's Table 2 (H100)", **PAPER)
    axes.set_xlabel("TFLOP/s")
    axes.grid(axis="y", visible=False)
    axes.invert_yaxis()
    legend_below(figure, axes)
    return figure


def sustained(table: pd.DataFrame) -> Figure:
    """Draw one panel for each pass and head dim. The dark bar is the sustained rate, and the light one the rested."""
    ran = table.query("outcome == 'ok'")
    cases = sorted(ran.groupby(["pass", "head_dim"]), key=lambda case: case[0][0] == "backward")
    figure, panels = plt.subplots(1, len(cases), figsize=(13, 3.6), sharey=True, sharex=True)
    for axes, ((direction, head_dim), rows) in zip(panels, cases, strict=True):
        names = rows.impl.map(NAMES)
        colours = [COLOURS.get(impl, "#444444") for impl in rows.impl]
        axes.bar_label(axes.barh(names, rows.tflops, color=colours, alpha=0.35), fmt="%.0f", padding=2)
        dark = axes.barh(names, rows.sustained_tflops, color=colours)
        axes.bar_label(dark, fmt="%.0f", label_type="center", color="white")
        axes.set(title=f"{direction}, head dim {head_dim}", xlabel="TFLOP/s", xlim=(0, 1.18 * ran.tflops.max()))
        axes.grid(axis="y", visible=False)
    return figure


def off_grid(table: pd.DataFrame) -> Figure:
    """Draw one panel for each pass."""
    figure, panels = plt.subplots(2, 1, figsize=(13, 7.4), sharex=True, sharey=True)
    cases = table.case.unique()
    for axes, direction in zip(panels, ("forward", "backward"), strict=True):
        _bars(axes, by_impl(table[table["pass"] == direction], ["case"], "tflops"), list(cases))
        axes.set(title=direction, ylabel="TFLOP/s")
    panels[-1].set_xticks(range(len(cases)), [case.replace(", ", "\n") for case in cases], fontsize=8)
    legend_below(figure, panels[0])
    return figure


def costs(table: pd.DataFrame, predicted_mib: pd.Series) -> Figure:
    """Draw the host time, and peak memory with its prediction by length."""
    figure, (host, memory) = plt.subplots(1, 2, figsize=(12, 4), width_ratios=[2, 3])
    _bars(host, by_impl(table.query("cost == 'host'"), ["requires_grad"], "us"), [False, True], labelled=True)
    host.set_xticks([0, 1], ["without requires_grad", "with requires_grad"])
    host.set(title="host time of an eager forward", ylabel="microseconds")

    lengths = predicted_mib.index.tolist()
    _bars(memory, by_impl(table.query("cost == 'memory'"), ["seqlen"], "mib"), lengths, labelled=True)
    lefts, rights = ([place + side for place in range(len(lengths))] for side in (-0.46, 0.46))
    memory.hlines(predicted_mib, lefts, rights, color="black", linestyle=":", label="predicted for our v3")
    memory.set_xticks(range(len(lengths)), [short(length) for length in lengths])
    memory.set(
        title="peak memory of forward + backward", xlabel="sequence length (tokens)", ylabel="MiB beyond the inputs"
    )
    legend_below(figure, memory)
    return figure


def _bars(axes: Axes, values: pd.DataFrame, groups: list, labelled: bool = False) -> None:
    """Draw a bar for each implementation, at the place that each row of `values` has in `groups`."""
    width, offsets = side_by_side(PLOTTED)
    for impl, offset in offsets.items():
        x = [groups.index(group) + offset for group in values.index]
        bars = axes.bar(x, values[impl], width, color=COLOURS[impl], linewidth=0, label=NAMES[impl])
        if labelled:
            axes.bar_label(bars, fmt="%.0f", label_type="center", color="white", fontsize=8)
        for at in (at for at, value in zip(x, values[impl], strict=True) if pd.isna(value)):
            axes.text(at, 0, " no result", rotation=90, ha="center", va="bottom", fontsize=6)
    axes.set_xlim(-0.6, len(groups) - 0.4)
    axes.grid(axis="x", visible=False)
