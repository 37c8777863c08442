"""These functions say what the third notebook's measurements show, so that each sentence follows the stored results."""

import pandas as pd
from IPython.display import Markdown

from experiments.harness.store import Measured
from experiments.report.claims import load_claims, paper_figures
from experiments.report.findings import along, fp8_rates, grid_rates, table_3
from experiments.v3.ablation import EAGER
from experiments.v3.fp8_error import CENTRE

from .common import NAMES, short, shown
from .fp8_plots import BLOCKS, BOTH, NEITHER, ROTATION, gains_by_shape
from .v1_words import change, span
from .v3_plots import switch_gains
from .v3_tables import share, times

NOISE = 1.03  # Two runs of one kernel differ by up to this ratio.


def _points(points: list[str], table: pd.DataFrame | None = None) -> Markdown:
    above = "" if table is None else f"{shown(table).data}\n\n"
    return Markdown(above + "\n".join(f"- {point}" for point in points))


def headroom(rates: Measured, peak: Measured) -> Markdown:
    fa2 = grid_rates(rates.table, "forward").fa2.max()
    gemm = peak.table.query("impl == 'gemm'").tflops.max()
    rows = {
        "FA2's best forward, in PyTorch": ("35%", share(fa2, rates.card)),
        "a large matmul, in cuBLAS": ("80-90%", share(gemm, peak.card)),
    }
    table = pd.DataFrame(rows, index=["paper: share of peak", "measured: TFLOP/s (share of peak)"]).T
    return Markdown(f"{shown(table.rename_axis('kernel').reset_index()).data}\n\n{rates.caption}.")


def ablation(measured: Measured) -> Markdown:
    rates, theirs = measured.table.set_index("impl").tflops, pd.Series(paper_figures()["v3"]["ablation"])
    lazy, eager, paper = switch_gains(rates), switch_gains(rates, EAGER), switch_gains(theirs)
    table = pd.DataFrame({"paper": paper, "ours, lazy maximum": lazy, "ours, eager maximum": eager})
    table = table.dropna(axis="columns", how="all").map(times)
    low, high = next(claim.bounds for claim in load_claims() if claim.id == "v3-pingpong")
    table.loc["ping-pong", "paper"] = f"{low:.2f}-{high:.2f}x (its section 3.1)"
    points = []
    if lazy["ping-pong"] < NOISE:
        points.append(
            "**Ping-pong** brings us no gain beyond the noise between runs. Overlap already hides the same work, and "
            "the consumers probably drift apart and take turns anyway, as in section 3. We have not traced them."
        )
    if eager.isna().all():
        points.append("These results do not hold the rows with the eager maximum, so they cannot say what it changes.")
    else:
        both = "overlap and ping-pong together"
        if eager[both] > NOISE * lazy[both]:
            finding = "So the lazy maximum does remove some of the work that the paper hides."
        else:
            finding = "So the lazy maximum is not what keeps their gain down."
        points.append(
            f"**The lazy maximum** {change(rates['all three' + EAGER], rates['all three'])} the whole kernel's rate. "
            f"Overlap and ping-pong together give {eager[both]:.2f}x with the eager maximum, and {lazy[both]:.2f}x "
            f"with the lazy one. {finding}"
        )
    return _points(points, table.rename_axis("gain from").reset_index())


def sustained(peak: Measured) -> Markdown:
    forward = peak.table[peak.table["pass"] == "forward"].dropna(subset="sustained_tflops")
    best = forward.loc[forward.groupby("impl").sustained_tflops.idxmax()].set_index("impl")
    if "v3" not in best.index:
        return Markdown("These results do not hold a sustained run of v3.")
    ours, limit = best.loc["v3"], peak.record.get("clock_limit")
    points = [
        f"In TFLOP/s (and share of peak), our forward at head dim {ours.head_dim:.0f} runs at "
        f"{share(ours.tflops, peak.card)} in a burst, and at {share(ours.sustained_tflops, peak.card)} sustained."
    ]
    rivals = [
        f"{NAMES[impl]} {share(best.sustained_tflops[impl], peak.card)}"
        for impl in ("fa3", "cudnn", "gemm")
        if impl in best.index
    ]
    points += [f"The best sustained rates of the others are: {', '.join(rivals)}."] if rivals else []
    clocks = forward.get("sustained_mhz", pd.Series(dtype=float)).dropna()
    if clocks.empty:
        points.append("The card's clock was not recorded in these runs.")
    else:
        points.append(
            f"The mean clock of each of these runs was {clocks.min():.0f} to {clocks.max():.0f} MHz"
            f"{f', of at most {limit}' if limit else ''}. It swings during a run, and the readings are few."
        )
    return _points(points)


