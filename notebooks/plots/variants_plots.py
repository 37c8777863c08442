"""This module makes the figure and tables of the notebook on variants."""

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import Markdown
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from experiments.report.scoreboard import FEATURES, MASKS
from experiments.variants.findings import goals, rates
from experiments.variants.speed import DENSE, OURS, RIVALS_FOR

from .common import COLOURS, NAMES, extent, shown

GAP = 0.9  # The gap between two features is measured in bars.


def finding(table: pd.DataFrame) -> str:
    found = rates(table)
    kept = 100 * found[OURS] / found[DENSE]
    best_rival = found.drop(columns=[OURS, DENSE, "kernel"]).max(axis="columns")
    return (
        f"With a feature we keep {extent(kept, 0, '%')} of our rate without it, "
        f"and run at {extent(found[OURS] / best_rival)} the speed of the fastest rival"
    )


def feature_bars(table: pd.DataFrame) -> Figure:
    """Draw a group of bars for each feature, crossed by a line at our rate without it."""
    found = rates(table)
    figure, panels = plt.subplots(1, 2, figsize=(12, 8.4), sharex=True, sharey=True)
    top = 0.0
    middles = {}
    drawn = set()
    for feature in found.index.unique("feature"):
        impls = [OURS, *(name for name in RIVALS_FOR[feature] if found.loc[feature][name].notna().any())]
        for causal, rate in found.loc[feature].iterrows():
            axes = panels[int(causal)]
            for place, impl in enumerate(impls):
                name = rate.kernel if impl == OURS else impl
                value = rate[impl]
                axes.barh(top + place, value, 0.92, color=COLOURS[name], linewidth=0)
                text = "no result" if pd.isna(value) else f"{value:.0f}"
                style = {"color": "black"} if pd.isna(value) else {"color": "white", "fontweight": "bold"}
                axes.text(4, top + place, text, va="center_baseline", size=8, **style)
                drawn.add(name)
            axes.vlines(rate[DENSE], top - 0.5, top + len(impls) - 0.5, color="black", linewidth=1.5)
            share = f"{rate[OURS] / rate[DENSE]:.0%}"
            at = max(rate[OURS], rate[DENSE]), top
            axes.annotate(share, at, (4, 0), textcoords="offset points", va="center_baseline", size=8)
        middles[FEATURES[feature]] = top + (len(impls) - 1) / 2
        top += len(impls) + GAP
    for axes, mask in zip(panels, MASKS.values(), strict=True):
        axes.set(title=mask, xlabel="useful TFLOP/s, forward + backward", ylim=(top - GAP, -1))
        axes.set_xlim(0, 1.09 * table.tflops.max())
        axes.grid(axis="y", visible=False)
    panels[0].set_yticks(list(middles.values()), list(middles))
    handles: list[Artist] = [
        Patch(color=colour, label=NAMES[name]) for name, colour in COLOURS.items() if name in drawn
    ]
    handles.append(Line2D([], [], color="black", marker="|", ms=12, mew=1.5, ls="none", label="ours without it (100%)"))
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure


def feature_tables(table: pd.DataFrame, *features: str) -> list[Markdown]:
    """Show the rates of these features, and the verdict on any goal that they have."""
    table = table[table.feature.isin(features)]
    columns = NAMES | {DENSE: "ours without it", "causal": "mask"}
    found = rates(table)[["kernel", *table.impl.unique()]].reset_index()
    parts = [found, goals(table).replace({"over": columns})]
    return [shown(p.replace({"feature": FEATURES, "causal": MASKS}).rename(columns=columns)) for p in parts if len(p)]
