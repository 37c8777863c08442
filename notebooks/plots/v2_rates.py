"""This module draws the rates of whole kernels on the second paper's grid, and says what they can be compared with."""

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import Markdown

from experiments.harness.store import Measured
from experiments.report.findings import by_impl
from experiments.v1 import standard_steps
from experiments.v2 import findings
from experiments.v2.peak import data_sheet_tflops
from experiments.v3 import grid

from .common import COLOURS, PAPER, legend_below, length_axis, save
from .v2_tables import NAMES, NOISE, PASSES, paper_rates, rates, typical, with_share

STEPS = {"scores": ("Q K^T", "#8fb8de"), "softmax": ("the softmax", "#d55e00"), "values": ("P V", "#0059b3")}


def by_length(measured: Measured, direction: str) -> None:
    ours = rates(measured, direction).dropna(axis=1, how="all")
    # The paper's H100 bars are for both passes together.
    paper = paper_rates(ours.index) if direction == "both" else ours[[]]
    figure, panels = plt.subplots(1, 4, figsize=(11.5, 4.2), sharey=True)
    for axes, ((head_dim, causal), cells) in zip(panels, ours.groupby(["head_dim", "causal"]), strict=True):
        lengths = cells.index.get_level_values("seqlen").tolist()
        for impl in cells:
            style = "o--" if impl == "flex" else "o-"
            axes.plot(lengths, cells[impl], style, markersize=3.5, color=COLOURS[impl], label=NAMES[impl])
        for impl, values in paper.loc[cells.index].items():
            axes.plot(lengths, values, **PAPER | {"markeredgecolor": COLOURS[impl], "markeredgewidth": 1.3})
        length_axis(axes, lengths)
        axes.set_title(f"head dim {head_dim}, {'causal' if causal else 'no mask'}")
    if not paper.empty:
        axes.plot([], [], label="the paper's H100 bars, in the same colours", **PAPER)
    panels[0].set(ylabel="TFLOP/s", ylim=(0, None))
    legend_below(figure, axes)
    title = f"Our v2's {PASSES[direction]} reaches {ours.v2.max():.0f} TFLOP/s"
    if "fa2" in ours:
        title += f", and typically runs at {typical(ours.v2 / ours.fa2):.2f}x the official FA2's speed"
    save(figure, f"v2-{direction}", title, f"The paper's shapes, in bfloat16. {measured.caption}")


def _dip(rate: pd.Series) -> int | None:
    """Return the length at which a rate lies furthest below both a shorter and a longer one, if beyond the noise."""
    rate = rate.dropna()
    depth = pd.concat([rate.cummax(), rate[::-1].cummax()], axis=1).min(axis=1) / rate
    return int(depth.idxmax()) if depth.max() > 1 + NOISE else None


def over_standard(measured: Measured, steps: Measured | None) -> Markdown:
    """Give the speed-ups over standard attention, and say how much of them is a dip in that baseline."""
    both, forward = rates(measured, "both"), rates(measured, "forward")
    gains, theirs = both.eval("v2 / standard").dropna(), paper_rates(both.index).eval("fa2 / standard")
    _, causal, seqlen, *_ = gains.idxmax()
    points = [
        f"**Quote the median.** Forward + backward, our v2 runs at a median of {gains.median():.1f}x standard "
        f"attention's speed, where the paper's H100 bars give {theirs.median():.1f}x. Our best is {gains.max():.1f}x, "
        f"at {seqlen:,} tokens with {'a causal' if causal else 'no'} mask, and their best is {theirs.max():.1f}x."
    ]
    rate = forward.standard.xs((standard_steps.HEAD_DIM, False)).droplevel(["batch", "heads"]).dropna()
    if dip := _dip(rate):
        after = int(rate.loc[dip:].idxmax())
        points.append(
            f"**The baseline dips.** At head dim {standard_steps.HEAD_DIM} with no mask, standard attention's forward "
            f"falls to {rate[dip]:.0f} TFLOP/s at {dip:,} tokens, and recovers to {rate[after]:.0f} at {after:,}. Its "
            f"bytes for each score hardly change, so a speed-up taken at {dip:,} tokens flatters us."
        )
    else:
        points.append("**The baseline has no dip** in these results: its forward's rate is smooth in the length.")
    points.append(_by_step(steps) if steps else "These results do not hold the times of its three steps.")
    return Markdown("\n".join(f"- {point}" for point in points))


