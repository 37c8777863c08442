"""This module computes our figures for the claims on the Long Range Arena."""

import pandas as pd

from ...harness import store
from ...report.claims import Finding
from ...report.findings import by_impl, typical
from . import steps, training
from .tasks import ARENA


def speedups(table: pd.DataFrame) -> pd.DataFrame:
    """Return how many times faster a step is than with standard attention, by task and attention."""
    ms = by_impl(table, ["task"], "ms").loc[list(ARENA)]
    return ms.rdiv(ms.standard, axis="index")


def final_accuracy(table: pd.DataFrame) -> pd.Series:
    """Return each attention's last accuracy, in percent. What did not run is NaN."""
    last = table.drop_duplicates("impl", keep="last").set_index("impl")
    return 100 * last.reindex(columns=["accuracy"]).accuracy


def findings(gpu: str | None = None) -> dict[str, Finding]:
    timed, trained = (store.load(module.EXPERIMENT, gpu) for module in (steps, training))
    gains = speedups(timed.table)
    return {
        "v1-lra": typical(gains["v1"], timed.card),
        "v1-lra-sparse": typical(gains["v1 sparse"], timed.card),
        "v1-listops": Finding(final_accuracy(trained.table).min(skipna=False), trained.card),
    }
