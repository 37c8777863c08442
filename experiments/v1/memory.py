"""This experiment measures the peak memory of forward + backward by length (first paper, Figure 3 and Table 21).

The inputs are included, as in the right panel of that figure.
"""

import torch
from torch import Tensor

from ..harness.baselines import IMPLEMENTATIONS, Attend
from ..harness.benchmark import BOTH, checker, prepare, random_inputs
from ..harness.store import Experiment, Row

BATCH = 16
HEADS = 8
HEAD_DIM = 64


def peak_mib(attend: Attend, tensors: list[Tensor]) -> tuple[float, object]:
    """Return the peak memory of one forward + backward, and its gradients."""
    others = torch.cuda.memory_allocated() - sum(x.nbytes for x in tensors)
    torch.cuda.reset_peak_memory_stats()
    gradients = prepare(attend, BOTH, tensors)()
    return (torch.cuda.max_memory_allocated() - others) / 2**20, gradients


def measure(seqlen: int, impl: str) -> list[Row]:
    try:
        tensors = random_inputs(BATCH, seqlen, HEADS, HEAD_DIM, torch.float16)
        mib, gradients = peak_mib(IMPLEMENTATIONS[impl], tensors)
    except torch.OutOfMemoryError:
        return [{"outcome": "out of memory"}]
    checker(BOTH, tensors)(impl, gradients)
    return [{"outcome": "ok", "mib": mib}]


CASES = [{"seqlen": 2**power, "impl": impl} for power in range(7, 17) for impl in ("standard", "v1")]
EXPERIMENT = Experiment("memory", CASES, measure, ("reference", "v1"))
