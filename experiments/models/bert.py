"""This experiment times BERT-large's training step (first paper, Table 1).

PyTorch's fused kernels stand for MLPerf 1.1's Apex FMHA.
"""

from functools import partial

from ..harness.store import Experiment, Row
from ..harness.warm_up import Variant
from .attentions import NONE
from .steps import PARTS, benchmark_steps
from .workloads import IMPORTS, Bert, Size

SIZES = {"large": Size(24, 1024, 16, vocabulary=30528)}
BATCH = 56  # The paper has 448 sequences on eight GPUs.
DROPOUT = 0.1
FUSED = ["cudnn", "efficient"]  # These are the backends of SDPA that take a mask.


def measure(model: str, seqlen: int) -> list[Row]:
    return benchmark_steps(
        partial(Bert, SIZES[model], BATCH, seqlen, DROPOUT), ["v1", "v2", NONE, *FUSED, "eager"], "eager"
    )


CASES = [{"model": "large", "seqlen": 512}]
WARM_UPS = [Variant(impl, 64, padded=True, dropout_p=p) for impl in ("v1", "v2") for p in (DROPOUT, 0.0)]
EXPERIMENT = Experiment("bert", CASES, measure, PARTS, warm_ups=WARM_UPS, imports=IMPORTS, on_request=True)
