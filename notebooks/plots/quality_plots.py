"""This module makes the figure and tables of the notebook on a model's quality."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.models.perplexity import VERSIONS

from .common import COLOURS, NAMES, legend_below

LABELS = NAMES | {"portable": "our portable"}


def ours_and_seeds(loss: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return by how many percent each run's perplexity exceeds standard attention's at seed 0.

    The first table has our kernels, and the second has standard attention at every seed.
    """
    gaps = 100 * np.expm1(loss.sub(loss.standard, axis="index"))
    ours = gaps.filter(list(VERSIONS))
    return ours, gaps.drop(columns=ours.columns)


def training_curves(loss: pd.DataFrame, bigram_entropy: float) -> Figure:
    ours, seeds = ours_and_seeds(loss)
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.4))
    # Each curve is thinner than the last, so that curves that coincide all show.
    for place, run in enumerate(["standard", *ours]):
        left.plot(loss[run], color=COLOURS.get(run), linewidth=7.5 - 2.1 * place, label=LABELS[run])
    left.axhline(bigram_entropy, color="firebrick", linestyle=":", label="the best loss without attention")
    left.set(xlabel="step", ylabel="held-out loss (nats a byte)", title="The curves at seed 0")

    band = {"color": COLOURS["standard"], "alpha": 0.3, "linewidth": 0}
    right.fill_between(seeds.index, seeds.min(axis=1), seeds.max(axis=1), **band)
    left.fill_between([], [], label=f"standard, range of {seeds.shape[1]} seeds", **band)
    right.plot(seeds.standard, color=COLOURS["standard"])
    for run in ours:
        right.plot(ours[run], color=COLOURS.get(run), marker=".")
    right.set(xlabel="step", ylabel="difference in perplexity (%)", title="Against standard attention at seed 0")
    legend_below(figure, left)
    return figure


def last_losses(loss: pd.DataFrame) -> pd.DataFrame:
    last = loss.iloc[-1]
    columns = {
        "first loss": loss.iloc[0].map("{:.4f}".format),
        "last loss": last.map("{:.4f}".format),
        "last perplexity": np.exp(last).map("{:.3f}".format),
        "against standard at seed 0": np.expm1(last - last.standard).map("{:+.2%}".format),
    }
    names = {run: f"standard, {run}" if run.startswith("seed") else f"{LABELS[run]}, seed 0" for run in loss}
    return pd.DataFrame(columns).rename(index=names).rename_axis("run").reset_index()


def reading(loss: pd.DataFrame) -> str:
    """Say whether our kernels end within the range of standard attention's seeds."""
    ours, seeds = (gaps.iloc[-1] for gaps in ours_and_seeds(loss))
    outside = [LABELS[run] for run in ours.index[~ours.between(seeds.min(), seeds.max())]]
    text = f"The {len(seeds)} seeds of standard attention end between {seeds.min():+.2f}% and {seeds.max():+.2f}%. "
    if not outside:
        return text + "All of our kernels end inside that range, so this test cannot tell them from a change of seed."
    return text + (
        f"These end outside that range: {', '.join(outside)}. So few seeds give only a rough idea of the noise: "
        f"one more seed would itself fall outside their range with probability {2 / (len(seeds) + 1):.0%}."
    )
