"""This experiment measures a training step's time and memory at each task's shape (first paper, Tables 3 and 6)."""

import functools
from functools import partial

import torch
from torch import Tensor

from ...harness import benchmark
from ...harness.baselines import UnavailableError
from ...harness.store import Experiment, Row
from ...harness.timer import Call, rested
from .attentions import PARTS, attention, check, pattern
from .encoder import Classifier, adamw, train_step
from .tasks import DROPOUT, HEADS, TASKS, Task

IMPLS = ("standard", "v1", "v1 sparse", "v2", "v2 sparse", "none")
SLOW_FROM = 2**16
WARM_UP_TOKENS = 1024


def random_batch(task: Task) -> tuple[Tensor, Tensor]:
    """Return random documents, of which up to half is padding, and labels. Padding speeds up no attention here."""
    shape = task.documents, task.batch
    documents = torch.randint(1, task.vocabulary, (*shape, task.seqlen), device=benchmark.DEVICE)
    lengths = torch.randint(task.seqlen // 2, task.seqlen + 1, (*shape, 1), device=benchmark.DEVICE)
    documents *= torch.arange(task.seqlen, device=benchmark.DEVICE) < lengths
    return documents, torch.randint(task.classes, (task.batch,), device=benchmark.DEVICE)


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    """A graph cannot be captured on the default stream, and cuBLAS keeps a workspace for each other one."""
    return torch.cuda.Stream()


def captured(step: Call, optimizer: torch.optim.Optimizer) -> Call:
    """Capture a warmed-up step as a CUDA graph. With models this small, the host would set an eager step's time."""
    # Fused AdamW can always be captured. The flag is set only now, because with it an eager step gives a warning.
    optimizer.param_groups[0]["capturable"] = True
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=_side_stream()):
        step()
    graph.replay()  # The first replay also uploads the graph.
    return graph.replay


def _time_step(task: Task, impl: str) -> Row:
    if impl != "none":
        check(impl, task.seqlen, DROPOUT)
    others = torch.cuda.memory_allocated()
    blocks = pattern(impl, task.seqlen)
    model = Classifier(task, attention(impl, blocks), DROPOUT, "mean").to(benchmark.DEVICE)
    optimizer = adamw(model, 1e-4)
    documents, labels = random_batch(task)
    step = partial(train_step, model, optimizer, documents, labels)

    torch.cuda.reset_peak_memory_stats()
    if task.seqlen >= SLOW_FROM and blocks is None and impl != "none":
        # A step takes seconds, so it runs once, and the host's time is negligible.
        # A short step first loads the kernels.
        train_step(model, optimizer, documents[..., :WARM_UP_TOKENS], labels)
        ms = rested({impl: step})[impl]
        peak = torch.cuda.max_memory_allocated()
    else:
        step()
        peak = torch.cuda.max_memory_allocated()
        ms = rested({impl: captured(step, optimizer)})[impl]
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise ArithmeticError(f"training with {impl} left weights that are not finite")
    density = 1.0 if blocks is None else blocks.blocks.float().mean().item()
    return {"outcome": "ok", "density": density, "ms": ms, "mib": (peak - others) / 2**20}


def measure(task: str, impl: str) -> list[Row]:
    shape = TASKS[task]
    row: Row = {"seqlen": shape.seqlen, "batch": shape.batch, "heads": HEADS, "documents": shape.documents}
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(_side_stream()):
            return [row | _time_step(shape, impl)]
    except (torch.OutOfMemoryError, UnavailableError) as error:
        return [row | {"outcome": benchmark.outcome_of(impl, error)}]


CASES = [{"task": task, "impl": impl} for task in TASKS for impl in IMPLS]
WARM_UPS = [partial(check, impl, TASKS["ListOps"].seqlen, DROPOUT) for impl in IMPLS if impl.startswith("v")]
EXPERIMENT = Experiment("lra_steps", CASES, measure, PARTS, warm_ups=WARM_UPS, on_request=True)
