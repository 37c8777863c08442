"""This module computes our figure for each claim about training speed."""

import pandas as pd

from ..harness import store
from ..report import findings as shared
from ..report.claims import Finding, paragraph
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
    """The attention "none" skips the layer, and so shows the most that any kernel could gain."""
    speed = speeds(measured.table).reindex(columns=["v1", "none", "eager", "megatron"])
    usual = speed.xs(gpt2.CONTEXT, level="seqlen")
    longest = speed.xs(("small", 4 * gpt2.CONTEXT), level=("model", "seqlen"), drop_level=False).droplevel("seqlen")

    def gain(ours: pd.DataFrame, baseline: str) -> Finding:
        def over_baseline(dropout: bool, impl: str) -> Finding:
            return shared.typical((ours[impl][dropout] / usual[baseline][True]).dropna(), measured.card)

        why = paragraph(
            shared.sentence("With no dropout in v1's attention it would be {:.2f}x.", over_baseline(False, "v1").value),
            shared.sentence("Attention that took no time would give {:.2f}x.", over_baseline(True, "none").value),
        )
        return over_baseline(True, "v1")._replace(why=why)

    return {
        "v1-gpt2": gain(usual, "eager"),
        "v1-megatron": gain(usual, "megatron"),
        "v1-gpt2-4k": gain(longest, "megatron")._replace(spread=None),
    }


def _bert(measured: store.Measured) -> dict[str, Finding]:
    """Compare v1 with the faster of the fused baselines."""
    speed = speeds(measured.table).iloc[0]
    return {"v1-bert": Finding(speed.v1 / speed[bert.FUSED].max(), measured.card)}


def _gpt3(measured: store.Measured) -> dict[str, Finding]:
    rates = shared.by_impl(measured.table, ["model", "seqlen"], "tflops")

    def gain(seqlen: int, baseline: str) -> Finding:
        finding = shared.typical((rates.v2 / rates[baseline]).xs(seqlen, level="seqlen"), measured.card)
        runs = measured.table[(measured.table.seqlen == seqlen) & (measured.table.impl == baseline)]
        return finding._replace(unlike=_idle_sms(runs, measured.record["sms"]) if baseline == "v1" else _cramped(runs))

    return {
        "v2-gpt3": Finding(rates.v2["2.7B", 8192], measured.card),
        "v2-gpt3-2k": gain(2048, "standard"),
        "v2-gpt3-8k": gain(8192, "standard"),
        "v2-gpt3-over-v1": gain(8192, "v1"),
    }


def _cramped(runs: pd.DataFrame) -> str:
    """Say so if standard attention had to recompute its activations to fit."""
    cramped = runs[runs.recomputed.eq(True)]
    template = "Standard attention fits only at batch {:.0f} with its activations recomputed, which inflates our gain."
    return shared.sentence(template, cramped.batch.max())


def _idle_sms(runs: pd.DataFrame, sms: int) -> str:
    """Say so if v1, which runs one thread block for each head, leaves SMs idle."""
    blocks = (runs.batch * runs.model.map(lambda model: gpt3.SIZES[model].heads)).min()
    return f"Our v1 fills only {blocks:.0f} of the {sms} SMs, which inflates our gain." if blocks < sms else ""
