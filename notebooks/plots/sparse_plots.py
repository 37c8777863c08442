"""This module draws the figures of block-sparse attention, and says in words what the measurements show."""

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import Markdown
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from experiments.harness.store import Measured
from experiments.report.findings import by_impl, wins_from
from experiments.v1 import memory
from experiments.v1.sparse.fixed_keys import KEYS
from flashtrio import BlockMask

from .common import COLOURS, length_axis, save, short
from .v1_words import shape_of, span

LINES = {
    "v1": ("exact v1", COLOURS["v1"], "-"),
    "v1 sparse": ("sparse v1", COLOURS["v1"], "--"),
    "v2 sparse": ("sparse v2", COLOURS["v2"], "--"),
    "linformer": ("Linformer", COLOURS["linformer"], "-"),
}
# The paper's Table 11: ms of forward + backward with mask and dropout, on an A100, at N = 128, 256, ...
TABLE_11 = {
    "v1": [0.43, 0.41, 0.95, 2.55, 9.56, 37.49, 147.75, 586.61, 2339.11, 9341.30],
    "v1 sparse": [0.44, 0.44, 0.45, 0.89, 1.95, 4.12, 7.64, 16.60, 32.73, 64.11],
    "linformer": [1.57, 1.49, 1.55, 1.60, 4.19, 8.04, 15.71, 30.92, 61.47],
}


def patterns(seqlen: int, block_size: int) -> None:
    kinds = BlockMask.butterfly, BlockMask.local, BlockMask.global_blocks
    butterfly, local, first = (kind(seqlen, block_size=block_size) for kind in kinds)
    masks = {"butterfly": butterfly, "local": local, "global_blocks": first, "local | global_blocks": local | first}
    shares = {name: mask.blocks.float().mean().item() for name, mask in masks.items()}
    figure, panels = plt.subplots(1, len(masks), figsize=(10, 3.5), sharey=True)
    for axes, (name, mask) in zip(panels, masks.items(), strict=True):
        axes.imshow(mask.blocks, cmap=ListedColormap(["#eeeeee", COLOURS["v1"]]), vmin=0, vmax=1)
        axes.set(title=f"{name}: {shares[name]:.0%}", xlabel="block of keys")
        axes.locator_params(integer=True, min_n_ticks=1)
        axes.grid(visible=False)
    panels[0].set_ylabel("block of queries")
    title = f"These block masks leave {min(shares.values()):.0%} to {max(shares.values()):.0%} of the tiles to compute"
    save(figure, "v1-sparse-patterns", title, f"{seqlen:,} tokens in blocks of {block_size}")


