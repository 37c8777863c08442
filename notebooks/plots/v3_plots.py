"""This module draws the measured figures of the third paper's kernels in 16 bits, and the rates on its grid."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from experiments.harness.store import Measured
from experiments.report.claims import paper_figures
from experiments.report.findings import by_impl, grid_rates, typical
from experiments.report.scoreboard import MASKS
from experiments.v2.peak import SEQLEN, data_sheet_tflops
from experiments.v3.ablation import EAGER, SHAPE

from .common import COLOURS, NAMES, PAPER, legend_below, length_axis, save, short, side_by_side

PLOTTED = ["cudnn", "fa3", "v3"]
LEAD_HEAD_DIM = 256  # The paper's best rates are at this head dim, without a mask.
MARKER: dict[str, Any] = PAPER
PAPER_LINE: dict[str, Any] = MARKER | {"linestyle": ":", "color": "black", "linewidth": 1}
WITHOUT = {  # For each idea, this is the row of the ablation that lacks it.
    "warp specialisation": "no warp specialisation",
    "overlap": "no overlap",
    "ping-pong": "no ping-pong",
    "overlap and ping-pong together": "no overlap, no ping-pong",
    "all three": "none of the three",
}


def one_panel(rates: pd.DataFrame, names: Mapping[str, str], paper: list[float], peak: float, unit: str) -> Figure:
    """Draw rates by length, with each line's name and last value at its end. `unit` names the peak."""
    figure, axes = plt.subplots(figsize=(10.5, 4.8))
    lengths = rates.index.tolist()
    lines = {names[impl]: (rates[impl].dropna(), _look(impl)) for impl in names if rates[impl].notna().any()}
    lines["the paper's kernel"] = pd.Series(paper, lengths).dropna(), PAPER_LINE
    top = 1.08 * max(line.max() for line, _ in lines.values())
    top = top if pd.isna(peak) else max(top, peak)
    above = top
    for name, (line, look) in sorted(lines.items(), key=lambda item: -item[1][0].iloc[-1]):
        axes.plot(line, **look)
        above = min(line.iloc[-1], above - 0.045 * top)  # This keeps the labels apart.
        axes.text(1.07 * lengths[-1], above, f"{line.iloc[-1]:.0f}  {name}", color=look["color"], va="center")
    length_axis(axes, lengths)
    axes.set(xlim=(0.9 * lengths[0], 4.6 * lengths[-1]), ylim=(0, top), ylabel="TFLOP/s")
    axes.grid(axis="y", visible=False)
    levels = [tick for tick in axes.get_yticks() if 0 < tick < top]
    axes.hlines(
        levels, 0.9 * lengths[0], lengths[-1], "#dddddd", linewidth=1, zorder=0
    )  # These stop before the labels.
    if pd.notna(peak):
        right = axes.secondary_yaxis(
            "right", (lambda rate: np.divide(rate, peak / 100), lambda share: np.multiply(share, peak / 100))
        )
        right.set_ylabel(f"share of the {unit} peak (%)")
        right.set_yticks(range(0, 101, 25))
    return figure


def _look(impl: str) -> dict:
    ours = impl.startswith("v3")
    return {"color": COLOURS[impl], "linewidth": 2.4 if ours else 1.5, "marker": "o", "markersize": 4}


def every_panel(rates: pd.DataFrame, names: Mapping[str, str], paper: dict, own: str) -> Figure:
    """Draw one panel for each head dim and mask. `own` is the key of the paper's kernel in its figures."""
    impls = [impl for impl in names if rates[impl].notna().any()]
    head_dims = rates.index.unique("head_dim")
    figure, panels = plt.subplots(2, len(head_dims), figsize=(11.5, 5.8), sharex=True, sharey=True, squeeze=False)
    for (head_dim, causal), cells in rates.groupby(["head_dim", "causal"]):
        axes = panels[int(causal), head_dims.get_loc(head_dim)]
        lengths = cells.index.get_level_values("seqlen").tolist()
        for impl in impls:
            axes.plot(lengths, cells[impl], **_look(impl))
        if marks := paper.get("causal" if causal else "full", {}).get(str(head_dim)):
            axes.plot(lengths, marks[own], **PAPER_LINE)
        length_axis(axes, lengths)
        axes.set(title=f"head dim {head_dim}, {MASKS[causal]}", ylabel="TFLOP/s", ylim=(0, 1.08 * rates.max(axis=None)))
        axes.label_outer()
    handles = [Line2D([], [], label=names[impl], **_look(impl)) for impl in impls]
    handles.append(Line2D([], [], label="the paper's kernel", **PAPER_LINE))
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure


def forward(measured: Measured) -> None:
    rates = grid_rates(measured.table, "forward").loc[LEAD_HEAD_DIM, False].droplevel(["batch", "heads"])
    names = {impl: NAMES[impl] for impl in ("fa2", "cudnn", "fa3", "v3")}
    peak, best = data_sheet_tflops(measured.card), rates.v3.max()
    figure = one_panel(rates, names, paper_figures()["v3"]["full"][str(LEAD_HEAD_DIM)]["v3"], peak, "16-bit")
    title = f"In bursts, our v3 reaches {best:.0f} TFLOP/s" + f", or {best / peak:.0%} of the peak" * pd.notna(peak)
    save(figure, "v3-forward", title, f"Forward, bfloat16, head dim {LEAD_HEAD_DIM}, no mask. {measured.caption}")


