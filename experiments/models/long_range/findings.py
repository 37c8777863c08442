"""This module computes our figures for the claims on the Long Range Arena."""

import math

import pandas as pd

from ...harness import store
from ...report.claims import Finding
from ...report.findings import by_impl, sentence, typical
from . import steps, training
from .tasks import ARENA, HEADS


def speedups(table: pd.DataFrame) -> pd.DataFrame:
    """Return how many times faster a step is than with standard attention, by task and attention."""
    ms = by_impl(table, ["task"], "ms").loc[list(ARENA)]
    return ms.rdiv(ms.standard, axis="index")


def final_accuracy(table: pd.DataFrame) -> pd.Series:
    """Return each attention's last accuracy, in percent. What did not run is NaN."""
    last = table.drop_duplicates("impl", keep="last").set_index("impl")
    return 100 * last.reindex(columns=["accuracy"]).accuracy


def findings(gpu: str | None = None) -> dict[str, Finding]:
    timed, trained = (store.load(module.EXPERIMENT, gpu) for module in (steps, training))
    gains = speedups(timed.table)
    return {
        "v1-lra": typical(gains["v1"], timed.card)._replace(why=_idle_sms(gains["v1"], timed.record["sms"])),
        "v1-lra-sparse": typical(gains["v1 sparse"], timed.card),
        "v1-listops": _listops(trained),
    }


def _idle_sms(gains: pd.Series, sms: int) -> str:
    narrow = [name for name, task in ARENA.items() if task.batch * HEADS < sms]
    if not narrow:
        return ""
    blocks = max(ARENA[name].batch * HEADS for name in narrow)
    return (
        f"v1 runs one thread block for each head, so in {len(narrow)} of the {len(ARENA)} tasks it fills only {blocks} "
        f"of the {sms} SMs. It gains at most {gains[narrow].max():.2f}x in those."
    )


def _listops(trained: store.Measured) -> Finding:
    """A model has learnt something only if it beats a guess from the first token by two standard errors."""
    accuracy = final_accuracy(trained.table)
    guess = trained.table.by_operator.max()
    error = 100 * math.sqrt(guess * (1 - guess) / trained.table.held_out.max())
    template = "A rule that reads only the first token scores {:.2f}%, and our runs score {:.1f}-{:.1f}%, ±{:.1f}."
    scores = sentence(template, 100 * guess, accuracy.min(), accuracy.max(), error)
    learnt = accuracy.min() > 100 * guess + 2 * error
    return Finding(accuracy.min(skipna=False), trained.card, note=scores + " That is inconclusive." * (not learnt))
