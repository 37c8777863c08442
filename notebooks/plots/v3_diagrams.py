"""This module draws the pictures that explain the third paper's ideas. None of them shows a measurement."""

from collections.abc import Callable

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Rectangle
from torch import Tensor

from .common import COLOURS, save

MEMORY, THREADS, UNIT, EDGE = "#dfe6ee", "#f6e3b8", "#bfe3d4", "#555555"
SHADES = ListedColormap(["#9ecae9", "#f6c68b", "#a9dcb9", "#e7b6d3"])


def _box(axes: Axes, x: float, y: float, width: float, height: float, colour: str, text: str) -> None:
    """Draw a box whose centre is at (x, y)."""
    axes.add_patch(Rectangle((x - width / 2, y - height / 2), width, height, facecolor=colour, edgecolor=EDGE))
    axes.text(x, y, text, ha="center", va="center")


def _arrow(axes: Axes, start: tuple[float, float], end: tuple[float, float], order: bool = False) -> None:
    """A solid arrow moves data, and a dashed one gives an order."""
    look = {"linestyle": "--", "linewidth": 1} if order else {"linewidth": 2}
    axes.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": "black", **look})


def hopper() -> None:
    figure, axes = plt.subplots(figsize=(11, 3.3))
    path = [("HBM", MEMORY), ("TMA", UNIT), ("shared\nmemory", MEMORY), ("tensor cores\n(WGMMA)", UNIT)]
    path += [("registers", MEMORY), ("exponential\nunits", UNIT)]
    for place, (name, colour) in enumerate(path):
        _box(axes, 3 * place, 0, 2.1, 1, colour, name)
    for place in range(len(path) - 1):
        both_ways = place > 2
        _arrow(axes, (3 * place + 1.05, 0.15 * both_ways), (3 * place + 1.95, 0.15 * both_ways))
        if both_ways:
            _arrow(axes, (3 * place + 1.95, -0.15), (3 * place + 1.05, -0.15))
    _box(axes, 3, 2.2, 4, 0.8, THREADS, "one thread")
    _box(axes, 12, 2.2, 8.1, 0.8, THREADS, "a warpgroup: 4 warps, or 128 threads")
    for x, order in (
        (3, "starts a copy,\nand goes on"),
        (9, "starts a matmul,\nand goes on"),
        (15, "computes\nthe softmax"),
    ):
        _arrow(axes, (x, 1.8), (x, 0.5), order=True)
        axes.text(x - 0.15, 1.15, order, ha="right", va="center")
    axes.set(xlim=(-1.2, 16.2), ylim=(-0.7, 2.7))
    axes.axis("off")
    title = "On Hopper, copies, matmuls and exponentials can all run at the same time"
    save(figure, "v3-hopper", title, "A diagram. Memories are blue, and the units that do the work are green")


def ring() -> None:
    figure, axes = plt.subplots(figsize=(10, 3.4))
    states = ["block 3\nTMA is filling it", "block 1\nthe consumers read it", "block 2\nfull, and waiting"]
    for stage, (state, colour) in enumerate(zip(states, (UNIT, THREADS, MEMORY), strict=True)):
        _box(axes, 4 * stage, 0, 3.6, 1.2, colour, f"stage {stage}: {state}")
    _box(axes, 0, 2, 3.6, 0.7, UNIT, "producer")
    _box(axes, 4, -2, 3.6, 0.7, THREADS, "two consumers")
    _arrow(axes, (0, 1.65), (0, 0.6))
    _arrow(axes, (4, -0.6), (4, -1.65))
    axes.text(2.1, 2, 'waits until a stage is "empty", and has TMA fill it.\nTMA then reports it "full".', va="center")
    axes.text(1.9, -2, 'wait until a stage is "full", use it,\nand report it "empty".', ha="right", va="center")
    axes.text(10.1, 0, "block 4 will\ngo to stage 1", va="center")
    axes.set(xlim=(-2.6, 12), ylim=(-2.5, 2.5))
    axes.axis("off")
    title = "In a circular buffer, the producer loads ahead, and never overwrites a block that is still needed"
    save(figure, "v3-ring", title, "A diagram, with three stages")


def lazy_maximum(block_maxima: Tensor, eager: Tensor, lazy: Tensor, slack: float) -> None:
    """Each tensor holds one query's value after each block. `slack` is how far a score may pass the lazy m."""
    figure, axes = plt.subplots(figsize=(8.5, 3.3))
    axes.plot(block_maxima, "o", color=COLOURS["standard"], label="the block's largest score")
    axes.plot(eager, drawstyle="steps-post", color=COLOURS["fa3"], linewidth=2, label="eager m")
    axes.plot(lazy, drawstyle="steps-post", color=COLOURS["v3"], linewidth=2, linestyle="--", label="lazy m")
    blocks = range(len(lazy))
    axes.fill_between(blocks, lazy, lazy + slack, step="post", alpha=0.12, label="how far a score may pass it")
    axes.set(xlabel="block of keys", ylabel="score")
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    moves = [int(m.diff().ne(0).sum()) for m in (eager, lazy)]
    title = f"The eager maximum moves in {moves[0]} of {len(lazy) - 1} steps, and the lazy one in {moves[1]}"
    save(figure, "v3-lazy-maximum", title, "The query whose maximum moves most often")