def whole_grid(measured: Measured, direction: str) -> None:
    rates, paper = grid_rates(measured.table, direction), paper_figures()["v3"]
    names = {impl: NAMES[impl] for impl in ("fa2", "flex", "cudnn", "fa3", "fa4", "v3") if impl in rates}
    figure = every_panel(rates, names, paper.get(direction, paper), "v3")
    rivals = [rival for rival in ("fa2", "cudnn", "fa3", "fa4") if rival in rates and rates[rival].notna().any()]
    gains = [f"{typical(rates.v3 / rates[rival], '').value:.2f}x {NAMES[rival]}" for rival in rivals]
    title = f"Over the whole grid, the speed of our {direction} is {', '.join(gains) or 'without a rival'}"
    name = {"forward": "v3-forward-grid", "backward": "v3-backward"}[direction]
    save(figure, name, title, f"Geometric means, in bursts, in bfloat16. {measured.caption}")


def switch_gains(rates: pd.Series, suffix: str = "") -> pd.Series:
    """Return how many times faster the whole kernel is than one that lacks each idea. A missing row gives NaN."""
    whole, *others = rates.reindex([row + suffix for row in ("all three", *WITHOUT.values())])
    return whole / pd.Series(others, list(WITHOUT))


def ablation(measured: Measured) -> None:
    rates, rows = measured.table.set_index("impl").tflops, ["all three", *WITHOUT.values()]
    kinds = {"": ("ours, lazy maximum", COLOURS["v3"]), EAGER: ("ours, eager maximum, as in the paper", "#6f9bcb")}
    suffixes = [suffix for suffix in kinds if rows[0] + suffix in rates]
    figure, axes = plt.subplots(figsize=(9.5, 4.4))
    height, offsets = side_by_side(suffixes)
    for suffix, offset in offsets.items():
        places, values = [place + offset for place in range(len(rows))], rates[[row + suffix for row in rows]]
        bars = axes.barh(places, values, height, label=kinds[suffix][0], color=kinds[suffix][1])
        axes.bar_label(bars, fmt="%.0f", label_type="center", color="white")
    paper = paper_figures()["v3"]["ablation"]
    places = [rows.index(row) + offsets[suffixes[-1]] for row in paper]
    axes.plot(list(paper.values()), places, label="the paper's Table 2", **MARKER)
    axes.set_yticks(range(len(rows)), rows)
    axes.set_xlabel("TFLOP/s")
    axes.grid(axis="y", visible=False)
    axes.invert_yaxis()
    legend_below(figure, axes)
    title = "Warp specialisation gives {:.2f}x, overlap {:.2f}x and ping-pong {:.2f}x".format(*switch_gains(rates))
    shape = "batch {batch}, {heads} heads, head dim {head_dim}, {seqlen:,} tokens".format(**SHAPE)
    save(figure, "v3-ablation", title, f"Forward, float16, {shape}\n{measured.caption}")


def sustained(measured: Measured) -> None:
    """Draw one panel for each pass and head dim. The dark bar is the sustained rate, and the light one a burst's."""
    ran = measured.table.query("outcome == 'ok'")
    cases = sorted(ran.groupby(["pass", "head_dim"]), key=lambda case: case[0][0] == "backward")
    figure, panels = plt.subplots(1, len(cases), figsize=(11.5, 3.6), sharey=True, sharex=True, squeeze=False)
    for axes, ((direction, head_dim), rows) in zip(panels.flat, cases, strict=True):
        names = rows.impl.map(NAMES)
        colours = [COLOURS.get(impl, "#444444") for impl in rows.impl]
        axes.bar_label(axes.barh(names, rows.tflops, color=colours, alpha=0.35), fmt="%.0f", padding=2)
        dark = axes.barh(names, rows.sustained_tflops, color=colours)
        axes.bar_label(dark, fmt="%.0f", label_type="center", color="white")
        axes.set(title=f"{direction}, head dim {head_dim}", xlabel="TFLOP/s", xlim=(0, 1.18 * ran.tflops.max()))
        axes.grid(axis="y", visible=False)
    kept = ran.sustained_tflops / ran.tflops
    title = f"Sustained (dark), these kernels keep {kept.min():.0%} to {kept.max():.0%} of a burst's rate (light)"
    save(figure, "v3-sustained", title, f"{short(SEQLEN)} tokens, bfloat16, no mask. {measured.caption}")


def off_grid(table: pd.DataFrame) -> Figure:
    """Draw one panel for each pass."""
    figure, panels = plt.subplots(2, 1, figsize=(13, 7.4), sharex=True, sharey=True)
    cases = table.case.unique()
    for axes, direction in zip(panels, ("forward", "backward"), strict=True):
        _bars(axes, by_impl(table[table["pass"] == direction], ["case"], "tflops"), list(cases))
        axes.set(title=direction, ylabel="TFLOP/s")
    panels[-1].set_xticks(
        range(len(cases)), [case.replace(", ", "\n").replace(" on ", "\non ") for case in cases], fontsize=8
    )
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
    memory.hlines(predicted_mib, lefts, rights, color="black", linestyle=":", label="predicted")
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
