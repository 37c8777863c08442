"""This module computes our figure for each claim about block-sparse attention."""

import pandas as pd

from ...harness import store
from ...report.claims import Finding
from ...report.findings import by_impl, wins_from
from . import density, lengths

SHAPE = ["seqlen", "head_dim", "block_size"]


def times_by_density(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the milliseconds of the dense kernels by shape, and of the sparse ones by shape and density."""
    dense = table.density.isna()
    return by_impl(table[dense], SHAPE, "ms"), by_impl(table[~dense], [*SHAPE, "density"], "ms")


def gains_at_an_eighth(table: pd.DataFrame) -> pd.DataFrame:
    """Return how many times faster the sparse kernels are with one block in eight, by shape."""
    dense, sparse = times_by_density(table)
    eighth = sparse.xs(1 / 8, level="density")
    gains = {f"{name} over its dense self": dense[name] / eighth[name] for name in ("v1", "v2")}
    rivals = {"dense v3": dense.v3, "FlexAttention": eighth.flex}
    return pd.DataFrame(gains | {f"default over {name}": ms / eighth.default for name, ms in rivals.items()})


def findings(gpu: str | None) -> dict[str, Finding]:
    by_density, by_length = (store.load(module.EXPERIMENT, gpu) for module in (density, lengths))
    gains = gains_at_an_eighth(by_density.table)["v1 over its dense self"]
    ms, mib = (by_impl(by_length.table, ["seqlen"], values) for values in ("ms", "mib"))
    return {
        "v1-block-sparse": Finding(gains[16384, 64, 256], by_density.card),
        "v1-crossover": Finding(wins_from(ms.v1 / ms.linformer) or float("inf"), by_length.card),
        "v1-sparse-over-linformer": Finding((ms.linformer / ms["v1 sparse"]).min(), by_length.card),
        "v1-linformer-memory": Finding(mib.linformer[65536] / mib.v1[65536], by_length.card),
    }
