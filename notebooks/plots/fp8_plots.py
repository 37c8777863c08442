"""This module draws the figures of the third notebook's FP8 sections."""

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from experiments.report.findings import along, by_impl, fp8_rates
from experiments.v3.fp8_error import CENTRE

from .common import COLOURS, NAMES, PAPER, grid_bars, legend_below, length_axis, short

VARIANTS = {"fp8 blocks only": "#8c510a", "fp8 rotation only": "#8fd3c7", "fp8 blocks and rotation": COLOURS["v3 fp8"]}
SWEPT = {
    "seqlen": "sequence length (tokens)",
    "head_dim": "head dim",
    "outliers": "outlier size",
    "block": "block size (tokens)",
}
CURES = {
    "no cure": {"label": "ours, no cure", "color": COLOURS["standard"], "linewidth": 4},
    "fa3 fp8": {"label": NAMES["fa3 fp8"], "color": COLOURS["fa3 fp8"], "linestyle": "--"},
    "centred V": {"label": "ours, V centred", "color": "#8c510a", "marker": "s"},
    "float32 sums": {"label": "ours, two-level accumulation (the default)", "color": COLOURS["v3 fp8"], "marker": "o"},
}
CURE_NAMES = NAMES | {"float32 sums": "two-level", "float32 sums, plain": "two-level, per-head scales"}
MEANS = {"zero": "0", "one": "1", "ramp": "climbs from -2 to 4", "step": "jumps from 0 to 4"}
PLOTTED = ["v3", "fa3 fp8", "v3 fp8 plain", "v3 fp8", "v3 fp8 with quantiser"]


def table_3(rmse: pd.DataFrame) -> Figure:
    """Draw the kernels as bars, and the emulation and the paper as markers, with a panel for each precision."""
    figure, panels = plt.subplots(1, 2, figsize=(11.5, 3.3))
    colours = {"fp16 standard": COLOURS["standard"], "fp16 v2": COLOURS["v2"], "fp16 fused": COLOURS["v3"]} | VARIANTS
    for axes, precision in zip(panels, ("fp16", "fp8"), strict=True):
        rows = rmse[rmse.index.str.startswith(precision)].rename(lambda variant: variant.partition(" ")[2])
        fill = [colours.get(f"{precision} {variant}", COLOURS["standard"]) for variant in rows.index]
        axes.barh(rows.index, rows.kernel.fillna(rows.emulation), color=fill)
        axes.plot(rows.emulation, rows.index, "|", color="black", markersize=16, label="emulated, on the same inputs")
        axes.plot(rows.paper, rows.index, label="the paper", **PAPER)
        axes.set(title=precision.upper(), xlabel="RMSE against float64")
        axes.ticklabel_format(axis="x", scilimits=(0, 0), useMathText=True)
        axes.grid(axis="y", visible=False)
        axes.invert_yaxis()
    legend_below(figure, panels[0])
    return figure


def sweep(table: pd.DataFrame) -> Figure:
    """Draw one column for each thing varied. Lines are the emulation, and dots the kernel."""
    figure, panels = plt.subplots(2, len(SWEPT), figsize=(13, 6.4), sharex="col", sharey="row")
    for (top, bottom), (name, label) in zip(panels.T, SWEPT.items(), strict=True):
        cases = along(table, name).pivot(index=name, columns=["source", "variant"], values=["rmse", "median_row"])
        ticks = [short(value) for value in cases.index]
        for source, style in (("emulation", "-"), ("kernel", "o")):
            rmse = cases.rmse[source]
            median = 100 * cases.median_row[source]
            for variant, colour in ({"fp8 neither": COLOURS["standard"]} | VARIANTS).items():
                wide = variant == "fp8 rotation only"  # This line is wider, because it mostly lies under the next one.
                look = {"color": colour, "linewidth": 4 if wide else 1.5, "markersize": 8 if wide else 4.5}
                named = f"{variant.removeprefix('fp8 ')}: {source}"
                top.plot(ticks, rmse["fp8 neither"] / rmse[variant], style, label=named, **look)
                bottom.plot(ticks, median[variant], style, **look)
        for axes in (top, bottom):
            axes.axvline(short(CENTRE[name]), color="black", linewidth=0.6, linestyle=":")
        bottom.set_xlabel(label)
    panels[0, 0].set(ylabel="gain in RMSE over neither (x)")
    panels[1, 0].set(ylabel="error of the median row (%)", ylim=(0, None))
    handles, labels = panels[0, 0].get_legend_handles_labels()
    order = sorted(range(len(labels)), key=lambda place: place % 4)
    figure.legend(
        *([x[i] for i in order] for x in (handles, labels)), loc="outside lower center", ncols=4, frameon=False
    )
    return figure


def drift(table: pd.DataFrame) -> Figure:
    """Draw one panel for each head dim and kind of mean."""
    errors = 100 * by_impl(table, ["head_dim", "mean", "seqlen"], "error")
    head_dims = errors.index.unique("head_dim")
    figure, panels = plt.subplots(len(head_dims), len(MEANS), figsize=(13, 6.2), sharex=True, sharey=True)
    for row, head_dim in zip(panels, head_dims, strict=True):
        for axes, (mean, title) in zip(row, MEANS.items(), strict=True):
            lines = errors.loc[head_dim, mean].dropna(axis="columns", how="all")
            for cure in (cure for cure in CURES if cure in lines):
                axes.plot(lines[cure], markersize=4, **CURES[cure])
            length_axis(axes, lines.index.tolist(), "keys")
            axes.set(yscale="log", title=f"d {head_dim}: mean {title}", ylabel="relative error (%)")
            axes.yaxis.set(major_formatter="{x:g}", minor_locator=NullLocator())
            axes.label_outer()
    legend_below(figure, panels[0, 0])
    return figure


def speed(table: pd.DataFrame, marks: dict) -> Figure:
    """Draw the rates on the grid. The legend gives each one's median error."""
    errors = table.groupby("impl").error.median()
    names = {impl: f"{NAMES[impl]}\nerror {errors[impl]:.1%}" for impl in PLOTTED}
    names["v3"] = names["v3"].replace("\n", ", bfloat16\n")
    return grid_bars(fp8_rates(table), PLOTTED, marks, "the paper's FP8 bar (H100)", names)
