"""This module computes our figure for each of the second paper's three ideas.

The paper claims only that there is a gain, so the smallest gain is judged.
"""

import pandas as pd

from ..harness import store
from ..report.claims import Finding
from ..report.findings import by_impl
from . import late_normalisation, parallelism, warp_split


def by_heads(table: pd.DataFrame) -> pd.DataFrame:
    """Return the results of `v2_parallel`, with batch x heads as `all_heads`."""
    return table.assign(all_heads=table.batch * table.heads)


def mma_peak(table: pd.DataFrame) -> float:
    """Return the best reading of the mma.sync peak. `v2_warps` takes one for each head dim."""
    return by_impl(table, ["head_dim"], "tflops")[warp_split.PEAK].max()


def findings(gpu: str | None = None) -> dict[str, Finding]:
    late, parallel, warps = (
        store.load(module.EXPERIMENT, gpu) for module in (late_normalisation, parallelism, warp_split)
    )
    normalised, split = (by_impl(measured.table, ["head_dim"], "tflops") for measured in (late, warps))
    few = by_impl(by_heads(parallel.table), ["all_heads"], "tflops").query(f"all_heads <= {parallel.record['sms']} / 2")
    by_head = few[["by head", "by head, wide"]].max(axis=1)
    return {
        "v2-late": Finding((normalised["late"] / normalised["every step"]).min(skipna=False), late.card),
        "v2-parallel": Finding((few["by block"] / by_head).min(skipna=False), parallel.card),
        "v2-warps": Finding((split["split Q"] / split["split K"]).min(skipna=False), warps.card),
        "v2-mma-utilisation": Finding(100 * split["split Q"].max() / mma_peak(warps.table), warps.card),
    }
