"""This module draws the playground's figure. Axes and legends take most of the time, so they are painted only once."""

import functools
import io
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PathCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from matplotlib.transforms import IdentityTransform
from numpy.typing import NDArray
from PIL import Image

from experiments.report.scoreboard import short
from experiments.v2.tile_model import CARDS, KB, MASKS, V2_CACHED, Setting, Walk, costs, walk

from .common import COLOURS

LENGTHS = [2**power for power in range(8, 17)]
# These limits count the tiles along one side of the map.
MOST_CELLS = 128
MOST_RULED = 32
MOST_NUMBERED = 8
CUT = "#4a4a68"
SKIPPED = "#f1f1f1"
ALARM = "#c1121f"
INK = "#262626"
PARTS = {"Q": "#8ecae6", "K, V": "#3a6ea5", "output": "#222222", "running O, m, l": "#b56576", "S, P": "#cdb4db"}
INTENSITIES = (3, 6e4)  # This is the range of the roofline's x axis.
LINES = {name: {"color": COLOURS[name]} for name in ("standard", "v1", "v2")}
LINES[V2_CACHED] = {"color": COLOURS["v2"], "linestyle": "--", "markerfacecolor": "white"}


def size(count: float) -> str:
    """Format a number of bytes, in powers of 1024."""
    unit = max(1, int(np.log2(count / 0.976)) // 10)  # 1000 KB and more are written in MB
    return f"{count / KB**unit:.3g} {' KMGT'[unit]}B"


def _pooled(tiles: NDArray) -> NDArray:
    """Reduce a map with too many tiles to fewer cells, each of which is set if any of its tiles is."""
    rows, cols = (min(side, MOST_CELLS) for side in tiles.shape)
    return tiles.reshape(rows, -1, tiles.shape[1]).any(1).reshape(rows, cols, -1).any(2)


def visiting_order(visited: NDArray, version: str) -> NDArray:
    """Return the step at which its program visits each tile, or 0. v1 has one program, and v2 one for each row."""
    return visited * (visited.T.cumsum().reshape(visited.T.shape).T if version == "v1" else visited.cumsum(1))


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _subtitle(axes: Axes, text: str, colour: str = INK) -> None:
    axes.text(0.5, 1.04, text, color=colour, ha="center", transform=axes.transAxes)


def _key(axes: Axes, left: float, colours: list[str], labels: list[str]) -> None:
    """Draw a legend from the bottom up, as bars are stacked."""
    for place, (colour, label) in enumerate(zip(colours, labels, strict=True)):
        height = 0.06 + 0.11 * place
        beside = {"transform": axes.transAxes, "clip_on": False}
        axes.plot(left, height, "s", color=colour, markersize=10, markeredgecolor="#999999", **beside)
        axes.text(left + 0.06, height, label, va="center", fontsize=10, **beside)


@functools.cache
def _numeral(number: int) -> Path:
    """Return a number's centred outline, in pixels. A hundred text objects would take longer than all the rest."""
    outline = TextPath((0, 0), str(number), size=13)
    return Path(outline.vertices - (4.1 * len(str(number)), 4.7), outline.codes)


def _tiles(axes: Axes, setting: Setting, tiles: Walk, version: str) -> None:
    visited = _pooled(tiles.visited)
    cut = _pooled(tiles.cut)
    order = visiting_order(visited, version)
    rows, cols = visited.shape
    strength = (0.4 + 0.6 * order / order.max())[..., None]
    picture = 1 - strength * (1 - np.array(to_rgb(COLOURS[version])))
    picture[cut] = to_rgb(CUT)
    picture[~visited] = to_rgb(SKIPPED)
    axes.imshow(picture, extent=(0, 1, 1, 0), interpolation="nearest", aspect="auto")
    if max(rows, cols) <= MOST_RULED:
        for rule, count in ((axes.hlines, rows), (axes.vlines, cols)):
            rule(np.arange(1, count) / count, 0, 1, color="white", linewidth=0.8)
    if max(rows, cols) <= MOST_NUMBERED:
        centres = (np.argwhere(visited) + 0.5) / (rows, cols)
        paths = [_numeral(step) for step in order[visited]]
        placed = {"offsets": centres[:, ::-1], "offset_transform": axes.transData, "transform": IdentityTransform()}
        axes.add_collection(PathCollection(paths, facecolors=np.where(cut[visited], "white", INK), lw=0, **placed))

    steps = np.count_nonzero(tiles.visited)
    cuts = np.count_nonzero(tiles.cut)
    if version == "v1":
        _subtitle(axes, f"1 program of {_counted(steps, 'step')}")
        counts = [f"{tiles.visited.size - steps:,} skipped", f"{cuts:,} cut by the mask", f"{steps - cuts:,} whole"]
        _key(axes, 1.08, [SKIPPED, CUT, COLOURS[version]], counts)
        pattern = f"\npattern in blocks of {setting.pattern_block}" if MASKS[setting.mask].pattern else ""
        axes.text(1.055, 0.62, f"{short(setting.seqlen)} x {short(setting.seqlen)} scores{pattern}", fontsize=10)
    else:
        longest = tiles.visited.sum(1, dtype=np.uint16).max()
        _subtitle(axes, f"{_counted(len(tiles.visited), 'program')} of up to {_counted(longest, 'step')}")


def _on_chip(axes: Axes, setting: Setting) -> None:
    parts = setting.on_chip
    sram = setting.sram_kb * KB
    colour = INK if setting.fits else ALARM
    need = sum(parts.values())
    colours = [PARTS[part] for part in parts]
    top = 1.12 * max(need, sram)
    heights = np.array(list(parts.values())) / top
    axes.bar(0.13, heights, 0.22, heights.cumsum() - heights, color=colours, linewidth=0)
    _key(axes, 0.32, colours, [f"{part}: {size(count)}" for part, count in parts.items()])
    axes.plot([0.02, 0.02, 0.24, 0.24], [0, sram / top, sram / top, 0], color=colour, linewidth=2)
    axes.text(0, sram / top, f"SRAM\n{size(sram)}", color=colour, ha="right", va="center")
    verdict = "fits" if setting.fits else "does not fit"
    _subtitle(axes, "{} x {}: {} {}".format(*setting.tile, size(need), verdict), colour)


def _by_part(axes: Axes, setting: Setting) -> None:
    found = costs(setting).values()
    right = 1.4 * max(cost.moved for cost in found)
    for place, cost in enumerate(found):
        widths = np.array(list(cost.parts.values())) / right
        colours = [PARTS[part] for part in cost.parts]
        axes.barh(place, widths, 0.6, widths.cumsum() - widths, color=colours, linewidth=0)
        axes.text(widths.sum(), place, f" {size(cost.moved)}", va="center")


def _by_length(axes: Axes, setting: Setting) -> None:
    lengths = sorted({*LENGTHS, setting.seqlen})
    sweep = [costs(replace(setting, seqlen=length)) for length in lengths]
    now = [lengths.index(setting.seqlen)]
    for name, look in LINES.items():
        axes.plot(lengths, [found[name].moved for found in sweep], marker="o", markevery=now, **look)


def _roofline(axes: Axes, setting: Setting) -> None:
    left, right = INTENSITIES
    for name, card in CARDS.items():
        colour = INK if name == setting.card else "#aaaaaa"
        corners = [left, card.ridge, right]
        axes.plot(corners, [card.roof(x) for x in corners], color=colour, linewidth=1.2)
        axes.text(0.9 * right, 0.78 * card.tflops, name, color=colour, ha="right", va="top")
    # Markers shrink as they are laid down, so that none hides another.
    for (name, cost), width in zip(costs(setting).items(), (15, 12, 9, 6), strict=True):
        axes.plot(cost.intensity, CARDS[setting.card].roof(cost.intensity), marker="o", markersize=width, **LINES[name])


def _warn(axes: Axes) -> None:
    axes.add_patch(Rectangle((0, 0), 1, 1, color=ALARM, alpha=0.07, transform=axes.transAxes))
    axes.text(0.98, 0.03, "if the tiles fitted", color=ALARM, ha="right", transform=axes.transAxes)


def _ticks(axis: Axis, labels: dict[float, str]) -> None:
    axis.set_ticks(list(labels), list(labels.values()))


@functools.cache
def _blank() -> tuple[FigureCanvasAgg, Any]:
    """Return the figure with everything that no setting changes, and a copy of its pixels."""
    figure = Figure((11.5, 6.3), dpi=100, layout="none")
    v1, v2 = (figure.add_axes((left, 0.575, 0.19, 0.347)) for left in (0.05, 0.45))
    chip = figure.add_axes((0.735, 0.575, 0.26, 0.347), frame_on=False, xticks=[], yticks=[])
    by_part = figure.add_axes((0.085, 0.13, 0.24, 0.32), xticks=[], ylim=(len(LINES) - 0.5, -0.5))
    by_length, roofline = (figure.add_axes((x, 0.13, 0.25, 0.32), xscale="log", yscale="log") for x in (0.405, 0.74))

    v1.set(xlabel="keys: outer loop →", ylabel="← queries: inner loop")
    v2.set(xlabel="keys: inner loop →", ylabel="queries: in parallel")
    for axes, title in ((v1, "v1: down each column in turn"), (v2, "v2: along all rows at once")):
        axes.set(xticks=[], yticks=[], ylim=(1, 0))
        axes.set_title(title, pad=22, weight="bold")
    chip.set_title("On chip, for one tile", pad=22, weight="bold")
    by_part.set_title("HBM traffic, by part", weight="bold")
    _ticks(by_part.yaxis, dict(enumerate(LINES)))
    by_length.set_title("HBM traffic, by length", weight="bold")
    _ticks(by_length.xaxis, {length: short(length) for length in LENGTHS[::2]})
    _ticks(by_length.yaxis, {2**power: size(2**power) for power in range(20, 41, 5)})
    by_length.set(xlim=(200, 84000), ylim=(2**15, 2**41), xlabel="sequence length (tokens)")
    roofline.set_title("Roofline", weight="bold")
    _ticks(roofline.xaxis, {10**power: f"{10**power:,}" for power in range(1, 5)})
    _ticks(roofline.yaxis, {10**power: f"{10**power:,}" for power in range(1, 4)})
    roofline.set(
        xlim=INTENSITIES, ylim=(5, 1800), xlabel="FLOPs for each byte of HBM traffic", ylabel="TFLOP/s at best"
    )
    for axes in figure.axes:
        axes.minorticks_off()
        axes.autoscale(False)
    by_part.grid(False)

    legend = functools.partial(figure.legend, loc="lower center", frameon=False, columnspacing=1)
    parts = [Patch(color=colour, label=part) for part, colour in PARTS.items()]
    lines = [Line2D([], [], marker="o", label=name, **look) for name, look in LINES.items()]
    legend(handles=parts, ncols=3, bbox_to_anchor=(0.195, 0.03))
    legend(handles=lines, ncols=4, bbox_to_anchor=(0.69, -0.01))
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return canvas, canvas.copy_from_bbox(figure.bbox)


def _added(panels: list[Axes]) -> list[Artist]:
    """Return what a setting has put on the blank figure, from back to front."""
    return [
        each for axes in panels for each in (*axes.images, *axes.patches, *axes.collections, *axes.lines, *axes.texts)
    ]


def png(setting: Setting) -> bytes:
    canvas, pixels = _blank()
    v1, v2, chip, by_part, by_length, roofline = panels = canvas.figure.axes
    canvas.restore_region(pixels)
    try:
        tiles = walk(setting)
        _tiles(v1, setting, tiles, "v1")
        _tiles(v2, setting, tiles, "v2")
        _on_chip(chip, setting)
        for draw, axes in ((_by_part, by_part), (_by_length, by_length), (_roofline, roofline)):
            draw(axes, setting)
            if not setting.fits:
                _warn(axes)
        for artist in _added(panels):
            canvas.figure.draw_artist(artist)
    finally:  # An interrupted drawing must leave nothing behind for the next one.
        for artist in _added(panels):
            artist.remove()
        for axes in panels:
            axes.containers.clear()
    file = io.BytesIO()
    Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB").save(file, "png", compress_level=3)
    return file.getvalue()