def fp8_speed(measured: Measured) -> Markdown:
    rates = fp8_rates(measured.table)
    best, gain = rates.max(), (rates["v3 fp8"] / rates.v3).groupby("head_dim").max()
    plain, official = best["v3 fp8 plain"], best["fa3 fp8"]
    rival = "" if pd.isna(official) else f", which is {plain / official:.2f}x the official FA3's {official:.0f}"
    errors = measured.table.groupby("impl").error.median()
    points = [
        f"**Like for like with the paper**, transposing in the kernel, our best rate is {plain:.0f} TFLOP/s{rival}.",
        "**Head dim.** Without the quantiser's time, FP8's best gain over our bfloat16 is "
        + ", ".join(f"{ratio:.2f}x at head dim {head_dim}" for head_dim, ratio in gain.items())
        + ".",
        f"**The price.** On these normal inputs, FP8's relative error is {errors['v3 fp8']:.1%}, and bfloat16's "
        f"{errors['v3']:.2%}.",
    ]
    return _points(points)


def fp8_by_shape(measured: Measured) -> Markdown:
    gains, rmse = gains_by_shape(measured.table), table_3(measured.table)
    centre = gains.loc[CENTRE["head_dim"], CENTRE["seqlen"]]
    table = gains.map(times, digits=1).rename(index=short, level="seqlen")
    table = table.rename(columns={BLOCKS: "block scales alone", ROTATION: "rotation alone", BOTH: "both"})
    table = table.rename_axis(index=["head dim", "tokens"], columns=None).reset_index()
    kernel = along(measured.table, "outliers").query("source == 'kernel'").pivot(index="outliers", columns="variant")
    median, by_size = kernel.median_row, kernel.rmse[NEITHER] / kernel.rmse[BOTH]
    size, apart = CENTRE["outliers"], (rmse.kernel / rmse.emulation - 1).abs().max()
    cause = "The rotation gives" if centre[ROTATION] > centre[BLOCKS] else "Block scales give"
    points = [
        f"**By cause.** {cause} most of the gain. At the figure's shape the rotation alone gives "
        f"{centre[ROTATION]:.1f}x, block scales alone {centre[BLOCKS]:.1f}x, and both {centre[BOTH]:.1f}x.",
        f"**By shape.** The table has the gain over the paper's baseline. With both methods it is {span(gains[BOTH])}, "
        "so any one figure belongs to one shape.",
        f"**By row.** The RMSE follows the few worst rows. The median row's error goes from "
        f"{median[NEITHER][size]:.1%} with neither method to {median[BOTH][size]:.1%} with both.",
        f"**Without outliers**, the two methods together give {by_size[0]:.2f}x.",
        f"**Kernel against emulation.** On the same inputs, their RMSEs differ by at most {apart:.1%}.",
    ]
    return _points(points, table)


def fp16(errors: Measured, seeds: Measured | None) -> Markdown:
    """Show Table 3's float16 rows, and the ratio against both baselines if some card has measured that."""
    rmse, paper = table_3(errors.table).kernel, paper_figures()["v3"]["rmse"]
    names = {"fp16 standard": "standard attention (ours scales Q)", "fp16 v2": "v2", "fp16 fused": "v3"}
    table = pd.DataFrame({"paper": pd.Series(paper), "ours": rmse}).loc[list(names)].map("{:.1e}".format)
    text = shown(table.rename(index=names).rename_axis("RMSE in float16").reset_index()).data
    text += f"\n\nAt head dim {CENTRE['head_dim']} and {short(CENTRE['seqlen'])} tokens. {errors.caption}.\n\n"
    if seeds is None:
        return Markdown(text + "These results do not hold the baseline that scales the scores, or further seeds.")
    runs = seeds.table.pivot(index=["head_dim", "seed"], columns="variant", values="rmse")
    ratios = runs.drop(columns="v3").div(runs.v3, axis="index").groupby("head_dim")
    cells = ratios.agg(lambda ratio: f"{ratio.mean():.2f}x ({ratio.min():.2f}-{ratio.max():.2f})")
    text += shown(cells.rename_axis(index="head dim", columns=None).reset_index()).data
    count = seeds.table.seed.nunique()
    return Markdown(f"{text}\n\nEach baseline's RMSE over v3's: the mean and range of {count} seeds. {seeds.caption}.")
