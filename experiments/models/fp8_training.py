"""The small GPT-2 of perplexity.py trains with the 8-bit forward, beside three seeds in bfloat16."""

from functools import partial

import pandas as pd

from ..harness import store
from ..harness.warm_up import Variant
from . import perplexity

BFLOAT16 = "v3"
RUNS = tuple((impl, seed) for impl in (BFLOAT16, *perplexity.EIGHT_BITS) for seed in range(3))


def standings(table: pd.DataFrame) -> pd.DataFrame:
    """Return the last held-out loss by attention and seed, and whether each mean lies between bfloat16's seeds."""
    made = table.query("outcome == 'ok'")
    last = made[made.step == made.step.max()].pivot(index="impl", columns="seed", values="loss").loc[made.impl.unique()]
    mean, seeds = last.mean(axis=1, skipna=False), last.loc[BFLOAT16]
    return last.rename(columns="seed {}".format).assign(mean=mean, within=mean.between(seeds.min(), seeds.max()))


EXPERIMENT = store.Experiment(
    "fp8_training",
    [{}],
    partial(perplexity.measure, RUNS),
    ("fp8", "transformers", "v3"),
    "hopper",
    [Variant(BFLOAT16, perplexity.HEAD_DIM, perplexity.RECIPE.context, causal=True)],
    on_request=True,
)
