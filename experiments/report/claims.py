"""This module loads the papers' claims and figures, and holds the rule that turns a measurement into a verdict."""

import math
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

PAPERS = Path(__file__).parents[2] / "papers"
NOISE = 0.03  # Two runs of the same timing differ by about this much.


class Finding(NamedTuple):
    """This is our figure for one claim. Its three texts are full sentences, computed from the same results."""

    value: float  # It is NaN if the results do not hold it.
    card: str
    spread: tuple[float, float] | None = None  # If the value sums up several cells, these are the lowest and highest.
    note: str = ""  # A reader needs this whatever the verdict.
    why: str = ""  # This is shown only if the figure falls short or is missing.
    unlike: str = ""  # If the run differs too much from the paper's to be compared with it, this says how.


@dataclass(frozen=True)
class Claim:
    """papers/claims.toml explains the fields."""

    id: str
    text: str
    source: str
    hardware: str
    value: float | list[float]
    unit: str
    rule: str
    tolerance: float
    experiments: list[str] = field(default_factory=list)
    noise: float = NOISE
    same_card: bool = False
    unlike: str = ""
    why: str = ""
    needs: str = ""

    @property
    def bounds(self) -> list[float]:
        return self.value if isinstance(self.value, list) else [self.value]

    def gap(self, ours: float) -> float:
        """Return by what share ours lies below the paper's figure (negative), or above one that it must match."""
        if ours < self.bounds[0]:
            return ours / self.bounds[0] - 1
        return max(ours / self.bounds[-1] - 1, 0) if {"reach": False, "match": True}[self.rule] else 0

    def is_for_another_card(self, card: str) -> bool:
        return self.same_card and not re.search(rf"\b{self.hardware}\b", card)

    def verdict(self, finding: Finding | None) -> tuple[str, str]:
        """Return the verdict, and the note that goes with it."""
        if finding is None:
            return "not run", f"It needs {self.needs or 'a measurement that these results do not hold'}."
        if math.isnan(finding.value):
            return "not run", finding.why or "This card could not make the measurement."

        gap = self.gap(finding.value)
        reached = abs(gap) <= min(self.noise, self.tolerance)
        distance = _distance(gap)
        card = f"It needs an {self.hardware}." if self.is_for_another_card(finding.card) else ""
        if unlike := paragraph(card, self.unlike, finding.unlike):
            return "not comparable", paragraph(unlike, "" if reached else f"{distance}.", finding.note)
        if reached:
            return "met", paragraph(f"{distance}, which is within noise." if abs(gap) > 0.005 else "", finding.note)
        verdict = "close" if abs(gap) <= self.tolerance else "missed"
        if abs(gap) <= NOISE:  # Another claim would be met at this distance, so the note says why this one is not.
            margin = min(self.noise, self.tolerance)
            distance += f", and this claim allows {f'only {margin:.0%}' if margin else 'no margin'} for noise"
        return verdict, paragraph(f"{distance}.", self.why, finding.why, finding.note)


def _distance(gap: float) -> str:
    if math.isinf(gap):
        return "Ours is beyond any bound"
    return f"Ours is {abs(gap):.{0 if abs(gap) >= 0.1 else 1}%} {'below' if gap < 0 else 'above'} the paper's figure"


def paragraph(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def load_claims() -> list[Claim]:
    return [Claim(**fields) for fields in _read("claims.toml")["claim"]]


def paper_figures() -> dict[str, Any]:
    return _read("figures.toml")


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((PAPERS / name).read_text(encoding="utf-8"))
