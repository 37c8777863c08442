"""This module builds the second paper's tables, from stored results or by measuring at another shape."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from IPython.display import Markdown

from experiments.harness import benchmark
from experiments.harness.baselines import IMPLEMENTATIONS
from experiments.harness.benchmark import BACKWARD, BOTH, FORWARD, WORK
from experiments.harness.store import Measured, this_card
from experiments.models import gpt3
from experiments.report.claims import load_claims, paper_figures
from experiments.report.findings import by_impl, grid_rates
from experiments.v2.peak import DATA_SHEET, data_sheet_tflops

from . import DEVICE, common
from .common import refusals, shown
from .v1_words import span

NAMES = {"standard": "standard", "v1": "our v1", "flex": "FlexAttention", "fa2": "official FA2", "v2": "our v2"}
PASSES = {FORWARD: "forward", BACKWARD: "backward", BOTH: "forward + backward"}
KEY_IMPLS = ("v2", "fa2", "v1", "standard")
NOISE = 0.03  # between two runs


def check_sizes(**sizes: int) -> None:
    common.check_sizes(**sizes)
    if sizes["demo_seqlen"] < 2:
        raise ValueError("demo_seqlen must be at least 2, because a softmax over one key has no gradient")
    for name in ("block_q", "block_k", "demo_seqlen"):
        if sizes["warps"] > sizes[name]:
            raise ValueError(f"warps ({sizes['warps']}) must not exceed {name} ({sizes[name]}): each needs a slice")


def rates(measured: Measured, direction: str) -> pd.DataFrame:
    """Return the TFLOP/s of each cell that the second paper has, with NaN for whatever did not run."""
    return grid_rates(measured.table, direction).query("head_dim <= 128").reindex(columns=list(NAMES))


def paper_rates(cells: pd.MultiIndex) -> pd.DataFrame:
    """Return the paper's H100 bars for forward + backward in these cells."""
    rows = []
    for head_dim, causal, seqlen, *_ in cells:
        bars = paper_figures()["v2"]["causal" if causal else "full"][str(head_dim)]
        rows.append({impl: pd.Series(values).get(int(np.log2(seqlen / 512))) for impl, values in bars.items()})
    return pd.DataFrame(rows, cells, dtype=float)


def typical(ratios: pd.Series) -> float:
    """Return the geometric mean, as the scoreboard does."""
    return float(np.exp(np.log(ratios).mean()))


def with_share(tflops: float, card: str) -> str:
    share = tflops / data_sheet_tflops(card)
    return "-" if pd.isna(tflops) else f"{tflops:.0f}" + ("" if pd.isna(share) else f" ({share:.0%})")


def _key_rows(tflops: pd.DataFrame, card: str) -> dict[str, list[str]]:
    return {NAMES[impl]: [with_share(tflops[way][impl], card) for way in PASSES] for impl in KEY_IMPLS}


def _key_table(rows: dict[str, list[str]], caption: str) -> Markdown:
    table = pd.DataFrame.from_dict(rows, orient="index", columns=list(PASSES.values()))
    return Markdown(f"{shown(table.reset_index(names='TFLOP/s (share of peak)')).data}\n\n{caption}")


def key_table(measured: Measured) -> Markdown:
    claimed = {claim.id: claim.bounds[0] for claim in load_claims()}
    paper = {
        "the paper, on an A100": [*(f"{claimed[f'v2-{way}-utilisation']:.0f}%" for way in (FORWARD, BACKWARD)), "-"],
        "the paper, on an H100": ["-", "-", with_share(claimed["v2-h100"], "H100")],
    }
    best = pd.DataFrame({way: rates(measured, way).max() for way in PASSES})
    caption = (
        "Each entry is the best over the paper's shapes. The *peak* is the matmul rate on the card's data sheet: "
        f"{DATA_SHEET['A100']} TFLOP/s for an A100 and {DATA_SHEET['H100']} for an H100. The official FA2 is the "
        f"paper's own kernel, as PyTorch ships it. The last four rows are stored results: {measured.caption}."
    )
    return _key_table(paper | _key_rows(best, measured.card), caption)


def key_table_here(batch: int, heads: int, seqlen: int, head_dim: int) -> Markdown:
    """Time the key table's four kernels on this machine's GPU, and store nothing."""
    if DEVICE != "cuda":
        return Markdown("This machine has no GPU, so nothing was measured.")
    tensors = benchmark.random_inputs(batch, seqlen, heads, head_dim, torch.bfloat16)
    impls = {name: IMPLEMENTATIONS[name] for name in KEY_IMPLS}
    table = pd.DataFrame([row for way in (FORWARD, BACKWARD) for row in benchmark.run_benchmark(impls, way, tensors)])
    tflops = by_impl(table, ["pass"], "tflops").T
    tflops[BOTH] = WORK[BOTH] / sum(WORK[way] / tflops[way] for way in (FORWARD, BACKWARD))
    shape = f"batch {batch}, {heads} heads, head dim {head_dim}, {seqlen:,} tokens"
    lines = [f"At {shape}, in bfloat16, with no mask. Timed now on {this_card()}."]
    lines += [str(line.data) for line in refusals(table)]
    return _key_table(_key_rows(tflops, this_card()), "\n\n".join(lines))


