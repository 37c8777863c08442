"""The tables on the 8-bit modes: their speed, and what they cost whole models."""

import pandas as pd

from ..harness import store
from ..models import fp8_quality, fp8_training
from ..v3 import fp8_speed
from .findings import fp8_rates
from .scoreboard import MASKS, short

MODES = {
    "bfloat16": "bfloat16",
    "v3": "bfloat16",
    "per-tensor": "FP8 with one scale for each tensor",
    "e4m3": "`fp8=True`",
    "int8": '`fp8="int8"`',
}
TIMED = {"e4m3": "v3 fp8 with quantiser", "int8": "v3 int8 with quantiser"}
LENGTHS = [2048, 4096, 16384]


def gains_over_bfloat16(gpu: str | None = None) -> pd.DataFrame:
    """Return each mode's speed over our bfloat16 forward, with the quantiser timed."""
    rates = fp8_rates(store.load(fp8_speed.EXPERIMENT, gpu).table).reindex(columns=["v3", *TIMED.values()])
    gains = pd.concat({MODES[mode]: (rates[name] / rates.v3).unstack() for mode, name in TIMED.items()}, names=["mode"])
    cells = gains[LENGTHS].map("{:.2f}x".format, "ignore").fillna("not run").rename(columns=short).reset_index()
    return cells.assign(causal=cells.causal.map(MASKS)).rename(columns={"head_dim": "head dim", "causal": "mask"})


def quality_table(measured: store.Measured) -> pd.DataFrame:
    rows = []
    for (model, mode), row in fp8_quality.standings(measured.table).iterrows():
        gap = "" if mode == "bfloat16" else f"{row.gap:+.2%} ± {row.gap_error:.2%}"
        rows.append((model, MODES[mode], f"{row.error:.2%}", f"{row.perplexity:.3f}", gap))
    return pd.DataFrame(rows, columns=["model", "attention (emulated)", "mean error", "perplexity", "over bfloat16's"])


def training_table(measured: store.Measured) -> pd.DataFrame:
    found = fp8_training.standings(measured.table)
    cells = found.drop(columns="within").map("{:.4f}".format)
    cells["between bfloat16's seeds"] = found.within.map({True: "yes", False: "no"}).drop(fp8_training.BFLOAT16)
    return cells.fillna("").rename(index=MODES).rename_axis("forward").reset_index()
