"""A finding is our figure for one claim. These functions reshape stored results for findings, tables and figures."""

import numpy as np
import pandas as pd

from ..harness import store
from ..harness.benchmark import BACKWARD, BOTH, FORWARD, WORK
from ..v3 import fp8_error
from .claims import Finding

CELL = ["head_dim", "causal", "seqlen", "batch", "heads"]


def by_impl(table: pd.DataFrame, index: list[str], values: str) -> pd.DataFrame:
    """Pivot the table to one column for each implementation. What did not run is NaN."""
    return (
        table.reindex(columns=[*index, "impl", values]).pivot(index=index, columns="impl", values=values).astype(float)
    )


def grid_rates(table: pd.DataFrame, direction: str) -> pd.DataFrame:
    """Return the TFLOP/s of each cell.

    As in the second paper, "both" adds the separately measured times of the two passes.
    """
    if direction == BOTH:
        return WORK[BOTH] / sum(WORK[part] / grid_rates(table, part) for part in (FORWARD, BACKWARD))
    return by_impl(table[table["pass"] == direction], CELL, "tflops")


def fp8_rates(table: pd.DataFrame) -> pd.DataFrame:
    """Return the TFLOP/s of each cell of `fp8_speed`."""
    return by_impl(table, ["head_dim", "causal", "seqlen"], "tflops")


def ablation_gains(table: pd.DataFrame) -> pd.Series:
    """Return how many times faster the whole kernel is than each variant of `ablation`."""
    rates = table.set_index("impl").tflops
    return rates["all three"] / rates


def wins_from(gain: pd.Series) -> int | None:
    """Return the length from which a gain, indexed by length, stays above 1, or None if it ends at or below 1."""
    wins = gain.sort_index(ascending=False).gt(1).cummin()
    return int(wins.index[wins].min()) if wins.any() else None


def along(table: pd.DataFrame, *varied: str) -> pd.DataFrame:
    """Return the rows of `fp8_error` that differ from its central case only in the `varied` columns."""
    return table.query(" and ".join(f"{name} == {at}" for name, at in fp8_error.CENTRE.items() if name not in varied))


def table_3(table: pd.DataFrame) -> pd.DataFrame:
    """Return each variant's RMSE from the kernel and the emulation. The FP8 baseline has no kernel, as in the paper."""
    return along(table).pivot(index="variant", columns="source", values="rmse")


def typical(ratios: pd.Series, card: str) -> Finding:
    """Return the geometric mean of the cells that ran."""
    return Finding(float(np.exp(np.log(ratios).mean())), card, (ratios.min(), ratios.max()))


def median(ratios: pd.Series, card: str) -> Finding:
    """Return the median of the cells that ran, which a few odd cells do not move."""
    return Finding(ratios.median(), card, (ratios.min(), ratios.max()))


def with_v3(experiment: store.Experiment, gpu: str | None = None) -> store.Measured:
    """Load results that hold v3. Where the card `gpu` cannot run it, the H100 stands in."""
    measured = store.load(experiment, gpu)
    ran = measured.table.query("impl == 'v3'").outcome.eq("ok").any()
    return measured if ran else store.load(experiment, store.DEFAULT_GPU)


def short(length: int) -> str:
    return f"{length // 1024}k" if length >= 1024 else str(length)


def sentence(template: str, *numbers: float) -> str:
    """Fill in a sentence, or return nothing if the results lack one of its numbers."""
    return "" if pd.isna(list(numbers)).any() else template.format(*numbers)