def by_density(measured: Measured) -> Markdown:
    table = measured.table.query("impl == 'v1'").set_index(["seqlen", "head_dim", "block_size"])
    dense, sparse = table[table.density.isna()], table.dropna(subset="density")
    sparse = sparse.assign(gain=dense.ms.reindex(sparse.index).to_numpy() / sparse.ms)
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.3), sharex=True)
    listed = sparse.dropna(subset="counted_gb")
    left.plot(listed.density, listed.counted_gb, color=COLOURS["v1"], label="sparse v1, counted")
    if listed.measured_gb.notna().all():
        left.plot(listed.density, listed.measured_gb, "o", color="black", markersize=4, label="hardware counters")
    left.axhline(dense.counted_gb.max(), color=COLOURS["standard"], label="dense v1, counted")
    left.set(title=_named(*listed.index[0]), ylabel="HBM traffic (GB)")
    right.plot(listed.density, 1 / listed.density, ":", color="black", label="in proportion, as the paper claims")
    for (shape, rows), marker in zip(sparse.groupby(sparse.index), "os^D", strict=False):
        face = COLOURS["v1"] if marker == "o" else "white"
        right.plot(rows.density, rows.gain, marker=marker, color=COLOURS["v1"], mfc=face, label=_named(*shape))
    right.set(title="by shape", ylabel="speed-up over dense v1 (x)")
    for axes in (left, right):
        axes.set(xscale="log", yscale="log", xlabel="share of blocks listed")
        axes.set_xticks(listed.density, [f"1/{1 / share:.0f}" if share < 1 else "1" for share in listed.density])
        axes.yaxis.set(major_locator=plt.LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
        axes.minorticks_off()
        axes.legend(fontsize=8)
    eighth = sparse.gain[sparse.density == 1 / 8].dropna()
    title = f"With one block in eight, v1 runs at {span(eighth)} its dense speed"
    save(figure, "v1-sparse-density", title, f"Forward + backward. {measured.caption}")
    each = "".join(f"\n- {gain:.2f}x at {_named(*shape)}" for shape, gain in eighth.items())
    return Markdown(f"With one block in eight, time in proportion would mean a speed-up of 8x. We measure:\n{each}")


def _named(seqlen: int, head_dim: int, block_size: int) -> str:
    return f"{short(seqlen)} tokens, head dim {head_dim}, blocks of {block_size}"


def by_length(butterfly: Measured, fixed_keys: Measured | None) -> Markdown:
    """Draw our butterfly, our runs that are set up like the paper's if the results hold them, and the paper's."""
    setups = {"ours: a butterfly, no mask or dropout": butterfly}
    if fixed_keys is not None:
        setups[f"ours: {KEYS} keys a query, mask and dropout"] = fixed_keys
    ours = {name: by_impl(each.table, ["seqlen"], "ms").filter(list(LINES)) for name, each in setups.items()}
    theirs = pd.DataFrame({impl: pd.Series(times) for impl, times in TABLE_11.items()}).rename(lambda at: 128 * 2**at)
    tables = ours | {"the paper's Table 11, on an A100: mask and dropout": theirs}
    figure, panels = plt.subplots(1, len(tables), figsize=(4.8 * len(tables), 4.8), sharey=True)
    panels[0].set_ylabel("time for each 1,024 tokens of length (ms)")
    for axes, (name, times) in zip(panels, tables.items(), strict=True):
        axes.set_title(name)
        _labelled_lines(axes, times.div(times.index / 1024, axis="index"))

    gains = {name: (ms.linformer / ms["v1 sparse"]).dropna() for name, ms in tables.items()}
    wins = [f"{(gains[name] > 1).sum()} of {len(gains[name])} lengths ({name.removeprefix('ours: ')})" for name in ours]
    title = f"Sparse v1 is faster than Linformer at {', and at '.join(wins)}"
    captions = "; ".join(dict.fromkeys(each.caption for each in setups.values()))
    save(figure, "v1-sparse-lengths", title, f"Forward + backward at {shape_of(memory)}. {captions}")

    dense = next(iter(ours.values()))
    crossover = wins_from((dense.v1 / dense.linformer).dropna())
    exact = f"overtakes exact v1 from {crossover:,} tokens on" if crossover else "does not overtake exact v1 for good"
    lines = [f"Without mask or dropout, Linformer {exact}. Against Linformer's speed, the sparse kernels reach:", ""]
    for name, ms in tables.items():
        v2 = f", and v2 {span(ms.linformer / ms['v2 sparse'])}" if "v2 sparse" in ms else ""
        lines.append(f"- v1 {span(gains[name])}{v2} ({name})")
    if fixed_keys is None:
        lines += ["", "These results do not hold a run of ours that is set up like the paper's."]
    return Markdown("\n".join(lines))


def _labelled_lines(axes: Axes, values: pd.DataFrame) -> None:
    """Name each line at its right end, moving a name up where it would cover the one below."""
    floor = 0.0
    for impl, end in values.ffill().iloc[-1].dropna().sort_values().items():
        name, colour, style = LINES[impl]
        axes.plot(values[impl], style, marker=".", color=colour)
        floor = max(end, 1.4 * floor)
        axes.text(1.15 * values.index[-1], floor, name, color=colour, va="center", fontweight="bold")
    length_axis(axes, values.index.tolist())
    axes.set(yscale="log", xlim=(None, 7 * values.index[-1]))
    axes.yaxis.set_major_formatter("{x:g}")
