"""This experiment times forward + backward of v1 and standard attention (first paper, Figure 3 left, Tables 11-20)."""

import torch

from ..harness.baselines import IMPLEMENTATIONS
from ..harness.benchmark import BOTH, padding_mask, random_inputs, run_benchmark
from ..harness.store import Experiment, Row
from ..harness.warm_up import Variant

BATCH = 16
HEADS = 8
HEAD_DIM = 64
DROPOUT = 0.1


def measure(mask: bool, dropout: bool, seqlen: int) -> list[Row]:
    tensors = random_inputs(BATCH, seqlen, HEADS, HEAD_DIM, torch.float16)
    options = {"mask": padding_mask(BATCH, seqlen) if mask else None, "dropout_p": DROPOUT * dropout}
    return run_benchmark({name: IMPLEMENTATIONS[name] for name in ("standard", "v1")}, BOTH, tensors, **options)


CASES = [
    {"mask": mask, "dropout": dropout, "seqlen": 2**power}
    for mask, dropout in ((False, False), (True, False), (False, True), (True, True))
    for power in range(7, 13)
]
WARM_UPS = [
    Variant("v1", HEAD_DIM, dtype=torch.float16, padded=mask, dropout_p=p)
    for mask in (False, True)
    for p in (0, DROPOUT)
]
EXPERIMENT = Experiment("speedup", CASES, measure, ("reference", "v1"), warm_ups=WARM_UPS)
