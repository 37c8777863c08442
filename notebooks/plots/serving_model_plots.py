"""This module draws a whole model's rate under continuous batching."""

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from .common import COLOURS

ATTENTIONS = {"sdpa": ("SDPA", COLOURS["efficient"]), "trio": ("flashtrio", COLOURS["v3"])}


def best_rates(table: pd.DataFrame) -> pd.Series:
    """Return each attention's tokens per second with the setting of CUDA graphs that is better for it."""
    return table.groupby("impl").tokens_per_s.max()


def generation_bars(table: pd.DataFrame) -> Figure:
    """Draw a bar for each attention with and without CUDA graphs. The slower of its two is pale."""
    figure, axes = plt.subplots(figsize=(8, 3.4))
    rows, best = table.sort_values(["impl", "cuda_graphs"]), best_rates(table)
    labels = []
    for place, row in enumerate(rows.itertuples()):
        name, colour = ATTENTIONS[row.impl]
        labels.append(f"{name}, {'with' if row.cuda_graphs else 'without'} CUDA graphs")
        rate = row.tokens_per_s if row.outcome == "ok" else 0
        bar = axes.barh(place, rate, color=colour, alpha=1 if rate == best[row.impl] else 0.4)
        axes.bar_label(bar, [f"{rate:,.0f}" if rate else "no result"], padding=3, size=9)
    axes.set_yticks(range(len(rows)), labels)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("generated tokens per second, prefill included")
    axes.grid(axis="y", visible=False)
    return figure
