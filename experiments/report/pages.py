"""This module writes the generated parts of the README and the docs, in Markdown."""

import re
from pathlib import Path

import pandas as pd

from ..harness import store
from .scoreboard import STALE, markdown

VERDICTS = ("met", "close", "missed", "not comparable", "not run")
STALE_MEANS = "**Stale** means that the kernels have changed since the measurement. `make reproduce-all` renews it."


def key_table(results: pd.DataFrame, notebooks: str) -> str:
    """Show the key results, each linked to its notebook in the folder `notebooks`."""
    links = [f"[{result}]({notebooks}/{name}.ipynb)" for name, result in results.Result.items()]
    return _with_cards(results.assign(Result=links), "Ours", "Our card")


def claims_table(board: pd.DataFrame, paper: str) -> str:
    """Show the scoreboard's rows for one paper, "v1", "v2" or "v3"."""
    rows = board[board.id.str.startswith(paper)].drop(columns="id")
    rows = rows.assign(claim=rows.claim.str.removeprefix(f"{paper}: "), verdict="**" + rows.verdict + "**")
    return _with_cards(rows.rename(columns=str.capitalize), "Ours", "Card")


def tally(board: pd.DataFrame) -> str:
    counts = ", ".join(f"{board.verdict.eq(verdict).sum()} {verdict}" for verdict in VERDICTS)
    stale = board.card.str.endswith(STALE).sum()
    return f"There are {len(board)} claims: {counts}." + (f" **{stale} of the figures are stale.**" if stale else "")


def _with_cards(table: pd.DataFrame, ours: str, card: str) -> str:
    """Name the commonest card in the heading, and any other beside its figure. Mark each stale figure."""
    stale = table[card].str.endswith(STALE)
    cards = table[card].str.removesuffix(STALE)
    named = ~cards.isin(["", "-"])
    usual = cards[named].mode()[0]
    figures = (
        table[ours] + (" on " + cards).where(named & (cards != usual), "") + stale.map({True: " *stale*", False: ""})
    )
    shown = table.assign(**{ours: figures}).drop(columns=card).rename(columns={ours: f"{ours} ({usual})"})
    return markdown(shown) + (f"\n\n{STALE_MEANS}" if stale.any() else "")


def captioned(table: pd.DataFrame, measured: store.Measured) -> str:
    return f"{markdown(table)}\n\n{'**Stale.** ' * measured.stale}{measured.caption}."


def fill_in(page: Path, section: str, text: str) -> None:
    """Replace what stands between <!-- section --> and <!-- /section -->."""
    start = f"<!-- {section} -->"
    end = f"<!-- /{section} -->"
    pattern = re.compile(f"{start}.*?{end}", re.DOTALL)
    filled, count = pattern.subn(lambda _: f"{start}\n{text}\n{end}", page.read_text(encoding="utf-8"))
    if count != 1:
        raise ValueError(f"{page} must hold {start} ... {end} once, and holds it {count} times")
    store.write_atomically(page, filled)
