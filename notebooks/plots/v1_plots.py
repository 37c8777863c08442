"""This module draws the first paper's measurements of dense attention, and says in words what each one shows."""

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import Markdown

from experiments.harness.store import Measured
from experiments.report.claims import paper_figures
from experiments.report.findings import by_impl
from experiments.v1 import memory, speedup

from .common import COLOURS, NAMES, PAPER, legend_below, length_axis, save
from .v1_tables import FIGURE_2, OURS, figure_2, gb_column
from .v1_words import change, fewer, shape_of, span

CASES = {"neither": (False, False), "mask": (True, False), "dropout": (False, True), "mask and dropout": (True, True)}


def io(measured: Measured) -> None:
    rows = figure_2(measured)
    figure, panels = plt.subplots(1, 2, figsize=(11, 4.4), sharey=True)
    source = "ours by hardware counters" if gb_column(measured.table) == "measured_gb" else "ours counted, not measured"
    for axes, unit, label in zip(panels, ("gb", "ms"), (f"HBM traffic (GB), {source}", "time (ms)"), strict=True):
        for impl, offset in (("standard", -0.19), ("v1", 0.19)):
            values = rows[impl, unit]
            places = [place + offset for place in range(len(rows))]
            bars = axes.barh(places, values, 0.38, color=COLOURS[impl], label=impl)
            labels = [f"{value:.1f}" for value in values]
            if impl == "v1":
                ratios = rows["standard", unit] / values
                labels = [
                    f"{text}  ({fewer(ratio, 'less', 'more')})" for text, ratio in zip(labels, ratios, strict=True)
                ]
            axes.bar_label(bars, labels, padding=3)
            for bar, name in zip(bars, rows.index, strict=True):
                bar.set(hatch="//" if name.startswith("paper") else None)
        axes.set(xlabel=label, xmargin=0.12)
        axes.grid(axis="y", visible=False)
    panels[0].set_yticks(range(len(rows)), [name.replace(": ", ":\n") for name in rows.index])
    panels[0].invert_yaxis()
    legend_below(figure, panels[0])
    gains, plain = (rows.loc[OURS[dropout], "standard"] / rows.loc[OURS[dropout], "v1"] for dropout in (True, False))
    title = f"With mask and dropout, our v1 moves {fewer(gains.gb, 'fewer', 'more')} bytes"
    title += f" and takes {fewer(gains.ms, 'less', 'more')} time"
    title += f". With a mask alone, it moves {fewer(plain.gb, 'fewer', 'more')}"
    save(figure, "v1-io", title, f"Forward + backward at {FIGURE_2}. {measured.caption}")


def block_size(measured: Measured) -> Markdown:
    forward = measured.table.query("direction == 'forward'")
    sweep, baseline = forward.query("impl == 'v1'"), forward.query("impl == 'standard'").iloc[0]
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8))
    left.plot(sweep.block_k, sweep.counted_gb, color=COLOURS["v1"], label="our v1, counted")
    if sweep.measured_gb.notna().all():
        left.plot(sweep.block_k, sweep.measured_gb, "o", color="black", markersize=4, label="our v1, hardware counters")
    left.axhline(baseline.counted_gb, color=COLOURS["standard"], label="standard, counted")
    right.plot(sweep.block_k, sweep.ms, "o-", color=COLOURS["v1"], label="our v1")
    right.axhline(baseline.ms, color=COLOURS["standard"], label="standard")
    for axes, label in ((left, "HBM traffic (GB)"), (right, "time (ms)")):
        length_axis(axes, sweep.block_k.astype(int).tolist(), "block size (keys)")
        axes.set(ylabel=label, ylim=(0, None))
        axes.legend()
    best, narrowest, widest = sweep.loc[sweep.ms.idxmin()], sweep.iloc[0], sweep.iloc[-1]
    title = f"Wider blocks move fewer bytes, and blocks of {best.block_k:.0f} keys are the fastest"
    save(figure, "v1-block-size", title, f"Forward at {FIGURE_2}, no mask or dropout. {measured.caption}")
    text = (
        f"From {narrowest.block_k:.0f} keys to {best.block_k:.0f}, the count falls from {narrowest.counted_gb:.1f} to "
        f"{best.counted_gb:.1f} GB and the time from {narrowest.ms:.1f} to {best.ms:.1f} ms, for the same matmuls. "
    )
    if len(heavier := sweep.block_k[sweep.counted_gb > baseline.counted_gb]):
        text += f"With up to {heavier.max():.0f} keys, tiling moves more bytes than standard attention does. "
    if widest.ms > best.ms:
        text += (
            f"With {widest.block_k:.0f} keys the time rises again, to {widest.ms:.1f} ms. A tile has to fit on chip, "
            "so a very wide one holds few queries, and the GPU multiplies such thin matrices slowly. "
        )
    return Markdown(text + "In the paper, the time stops improving beyond 256 keys.")


def speed(measured: Measured) -> Markdown:
    ms = by_impl(measured.table, ["mask", "dropout", "seqlen"], "ms")
    gains = ms.standard / ms.v1
    figure, panels = plt.subplots(1, len(CASES), figsize=(11, 3.8), sharey=True)
    for axes, (name, flags) in zip(panels, CASES.items(), strict=True):
        gain, theirs = gains.xs(flags), pd.DataFrame(paper_figures()["v1"]["ms"][name])
        axes.plot(gain, "o-", color=COLOURS["v1"], label="our v1")
        axes.plot(gain.index, theirs.standard / theirs.v1, label="the paper, on an A100", **PAPER)
        axes.axhline(1, color=COLOURS["standard"], label="standard")
        length_axis(axes, gain.index.tolist())
        axes.set_title(name)
    panels[0].set(ylabel="speed-up (x)", ylim=(0, None))
    legend_below(figure, axes)
    title = f"Our v1 runs at {span(gains)} the speed of standard attention"
    save(figure, "v1-speedup", title, f"Forward + backward at {shape_of(speedup)}. {measured.caption}")

    length = ms.dropna().xs((True, True)).index.max()
    plain, masked, both = (ms.loc[(*CASES[name], length)] for name in ("neither", "mask", "mask and dropout"))
    return Markdown(
        f"At {length:,} tokens, a padding mask {change(plain.standard, masked.standard)} standard attention's time, "
        f"and {change(plain.v1, masked.v1)} v1's. Dropout on top of the mask {change(masked.standard, both.standard)} "
        f"standard attention's time, and {change(masked.v1, both.v1)} v1's."
    )


def peak_memory(measured: Measured) -> None:
    mib = by_impl(measured.table, ["seqlen"], "mib")
    figure, axes = plt.subplots(figsize=(8, 4.2))
    for impl, theirs in paper_figures()["v1"]["megabytes"].items():
        axes.plot(mib[impl] / 1024, "o-", color=COLOURS[impl], label=NAMES[impl])
        marks = [size / 1024 for size in theirs]
        axes.plot(mib.index[: len(marks)], marks, label="the paper" if impl == "v1" else None, **PAPER)
        if mib[impl].isna().any():
            last = mib[impl].last_valid_index()
            axes.annotate("  out of memory beyond this", (last, mib[impl][last] / 1024), va="center")
    length_axis(axes, mib.index.tolist())
    axes.set(yscale="log", ylabel="peak memory, inputs included (GiB)")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(loc="upper left")
    longest = mib.dropna().iloc[-1]
    title = f"At {longest.name:,} tokens our v1 needs {fewer(longest.standard / longest.v1, 'less', 'more')} memory"
    save(figure, "v1-memory", title, f"Forward + backward at {shape_of(memory)}. {measured.caption}")
