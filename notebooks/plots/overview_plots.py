"""This module draws the README's figure: standard attention and the three versions, against length."""

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes

from experiments.harness.benchmark import BOTH
from experiments.harness.store import Measured
from experiments.report.findings import grid_rates, short

from .common import COLOURS, NAMES, legend_below, length_axis, save

VERSIONS = ["standard", "v1", "v2", "v3"]
HEAD_DIMS = (64, 128)
QUOTED_AT = 1024  # This is the length of the first paper's key table.


def by_length(measured: Measured) -> None:
    rates = grid_rates(measured.table, BOTH).xs(False, level="causal")[VERSIONS].dropna(axis="columns", how="all")
    figure, panels = plt.subplots(1, len(HEAD_DIMS), figsize=(10, 4.4), sharey=True)
    for axes, head_dim in zip(panels, HEAD_DIMS, strict=True):
        _panel(axes, rates.loc[head_dim].reset_index(), measured.record["sms"])
        axes.set_title(f"head dim {head_dim}")
    panels[0].set(ylabel="forward + backward (TFLOP/s)", ylim=(0, None))
    legend_below(figure, panels[0])

    quoted = rates.loc[HEAD_DIMS[0], QUOTED_AT].iloc[0]
    gains = [f"{name} runs {gain:.1f}x" for name, gain in (quoted.drop("standard") / quoted.standard).items()]
    title = f"At {short(QUOTED_AT)} tokens and head dim {HEAD_DIMS[0]}, {', '.join(gains[:-1])} and {gains[-1]}"
    caption = "bfloat16, no mask. The batch shrinks as the length grows. A missing point ran out of memory."
    save(figure, "overview", f"{title} as fast as standard attention", f"{caption}\n{measured.caption}")


def _panel(axes: Axes, cells: pd.DataFrame, sms: int) -> None:
    for name in (name for name in VERSIONS if name in cells):
        axes.plot(cells.seqlen, cells[name], "o-", color=COLOURS[name], label=NAMES[name], markersize=4)
    idle = cells[cells.batch * cells.heads < sms]
    label = "the batch has too few heads for v1 to fill the GPU"
    axes.plot(idle.seqlen, idle.v1, "o", color=COLOURS["v1"], markerfacecolor="white", markersize=6, label=label)
    length_axis(axes, cells.seqlen.tolist())
