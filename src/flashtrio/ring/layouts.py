"""Which tokens a rank holds, and which of their scores it computes at each step.

In the contiguous layout, rank r holds the rth of equal chunks. Under the causal rule the last rank then has the most
work and sets the pace.

In the zigzag layout, the sequence has a front and a back half. Rank r holds the rth piece of the front, then the rth
piece from the end. So under the causal rule any other rank's keys give it half a square of scores, whichever of the two
comes first.
"""

from typing import Literal, NamedTuple

Layout = Literal["zigzag", "contiguous"]
ALL, NONE = slice(None), slice(0)


class Part(NamedTuple):
    """One call of a kernel: some of this rank's queries, and some of the keys that it has at hand."""

    rows: slice
    keys: slice
    causal: bool = False


def check_layout(layout: object) -> None:
    if not isinstance(layout, str) or layout not in ("zigzag", "contiguous"):
        raise ValueError(f"layout must be 'zigzag' or 'contiguous', got {layout!r}")


def halves(tokens: int) -> tuple[slice, slice]:
    """The front and the back piece within a shard."""
    return slice(0, tokens // 2), slice(tokens // 2, tokens)


def pieces(rank: int, size: int, tokens: int, layout: Layout) -> list[slice]:
    """Where the pieces of a shard of `tokens` lie in the whole sequence."""
    if layout == "contiguous":
        return [slice(rank * tokens, (rank + 1) * tokens)]
    front, back = tokens // 2, tokens - tokens // 2
    end = size * tokens - rank * back
    return [slice(rank * front, (rank + 1) * front), slice(end - back, end)]


def schedule(rank: int, size: int, tokens: int, causal: bool, layout: Layout | None) -> list[Part]:
    """Part s, for s from 0 to `size`, has the keys of rank (rank - s) % size.

    The rank's own keys come twice, for half of the queries each. They give the backward work to do while the first
    keys arrive, and again while the last gradients go home.
    """
    front, back = halves(tokens)
    if not causal:
        return [Part(front, ALL), *[Part(ALL, ALL)] * (size - 1), Part(back, ALL)]
    if layout == "contiguous":
        of_lower_rank, of_higher_rank = Part(ALL, ALL), Part(NONE, NONE)
    else:
        of_lower_rank, of_higher_rank = Part(ALL, front), Part(back, ALL)
    visitors = [of_lower_rank if step <= rank else of_higher_rank for step in range(1, size)]
    return [Part(front, front, True), *visitors, Part(back, ALL, True)]