def late_gain(measured: Measured, costs: Callable[[int, int], dict[str, float]]) -> Markdown:
    """Set the measured gain beside the one that `costs`, whose last part is the division, predicts."""
    tflops = by_impl(measured.table, ["head_dim", "block_k"], "tflops")
    rows = []
    for (head_dim, block_k), rate in tflops.iterrows():
        *rest, division = costs(head_dim, block_k).values()
        row = {"head dim": str(head_dim), "keys in a block": str(block_k)}
        row |= {"divide at every step": rate["every step"], "divide once": rate.late, "our whole v2": rate.v2}
        row["counted gain"] = f"{division / sum(rest):.0%}"
        rows.append(row | {"measured gain": f"{rate.late / rate['every step'] - 1:.0%}"})
    caption = f"Forward, in TFLOP/s, at {measured.table.seqlen.iloc[0]:,} tokens. {measured.caption}."
    return Markdown(f"{shown(pd.DataFrame(rows)).data}\n\n{caption}")


def over_v1(measured: Measured) -> Markdown:
    """Compare v2's gain over v1 with the paper's, cell for cell."""
    ours, sms = rates(measured, BOTH).dropna(subset=["v1", "v2"]), measured.record["sms"]
    paper, full = paper_rates(ours.index), ours.eval(f"batch * heads >= {sms}")
    rows = []
    for name, chosen in ((f"at least {sms}", full), (f"under {sms}", ~full)):
        here, there = ours[chosen], paper[chosen]
        lengths = here.index.get_level_values("seqlen")
        row = {"batch x heads": name, "tokens": f"{lengths.min():,} to {lengths.max():,}"}
        ratios = {
            "v2 over v1, ours": here.v2 / here.v1,
            "the same, paper's H100": there.fa2 / there.v1,
            "our v1 over the paper's": here.v1 / there.v1,
            "our v2 over the paper's": here.v2 / there.fa2,
        }
        rows.append(row | {label: f"{typical(ratio):.2f}x" for label, ratio in ratios.items()})
    gain, theirs = typical((ours.v2 / ours.v1)[full]), typical((paper.fa2 / paper.v1)[full])
    v1, v2 = typical((ours.v1 / paper.v1)[full]), typical((ours.v2 / paper.fa2)[full])
    short = gain < (1 - NOISE) * theirs
    text = f"Geometric means, forward + backward. {measured.caption}.\n\n"
    if "H100" not in measured.card:
        text += "These results are not from an H100, so the last two columns mostly compare the cards."
    else:
        standing = "falls short of" if short else "reaches"
        text += f"Where v1 fills the card, our {gain:.2f}x {standing} the {theirs:.2f}x of the paper's H100 bars."
        if short and min(v1, v2) > 1:
            text += f" Both our kernels are faster than the paper's, but v1 by {v1 - 1:.0%} and v2 by {v2 - 1:.0%}."
    return Markdown(f"{shown(pd.DataFrame(rows)).data}\n\n{text}")


def over_triton(measured: Measured) -> Markdown:
    gains = rates(measured, BOTH).eval("v2 / flex").dropna()
    if gains.empty:
        return Markdown("These results do not hold FlexAttention.")
    least = next(claim.bounds[0] for claim in load_claims() if claim.id == "v2-over-triton")
    return Markdown(
        f"Our v2 runs at {span(gains)} FlexAttention's speed, and reaches the paper's {least}x in "
        f"{(gains >= least).sum()} of {len(gains)} shapes."
    )


def training(measured: Measured) -> Markdown:
    """Set the speed-ups of GPT-3 beside the paper's, with the conditions that decide whether they compare."""
    rows, sms = [], measured.record["sms"]
    for (model, seqlen), runs in measured.table.groupby(["model", "seqlen"]):
        runs = runs.set_index("impl")
        at = int(seqlen > 2048)
        ours, paper = runs.tflops, {impl: x[at] for impl, x in paper_figures()["training"]["gpt3"][model].items()}
        row = {"model": f"{model}, {seqlen // 1024}k"}
        for rival in ("standard", "v1"):
            gain = ours.v2 / ours[rival]
            figure = "no result" if pd.isna(gain) else f"{gain:.2f}x"
            row[f"v2 over {rival} (paper)"] = f"{figure} ({paper['v2'] / paper[rival]:.2f}x)"
        batches = runs.batch.map("{:.0f}".format, na_action="ignore").fillna("-")
        recomputed = runs.outcome.standard == "ok" and runs.recomputed.standard
        row |= {"v2's batch": batches.v2, "standard's batch": batches.standard + ", recomputed" * int(recomputed)}
        programs = runs.batch.v1 * gpt3.SIZES[model].heads
        rows.append(row | {"SMs that v1 uses": "-" if pd.isna(programs) else f"{min(programs, sms):.0f} of {sms}"})
    caption = f"Speed-ups of a whole training step. The paper's are from eight A100s. Ours: one {measured.caption}."
    return Markdown(f"{shown(pd.DataFrame(rows)).data}\n\n{caption}")
