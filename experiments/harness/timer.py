"""A call can be timed rested or sustained, because an H100 slows by a tenth or more at its power limit."""

import functools
import statistics
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from .store import ask_the_card

Call = Callable[[], object]
REST_CYCLES = 30_000_000  # about 15 ms
BURST_MS = 12
LONG_MS = 50


@functools.cache
def _larger_than_l2() -> torch.Tensor:
    return torch.empty(2**27, dtype=torch.uint8, device="cuda")


def _burst(call: Call, count: int) -> list[float]:
    """Return the milliseconds of `count` calls in a row, each of which finds L2 flushed.

    The GPU idles while the host queues the calls, so the host's time is left out.
    """
    marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    torch.cuda._sleep(REST_CYCLES)
    for start, end in marks:
        _larger_than_l2().zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in marks]


def rested(calls: Mapping[str, Call]) -> dict[str, float]:
    """Return the median milliseconds of calls that are warmed up. They take turns, in three rounds of short bursts.

    A call of over 50 ms outlasts any rest, and is timed once.
    """
    times = {name: _burst(call, 1) for name, call in calls.items()}
    counts = {name: min(max(int(BURST_MS / first), 1), 5) for name, (first,) in times.items() if first < LONG_MS}
    order = list(counts)
    for _ in range(3):
        for name in order:
            times[name] += _burst(calls[name], counts[name])
        order = order[1:] + order[:1]
    return {name: statistics.median(ms) for name, ms in times.items()}


class Sustained(NamedTuple):
    ms: float
    mhz: float | None
    watts: float | None


def sustained(call: Call, seconds: float = 1.5) -> Sustained:
    """Return the mean milliseconds over the second half of an unbroken run, and the mean clock and power in it."""
    count = max(int(seconds * 500 / _burst(call, 1)[0]), 2)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for mark in (start, end):
        for _ in range(count):
            call()
        mark.record()
    start.synchronize()
    readings = []
    while all(answers := ask_the_card("clocks.sm", "power.draw.instant")) and not end.query():
        readings.append([float(str(text).split()[0]) for text in answers])
    torch.cuda.synchronize()
    mhz, watts = (statistics.mean(each) for each in zip(*readings, strict=True)) if readings else (None, None)
    return Sustained(start.elapsed_time(end) / count, mhz, watts)