def _by_step(measured: Measured) -> str:
    """Draw what each step of standard attention costs for each score, and name the one that causes a dip."""
    ms = measured.table.pivot(index="seqlen", columns="step", values="ms")
    scores = grid.TOKENS * (grid.HIDDEN // standard_steps.HEAD_DIM) * ms.index.to_series()
    cost = ms.div(scores / 1e9, axis=0)
    figure, axes = plt.subplots(figsize=(8.5, 3.8))
    for step, (label, colour) in STEPS.items():
        axes.plot(cost[step], "o-", color=colour, label=label)
    length_axis(axes, cost.index.tolist())
    axes.set(ylabel="ms for a billion scores", ylim=(0, None))
    legend_below(figure, axes)
    total = cost.sum(axis=1)
    if dip := _dip(1 / total):
        after = int(total.loc[dip:].idxmin())
        extra = cost.loc[dip] - cost.loc[after]
        step = extra.idxmax()
        speed = measured.table[measured.table.step == step].set_index("seqlen").eval("counted_gb / ms")
        title = f"Standard attention's dip at {dip:,} tokens comes mainly from {STEPS[step][0]}"
        text = (
            f"**The main cause is {STEPS[step][0]}.** Timed alone, it moves {speed[dip]:.2f} TB/s at {dip:,} tokens "
            f"and {speed[after]:.2f} TB/s at {after:,}, so it costs {extra[step]:.2f} ms more for a billion "
            f"scores. The other two steps together change by {extra.drop(step).sum():z.2f} ms. PyTorch chooses among "
            "several kernels by a tensor's shape, and probably takes a slower one here."
        )
    else:
        title = "Timed one by one, standard attention's steps add up to no dip"
        text = f"{title} ({measured.card})."
    caption = f"Forward at head dim {standard_steps.HEAD_DIM}, no mask. {measured.caption}"
    save(figure, "v2-standard-steps", title, caption)
    return text


def ceilings(measured: Measured, peak: Measured, warps: Measured) -> Markdown:
    """Draw the best forward rates under three ceilings. What was measured on another card is left out."""
    card, best = measured.card, rates(measured, "forward").max()
    sheet, nothing = data_sheet_tflops(card), float("nan")
    gemm = peak.table.query("impl == 'gemm'").tflops.median() if peak.card == card else nothing
    mma = findings.mma_peak(warps.table) if warps.card == card else nothing
    same_run = by_impl(warps.table, ["head_dim"], "tflops").reindex(columns=["split Q", "fa2"]).max()
    bars = {
        "the data sheet's peak": (sheet, "#555555"),
        "one large matmul": (gemm, COLOURS["standard"]),
        "nothing but mma.sync": (mma, COLOURS["standard"]),
        "our v2, in Triton": (best.v2, COLOURS["v2"]),
        "our split Q, on mma.sync": (same_run["split Q"] if warps.card == card else nothing, COLOURS["v2"]),
        "official FA2, on mma.sync": (best.fa2, COLOURS["fa2"]),
        "our v1": (best.v1, COLOURS["v1"]),
    }
    table = pd.DataFrame.from_dict(bars, orient="index", columns=["tflops", "colour"]).dropna()
    figure, axes = plt.subplots(figsize=(9.5, 3.8))
    drawn = axes.barh(table.index, table.tflops, color=table.colour)
    axes.bar_label(drawn, [with_share(rate, card) for rate in table.tflops], padding=3)
    axes.set(xlabel="TFLOP/s (and share of the peak)", xmargin=0.17)
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    title = f"Our v2's best forward reaches {best.v2:.0f} TFLOP/s"
    title += f", which is {best.v2 / sheet:.0%} of the peak" if pd.notna(sheet) else ""
    title += f" and {best.v2 / gemm:.0%} of a large matmul's rate" if pd.notna(gemm) else ""
    save(figure, "v2-peak", title, measured.caption)

    if "A100" in card:
        return Markdown("These results are from an A100, so the table below judges the paper's shares directly.")
    text = f"These results are from an {card}, so **a verdict on 73% and 63% needs an A100**."
    if pd.notna(best.fa2 / sheet):
        text += f" On this card the paper's own kernel gets {best.fa2 / sheet:.0%} of the peak."
    if (same_run / mma).notna().all():
        text += (
            f" Against the rate of `mma.sync` alone, timed side by side, it gets {same_run.fa2 / mma:.0%}, and our "
            f"kernel from section 6 gets {same_run['split Q'] / mma:.0%}."
        )
    if "H100" in card:
        both = rates(measured, "both").max()
        text += f" The figure that does compare is the paper's 335 TFLOP/s on an H100. Our v2 reaches {both.v2:.0f}"
        text += f", and the official FA2 {both.fa2:.0f}." if pd.notna(both.fa2) else "."
    return Markdown(text + " On an A100, `make reproduce` gives the verdict with no edit.")
