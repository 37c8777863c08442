"""These functions put a measurement into words, so that a sentence stays true on another card."""

from types import ModuleType

import pandas as pd


def fewer(ratio: float, above: str, below: str) -> str:
    """Return "3.0x fewer" for 3, and "2.0x more" for a half."""
    if pd.isna(ratio):
        return f"(no result) {above}"
    return f"{ratio:.1f}x {above}" if ratio >= 1 else f"{1 / ratio:.1f}x {below}"


def change(before: float, after: float) -> str:
    """Return "adds 20% to" or "takes 5% off". A change within the noise between runs is not given a direction."""
    share = after / before - 1
    if pd.isna(share):
        return "has an unmeasured effect on"
    if abs(share) < 0.03:
        return "hardly changes"
    return f"adds {share:.0%} to" if share > 0 else f"takes {-share:.0%} off"


def span(ratios: pd.Series) -> str:
    return f"{ratios.min():.1f}-{ratios.max():.1f}x"


def shape_of(experiment: ModuleType) -> str:
    return f"batch {experiment.BATCH}, {experiment.HEADS} heads, head dim {experiment.HEAD_DIM}"
