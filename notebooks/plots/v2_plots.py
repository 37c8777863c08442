"""This module draws the figures of v2's three ideas."""

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from experiments.report.findings import by_impl
from experiments.v2 import findings
from experiments.v2.parallelism import busy_share
from experiments.v2.warp_split import PEAK

from .common import COLOURS, PAPER, legend_below, length_axis

WAVEFRONT_BYTES = 128
LINES = {
    "by block": ("a program for each block of queries", COLOURS["v2"]),
    "by head": ("a program for each head", COLOURS["v1"]),
    "by head, wide": ("the same, with 8 warps", "#a85f00"),
}
PARTS = {
    "operands_gb": ("operands, read", "#8fb8de"),
    "exchanged_gb": ("exchanged between warps", COLOURS["v1"]),
    "copied_gb": ("copied in", "#cccccc"),
}


def by_heads(table: pd.DataFrame, sms: int) -> Figure:
    """Draw the measured rates, under the ceiling that the share of busy SMs sets."""
    table = findings.by_heads(table)
    rates = by_impl(table, ["all_heads"], "tflops")
    figure, axes = plt.subplots(figsize=(10, 4.8))
    heads = range(rates.index.min(), rates.index.max() + 1)
    for impl, (label, colour) in LINES.items():
        axes.plot(rates[impl], "o", color=colour, label=label)
    for impl in ("by block", "by head"):
        each = table.query("impl == @impl").eval("programs / all_heads").iloc[0]
        ceiling = [rates["by block"].max() * busy_share(count * each, sms) for count in heads]
        axes.plot(heads, ceiling, color=LINES[impl][1], linewidth=1, alpha=0.6)
    axes.plot(rates["v2"], "+", color="black", label="v2 itself")
    axes.plot([], [], color="grey", linewidth=1, label="predicted")
    axes.axvline(sms, color="black", linestyle=":")
    axes.text(sms, 0, f" {sms} SMs", va="bottom")
    length_axis(axes, [count for count in rates.index if count.bit_count() == 1], "batch x heads")
    axes.set(ylabel="TFLOP/s", ylim=(0, None))
    legend_below(figure, axes)
    return figure


def counter_gb(table: pd.DataFrame) -> pd.Series:
    return (table.load_wavefronts + table.store_wavefronts) * WAVEFRONT_BYTES / 1e9


def warps(table: pd.DataFrame) -> Figure:
    """Draw the rates beside the traffic in shared memory, for each head dim."""
    figure, panels = plt.subplots(table.head_dim.nunique(), 2, figsize=(11, 6), sharey=True, sharex="col")
    for (speed, traffic), (head_dim, rows) in zip(
        panels, table.query("impl != @PEAK").groupby("head_dim"), strict=True
    ):
        names = rows.impl.replace("fa2", "FA2")
        colours = [COLOURS["v2" if "Q" in impl else "v1" if "K" in impl else impl] for impl in rows.impl]
        speed.bar_label(speed.barh(names, rows.tflops, color=colours), fmt="%.0f", padding=3)
        speed.axvline(findings.mma_peak(table), color="black", linestyle=":")
        speed.text(0.99 * findings.mma_peak(table), 2, PEAK, rotation=90, ha="right", va="center")
        starts = rows[list(PARTS)].cumsum(axis=1) - rows[list(PARTS)]
        for part, (label, colour) in PARTS.items():
            traffic.barh(names, rows[part], left=starts[part], color=colour, label=label)
        if counter_gb(rows).notna().any():
            traffic.plot(counter_gb(rows), names, label="hardware counters, which leave out the copies", **PAPER)
        speed.set_ylabel(f"head dim {head_dim}")
        for axes in (speed, traffic):
            axes.grid(axis="y", visible=False)
    speed.invert_yaxis()
    speed.set_xlabel("TFLOP/s")
    traffic.set_xlabel("shared-memory traffic of one call (GB)")
    legend_below(figure, traffic)
    return figure
