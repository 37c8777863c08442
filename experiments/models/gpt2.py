"""This experiment times GPT-2's training step (first paper, Tables 2 and 4).

As in the paper, the weights are float32 and the step runs under autocast.
"""

from functools import partial

import torch

from ..harness.store import Experiment, Row
from ..harness.warm_up import Variant
from .attentions import NONE, OURS
from .steps import PARTS, benchmark_steps
from .workloads import IMPORTS, Gpt, Size

SIZES = {"small": Size(12, 768, 12), "medium": Size(24, 1024, 16)}
# A step has the largest power of two of tokens with which eager attention at 1k fits in 80 GB.
TOKENS = {"small": 32768, "medium": 16384}
DROPOUT = 0.1
CONTEXT = 1024


def measure(model: str, seqlen: int, dropout: bool) -> list[Row]:
    """`dropout` switches attention's dropout. The other layers always have theirs."""
    names = [*OURS, *[NONE] * dropout, "megatron", "eager"]
    build = partial(Gpt, SIZES[model], TOKENS[model] // seqlen, seqlen, torch.float32, DROPOUT * dropout, DROPOUT)
    return benchmark_steps(build, names, "eager")


CASES = [
    {"model": model, "seqlen": seqlen, "dropout": dropout}
    for model in SIZES
    for seqlen in (CONTEXT, 2 * CONTEXT, 4 * CONTEXT)
    for dropout in (True, False)
]
WARM_UPS = [
    *(Variant(impl, 64, causal=True, dropout_p=p) for impl in ("v1", "v2") for p in (DROPOUT, 0.0)),
    *(Variant("v3", 64, seqlen, causal=True, dropout_p=p) for seqlen in (CONTEXT, 2 * CONTEXT) for p in (DROPOUT, 0.0)),
]
EXPERIMENT = Experiment("gpt2", CASES, measure, PARTS, warm_ups=WARM_UPS, imports=IMPORTS, on_request=True)
