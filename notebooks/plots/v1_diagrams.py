"""This module draws the pictures that explain the first paper's ideas. None of them shows a measurement."""

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from torch import Tensor

from .common import COLOURS, save

ON_CHIP, DONE, IN_HBM, LARGE, EDGE = COLOURS["v1"], "#f6e3b8", "#dfe6ee", "#9db4cf", "#555555"


def _box(axes: Axes, x: float, y: float, width: float, colour: str, text: str, height: float = 1, **style) -> None:
    """Draw a box whose centre is at (x, y)."""
    corner = x - width / 2, y - height / 2
    axes.add_patch(Rectangle(corner, width, height, facecolor=colour, edgecolor=EDGE, **style))
    axes.text(x, y, text, ha="center", va="center")


def _arrow(axes: Axes, start: tuple[float, float], end: tuple[float, float], width: float = 1.2) -> None:
    axes.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": "black", "linewidth": width})


def _key(figure: Figure, colours: dict[str, str]) -> None:
    swatches = [Patch(facecolor=colour, edgecolor=EDGE, label=name) for name, colour in colours.items()]
    figure.legend(handles=swatches, loc="outside lower center", ncols=len(swatches), frameon=False)


def trips() -> None:
    figure, (standard, fused) = plt.subplots(1, 2, figsize=(11, 3.3), width_ratios=(13, 4.2))
    chains = {
        standard: (["$QK^T$", "mask", "softmax", "dropout", "$PV$"], ["$Q, K$", "$S$", "$S$", "$P$", "$P$", "$O$"]),
        fused: (["all five steps"], ["$Q, K, V$", "$O$"]),
    }
    for axes, (kernels, tensors) in chains.items():
        for place, name in enumerate(tensors):
            large = 0 < place < len(tensors) - 1
            _box(axes, 2.2 * place, 0, 1.7 if large else 1.2, LARGE if large else IN_HBM, name, 1.7 if large else 0.5)
        for place, name in enumerate(kernels):
            x = 2.2 * place + 1.1
            _box(axes, x, 2.3, 1.7 if axes is standard else 2.6, ON_CHIP, name, 0.7)
            reads, writes = place > 0, place < len(kernels) - 1
            _arrow(axes, (x - 0.9, 0.85 if reads else 0.25), (x - 0.3, 1.95), 3 if reads else 1)
            _arrow(axes, (x + 0.3, 1.95), (x + 0.9, 0.85 if writes else 0.25), 3 if writes else 1)
        axes.axis("off")
    _box(standard, 10.4, -0.65, 1.2, IN_HBM, "$V$", 0.5)
    _arrow(standard, (10.0, -0.4), (9.9, 1.95), 1)
    standard.set(xlim=(-0.8, 12.2), ylim=(-1, 2.8), title="standard attention: five kernels")
    fused.set(xlim=(-1, 3.2), ylim=(-1, 2.8), title="FlashAttention: one kernel")
    _key(figure, {"a kernel, on chip": ON_CHIP, "N x N, in HBM": LARGE, "N x d, in HBM": IN_HBM})
    save(figure, "v1-trips", "Standard attention moves an N x N matrix eight times", "The forward pass, as a diagram")


def online_softmax(scores: Tensor, block_k: int) -> None:
    blocks = scores.split(block_k)
    maxima = torch.stack([block.max() for block in blocks]).cummax(0).values
    edges = [*range(0, len(scores), block_k), len(scores)]
    stale = torch.stack([(block - m).exp().sum() for block, m in zip(blocks, maxima, strict=True)])
    corrected = stale * (maxima - maxima[-1]).exp()
    stale, corrected = (100 * sums / sums.sum() for sums in (stale, corrected))

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6))
    left.plot(scores, ".", color=COLOURS["standard"], markersize=3, label="scores")
    left.stairs(maxima, edges, baseline=None, color=ON_CHIP, linewidth=2, label="running maximum m")
    left.set(xlabel="key", ylabel="score")
    places = torch.arange(len(blocks))
    right.bar(places - 0.2, corrected, 0.4, color=ON_CHIP, label="with the correction (exact)")
    right.bar(places + 0.2, stale, 0.4, color=COLOURS["standard"], label="without it")
    right.set(xlabel=f"block of {block_k} keys", ylabel="share of the weight (%)", ylim=(0, 125))
    right.set_yticks(range(0, 101, 25))
    right.locator_params(axis="x", integer=True, min_n_ticks=1)
    right.grid(axis="x", visible=False)
    left.legend(loc="lower right")
    right.legend(loc="upper left", ncols=2)
    title = f"The first block should get {corrected[0]:.3g}% of the weight. Uncorrected, it gets {stale[0]:.3g}%"
    save(figure, "v1-online-softmax", title, f"One query and {len(scores)} keys")


