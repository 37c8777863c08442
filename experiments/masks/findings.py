"""This module gives the stored rates of each pattern, and our speed beside the fastest rival's."""

import pandas as pd

from ..report.findings import by_impl
from .speed import DENSE, DROP_IN, FLEX, FLEX_FA4, OURS, RIVALS

LABELS = {
    OURS: "our attention",
    DROP_IN: "our flex_attention",
    FLEX: "FlexAttention (Triton)",
    FLEX_FA4: "FlexAttention (FA4)",
    DENSE: "our causal=True",
}


def rates(table: pd.DataFrame) -> pd.DataFrame:
    """Return the useful TFLOP/s by pattern, in the order measured. What did not run is NaN."""
    return by_impl(table, ["pattern"], "tflops").reindex(index=table.pattern.unique(), columns=list(LABELS))


def leads(table: pd.DataFrame) -> pd.Series:
    """Return the speed of `attention` over that of the faster back end of FlexAttention, by pattern."""
    found = rates(table)
    return found[OURS] / found[list(RIVALS)].max(axis="columns")


def standings(table: pd.DataFrame) -> pd.DataFrame:
    cells = rates(table).map("{:.0f}".format, na_action="ignore").rename(columns=LABELS)
    cells.insert(0, "visible pairs", table.groupby("pattern").visible.first().map("{:.1%}".format))
    cells["our attention over the faster rival"] = leads(table).map("{:.2f}x".format, na_action="ignore")
    return cells.fillna("-").rename_axis(index="pattern", columns=None).reset_index()
