"""This module gives the stored rates of each feature, and the ratios that it is judged by."""

from typing import NamedTuple

import pandas as pd

from ..report.findings import by_impl
from .speed import DENSE, OURS


class Goal(NamedTuple):
    over: str
    ratio: float


# These goals were set before measuring. They are this library's own, and come from no paper.
GOALS = {"packed": Goal(DENSE, 0.9), "window": Goal(DENSE, 0.8), "dropout": Goal("fa2", 1.4)}
GOALS |= dict.fromkeys(("softcap", "alibi", "frozen bias", "trained bias"), Goal("flex", 1.0))


def rates(table: pd.DataFrame) -> pd.DataFrame:
    """Return the useful TFLOP/s by feature and mask, in the order measured, and which of our kernels ran."""
    ours = table[table.impl == OURS].set_index(["feature", "causal"])
    found = by_impl(table, ["feature", "causal"], "tflops").reindex(ours.index).assign(kernel=ours.kernel)
    return found if "fa4" in found else found.assign(fa4=float("nan"))  # Results from an earlier release lack it.


def goals(table: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for (feature, causal), rate in rates(table).iterrows():
        if goal := GOALS.get(feature):
            ratio = rate[OURS] / rate[goal.over]
            verdict = "not run" if pd.isna(ratio) else "met" if ratio >= goal.ratio else "missed"
            rows.append((feature, causal, rate.kernel, goal.over, ratio, goal.ratio, verdict))
    return pd.DataFrame(rows, columns=["feature", "causal", "kernel", "over", "ratio", "goal", "verdict"])