def tiling() -> None:
    figure, axes = plt.subplots(figsize=(8.5, 5.2))
    rows, cols, i, j = 6, 4, 3, 1
    for row in range(rows):
        colour = ON_CHIP if row == i else IN_HBM
        _box(axes, -2, row, 1.1, colour, f"$Q_{row}$")
        _box(axes, 8.6, row, 2.2, colour, rf"$O_{row}, m_{row}, \ell_{row}$")
        for col in range(cols):
            now, past = (col, row) == (j, i), (col, row) < (j, i)
            colour = ON_CHIP if now else DONE if past else "white"
            _box(axes, 2 * col, row, 2, colour, "$S$, then $P$" * now, linestyle=":")
    for col in range(cols):
        _box(axes, 2 * col, -1.5, 2, ON_CHIP if col == j else IN_HBM, f"$K_{col}, V_{col}$")
    _arrow(axes, (-1, -2.4), (7, -2.4))
    _arrow(axes, (-3, -0.5), (-3, 5.5))
    axes.text(3, -2.6, "outer loop: each block of keys is loaded once", ha="center")
    axes.text(-3.5, 2.5, "inner loop: one pass over all queries", rotation=90, va="center")
    axes.text(8.6, -0.8, "read and rewritten\nin every pass", ha="center")
    axes.set(xlim=(-3.7, 10), ylim=(5.7, -3.1))
    axes.axis("off")
    _key(figure, {"on chip now": ON_CHIP, "in HBM": IN_HBM, "used and forgotten": DONE, "not yet computed": "white"})
    save(figure, "v1-tiling", "The N x N matrix never reaches HBM", "The paper's Algorithm 1, as a diagram")


def backward() -> None:
    nodes = {
        "Q, K": (0, 2, IN_HBM),
        "S": (2, 2, ON_CHIP),
        "P": (4, 2, ON_CHIP),
        r"m, \ell": (4, 3.2, IN_HBM),
        "dV": (6, 2, DONE),
        "dO": (8, 2, IN_HBM),
        "dQ, dK": (2, 0.8, DONE),
        "dS": (4, 0.8, ON_CHIP),
        "dP": (6, 0.8, ON_CHIP),
        "V": (8, 0.8, IN_HBM),
        "D": (4, -0.4, IN_HBM),
        "O, dO": (6, -0.4, IN_HBM),
    }
    edges = [("Q, K", "S"), ("S", "P"), (r"m, \ell", "P"), ("P", "dV"), ("dO", "dV"), ("dO", "dP"), ("V", "dP")]
    edges += [("P", "dS"), ("dP", "dS"), ("O, dO", "D"), ("D", "dS"), ("dS", "dQ, dK"), ("Q, K", "dQ, dK")]
    figure, axes = plt.subplots(figsize=(8.5, 3.9))
    for name, (x, y, colour) in nodes.items():
        _box(axes, x, y, 1.1, colour, f"${name}$", 0.6)
    for start, end in edges:
        (x0, y0, _), (x1, y1, _) = nodes[start], nodes[end]
        dx, dy = 0.55 * ((x1 > x0) - (x1 < x0)), 0.3 * ((y1 > y0) - (y1 < y0))
        _arrow(axes, (x0 + dx, y0 + dy), (x1 - dx, y1 - dy))
    axes.set(xlim=(-0.8, 8.8), ylim=(-0.9, 3.7))
    axes.axis("off")
    _key(figure, {"read from HBM": IN_HBM, "N x N, a tile at a time on chip": ON_CHIP, "summed over tiles": DONE})
    save(figure, "v1-backward", "The backward recomputes P, so it needs no N x N matrix from HBM", "As a diagram")
