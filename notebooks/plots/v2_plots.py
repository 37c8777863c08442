"""This module draws the measurements of the second paper's ideas, one idea at a time."""

import matplotlib.pyplot as plt
from IPython.display import Markdown

from experiments.harness.store import Measured
from experiments.report.findings import by_impl
from experiments.report.scoreboard import short
from experiments.v2 import findings, parallelism, warp_split

from .common import COLOURS, PAPER, legend_below, length_axis, reason, save
from .v1_words import span
from .v2_tables import NAMES, NOISE, paper_rates, rates

WAVEFRONT_BYTES = 128
GRIDS = {
    "by block": ("a program for each block of queries", COLOURS["v2"]),
    "by head": ("a program for each head", COLOURS["v1"]),
    "by head, wide": ("the same, with 8 warps and a larger tile", "#a85f00"),
}
PARTS = {
    "operands_gb": ("read for the matmuls", "#8fb8de"),
    "exchanged_gb": ("exchanged between warps", COLOURS["v1"]),
    "copied_gb": ("copied in", "#cccccc"),
}


def causal_gain(measured: Measured) -> None:
    forward = rates(measured, "forward").v2.droplevel(["batch", "heads"])
    # A causal rate counts half the FLOPs.
    gains = (2 * forward.xs(True, level="causal") / forward.xs(False, level="causal")).unstack("head_dim")
    figure, axes = plt.subplots(figsize=(8.5, 3.7))
    axes.axhspan(1.7, 1.8, color="#dddddd", label="the paper, on an A100")
    axes.axhline(2, color="black", linestyle=":", label="half the work")
    for head_dim, style in zip(gains, ("o-", "s--"), strict=True):
        axes.plot(gains[head_dim], style, color=COLOURS["v2"], label=f"our v2, head dim {head_dim}")
    length_axis(axes, gains.index.tolist())
    axes.set(ylabel="speed-up from a causal mask (x)", ylim=(min(1, gains.min().min()), None))
    legend_below(figure, axes)
    first, last = gains.iloc[0], gains.iloc[-1]
    title = f"Skipping tiles gains {first.mean():.1f}x at {first.name} tokens, and {last.mean():.1f}x at {last.name:,}"
    save(figure, "v2-causal", title, f"Forward. {measured.caption}")


def by_length(measured: Measured) -> None:
    sms, ours = measured.record["sms"], rates(measured, "both").query("not causal")
    table = ours.join(paper_rates(ours.index), rsuffix="_paper").reset_index().eval("programs = batch * heads")
    figure, panels = plt.subplots(1, 2, figsize=(11, 4.5), sharey=True)
    for axes, (head_dim, cells) in zip(panels, table.groupby("head_dim"), strict=True):
        for impl, theirs in (("v2", "fa2_paper"), ("v1", "v1_paper")):
            axes.plot(cells.seqlen, cells[impl], "o-", color=COLOURS[impl], label=NAMES[impl])
            marks = PAPER | {"markeredgecolor": COLOURS[impl], "markeredgewidth": 1.3}
            axes.plot(cells.seqlen, cells[theirs], label=f"the paper's {impl} (H100)", **marks)
        predicted = cells.v1.max() * (cells.programs / sms).clip(upper=1)
        axes.plot(cells.seqlen, predicted, ":", color="black", label="v1's best x the share of SMs in use")
        length_axis(axes, cells.seqlen.tolist(), "sequence length in tokens (and batch x heads)")
        axes.set_xticklabels([f"{short(cell.seqlen)}\n({cell.programs})" for cell in cells.itertuples()])
        axes.set_title(f"head dim {head_dim}")
    panels[0].set(ylabel="TFLOP/s", ylim=(0, None))
    legend_below(figure, axes)
    kept = (ours / ours.groupby("head_dim").transform("max")).xs(table.seqlen.max(), level="seqlen").mean()
    title = f"At {table.seqlen.max():,} tokens our v1 keeps {kept.v1:.0%} of its best rate, and our v2 {kept.v2:.0%}"
    save(figure, "v2-parallelism", title, f"Forward + backward with no mask, on {sms} SMs. {measured.caption}")


