"""A finding is our figure for one claim. These are the findings on the kernels, computed from stored results."""

import numpy as np
import pandas as pd

from ..harness import store
from ..harness.benchmark import BACKWARD, BOTH, FORWARD, WORK
from ..v1 import memory, speedup, traffic
from ..v2.peak import data_sheet_tflops
from ..v3 import ablation, fp8_error, fp8_speed, grid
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


def findings(gpu: str | None = None) -> dict[str, Finding]:
    return _first_paper(gpu) | _on_the_grid(gpu) | _ablation(gpu) | _fp8(gpu)


def _first_paper(gpu: str | None) -> dict[str, Finding]:
    io, speed, peak = (store.load(module.EXPERIMENT, gpu) for module in (traffic, speedup, memory))
    figure_2 = io.table.query("direction == 'both' and dropout").set_index("impl")
    ms = by_impl(speed.table, ["mask", "dropout", "seqlen"], "ms")
    gain = ms.standard / ms.v1
    mib = by_impl(peak.table, ["seqlen"], "mib")
    return {
        "v1-traffic": Finding(figure_2.measured_gb["standard"] / figure_2.measured_gb["v1"], io.card),
        "v1-time": Finding(figure_2.ms["standard"] / figure_2.ms["v1"], io.card),
        "v1-speedup": typical(gain.xs((True, True)), speed.card),
        "v1-speedup-plain": typical(gain.xs((False, False)), speed.card),
        "v1-memory": Finding(mib.standard[4096] / mib.v1[4096], peak.card),
        "v1-linear": Finding(mib.v1[65536] / mib.v1[4096], peak.card),
    }


def _on_the_grid(gpu: str | None) -> dict[str, Finding]:
    measured = store.load(grid.EXPERIMENT, gpu)
    card = measured.card
    percent = 100 / data_sheet_tflops(measured.card)
    forward = grid_rates(measured.table, FORWARD)
    # The second paper stops at head dim 128.
    fwd, bwd, both = (grid_rates(measured.table, direction).query("head_dim <= 128") for direction in WORK)
    figure_6 = bwd.xs(False, level="causal")  # The third paper shows its backward only in these cells.
    busy = both.query(f"batch * heads >= {measured.record['sms']}")
    causal, full = (fwd.v2.xs(flag, level="causal") for flag in (True, False))
    return {
        "v2-over-v1": typical(busy.v2 / busy.v1, card),
        "v2-over-standard": Finding((both.v2 / both.standard).max(), card),
        "v2-over-triton": typical(both.v2 / both.flex, card),
        "v2-causal": typical(2 * causal / full, card),  # A causal rate counts half the FLOPs.
        "v2-v1-utilisation": typical(busy.v1 * percent, card),
        "v2-forward-utilisation": Finding(fwd.v2.max() * percent, card),
        "v2-backward-utilisation": Finding(bwd.v2.max() * percent, card),
        "v2-h100": Finding(both.v2.max(), card),
        "v3-rate": Finding(forward.v3.max(), card),
        "v3-utilisation": Finding(forward.v3.max() * percent, card),
        "v3-fa2-utilisation": Finding(forward.fa2.max() * percent, card),
        "v3-over-fa2": typical(forward.v3 / forward.fa2, card),
        "v3-over-standard": typical(forward.v3 / forward.standard, card),
        "v3-over-cudnn": typical(forward.query("seqlen >= 1024").eval("v3 / cudnn"), card),
        "v3-backward": typical(figure_6.v3 / figure_6.fa2, card),
        "v3-backward-over-cudnn": typical(figure_6.v3 / figure_6.cudnn, card),
    }


def _ablation(gpu: str | None) -> dict[str, Finding]:
    """The paper claims a gain from each switch, so the smaller gain is judged."""
    measured = store.load(ablation.EXPERIMENT, gpu)
    gains = ablation_gains(measured.table)[["no overlap", "no warp specialisation"]]
    return {"v3-ablation": Finding(gains.min(skipna=False), measured.card)}


def _fp8(gpu: str | None) -> dict[str, Finding]:
    speed, errors = (store.load(module.EXPERIMENT, gpu) for module in (fp8_speed, fp8_error))
    rmse = table_3(errors.table)
    ours = rmse.kernel
    baseline = rmse.emulation["fp8 per-tensor baseline"]
    return {
        "v3-fp8-rate": Finding(fp8_rates(speed.table)["v3 fp8"].max(), speed.card),
        "v3-fp16-error": Finding(ours["fp16 standard"] / ours["fp16 fused"], errors.card),
        "v3-fp8-error": Finding(baseline / ours["fp8 blocks and rotation"], errors.card),
    }
