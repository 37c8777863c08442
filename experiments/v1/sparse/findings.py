"""This module computes the gains of block-sparse attention from the stored times."""

import pandas as pd

from ...report.findings import by_impl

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
