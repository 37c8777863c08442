"""This module computes our figure for each claim about training speed, computed from stored results."""

import pandas as pd

from ..harness import store
from ..report import findings as shared
from ..report.claims import Finding
from . import bert, gpt2, gpt3


def speeds(table: pd.DataFrame) -> pd.DataFrame:
    """Return the tokens a second, by case and attention. Step times would not compare, as batches may differ."""
    return shared.by_impl(table, [name for name in ("dropout", "model", "seqlen") if name in table], "tokens_per_s")


def findings(gpu: str | None = None) -> dict[str, Finding]:
    return (
        _gpt2(store.load(gpt2.EXPERIMENT, gpu))
        | _bert(store.load(bert.EXPERIMENT, gpu))
        | _gpt3(store.load(gpt3.EXPERIMENT, gpu))
    )


def _gpt2(measured: store.Measured) -> dict[str, Finding]:
    speed = speeds(measured.table).query(f"dropout and seqlen == {gpt2.CONTEXT}")
    longest = speeds(measured.table).loc[True, "small"]
    return {
        "v1-gpt2": shared.typical(speed.v1 / speed.eager, measured.card),
        "v1-megatron": shared.typical(speed.v1 / speed.megatron, measured.card),
        "v1-gpt2-4k": Finding(longest.v1[4 * gpt2.CONTEXT] / longest.megatron[gpt2.CONTEXT], measured.card),
    }


def _bert(measured: store.Measured) -> dict[str, Finding]:
    """Compare v1 with the faster of the fused baselines."""
    speed = speeds(measured.table).iloc[0]
    return {"v1-bert": Finding(speed.v1 / speed[bert.FUSED].max(), measured.card)}


def _gpt3(measured: store.Measured) -> dict[str, Finding]:
    rates = shared.by_impl(measured.table, ["model", "seqlen"], "tflops")
    card = measured.card
    return {
        "v2-gpt3": Finding(rates.v2["2.7B", 8192], card),
        "v2-gpt3-2k": shared.typical((rates.v2 / rates.standard).xs(2048, level="seqlen"), card),
        "v2-gpt3-8k": shared.typical((rates.v2 / rates.standard).xs(8192, level="seqlen"), card),
        "v2-gpt3-over-v1": shared.typical((rates.v2 / rates.v1).xs(8192, level="seqlen"), card),
    }
