"""This module draws the pictures that explain the second paper's ideas. None of them shows a measurement."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from .common import COLOURS, save

ON_CHIP, DONE, IN_HBM, SHARED, EDGE = "#5cc3a6", "#d5efe7", "#dfe6ee", "#f2b134", "#555555"
OWNERS = ("#8fb8de", "#9fd8c3", "#e3b5d0", "#e6df9a")
Point = tuple[float, float]


def _box(axes: Axes, centre: Point, size: Point, colour: str, text: str = "") -> None:
    corner = centre[0] - size[0] / 2, centre[1] - size[1] / 2
    axes.add_patch(Rectangle(corner, *size, facecolor=colour, edgecolor=EDGE))
    axes.text(*centre, text, ha="center", va="center")


def _arrow(axes: Axes, start: Point, end: Point) -> None:
    axes.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": "black", "linewidth": 1.2})


def _key(figure: Figure, colours: dict[str, str]) -> None:
    swatches = [Patch(facecolor=colour, edgecolor=EDGE, label=name) for name, colour in colours.items()]
    figure.legend(handles=swatches, loc="outside lower center", ncols=len(swatches), frameon=False)


def loops() -> None:
    figure, panels = plt.subplots(1, 2, figsize=(11, 4))
    for axes, swapped in zip(panels, (False, True), strict=True):
        for i in range(4):
            rows, cols = (ON_CHIP, SHARED) if swapped else (SHARED, ON_CHIP)
            _box(axes, (-1.1, i), (0.7, 1), rows if i == 1 or not swapped else IN_HBM, f"$Q_{i}$")
            _box(axes, (4.4, i), (1.3, 1), rows if i == 1 or not swapped else IN_HBM, rf"$O_{i}, m_{i}, \ell_{i}$")
            _box(axes, (i, -1.2), (1, 0.8), cols if i == 1 or swapped else IN_HBM, f"$K_{i}, V_{i}$")
            for j in range(4):
                outer, inner = (i, j) if swapped else (j, i)
                _box(axes, (j, i), (1, 1), DONE if outer == 1 else "white", str(4 * outer + inner + 1))
        axes.set(xlim=(-1.7, 5.3), ylim=(3.6, -1.7))
        axes.set_title("v2: queries in the outer loop" if swapped else "v1: keys in the outer loop")
        axes.axis("off")
    _key(figure, {"one run of the inner loop": DONE, "stays on chip": ON_CHIP, "passes by": SHARED, "waits": IN_HBM})
    title = "With the loops swapped, a block of O stays on chip until it is finished"
    save(figure, "v2-loops", title, "The tiles of scores are numbered in the order in which they are computed")


def steps(costs: dict[str, float], head_dim: int, block_k: int) -> None:
    """Lay four steps of the inner loop end to end, with each part as wide as it costs."""
    colours = dict(zip(costs, (ON_CHIP, OWNERS[0], IN_HBM, SHARED), strict=True))
    *always, division = costs
    schedules = {"divide at every step": [*costs] * 4, "divide once": always * 4 + [division]}
    figure, axes = plt.subplots(figsize=(10, 2.6))
    for name, parts in schedules.items():
        widths = np.array([costs[part] for part in parts]) / sum(costs.values())
        axes.barh(name, widths, 0.6, widths.cumsum() - widths, color=[colours[part] for part in parts], edgecolor=EDGE)
    axes.set(xlabel="time, in steps that include the division", xticks=range(5))
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    _key(figure, colours)
    shares = {part: cost / sum(costs.values()) for part, cost in costs.items()}
    title = f"By this count, matmuls take {shares[always[0]]:.0%} of a step and the division {shares[division]:.0%}"
    save(figure, "v2-steps", title, f"Head dim {head_dim}, blocks of {block_k} keys, and no overlap between the parts")


def causal(seqlen: int, block_q: int, block_k: int) -> None:
    rows, cols = (np.append(np.arange(0, seqlen, block), seqlen) for block in (block_q, block_k))
    skipped, cut = cols[:-1] >= rows[1:, None], cols[1:] - 1 > rows[:-1, None]
    kinds = {"computed, no mask needed": ON_CHIP, "computed and masked": SHARED, "skipped": "white"}
    figure, axes = plt.subplots(figsize=(7, 4.4))
    colours = ListedColormap(list(kinds.values()))
    axes.grid(visible=False)
    axes.pcolormesh(cols, rows, cut.astype(int) + skipped, cmap=colours, vmin=0, vmax=2, edgecolor=EDGE, linewidth=0.4)
    axes.plot([0, seqlen], [0, seqlen], color="black")
    axes.set(xlabel="key", ylabel="query", xlim=(0, seqlen), ylim=(seqlen, 0), aspect="equal")
    _key(figure, kinds)
    title = f"A causal mask lets us skip {skipped.sum()} of these {skipped.size} tiles"
    save(figure, "v2-causal-tiles", title, f"{seqlen:,} tokens, in tiles of {block_q} queries x {block_k} keys")


def occupancy(all_heads: int, blocks: int, sms: int) -> None:
    """Show how long each SM works, where a head takes one unit of time and has `blocks` blocks of queries."""
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.5), sharex=True, sharey=True)
    shares = {}
    for axes, impl, each, unit in zip(panels, ("v1", "v2"), (1, blocks), ("head", "block of queries"), strict=True):
        rounds, extra = divmod(all_heads * each, sms)
        busy = (rounds + (np.arange(sms) < extra)) / each
        shares[impl] = busy.mean() / busy.max()
        axes.stairs(np.full(sms, busy.max()), orientation="horizontal", fill=True, color=IN_HBM)
        axes.stairs(busy, orientation="horizontal", fill=True, color=COLOURS[impl])
        axes.set(title=f"a program for each {unit}: {all_heads * each:,} in all")
        axes.set(xlabel="time (one SM computes one head in 1)", ylim=(sms, 0))
    panels[0].set_ylabel("SM")
    _key(figure, {"working, v1's grid": COLOURS["v1"], "working, v2's grid": COLOURS["v2"], "idle": IN_HBM})
    title = f"The SMs work {shares['v1']:.0%} of the time on v1's grid, and {shares['v2']:.0%} on v2's"
    save(figure, "v2-occupancy", title, f"A model, with batch x heads = {all_heads:,} and {sms} SMs")


def _slices(axes: Axes, x: float, name: str, width: float, by_rows: bool, owner: str) -> None:
    """Draw a matrix whose left edge is at x, cut into a slice for each of four owners."""
    for at, colour in enumerate(OWNERS):
        centre = (x + width / 2, at) if by_rows else (x + width * (at + 0.5) / 4, 1.5)
        _box(axes, centre, (width, 1) if by_rows else (width / 4, 4), colour, owner.format(at))
    axes.text(x + width / 2, -0.7, name, ha="center")


def _pool(axes: Axes, x: float, name: str, text: str) -> None:
    _box(axes, (x + 0.9, 1.5), (1.8, 4), SHARED, text)
    axes.text(x + 0.9, -0.7, name, ha="center")


def _row_of_arrows(axes: Axes, start: float, end: float) -> None:
    for at in range(4):
        _arrow(axes, (start, at), (end, at))


def ownership() -> None:
    figure, (forward, backward) = plt.subplots(1, 2, figsize=(10, 4))
    _slices(forward, 0, "$S$: queries down, keys across", 4, True, "program {}")
    _slices(forward, 5, "$O$", 1.8, True, "$O_{}$")
    _row_of_arrows(forward, 4, 5)
    _slices(backward, 0, "$dS$: queries down, keys across", 4, False, "prog.\n{}")
    _pool(backward, 5, "$dQ$", "every\nprogram\nadds to\nevery row")
    _row_of_arrows(backward, 4, 5)
    for at, colour in enumerate(OWNERS):
        _box(backward, (at + 0.5, 4.7), (1, 1.1), colour, f"$dK_{at}$\n$dV_{at}$")
        _arrow(backward, (at + 0.5, 3.5), (at + 0.5, 4.15))
    for axes, title in ((forward, "forward: a block of rows each"), (backward, "backward: a block of columns each")):
        axes.set(xlim=(-0.3, 7.1), ylim=(5.4, -1.3), title=title)
        axes.axis("off")
    title = "Every result has one owner except dQ, so only dQ needs atomic adds"
    save(figure, "v2-ownership", title, "One head and four programs, each in its own colour")


def warps() -> None:
    figure, panels = plt.subplots(2, 2, figsize=(11, 5.8))
    (forward_k, forward_q), (backward_k, backward_q) = panels
    for axes, tile, result in ((forward_k, "P", "O"), (backward_k, "dS", "dQ")):
        _slices(axes, 0, f"a tile of ${tile}$", 3, False, "{}")
        _slices(axes, 3.6, "four partial sums", 2, True, "{}: all rows")
        _pool(axes, 6.4, "shared memory", "write,\nwait,\nread, add")
        _box(axes, (9.5, 1.5), (1.2, 4), IN_HBM, f"${result}$")
        _arrow(axes, (3, 1.5), (3.6, 1.5))
        _row_of_arrows(axes, 5.6, 6.4)
        _arrow(axes, (8.2, 1.5), (8.9, 1.5))
    _slices(forward_q, 0, "a tile of $P$", 3, True, "{}")
    _row_of_arrows(forward_q, 3, 8)
    forward_q.text(5.5, 1.5, "nothing to exchange", ha="center", va="center")
    _slices(backward_q, 0, "a tile of $dS$", 3, False, "{}")
    _arrow(backward_q, (3, 1.5), (4.6, 1.5))
    _pool(backward_q, 4.6, "shared memory", "write $dS$,\nwait,\nread rows")
    _row_of_arrows(backward_q, 6.4, 8)
    for axes, result in ((forward_q, "O"), (backward_q, "dQ")):
        _slices(axes, 8, f"${result}$", 2, True, "{}")
    titles = "forward, split K", "forward, split Q", "backward, split K", "backward, with dQ split by queries"
    for axes, title in zip(panels.flat, titles, strict=True):
        axes.set(xlim=(-0.3, 10.4), ylim=(3.9, -1.4))
        axes.set_title(title, fontweight="bold")
        axes.axis("off")
    _key(figure, {f"warp {at}": colour for at, colour in enumerate(OWNERS)} | {"exchanged": SHARED})
    title = "Warps that split the keys must add up their results, and warps that split the queries need not"
    save(figure, "v2-warp-split", title, "One step of one program. A tile has queries down and keys across")