def by_heads(measured: Measured) -> None:
    """Draw the measured rates, under the ceiling that the share of busy SMs sets."""
    table, sms = findings.by_heads(measured.table), measured.record["sms"]
    tflops = by_impl(table, ["all_heads"], "tflops")
    figure, axes = plt.subplots(figsize=(11, 4.4))
    heads = range(tflops.index.min(), tflops.index.max() + 1)
    for impl, (label, colour) in GRIDS.items():
        axes.plot(tflops[impl], "o", color=colour, label=label)
    for impl in ("by block", "by head"):
        each = table[table.impl == impl].eval("programs / all_heads").iloc[0]
        ceiling = [tflops["by block"].max() * parallelism.busy_share(count * each, sms) for count in heads]
        axes.plot(heads, ceiling, color=GRIDS[impl][1], linewidth=1, alpha=0.6)
    axes.plot([], [], color="grey", linewidth=1, label="best rate x busy share")
    axes.axvline(sms, color="black", linestyle=":")
    axes.text(sms, 0, f" {sms} SMs", va="bottom")
    length_axis(axes, [count for count in tflops.index if count.bit_count() == 1], "batch x heads")
    axes.set(ylabel="TFLOP/s", ylim=(0, None))
    legend_below(figure, axes)
    gains = tflops["by block"] / tflops[["by head", "by head, wide"]].max(axis=1)
    title = (
        f"Splitting the sequence gives {gains.iloc[0]:.1f}x the speed with {gains.index[0]} heads in all, "
        f"and {gains.iloc[-1]:.1f}x with {gains.index[-1]}"
    )
    shape = f"{parallelism.SEQLEN:,} tokens and head dim {parallelism.HEAD_DIM}"
    save(figure, "v2-sequence", title, f"One forward kernel on two grids, at {shape}. {measured.caption}")


def warps(measured: Measured) -> Markdown:
    """Draw the rates beside the traffic in shared memory, for each head dim."""
    table = measured.table[measured.table.impl != warp_split.PEAK]
    tflops = by_impl(table, ["head_dim"], "tflops")
    gains = (tflops["split Q"] / tflops["split K"]).dropna()
    if gains.empty:
        return Markdown(f"These results do not hold this kernel's times: {reason(table.outcome.iloc[0])}.")
    figure, panels = plt.subplots(len(tflops), 2, figsize=(11, 5.4), sharey=True, sharex="col")
    for (speed, traffic), (head_dim, rows) in zip(panels, table.groupby("head_dim"), strict=True):
        names = rows.impl.replace(NAMES)
        colours = [COLOURS["v2" if "Q" in impl else "v1" if "K" in impl else impl] for impl in rows.impl]
        speed.bar_label(speed.barh(names, rows.tflops, color=colours), fmt="%.0f", padding=3)
        starts = rows[list(PARTS)].cumsum(axis=1) - rows[list(PARTS)]
        for part, (label, colour) in PARTS.items():
            traffic.barh(names, rows[part], left=starts[part], color=colour, label=label)
        cycles = rows.reindex(columns=["load_wavefronts", "store_wavefronts"]).sum(axis=1, skipna=False)
        if cycles.notna().any():
            label = "hardware counters, which leave out the copies"
            traffic.plot(cycles * WAVEFRONT_BYTES / 1e9, names, label=label, **PAPER | {"marker": "o"})
        speed.set(ylabel=f"head dim {head_dim}", xmargin=0.1)
        for axes in (speed, traffic):
            axes.grid(axis="y", visible=False)
    speed.invert_yaxis()
    speed.set_xlabel("TFLOP/s")
    traffic.set_xlabel("shared-memory traffic of one call, counted (GB)")
    legend_below(figure, traffic)
    title = f"Warps that split Q run at {span(gains)} the speed of warps that split K"
    save(figure, "v2-warps", title, f"Forward at {warp_split.SEQLEN:,} tokens. {measured.caption}")
    alike, once = (tflops[impl] / tflops["split K"] for impl in ("split Q, K's tile", "split K, merged once"))
    text = f"On the very same tile, split Q runs at {span(alike)} the speed of split K. "
    moved = by_impl(table.assign(gb=table[list(PARTS)].sum(axis=1)), ["head_dim"], "gb")
    if ((moved["split Q, K's tile"] > moved["split K"]) & (alike > 1 + NOISE)).any():
        text += "It wins even where it moves more bytes, so split K probably also pays for its barriers and sums. "
    text += f"Merging only once removes nearly all of the exchange, and gives split K {span(once)} its former speed."
    return Markdown(text)
