"""This module draws the measured figures of the third paper's FP8 kernel."""

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from experiments.harness.store import Measured
from experiments.report.claims import paper_figures
from experiments.report.eight_bits import MODES
from experiments.report.findings import along, by_impl, fp8_rates, table_3
from experiments.v2.peak import data_sheet_tflops
from experiments.v3.fp8_error import CENTRE

from .common import COLOURS, NAMES, legend_below, length_axis, save, short
from .v3_plots import LEAD_HEAD_DIM, MARKER, one_panel

BASELINE, NEITHER = "fp8 per-tensor baseline", "fp8 neither"
BLOCKS, ROTATION, BOTH = "fp8 blocks only", "fp8 rotation only", "fp8 blocks and rotation"
METHODS = {  # Each has a label and a colour.
    BASELINE: ("standard attention, one scale for each tensor", COLOURS["standard"]),
    NEITHER: ("v3, one scale for each tensor", "#6e6e6e"),
    BLOCKS: ("v3, block scales", "#8c510a"),
    ROTATION: ("v3, rotation", "#8fd3c7"),
    BOTH: ("v3, block scales and rotation", COLOURS["v3 fp8"]),
}
SWEPT = {
    "seqlen": "sequence length (tokens)",
    "head_dim": "head dim",
    "outliers": "outlier size",
    "block": "tokens that share a scale",
}
RATES = {
    "v3": "ours in bfloat16",
    "fa3 fp8": "official FA3, transposing V",
    "v3 fp8 plain": "ours, transposing V",
    "v3 fp8": "ours, quantiser not timed",
    "v3 fp8 with quantiser": "ours, quantiser timed",
}
CURES: dict[str, dict] = {
    "no cure": {"label": "ours, no cure", "color": COLOURS["standard"], "linewidth": 4},
    "fa3 fp8": {"label": NAMES["fa3 fp8"], "color": COLOURS["fa3 fp8"], "linestyle": "--"},
    "centred V": {"label": "ours, V centred", "color": "#8c510a", "marker": "s"},
    "float32 sums": {"label": "ours, two-level accumulation (the default)", "color": COLOURS["v3 fp8"], "marker": "o"},
}
MODE_COLOURS = {"per-tensor": "#6e6e6e", "e4m3": COLOURS["v3 fp8"], "int8": "#8c510a", "bfloat16": COLOURS["v3"]}
CURE_NAMES = NAMES | {"float32 sums": "two-level", "float32 sums, plain": "two-level, per-head scales"}
MEANS = {"zero": "0", "one": "1", "ramp": "climbs from -2 to 4", "step": "jumps from 0 to 4"}


def gains_by_shape(table: pd.DataFrame) -> pd.DataFrame:
    """Return the baseline's RMSE over the kernel's, for each method, head dim and length."""
    shapes = along(table, "head_dim", "seqlen")
    rmse = shapes.pivot(index=["head_dim", "seqlen"], columns=["source", "variant"], values="rmse")
    return rmse.kernel[[BLOCKS, ROTATION, BOTH]].rdiv(rmse.emulation[BASELINE], axis="index")


def error(measured: Measured) -> None:
    """Draw the paper's Table 3. Its baseline has no kernel, so that bar is emulated."""
    table = table_3(measured.table).loc[list(METHODS)]
    rmse, paper = table.kernel.fillna(table.emulation), pd.Series(paper_figures()["v3"]["rmse"]).reindex(table.index)
    gain, labels, colours = rmse[BASELINE] / rmse, *zip(*METHODS.values(), strict=True)
    figure, axes = plt.subplots(figsize=(10.5, 3.7))
    bars = axes.barh(labels, rmse, color=colours)
    axes.bar_label(bars, fmt="%.4f", label_type="center", bbox={"facecolor": "white", "pad": 2})
    axes.plot(paper, labels, label="the paper's Table 3", **MARKER)
    for place, method in enumerate(METHODS):
        ratio = "the baseline" if method == BASELINE else f"our gain: {gain[method]:.1f}x"
        if method != BASELINE and pd.notna(paper[method]):
            ratio += f" (paper: {paper[BASELINE] / paper[method]:.1f}x)"
        right = max(rmse[method], paper.fillna(0)[method]) + 0.025 * rmse.max()
        axes.text(right, place, ratio, va="center")
    axes.set(xlabel="RMSE against float64 (lower is better)", xlim=(0, 1.5 * max(rmse.max(), paper.max())))
    axes.grid(visible=False)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    title = f"FP8's error falls {gain[BOTH]:.1f}x. The rotation alone gives {gain[ROTATION]:.1f}x"
    title += f", and block scales alone {gain[BLOCKS]:.1f}x"
    shape = f"Head dim {CENTRE['head_dim']}, {short(CENTRE['seqlen'])} tokens, inputs with outliers"
    save(figure, "v3-fp8-error", title, f"{shape}. {measured.caption}")


