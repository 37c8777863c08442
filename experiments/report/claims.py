"""This module loads the papers' claims and figures, and holds the rule that turns a measurement into a verdict."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

PAPERS = Path(__file__).parents[2] / "papers"


class Finding(NamedTuple):
    value: float  # It is NaN if the results do not hold it.
    card: str
    # If the value is a geometric mean, these are its lowest and highest cells.
    spread: tuple[float, float] | None = None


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
    same_card: bool = False
    analogue: str = ""
    needs: str = ""

    @property
    def bounds(self) -> list[float]:
        return self.value if isinstance(self.value, list) else [self.value]

    def holds(self, ours: float) -> bool:
        ceiling = {"reach": float("inf"), "match": self.bounds[-1] * (1 + self.tolerance)}[self.rule]
        return self.bounds[0] * (1 - self.tolerance) <= ours <= ceiling

    def verdict(self, finding: Finding | None) -> tuple[str, str]:
        """Return the verdict, and the note that goes with it."""
        if finding is None or finding.value != finding.value:
            return "not run", f"needs {self.needs or 'a measurement that this card could not make'}"
        if self.analogue or (self.same_card and self.hardware not in finding.card):
            why = self.analogue or f"the paper's card is the {self.hardware}"
            return "analogue", f"{why}; {'meets' if self.holds(finding.value) else 'misses'} the figure"
        if not self.holds(finding.value):
            return "not reproduced", ""
        short = finding.value < self.bounds[0]
        return "reproduced", f"below the figure, within its tolerance of {self.tolerance:.0%}" if short else ""


def load_claims() -> list[Claim]:
    return [Claim(**fields) for fields in _read("claims.toml")["claim"]]


def paper_figures() -> dict[str, Any]:
    return _read("figures.toml")


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((PAPERS / name).read_text(encoding="utf-8"))
