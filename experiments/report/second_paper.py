"""This module computes our figure for each of the second paper's claims about the speed of its kernels."""

import pandas as pd

from ..harness import store
from ..harness.benchmark import FORWARD, WORK
from ..v1 import standard_steps
from ..v2.peak import data_sheet_tflops
from ..v3 import grid
from .claims import Finding, paper_figures, paragraph
from .findings import grid_rates, median, sentence, short, typical

LENGTHS = [2**power for power in range(9, 15)]  # These are the lengths of the paper's bars.
PAPERS_SMS = 132  # These are the SMs of the H100 on which the paper took those bars.
DIP = 0.9  # Standard attention dips where its rate is under this share of its rate at a shorter length.


def findings(gpu: str | None = None) -> dict[str, Finding]:
    measured = store.load(grid.EXPERIMENT, gpu)
    card = measured.card
    # The paper stops at head dim 128.
    forward, backward, both = (grid_rates(measured.table, direction).query("head_dim <= 128") for direction in WORK)
    busy = both.query(f"batch * heads >= {measured.record['sms']}")
    causal, full = (forward.v2.xs(flag, level="causal") for flag in (True, False))
    over_flex = both.v2 / both.flex
    reaching = f"We reach 1.3x in {(over_flex >= 1.3).sum()} of our {over_flex.count()} cells."
    return {
        "v2-over-v1": _over_v1(busy.query(f"batch * heads >= {PAPERS_SMS}"), card),
        "v2-over-standard": over_standard(both.v2 / both.standard, measured),
        "v2-over-triton": typical(over_flex, card)._replace(note=reaching),
        "v2-causal": typical(2 * causal / full, card),  # A causal rate counts half the FLOPs.
        "v2-v1-utilisation": share_of_peak(typical(busy.v1, card)),
        "v2-forward-utilisation": _best_share(forward, card),
        "v2-backward-utilisation": _best_share(backward, card),
        "v2-h100": Finding(both.v2.max(), card),
    }


def share_of_peak(rate: Finding) -> Finding:
    """Turn TFLOP/s into a percentage of the card's data sheet."""
    percent = 100 / data_sheet_tflops(rate.card)
    if pd.isna(percent):
        return Finding(percent, rate.card, why="DATA_SHEET in experiments/v2/peak.py does not list this card's peak.")
    spread = (percent * rate.spread[0], percent * rate.spread[1]) if rate.spread else None
    return rate._replace(value=percent * rate.value, spread=spread)


def _best_share(rates: pd.DataFrame, card: str) -> Finding:
    theirs = share_of_peak(Finding(rates.fa2.max(), card)).value
    note = sentence("The official FA2 reaches {:.0f}% on this card.", theirs)
    return share_of_peak(Finding(rates.v2.max(), card, note=note))


def papers_bars(cells: pd.Index) -> pd.DataFrame:
    """Return the TFLOP/s of the paper's v1 and v2 on an H100 (Figure 7), in these cells of the grid."""
    bars = paper_figures()["v2"]
    rows = []
    for head_dim, causal, seqlen, *_ in cells:
        panel = bars["causal" if causal else "full"][str(head_dim)]
        rows.append({"v1": panel["v1"][LENGTHS.index(seqlen)], "v2": panel["fa2"][LENGTHS.index(seqlen)]})
    return pd.DataFrame(rows, index=cells)


def _over_v1(busy: pd.DataFrame, card: str) -> Finding:
    paper = papers_bars(busy.index)
    v1, v2 = (typical(busy[name] / paper[name], card).value for name in ("v1", "v2"))
    why = f"In these cells our v1 has {v1:.2f}x the rate of the paper's v1 on an H100, and our v2 {v2:.2f}x its v2's."
    note = (
        f"The cells end at {short(busy.index.get_level_values('seqlen').max())} tokens, and the paper's bars give "
        f"{typical(paper.v2 / paper.v1, card).value:.2f}x in them. Its headline, 1.7-3x, is from an A100."
    )
    return typical(busy.v2 / busy.v1, card)._replace(why=why, note=note)


def over_standard(gains: pd.Series, measured: store.Measured) -> Finding:
    """Return the median gain over standard attention, and say where a dip in the baseline inflates a cell."""
    finding = median(gains, measured.card)
    forward = grid_rates(measured.table, FORWARD).standard
    rates = forward.xs((standard_steps.HEAD_DIM, False)).droplevel(["batch", "heads"]).dropna()
    depth = rates / rates.cummax()
    if not depth.min() < DIP:
        return finding
    at = depth.idxmin()
    best = rates.idxmax()
    dip = (
        f"Standard attention dips at {short(at)} tokens, which inflates the cells there: its forward at head dim "
        f"{standard_steps.HEAD_DIM} runs at {rates[at]:.0f} TFLOP/s, against {rates[best]:.0f} at {short(best)}."
    )
    return finding._replace(note=paragraph(dip, _slow_step(measured.card, at, best)))


def _slow_step(card: str, dip: int, best: int) -> str:
    """Name the step of standard attention that moves its bytes most slowly in the dip, relative to the best length."""
    measured = store.load_if_any(standard_steps.EXPERIMENT, store.folder_name(card))
    if measured is None or measured.card != card:
        return ""
    steps = measured.table.set_index(["seqlen", "step"])
    speed = steps.counted_gb / steps.ms
    step = (speed[dip] / speed[best]).idxmin()
    name = {"scores": "first matmul", "softmax": "softmax", "values": "second matmul"}[step]
    return f"Its {name} slows most, from {speed[best, step]:.2f} to {speed[dip, step]:.2f} TB/s."
