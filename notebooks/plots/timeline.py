"""This schematic shows what overlaps in v3's forward under each switch.

It is computed from clock counts, not traced.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from experiments.v3.ablation import Switches

from .common import COLOURS

LANES = ("producer", "consumer 1", "consumer 2")
STEPS = 8
SHOWN_STEPS = 3
LOOKS = {  # Each kind of work has a text for the legend and a colour.
    "scores": ("$QK^T$ (tensor cores)", COLOURS["v3"]),
    "values": ("$PV$ of the block before (tensor cores)", COLOURS["cudnn"]),
    "exponentials": ("exponentials", COLOURS["fa3"]),
    "arithmetic": ("other arithmetic", COLOURS["v1"]),
    "loads": ("asking for K and V", COLOURS["v2"]),
}
MATMULS = ("scores", "values")


class Clocks(NamedTuple):
    """These are the clocks that one step of one consumer takes, if it has each unit to itself."""

    scores: int
    values: int
    exponentials: int
    arithmetic: int  # This waits for both matmuls, because it rounds P and rescales O.
    loads: int  # The loads happen once for both consumers.


class Span(NamedTuple):
    lane: int
    work: str
    start: int
    end: int


def schedule(switches: Switches, clocks: Clocks) -> Iterator[Span]:
    """With ping-pong the consumers take turns. Without it they run in step, sharing each unit at half its speed."""
    teams = [(1,), (2,)] if switches.pingpong else [(1, 2)]
    ready = dict.fromkeys(teams, 0)
    tensor_cores_free = 0
    exponentials_free = 0
    for _ in range(STEPS):
        for team in teams:
            own = Clocks(*(len(team) * count for count in clocks))
            scores = max(ready[team], tensor_cores_free)
            values = scores + own.scores
            tensor_cores_free = values + own.values
            exponentials = max(values if switches.overlap else tensor_cores_free, exponentials_free)
            exponentials_free = exponentials + own.exponentials
            arithmetic = max(exponentials_free, tensor_cores_free)
            ready[team] = arithmetic + own.arithmetic
            for work, start, count in zip(
                Clocks._fields, (scores, values, exponentials, arithmetic), own, strict=False
            ):
                yield from (Span(lane, work, start, start + count) for lane in team)
        last = teams[-1]
        if switches.specialised:  # The producer loads as soon as a buffer is empty.
            yield Span(0, "loads", tensor_cores_free, tensor_cores_free + clocks.loads)
        else:
            yield Span(last[-1], "loads", ready[last], ready[last] + clocks.loads)
            ready[last] += clocks.loads


def period(switches: Switches, clocks: Clocks) -> int:
    """Return the clocks from one step to the next, once the schedule has settled."""
    *_, before, last = (span.start for span in schedule(switches, clocks) if span.lane == 1 and span.work == "scores")
    return last - before


def busy_share(switches: Switches, clocks: Clocks) -> float:
    return 2 * (clocks.scores + clocks.values) / period(switches, clocks)


def draw(variants: Mapping[str, Switches], clocks: Clocks) -> Figure:
    """Draw a panel for each variant. A consumer's lane has its matmuls above, and the work of its threads below."""
    figure, panels = plt.subplots(-(-len(variants) // 2), 2, figsize=(13, 7), sharex=True, sharey=True)
    for axes, (name, switches) in zip(panels.T.flat, variants.items(), strict=False):
        for span in schedule(switches, clocks):
            top = span.lane - (0.38 if span.work in MATMULS else 0 if span.lane else 0.19)
            axes.broken_barh([(span.start, span.end - span.start)], (top, 0.38), facecolor=LOOKS[span.work][1])
        worst = "" if switches.pingpong else " if in step"
        axes.set_title(f"{name}: tensor cores {busy_share(switches, clocks):.0%} busy{worst}")
        axes.set_yticks(range(len(LANES)), LANES)
        axes.grid(axis="y", visible=False)
    longest = max(period(switches, clocks) for switches in variants.values())
    panels[0, 0].set(xlim=(0, SHOWN_STEPS * longest), ylim=(len(LANES) - 0.45, -0.45))
    plt.setp(panels[-1], xlabel="clocks")
    handles = [Patch(color=colour, label=label) for label, colour in LOOKS.values()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure
