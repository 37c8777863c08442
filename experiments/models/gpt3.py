"""This experiment times GPT-3's training step (second paper, Table 1), without dropout.

Weights, gradients and AdamW's moments are all bfloat16. With float32 ones the 2.7B model would take half the card.
"""

from functools import partial

import torch

from ..harness.store import Experiment, Row
from ..harness.warm_up import Variant
from .attentions import OURS
from .steps import PARTS, benchmark_steps
from .workloads import IMPORTS, Gpt, Size

SIZES = {"1.3B": Size(24, 2048, 16), "2.7B": Size(32, 2560, 32)}
# The first three are from the training code in Dao-AILab/flash-attention. The last is the most that fits 80 GB.
BATCHES = {("1.3B", 2048): 8, ("1.3B", 8192): 4, ("2.7B", 2048): 4, ("2.7B", 8192): 2}


def flops_per_token(size: Size, parameters: int, seqlen: int) -> int:
    """Count FLOPs as the paper does: attention is not halved for its causal mask, and recomputation is left out."""
    return 6 * parameters + 12 * size.layers * size.hidden * seqlen


def measure(model: str, seqlen: int) -> list[Row]:
    build = partial(Gpt, SIZES[model], BATCHES[model, seqlen], seqlen, torch.bfloat16, 0.0, 0.0)
    rows = benchmark_steps(build, ["v1", "v2", "v3", "standard"], "standard")
    for row in (row for row in rows if row["outcome"] == "ok"):
        row["tflops"] = row["tokens_per_s"] * flops_per_token(SIZES[model], row["parameters"], seqlen) / 1e12
    return rows


CASES = [{"model": model, "seqlen": seqlen} for model, seqlen in BATCHES]
WARM_UPS = [Variant(impl, size.hidden // size.heads, 2048, causal=True) for size in SIZES.values() for impl in OURS]
EXPERIMENT = Experiment("gpt3", CASES, measure, PARTS, warm_ups=WARM_UPS, imports=IMPORTS, on_request=True)
