"""This module simulates one SM of an H100, so that a pipeline can run without a GPU.

A warpgroup is a Python generator. It starts jobs on the SM's three units, and yields whatever it has to wait for. A job
reads and writes its tensors only when it ends, so a missing wait gives a wrong result, as it would on the card.

A warpgroup's jobs on one unit run in order, and warpgroups that use a unit at the same time share it equally. Nothing
but the jobs takes time, so the clocks show what can overlap with what, and do not predict a kernel's rate.
"""

from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

TMA, TENSOR_CORES, EXPONENTIALS = "TMA", "tensor cores", "exponentials"
FLOPS_PER_CLOCK = 4096
EXPONENTIALS_PER_CLOCK = 16
# These two are round figures for a copy that L2 serves. Tiles count as 16-bit, whatever their dtype here.
BYTES_PER_CLOCK = 64
COPY_LATENCY = 600


@dataclass(eq=False)
class Job:
    owner: int  # The producer is 0, and the consumers follow.
    unit: str
    name: str
    clocks_left: float
    effect: Callable[[], Any]
    then: Callable[[], None] | None
    not_before: float
    start: float | None = None
    done: bool = False
    value: Any = None


class Span(NamedTuple):
    owner: int
    unit: str
    name: str
    start: float
    end: float


class Barrier:
    """A barrier opens each time that it has seen `arrivals` more arrivals."""

    def __init__(self, arrivals: int) -> None:
        self.arrivals = arrivals
        self.arrived = 0

    def arrive(self) -> None:
        self.arrived += 1

    def opened(self, times: int) -> "Opening":
        """Return something to yield, which waits until the barrier has opened this many times."""
        return Opening(self, times)


class Opening(NamedTuple):
    barrier: Barrier
    times: int
    value: None = None

    @property
    def done(self) -> bool:
        return self.barrier.arrived >= self.times * self.barrier.arrivals


Warpgroup = Generator[Job | Opening, Any, Any]


class SM:
    """`late` holds the second consumer's first matmul back by that many clocks."""

    def __init__(self, late: float = 0) -> None:
        self.clock = 0.0
        self.spans: list[Span] = []
        self.turn = [Barrier(1), Barrier(1)]  # Ping-pong uses one for each consumer.
        self._delays = {2: late}
        self._jobs: list[Job] = []
        self._running = 0

    def copy(self, source: Tensor, target: Tensor, then: Callable[[], None] | None = None) -> Job:
        clocks = 2 * source.numel() / BYTES_PER_CLOCK
        return self._start(TMA, "load", clocks, lambda: target.copy_(source), then, COPY_LATENCY)

    def add(self, source: Tensor, target: Tensor) -> Job:
        """Have TMA add a float32 tile to a sum in HBM."""
        clocks = 4 * source.numel() / BYTES_PER_CLOCK
        return self._start(TMA, "add", clocks, lambda: target.add_(source), None, COPY_LATENCY)

    def matmul(self, a: Tensor, b: Tensor, name: str, then: Callable[[], None] | None = None) -> Job:
        clocks = 2 * a.numel() * b.shape[1] / FLOPS_PER_CLOCK
        return self._start(TENSOR_CORES, name, clocks, lambda: a @ b, then, self._delays.pop(self._running, 0))

    def exp(self, function: Callable[..., Any], scores: Tensor, *others: Any) -> Job:
        """Call a function that takes one exponential for each score."""
        clocks = scores.numel() / EXPONENTIALS_PER_CLOCK
        return self._start(EXPONENTIALS, "softmax", clocks, lambda: function(scores, *others), None, 0)

    def run(self, *warpgroups: Warpgroup) -> list[Any]:
        """Run the warpgroups to their ends, and return what each returned."""
        results: list[Any] = [None] * len(warpgroups)
        waits: dict[int, Job | Opening | None] = dict.fromkeys(range(len(warpgroups)))
        while waits or self._jobs:
            ready = [(owner, wait) for owner, wait in waits.items() if wait is None or wait.done]
            if not ready:
                self._advance()
            for self._running, wait in ready:
                try:
                    waits[self._running] = warpgroups[self._running].send(None if wait is None else wait.value)
                except StopIteration as end:
                    results[self._running] = end.value
                    del waits[self._running]
        return results

    def gaps(self) -> list[tuple[float, float]]:
        """Return the start and the end of each time, after the first matmul, in which the tensor cores had no work."""
        busy = sorted((span.start, span.end) for span in self.spans if span.unit == TENSOR_CORES)
        gaps, until = [], busy[0][0]
        for start, end in busy:
            if start > until:
                gaps.append((until, start))
            until = max(until, end)
        return gaps

    @property
    def idle(self) -> float:
        return float(sum(end - start for start, end in self.gaps()))

    def _start(
        self, unit: str, name: str, clocks: float, effect: Callable, then: Callable[[], None] | None, delay: float
    ) -> Job:
        self._jobs.append(Job(self._running, unit, name, clocks, effect, then, self.clock + delay))
        return self._jobs[-1]

    def _advance(self) -> None:
        """Move the clock to the next moment at which a job starts or ends."""
        if not self._jobs:
            raise RuntimeError(f"Deadlock at clock {self.clock:.0f}: every warpgroup waits, and no job is running")
        heads = {(job.owner, job.unit): job for job in reversed(self._jobs)}.values()
        active = [job for job in heads if job.not_before <= self.clock]
        sharers = Counter(job.unit for job in active)
        ends = {job: self.clock + job.clocks_left * sharers[job.unit] for job in active}
        before = self.clock
        self.clock = min(ends.get(job, job.not_before) for job in heads)
        for job in active:
            job.start = before if job.start is None else job.start
            job.clocks_left -= (self.clock - before) / sharers[job.unit]
            if ends[job] <= self.clock:
                self._jobs.remove(job)
                self.spans.append(Span(job.owner, job.unit, job.name, job.start, self.clock))
                job.value = job.effect()
                job.done = True
                if job.then:
                    job.then()