def sweep(measured: Measured) -> None:
    """Draw one panel for each thing varied. Lines are the emulation, and dots the kernel."""
    figure, panels = plt.subplots(1, len(SWEPT), figsize=(11.5, 3.9), sharey=True)
    gains = []
    for axes, (name, label) in zip(panels, SWEPT.items(), strict=True):
        rmse = along(measured.table, name).pivot(index=name, columns=["source", "variant"], values="rmse")
        ticks = [short(value) for value in rmse.index]
        for method in (BLOCKS, ROTATION, BOTH):
            wide = method == ROTATION  # This line is wider, because it mostly lies under the next one.
            look = {"color": METHODS[method][1], "linewidth": 4 if wide else 1.5, "markersize": 8 if wide else 4.5}
            axes.plot(ticks, rmse.emulation[NEITHER] / rmse.emulation[method], label=METHODS[method][0], **look)
            axes.plot(ticks, rmse.kernel[NEITHER] / rmse.kernel[method], "o", **look)
        gains += list((rmse.kernel[NEITHER] / rmse.kernel[BOTH]).dropna())
        axes.axvline(short(CENTRE[name]), color="black", linewidth=0.8, linestyle=":")
        axes.set_xlabel(label)
    panels[0].set_ylabel("times lower RMSE than v3 with\none scale for each tensor")
    handles = panels[0].get_legend_handles_labels()[0]
    handles.append(Line2D([], [], color="black", marker="o", markersize=4, label="dots: kernel, lines: emulation"))
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    title = (
        f"Block scales and rotation together give from {min(gains):.1f}x to {max(gains):.1f}x, depending on the case"
    )
    save(figure, "v3-fp8-sweep", title, f"Each panel varies one thing from the dotted case. {measured.caption}")


def speed(measured: Measured) -> None:
    rates = fp8_rates(measured.table).loc[LEAD_HEAD_DIM, False]
    paper = paper_figures()["v3"]["fp8"]["full"][str(LEAD_HEAD_DIM)]["v3 fp8"]
    figure = one_panel(rates, RATES, paper, 2 * data_sheet_tflops(measured.card), "FP8")
    best = rates.max()
    title = (
        f"FP8 reaches {best['v3 fp8 plain']:.0f} TFLOP/s if the kernel transposes V, and {best['v3 fp8']:.0f} if the"
    )
    title += f" quantiser does ({best['v3 fp8 with quantiser']:.0f} with its time)"
    save(figure, "v3-fp8-speed", title, f"Forward in bursts, head dim {LEAD_HEAD_DIM}, no mask. {measured.caption}")


def error_by_layer(measured: Measured) -> None:
    models = measured.table.groupby("model", sort=False)
    figure, panels = plt.subplots(1, len(models), figsize=(11, 4.2), sharey=True, squeeze=False)
    for axes, (model, rows) in zip(panels[0], models, strict=True):
        for mode, colour in MODE_COLOURS.items():
            own = rows[rows["mode"] == mode]
            axes.plot(own.layer, 100 * own.error, "o-", markersize=3, color=colour, label=MODES[mode].strip("`"))
        axes.set(title=model, xlabel="layer")
    panels[0, 0].set_ylabel("error of attention's output (%)")
    legend_below(figure, panels[0, 0])
    means = measured.table.groupby("mode").error.mean()
    title = f"Integers for Q and K lower the mean error from {means['e4m3']:.1%} to {means['int8']:.1%}"
    save(figure, "v3-fp8-layers", title, f"Emulated on pretrained models' activations. {measured.caption}")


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
