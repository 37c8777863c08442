"""This module checks attentions inside a model, and then times the model's training step with each."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..harness.baselines import UnavailableError
from ..harness.benchmark import outcome_of
from ..harness.store import Row
from .attentions import NONE, OURS, RECOMPUTED, REFUSALS, use
from .workloads import Workload

PARTS = ("transformers", "v1", "v2", "v3", "v3_variants")
CHECKED_LAYERS = 2
CHECKED_TOKENS = 8192
# The tolerance is relative. Rounding to bfloat16 gives about 0.01, and a wrong scale or mask over 0.2.
TOLERANCE = 0.05
TIMED_STEPS = 2
MEMORY_SHARE = 0.97  # CUDA loads each kernel at its first launch, and needs room outside torch's cache for that.


def benchmark_steps(build: Callable[[], Workload], names: Sequence[str], baseline: str) -> list[Row]:
    """Return a row for each attention, with its step time or why it has none.

    An attention whose gradients differ from the baseline's stops the run.
    """
    rows: dict[str, Row] = {}
    gc.collect()  # Free the previous case's model.
    with _headroom(), _recording_failure(rows, *names):
        workload = build()
        expected = _gradients(workload, baseline)
        for name in (name for name in names if name not in (baseline, NONE)):
            with _recording_failure(rows, name):
                rows[name] = {"error": _checked(name, _gradients(workload, name), expected)}
        del expected
        optimiser = _optimiser(workload)
        for name in (name for name in names if "outcome" not in rows.get(name, {})):
            with _recording_failure(rows, name):
                rows[name] = rows.get(name, {}) | _largest_that_fits(workload, optimiser, name)
    return [{"impl": name} | rows[name] for name in names]


@contextlib.contextmanager
def _headroom() -> Iterator[None]:
    share = torch.cuda.get_per_process_memory_fraction()
    torch.cuda.set_per_process_memory_fraction(min(share, MEMORY_SHARE))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(share)


@contextlib.contextmanager
def _recording_failure(rows: dict[str, Row], *names: str) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, UnavailableError) as error:
        rows |= {name: {"outcome": outcome_of(name, error)} for name in names}


def _backward(workload: Workload, name: str, batch: int) -> Tensor:
    use(workload.model, name)
    try:
        return workload.backward(batch)
    except torch.OutOfMemoryError:
        raise
    except REFUSALS.get(name, ()) as refusal:
        raise UnavailableError(str(refusal)) from refusal


def _gradients(workload: Workload, name: str) -> list[Tensor]:
    """Return attention's gradients, without dropout. A new model's loss hardly depends on attention, but these do."""
    batch, seqlen = workload.tokens.shape
    workload.model.eval().zero_grad()
    with workload.cut_to(CHECKED_LAYERS):
        _backward(workload, name, min(batch, 2, max(CHECKED_TOKENS // seqlen, 1)))
    return [gradient.float() for gradient in workload.attention_gradients()]


def _checked(name: str, gradients: list[Tensor], expected: list[Tensor]) -> float:
    errors = torch.stack([(got - want).norm() / want.norm() for got, want in zip(gradients, expected, strict=True)])
    if not (error := errors.max().item()) < TOLERANCE:
        raise ArithmeticError(f"{name} is wrong: the model's gradients differ from the baseline's by {error:.3g}")
    return error


def _optimiser(workload: Workload) -> torch.optim.Optimizer:
    """Return AdamW with its state allocated, so that the first attention to run finds no more room than the others."""
    optimiser = torch.optim.AdamW(workload.model.train().parameters(), lr=1e-5, weight_decay=0.1, fused=True)
    optimiser.zero_grad()
    torch.cuda.empty_cache()
    for parameter in workload.model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimiser.step()
    optimiser.zero_grad()
    torch.cuda.empty_cache()
    return optimiser


def _largest_that_fits(workload: Workload, optimiser: torch.optim.Optimizer, name: str) -> Row:
    """Time the largest batch that fits, halving it as a user would.

    Recomputing attention costs more, so it comes last.
    """
    full, seqlen = workload.tokens.shape
    attempts = [(name, full >> halvings) for halvings in range(full.bit_length())]
    for variant, batch in attempts + ([(RECOMPUTED[name], 1)] if name in RECOMPUTED else []):
        with contextlib.suppress(torch.OutOfMemoryError):
            ms, gib = _time(workload, optimiser, variant, batch)
            if name not in OURS:
                # Otherwise the next attention's small tensors would split the huge cached blocks of S and P.
                torch.cuda.empty_cache()
            row = {"outcome": "ok", "batch": batch, "recomputed": variant != name, "ms": ms, "gib": gib}
            return row | {"tokens_per_s": batch * seqlen / ms * 1e3, "parameters": workload.model.num_parameters()}
        optimiser.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
    raise torch.OutOfMemoryError(f"{name} does not fit with one sequence")


def _time(workload: Workload, optimiser: torch.optim.Optimizer, name: str, batch: int) -> tuple[float, float]:
    """Return the wall-clock milliseconds of the fastest step after a warm-up, and the peak memory in GiB."""

    def step() -> float:
        start = time.perf_counter()
        loss = _backward(workload, name, batch)
        optimiser.step()
        optimiser.zero_grad()
        if not loss.isfinite():  # This waits for the GPU.
            raise ArithmeticError(f"{name} is wrong: the loss is {loss.item()}")
        return (time.perf_counter() - start) * 1e3

    step()
    torch.cuda.reset_peak_memory_stats()
    retries = torch.cuda.memory_stats()["num_alloc_retries"]
    ms = min(step() for _ in range(TIMED_STEPS))
    memory = torch.cuda.memory_stats()
    if memory["num_alloc_retries"] - retries >= TIMED_STEPS:
        raise torch.OutOfMemoryError(f"{name} fits only by emptying torch's cache in each step, which is slow")
    return ms, memory["allocated_bytes.all.peak"] / 2**30
