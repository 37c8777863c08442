"""This module draws the masks of the notebook on masks, and shows how the library reads a function."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import torch
from IPython.display import Markdown, display
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch, Rectangle
from torch import Tensor

from experiments.harness.store import Measured
from experiments.masks import gallery
from experiments.masks.findings import LABELS, leads, rates, standings
from experiments.masks.speed import DENSE, DROP_IN, FLEX, FLEX_FA4, OURS
from flashtrio.mods.record import Recorder
from flashtrio.mods.translate import program_of
from flashtrio.params import MaskMod
from flashtrio.v3.forward.config import SQUARE_128
from flashtrio.v3.mods import header

from . import ROOT
from .common import COLOURS, Excerpt, extent, refusals, save, shown

TILE = SQUARE_128.block_k
ZOOM = 4  # The close-up is this many tiles wide.
EMPTY, PARTIAL, FULL = range(3)
STATES = {"empty": "#eeeeee", "partial": "#e69f00", "full": COLOURS["v3"]}
BARS = {OURS: COLOURS["v3"], DROP_IN: "#6fa3d8", FLEX: COLOURS["flex"], FLEX_FA4: COLOURS["fa4"], DENSE: "#2b2b2b"}


def _tape(mask_mod: MaskMod) -> str:
    return Recorder(torch.device("cpu"), torch.float32).tapes_of(mask_mod=mask_mod)["mask_mod"]


def program(mask_mod: MaskMod) -> Markdown:
    """Show the nodes that the function's result depends on."""
    found = program_of(_tape(mask_mod), "mask_mod")
    rows = []
    for at in found.needed_for(found.result):
        op, kind, operands, detail = found.nodes[at]
        reads = f"the call's integer {detail}" if op == "integer" else ", ".join(f"x{each}" for each in operands)
        rows.append((f"x{at}", f"`{op}`", reads or detail, kind))
    return shown(pd.DataFrame(rows, columns=["node", "operation", "reads", "type"], dtype=object))


def cuda(mask_mod: MaskMod) -> Markdown:
    """Show the CUDA function that v3 generates."""
    text = header(None, _tape(mask_mod), None).replace("[[maybe_unused]] ", "")
    first, *body = text[text.index("INLINE bool mask_mod") :].partition("\n}\n")[0].splitlines()
    return Excerpt("mods.cuh, generated", "\n  ".join([first, *body]) + "\n}", "c++")


def source(function: Callable[..., Any]) -> Markdown:
    path = Path(inspect.getfile(function)).resolve().relative_to(ROOT).as_posix()
    return Excerpt(path, inspect.getsource(function).rstrip(), "python")


def _pairs(mask_mod: MaskMod, queries: Tensor, keys: Tensor) -> Tensor:
    first = torch.tensor(0)
    return mask_mod(first, first, queries[:, None], keys).expand(len(queries), len(keys))


def tile_states(mask_mod: MaskMod, seqlen: int) -> tuple[Tensor, int]:
    """Return EMPTY, PARTIAL or FULL for each tile of the first head, and the number of visible pairs."""
    places = torch.arange(seqlen)
    states, visible = [], 0
    for queries in places.split(TILE):
        tiles = _pairs(mask_mod, queries, places).split(TILE, 1)
        counts = [int(tile.count_nonzero()) for tile in tiles]
        states.append([(count > 0) + (count == tile.numel()) for count, tile in zip(counts, tiles, strict=True)])
        visible += sum(counts)
    return torch.tensor(states), visible


def _draw_mask(whole: Axes, close: Axes, mask_mod: MaskMod, seqlen: int) -> str:
    """Draw all tiles, and the pairs of a few around a partial one. Return a sentence about them."""
    states, visible = tile_states(mask_mod, seqlen)
    end = TILE * len(states)
    whole.imshow(states, cmap=ListedColormap(list(STATES.values())), vmin=EMPTY, vmax=FULL, extent=(0, end, end, 0))
    whole.set(title=f"tiles of {TILE} x {TILE}", xlabel="key", ylabel="query")
    handles = [Patch(color=colour, label=f"{name} tile") for name, colour in STATES.items()]
    whole.figure.legend(handles=handles, loc="outside lower left", ncols=3, frameon=False)

    partial = (states == PARTIAL).nonzero().tolist() or [[0, 0]]
    size = min(ZOOM * TILE, seqlen)
    top, left = (max(min(TILE * (at - ZOOM // 2), seqlen - size), 0) for at in partial[len(partial) // 2])
    whole.add_patch(Rectangle((left, top), size, size, fill=False, edgecolor="black"))
    pairs = _pairs(mask_mod, torch.arange(top, top + size), torch.arange(left, left + size))
    corners = left, left + size, top + size, top
    close.imshow(pairs.float(), cmap="Greys", vmin=0, vmax=1.3, extent=corners)
    close.set(title="inside the square: visible pairs are dark", xlabel="key")
    close.set(xticks=range(left, left + size + 1, TILE), yticks=range(top, top + size + 1, TILE))
    close.grid(color=STATES["partial"])
    whole.grid(visible=False)
    empty, cut, full = ((states == state).sum().item() for state in (EMPTY, PARTIAL, FULL))
    share = visible / seqlen**2
    return f"{share:.1%} of the pairs are visible. {full:,} tiles are full, {cut:,} partial and {empty:,} empty"


def picture(mask_mod: MaskMod, seqlen: int) -> None:
    figure, (whole, close) = plt.subplots(1, 2, figsize=(8.5, 4.6))
    save(figure, "masks-yours", _draw_mask(whole, close, mask_mod, seqlen), f"{seqlen:,} tokens")


def exhibit(measured: Measured, pattern: str) -> None:
    """Show one pattern of the gallery: its source, its tiles, and the rate of each contender."""
    rows = measured.table[measured.table.pattern == pattern]
    seqlen = int(rows.seqlen.iloc[0])
    display(source(gallery.relative_positions if pattern == gallery.TABLE else gallery.MASKS[pattern]))
    figure, (whole, close, bars) = plt.subplots(1, 3, figsize=(12.5, 4.5))
    tiles = _draw_mask(whole, close, gallery.MASKS[pattern](seqlen, "cpu"), seqlen)
    rate = rates(rows).loc[pattern, list(rows.impl)]
    drawn = bars.barh([LABELS[name] for name in rate.index], rate.fillna(0), color=[BARS[name] for name in rate.index])
    bars.bar_label(drawn, ["no result" if pd.isna(value) else f"{value:.0f}" for value in rate], padding=3)
    bars.set(xlabel="useful TFLOP/s, forward + backward", xlim=(0, 1.15 * measured.table.tflops.max()))
    bars.invert_yaxis()
    bars.grid(axis="y", visible=False)
    title = f"{pattern[0].upper()}{pattern[1:]}: {tiles}"
    if leads(rows).notna().any():
        title += f". We run at {extent(leads(rows), 2)} the faster rival's speed"
    save(figure, f"masks-{pattern.lower().replace(' ', '-')}", title, f"{seqlen:,} tokens. {measured.caption}")


def summary(measured: Measured) -> list[Markdown]:
    table = measured.table
    words = f"Over the gallery, `attention` runs at {extent(leads(table), 2)} the speed of the faster rival."
    return [
        Markdown(f"{words} {measured.caption}."),
        shown(standings(table)),
        *refusals(table.replace({"impl": LABELS})),
    ]
