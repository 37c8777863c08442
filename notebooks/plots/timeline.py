"""This module draws what each warpgroup of a simulated SM did, and when. None of it is a measurement."""

from collections import Counter
from collections.abc import Mapping

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from .common import COLOURS, save
from .v3_machine import EXPONENTIALS, SM, TENSOR_CORES

LANES = ("TMA", "consumer 1", "consumer 2")
SHOWN_BLOCKS = 8
IDLE = "#f9dcdc"
LOOKS = {  # Each kind of job has a text for the legend and a colour.
    "load": ("load (TMA)", COLOURS["v2"]),
    "S": ("$QK^T$", COLOURS["v3"]),
    "PV": ("$PV$", "#3d9bd1"),
    "dP": ("$dP$", "#3d9bd1"),
    "gradient": ("$dV$, $dK$ and $dQ$", COLOURS["v3 fp8"]),
    "softmax": ("softmax", COLOURS["fa3"]),
    "add": ("add to $dQ$ (TMA)", "#555555"),
}
CAPTION = "A simulation of one SM, not a measurement. The numbers count blocks"


def stages(runs: Mapping[int, SM]) -> None:
    """Draw the fewest and the most stages of `runs`."""
    few, many = min(runs), max(runs)
    names = {count: f"{count} stage{'s' * (count > 1)}" for count in (few, many)}
    if runs[many].idle < runs[few].idle:
        title = f"With {names[many]}, the next block loads while this one is in use, and the tensor cores wait less"
    else:
        title = "Among these runs, more stages do not shorten the tensor cores' waits"
    _draw({name: runs[count] for count, name in names.items()}, "v3-stages", title)


def schedules(runs: Mapping[str, SM]) -> None:
    """The first of `runs` is the serial schedule."""
    serial, *others = runs
    if all(runs[name].idle < runs[serial].idle for name in others):
        title = "Overlap and ping-pong are two ways to keep the tensor cores busy during the softmax"
    else:
        title = "At these sizes, not every schedule leaves the tensor cores less idle than the serial one"
    _draw(runs, "v3-timeline", title)


def backward(sm: SM) -> None:
    _draw({"": sm}, "v3-backward-timeline", "A step of the backward has five matmuls to one softmax")


def _draw(runs: Mapping[str, SM], name: str, title: str) -> None:
    size = 11.5, 1.3 + 1.6 * len(runs)
    figure, panels = plt.subplots(len(runs), figsize=size, sharex=True, squeeze=False)
    right = 1.01 * max(_shown_until(sm) for sm in runs.values())
    for axes, (label, sm) in zip(panels.flat, runs.items(), strict=True):
        _panel(axes, sm, right)
        axes.set_title(label, loc="left", weight="bold")
    panels[-1, 0].set(xlim=(0, right), xlabel="clocks")
    used = {span.name for sm in runs.values() for span in sm.spans}
    handles = [Patch(color=colour, label=label) for kind, (label, colour) in LOOKS.items() if kind in used]
    handles += [Patch(color=IDLE, label="tensor cores idle")] if any(sm.idle for sm in runs.values()) else []
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    save(figure, name, title, CAPTION)


def _shown_until(sm: SM) -> float:
    starts = [span.start for span in sm.spans if (span.owner, span.name) == (1, "S")]
    return starts[SHOWN_BLOCKS] if len(starts) > SHOWN_BLOCKS else sm.clock


def _panel(axes: Axes, sm: SM, right: float) -> None:
    """A consumer's lane has its matmuls above, and its softmax below. TMA's has loads above, and additions below."""
    idle = [(start, end - start) for start, end in sm.gaps() if start < right]
    axes.broken_barh(idle, (-0.5, len(LANES)), color=IDLE, linewidth=0)
    counts = Counter[tuple[int, str]]()
    bars: dict[tuple[float, str], list[tuple[float, float]]] = {}
    for span in (span for span in sm.spans if span.start < right):
        top = {TENSOR_CORES: span.owner - 0.42, EXPONENTIALS: span.owner}.get(span.unit, -0.42 * (span.name == "load"))
        bars.setdefault((top, span.name), []).append((span.start, span.end - span.start))
        if span.end - span.start > right / 90 and span.end < right and span.name not in ("gradient", "add"):
            number = str(counts[span.owner, span.name])
            style = {"ha": "center", "va": "center_baseline", "color": "white", "fontsize": 8, "in_layout": False}
            axes.text((span.start + span.end) / 2, top + 0.21, number, None, **style)
        counts[span.owner, span.name] += 1
    for (top, name), extents in bars.items():
        colour = LOOKS[name][1] if name in LOOKS else COLOURS["standard"]
        axes.broken_barh(extents, (top, 0.42), facecolor=colour, edgecolor="white", linewidth=0.6)
    axes.set_yticks(range(len(LANES)), LANES)
    axes.set_ylim(len(LANES) - 0.5, -0.5)
    axes.grid(visible=False)
