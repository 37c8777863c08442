"""This module draws the figure of the notebook on decoding."""

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from experiments.decoding import COMPARED, OURS, PAGED, standings
from experiments.report.scoreboard import short

from .common import COLOURS, NAMES, legend_below, side_by_side

HATCHES = dict(zip(PAGED, ("//", ".."), strict=True))


def rate_bars(table: pd.DataFrame) -> Figure:
    """Draw the rate at which the cache is read, with a panel for each way of timing."""
    figure, panels = plt.subplots(1, 2, figsize=(12, 4.4), sharey=True)
    width, offsets = side_by_side(COMPARED)
    for axes, (timing, times) in zip(panels, standings(table).groupby("timing"), strict=True):
        for impl, offset in offsets.items():
            x = [group + offset for group in range(len(times))]
            style = {"color": COLOURS.get(impl, COLOURS["v2"]), "hatch": HATCHES.get(impl)}
            label = f"ours, {impl}" if impl in PAGED else NAMES.get(impl, impl)
            bars = axes.bar(x, times["TB/s"] * times[OURS] / times[impl], width, label=label, **style)
            axes.bar_label(bars, fmt="%.2f", size=7)
        axes.set_xticks(range(len(times)), [f"{batch} x {short(seqlen)}" for _, batch, seqlen in times.index])
        axes.set(title=timing, xlabel="sequences x keys")
        axes.grid(axis="x", visible=False)
    panels[0].set_ylabel("cache read (TB/s)")
    legend_below(figure, panels[0])
    return figure
