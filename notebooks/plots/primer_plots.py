"""This module draws the primer's pictures of attention and of a GPU."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from experiments.v2.tile_model import Card

from .common import COLOURS

ON_CHIP = "#cdeee2"
OFF_CHIP = "#fbe3b3"
NEUTRAL = "#eeeeee"


def box(axes: Axes, x: float, y: float, width: float, height: float, text: str, colour: str, size: float = 9) -> None:
    axes.add_patch(Rectangle((x, y), width, height, facecolor=colour, edgecolor="#555555", linewidth=0.8))
    axes.text(x + width / 2, y + height / 2, text, ha="center", va="center", fontsize=size)


def three_steps(matrices: dict[str, Tensor]) -> Figure:
    """Draw the matrices side by side, to scale."""
    widths = [matrix.shape[1] for matrix in matrices.values()]
    figure, panels = plt.subplots(1, len(matrices), figsize=(10, 3.7), width_ratios=widths)
    for axes, (name, matrix) in zip(panels, matrices.items(), strict=True):
        square = name[0] in "SP"
        axes.imshow(matrix, cmap="Oranges" if square else "Greens", interpolation="nearest")
        axes.set(title=name, xticks=[], yticks=[], xlabel="{} x {}".format(*matrix.shape))
    return figure


def growth(gigabytes: pd.DataFrame, capacity: float) -> Figure:
    figure, axes = plt.subplots(figsize=(9, 4))
    for (name, line), colour in zip(gigabytes.items(), (COLOURS["v2"], COLOURS["v1"]), strict=True):
        axes.loglog(line, "o-", color=colour)
        axes.annotate(name, (line.index[-1], line.iloc[-1]), (8, 0), textcoords="offset points", va="center")
    axes.axhline(capacity, color="black", linestyle=":")
    axes.text(gigabytes.index[0], 1.5 * capacity, f"all the memory of an {capacity} GB card")
    axes.set_xscale("log", base=2)
    axes.set_xticks(gigabytes.index, [f"{length:,}" for length in gigabytes.index])
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="sequence length N (tokens)", ylabel="GB in one layer", xlim=(None, 3.2 * gigabytes.index[-1]))
    return figure


def chip() -> Figure:
    """Draw the memories of an H100, and the inside of one SM."""
    figure, axes = plt.subplots(figsize=(10, 4.6))
    box(axes, 0, 0, 20, 1.2, "HBM: 80 GB at 3.35 TB/s. Every PyTorch tensor lives here.", OFF_CHIP, 11)
    axes.annotate("", (10, 1.2), (10, 2.2), arrowprops={"arrowstyle": "<->", "color": "black", "linewidth": 1.5})
    axes.text(10.3, 1.7, "the slow link", va="center")
    box(axes, 0, 2.2, 20, 7.3, "", "white")
    axes.text(0.3, 9.1, "The chip", va="center", weight="bold")
    box(axes, 0.3, 2.5, 19.4, 0.8, "L2 cache: 50 MB, shared by all SMs and managed by the hardware", NEUTRAL, 10)
    box(axes, 0.3, 3.6, 12, 5.1, "", NEUTRAL)
    axes.text(0.6, 8.25, "One streaming multiprocessor (SM)", va="center", weight="bold")
    box(axes, 0.6, 3.9, 11.4, 1, "shared memory: up to 228 KB, at about 31 TB/s over all SMs", ON_CHIP, 10)
    for x in 0.6 + 2.9 * np.arange(4):
        box(axes, x, 5.1, 2.7, 0.9, "registers, 64 KB", ON_CHIP)
        box(axes, x, 6.0, 2.7, 0.9, "32 float32 units", "white")
        box(axes, x, 6.9, 2.7, 0.9, "tensor core", "#cfe0f5")
    for at in range(131):
        box(axes, 12.8 + 0.575 * (at % 12), 7.5 - 0.385 * (at // 12), 0.5, 0.31, "", ON_CHIP)
    axes.text(12.8, 8.25, "131 more SMs", va="center", weight="bold")
    axes.set(xlim=(-0.1, 20.1), ylim=(-0.1, 9.6))
    axes.axis("off")
    return figure


def hierarchy() -> Figure:
    """Draw a grid of thread blocks, the warps of one block, and the threads of one warp."""
    figure, axes = plt.subplots(figsize=(10, 3.2))
    levels = (
        (8, "thread block", "A launch is a grid of thread blocks.\nThey share only HBM."),
        (4, "warp", "A thread block runs on one SM.\nIts warps share its shared memory."),
        (32, "", "A warp is 32 threads in step.\nEach has registers of its own."),
    )
    for level, (count, name, meaning) in enumerate(levels):
        y, width = 4 - 2 * level, 16 / count
        for at in range(count):
            box(axes, at * width, y, width, 1, f"{name} {at}".strip(), NEUTRAL if at else ON_CHIP, 8 if name else 7)
        axes.text(16.3, y + 0.5, meaning, va="center", fontsize=10)
        if name:
            axes.fill([0, width, 16, 0], [y, y, y - 1, y - 1], color=ON_CHIP, alpha=0.5, linewidth=0)
    axes.set(xlim=(-0.1, 21.5), ylim=(-0.1, 5.1))
    axes.axis("off")
    return figure


def roofline(card: Card, intensities: dict[str, float]) -> Figure:
    figure, axes = plt.subplots(figsize=(9, 4.2))
    ends = min(0.5, min(intensities.values()) / 2), 4 * max(card.ridge, *intensities.values())
    corners = [ends[0], card.ridge, ends[1]]
    axes.loglog(corners, [card.roof(x) for x in corners], color="black")
    axes.axvspan(*corners[:2], color=OFF_CHIP, alpha=0.5, linewidth=0, label="memory-bound")
    axes.axvspan(*corners[1:], color=ON_CHIP, alpha=0.5, linewidth=0, label="compute-bound")
    for name, intensity in intensities.items():
        point = intensity, card.roof(intensity)
        axes.plot(*point, "o", color=COLOURS["v3"], markersize=8)
        axes.annotate(name, point, (4, -8), textcoords="offset points", va="top")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(
        xlabel="arithmetic intensity (FLOPs for each byte of HBM traffic)", ylabel="best possible TFLOP/s", xlim=ends
    )
    axes.legend(loc="upper left")
    return figure
