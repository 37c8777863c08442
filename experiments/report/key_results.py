"""These are the five key results, which open the README. Each is one or two rows of the scoreboard."""

import pandas as pd

from ..harness import store
from ..v3 import fp8_error
from .scoreboard import STALE, scoreboard
from .third_paper import fp8_gains_at_centre


def key_results(gpu: str | None = None) -> pd.DataFrame:
    """Return the results, indexed by the notebook that explains each."""
    board = scoreboard(gpu).set_index("id")
    rows = [
        _v1_traffic(board.loc["v1-traffic"], board.loc["v1-traffic-no-dropout"]),
        _row("v1: faster than standard attention", board.loc["v1-speedup"]),
        _v2_share(board.loc["v2-forward-utilisation"], board.loc["v2-h100"]),
        _v3_share(board.loc["v3-utilisation"], board.loc["v3-share-sustained"]),
        _fp8_error(board.loc["v3-fp8-error"], store.load(fp8_error.EXPERIMENT, gpu)),
    ]
    return pd.DataFrame(rows, index=[row["Result"][:2] for row in rows])


def _row(result: str, claim: pd.Series, **changes: str) -> dict[str, str]:
    cells = {"Paper": claim.paper, "Ours": claim.ours or "-", "Our card": claim.card or "-", "Verdict": claim.verdict}
    return {"Result": result} | cells | changes


def _v1_traffic(dropout: pd.Series, plain: pd.Series) -> dict[str, str]:
    """Both cases are shown, because the lower end of the paper's range is from its edition without dropout."""
    differ = f"{dropout.verdict} with dropout, {plain.verdict} without"
    return _row(
        "v1: less HBM traffic than standard attention",
        dropout,
        Ours=f"{dropout.ours} with dropout, {plain.ours or '-'} without" if dropout.ours else "-",
        Verdict=dropout.verdict if dropout.verdict == plain.verdict else differ,
    )


def _v2_share(share: pd.Series, h100_rate: pd.Series) -> dict[str, str]:
    """The share of peak is an A100's. On an H100, the paper's rate on that card can be judged in its place."""
    row = _row("v2: share of the card's peak rate", share)
    if share.verdict != "not comparable":
        return row
    if h100_rate.verdict in ("not comparable", "not run"):
        return row | {"Verdict": "needs an A100"}
    return row | {
        "Paper": f"{share.paper}; {h100_rate.paper}",
        "Ours": f"{share.ours}; {h100_rate.ours}",
        "Verdict": f"needs an A100; the H100 rate is {h100_rate.verdict}",
    }


def _v3_share(burst: pd.Series, sustained: pd.Series) -> dict[str, str]:
    differ = f"{burst.verdict} in bursts, {sustained.verdict} sustained"
    row = _row(
        "v3: share of the card's peak rate",
        burst,
        Ours=f"{burst.ours or '-'} in bursts, {sustained.ours or '-'} sustained",
        Verdict=burst.verdict if burst.verdict == sustained.verdict else differ,
    )
    return row | {"Our card": sustained.card} if sustained.card.endswith(STALE) else row


def _fp8_error(claim: pd.Series, errors: store.Measured) -> dict[str, str]:
    gains = fp8_gains_at_centre(errors.table)
    cause = "rotation" if gains["fp8 rotation only"] > gains["fp8 blocks only"] else "block scales"
    return _row(
        "v3: lower FP8 error than one scale for each tensor",
        claim,
        Ours=claim.ours.replace(")", " by shape)"),
        Verdict=f"met, by {cause}" if claim.verdict == "met" else claim.verdict,
    )