def e4m3(rounded: Callable[[Tensor], Tensor]) -> None:
    figure, (line, errors) = plt.subplots(1, 2, figsize=(11, 3.2), width_ratios=(2, 3))
    values = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    line.vlines(values[(values >= 1) & (values <= 16)], 0, 1, color=COLOURS["v3 fp8"])
    line.set(xticks=[1, 2, 4, 8, 16], yticks=[], ylim=(-1, 2), xlabel="value", title="every value from 1 to 16")
    line.grid(visible=False)
    x = torch.logspace(-11, 10.5, 4000, base=2)
    errors.plot(x, 100 * (rounded(x) - x).abs() / x, color=COLOURS["v3 fp8"], linewidth=0.7)
    errors.set(xscale="log", ylim=(0, 30), xlabel="value", ylabel="rounding error (%)", title="the whole range")
    errors.xaxis.set_major_formatter("{x:g}")
    for at, text in ((2**-6, " below 1/64,\n bits are lost"), (448, "above 448, \nvalues are cut ")):
        errors.axvline(at, color="black", linestyle=":")
        errors.text(at, 24, text, ha="left" if at < 1 else "right", va="center")
    title = "e4m3 has eight values in each doubling, so it errs by up to 6% anywhere in its normal range"
    save(figure, "v3-e4m3", title, "Computed in PyTorch")


def _cells(axes: Axes, shades: Tensor, texts: list[list[str]], title: str) -> None:
    """Draw a matrix as it lies in memory, with a row's bytes side by side."""
    axes.pcolormesh(shades, cmap=SHADES, vmin=0, vmax=SHADES.N - 1, edgecolors="white", linewidth=1.5)
    for row, line in enumerate(texts):
        for col, text in enumerate(line):
            axes.text(col + 0.5, row + 0.5, text, ha="center", va="center", fontsize=9, in_layout=False)
    axes.set(title=title, xticks=[], yticks=[], frame_on=False)
    axes.invert_yaxis()


def majors() -> None:
    figure, panels = plt.subplots(1, 3, figsize=(11.5, 3))
    rows, cols = torch.meshgrid(torch.arange(4), torch.arange(4), indexing="ij")
    by_key = [[f"key {row}\nch {col}" for col in range(4)] for row in range(4)]
    by_channel = [list(column) for column in zip(*by_key, strict=True)]
    _cells(panels[0], rows, by_key, "$K$: $QK^T$ sums over channels. k-major")
    _cells(panels[1], cols, by_key, "$V$: $PV$ sums over keys. mn-major")
    _cells(panels[2], rows, by_channel, "$V$ transposed: k-major")
    for axes in panels:
        axes.set_xlabel(r"neighbours in memory $\rightarrow$")
    title = "FP8 needs the terms of each sum side by side in memory. K lies that way, and V does not"
    save(figure, "v3-fp8-layout", title, "A diagram. Numbers of one colour go into the same sum, and ch is a channel")


def transpose() -> None:
    """Follow the four threads that handle the first two channels, here called a and b."""
    figure, panels = plt.subplot_mosaic("ABC;ADD", figsize=(11.5, 4.3), width_ratios=(1.5, 4, 4), height_ratios=(2, 1))
    held = [[2 * thread + key for key in (0, 1, 8, 9)] for thread in range(4)]
    threads = torch.arange(4)[:, None].expand(4, 8)
    source = [[f"{key}a", f"{key}b"] for key in range(16)]
    _cells(panels["A"], (torch.arange(16) % 8 // 2)[:, None].expand(16, 2), source, "1. $V$ in shared memory")
    loaded = [[f"{key}{channel}" for key in keys for channel in "ab"] for keys in held]
    _cells(panels["B"], threads, loaded, "2. registers after LDSM, which moves pairs")
    permuted = [[f"{key}{channel}" for channel in "ab" for key in keys] for keys in held]
    _cells(panels["C"], threads, permuted, "3. after each thread permutes its own bytes")
    stored = [[f"{key}{channel}" for keys in held for key in keys] for channel in "ab"]
    _cells(
        panels["D"],
        (torch.arange(16) // 4).expand(2, 16),
        stored,
        "4. shared memory after STSM: a row for each channel",
    )
    panels["B"].set_yticks([thread + 0.5 for thread in range(4)], [f"thread {thread}" for thread in range(4)])
    for name in "BC":
        panels[name].axvline(4, color="black")
    title = "LDSM, a byte permute and STSM transpose V, and leave its keys in the order in which the threads hold P"
    caption = (
        "A diagram of two channels. 9b is key 9, channel b. Each colour is one thread, and a register has four bytes"
    )
    save(figure, "v3-fp8-transpose", title, caption)


def rotation(query: Tensor, rotated: Tensor, rounded: Callable[[Tensor], Tensor]) -> None:
    figure, panels = plt.subplots(2, 2, figsize=(11, 4), sharex=True, sharey="row")
    worst = []
    for (values, errors), name, row in zip(panels.T, ("as it is", "rotated"), (query, rotated), strict=True):
        values.vlines(range(len(row)), 0, row, color=COLOURS["v3"], linewidth=2)
        errors.vlines(range(len(row)), 0, rounded(row) - row, color=COLOURS["fa3"], linewidth=2)
        values.set_title(f"{name}: length {row.norm():.1f}")
        errors.set_xlabel("channel")
        worst.append((rounded(row) - row).abs().max())
    panels[0, 0].set_ylabel("value")
    panels[1, 0].set_ylabel("error in e4m3")
    title = f"A rotation spreads an outlier out. The largest rounding error goes from {worst[0]:.2f} to {worst[1]:.2f}"
    save(figure, "v3-fp8-rotation", title, "One query, computed in PyTorch")
