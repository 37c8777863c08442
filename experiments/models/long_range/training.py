"""This experiment trains on ListOps from one seed with each attention, and tracks accuracy (first paper, Table 3).

The model and batch are the published ones. To need a tenth of their 5,000 steps, the recipe has a higher learning rate,
no dropout (no example is seen twice), and reads the answer off the first token where they take the mean of all.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from ...harness import benchmark
from ...harness.baselines import Attend, UnavailableError
from ...harness.store import SEED, Experiment, Row
from .attentions import PARTS, attention, check, pattern
from .encoder import Classifier, adamw, train_step
from .listops import Examples, generate, guesses
from .tasks import ARENA, Task

TASK = ARENA["ListOps"]
IMPLS = ("standard", "v1", "v1 sparse")
STEPS = 500
WARM_UP = 20
RATE = 1e-3
HELD_OUT = 2000
JUDGED_AT = (0, 10, 20, 40, 80, 160, 320)  # The model is evaluated at these steps, and at the end.
JUDGED_AT_ONCE = 64


@functools.cache
def _examples() -> tuple[Examples, Examples]:
    rng = np.random.default_rng(SEED)
    return generate(STEPS * TASK.batch, TASK.seqlen, rng), generate(HELD_OUT, TASK.seqlen, rng)


def _batches(examples: Examples, size: int) -> list[tuple[Tensor, Tensor]]:
    tokens, answers = (torch.from_numpy(array).to(benchmark.DEVICE).long() for array in examples)
    return list(zip(tokens[None].split(size, 1), answers.split(size), strict=True))


@torch.no_grad()
def _judge(model: Classifier, held_out: Examples) -> Row:
    batches = _batches(held_out, JUDGED_AT_ONCE)
    logits = torch.cat([model(documents) for documents, _ in batches])
    answers = torch.cat([answers for _, answers in batches])
    loss = torch.nn.functional.cross_entropy(logits, answers)
    return {"accuracy": (logits.argmax(1) == answers).float().mean().item(), "loss": loss.item()}


def curve(task: Task, attend: Attend, train: Examples, held_out: Examples) -> list[Row]:
    """Train for one pass over `train`. The learning rate rises, then falls linearly to 0."""
    torch.manual_seed(SEED)
    model = Classifier(task, attend, 0.0, "first").to(benchmark.DEVICE)
    optimizer = adamw(model, RATE)
    batches = _batches(train, task.batch)
    rows = []
    for step, batch in enumerate(batches):
        if step in JUDGED_AT:
            rows.append({"step": step} | _judge(model, held_out))
        optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / WARM_UP, 1 - step / len(batches))
        train_step(model, optimizer, *batch)
    return [*rows, {"step": len(batches)} | _judge(model, held_out)]


def measure(impl: str) -> list[Row]:
    try:
        check(impl, TASK.seqlen, 0.0)
        rows = curve(TASK, attention(impl, pattern(impl, TASK.seqlen)), *_examples())
    except (torch.OutOfMemoryError, UnavailableError) as error:
        return [{"outcome": benchmark.outcome_of(impl, error)}]
    shared = {"held_out": HELD_OUT} | guesses(*_examples())
    return [{"outcome": "ok"} | row | shared for row in rows]


WARM_UPS = [functools.partial(check, impl, TASK.seqlen, 0.0) for impl in IMPLS if impl != "standard"]
EXPERIMENT = Experiment(
    "lra_listops", [{"impl": impl} for impl in IMPLS], measure, PARTS, warm_ups=WARM_UPS, on_request=True
)
