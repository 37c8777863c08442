"""This module draws the figures of block-sparse attention."""

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, ScalarFormatter

from experiments.report.findings import by_impl
from experiments.v1.sparse.findings import times_by_density
from flashtrio import BlockMask

from .common import COLOURS, NAMES, PAPER, length_axis


def patterns(masks: dict[str, BlockMask]) -> Figure:
    figure, panels = plt.subplots(1, len(masks), figsize=(12, 3.9), sharey=True)
    for axes, (name, mask) in zip(panels, masks.items(), strict=True):
        axes.imshow(mask.blocks, cmap=ListedColormap(["#eeeeee", COLOURS["v1"]]))
        axes.set(title=f"{name}\n{mask.blocks.float().mean():.1%} of the blocks", xlabel="block of keys")
        axes.grid(visible=False)
    panels[0].set_ylabel("block of queries")
    return figure


def by_density(table: pd.DataFrame) -> Figure:
    dense, sparse = times_by_density(table)
    shapes = dense.query("head_dim == 64").index
    figure, (left, *panels) = plt.subplots(1, 1 + len(shapes), figsize=(14, 4.4), sharex=True)
    traffic = table.dropna(subset="counted_gb")
    listed = traffic[traffic.density.notna()]
    whole = traffic[traffic.density.isna()].iloc[0]
    left.plot(listed.density, listed.counted_gb, color=COLOURS["v1"], label="our v1, counted")
    left.plot(listed.density, listed.measured_gb, "o", color="black", markersize=4, label="hardware counters")
    left.axhline(whole.counted_gb, color=COLOURS["v1"], linestyle=":", label="dense, counted")
    left.set(title=f"N {whole.seqlen // 1024}k, blocks of {whole.block_size}", ylabel="HBM traffic (GB)")
    left.legend()
    for axes, (seqlen, _, block_size) in zip(panels, shapes, strict=True):
        shape = table.query(f"seqlen == {seqlen}").iloc[0]
        for impl in ("v1", "v2", "flex"):
            axes.plot(sparse.loc[(seqlen, 64, block_size), impl], "o-", color=COLOURS[impl], label=NAMES[impl])
        for impl in ("v1", "v2", "v3"):
            ms = dense.loc[(seqlen, 64, block_size), impl]
            axes.axhline(ms, color=COLOURS[impl], linestyle=":", label=f"{NAMES[impl]}, dense")
        title = f"N {seqlen // 1024}k, B {shape.batch}, H {shape.heads}, blocks of {block_size}"
        axes.set(title=title, ylabel="time (ms)")
    for axes in (left, *panels):
        axes.set_xscale("log", base=2)
        axes.set_xticks(listed.density, [f"1/{1 / share:.0f}" if share < 1 else "1" for share in listed.density])
        axes.set(yscale="log", xlabel="share of blocks listed")
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=ScalarFormatter())
        axes.minorticks_off()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    return figure


def by_length(table: pd.DataFrame, paper: dict) -> Figure:
    figure, panels = plt.subplots(1, 2, figsize=(12, 5.2))
    labels = {"ms": "time (ms)", "mib": "peak memory, inputs included (MiB)"}
    for axes, (column, label) in zip(panels, labels.items(), strict=True):
        values = by_impl(table, ["seqlen"], column)
        for impl in ("standard", "v1", "v1 sparse", "v2 sparse", "flex sparse", "linformer", "linear"):
            name, _, sparse = impl.partition(" ")
            text = NAMES[name] + ", butterfly" * bool(sparse)
            axes.plot(values[impl], ".--" if sparse else ".-", color=COLOURS[name], label=text)
            marks = paper[column].get(impl, [])
            axes.plot(values.index[: len(marks)], marks, **PAPER | {"markeredgecolor": COLOURS[name]})
        length_axis(axes, values.index.tolist())
        axes.set(yscale="log", ylabel=label)
    handles = [*axes.get_legend_handles_labels()[0], Line2D([], [], label="the paper, on an A100", **PAPER)]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    return figure
