"""This ablation compares a program for each block of queries with one for each head (second paper, section 3.2)."""

import math
from functools import partial

import torch

from flashtrio.api import platform
from flashtrio.triton_common.config import TileConfig
from flashtrio.v2.config import forward_tiles

from ..harness.baselines import IMPLEMENTATIONS, Attend
from ..harness.benchmark import FORWARD, random_inputs, run_benchmark
from ..harness.store import Experiment, Row
from .late_normalisation import PARTS, ablation_forward

HEADS = 4
HEAD_DIM = 128
SEQLEN = 4096
DTYPE = torch.bfloat16
# v2's tiles count on several programs sharing an SM. A program that has one to itself does better with more warps.
HOPPER_WIDE = TileConfig(block_q=128, block_k=64, warps=8, stages=3)
GENERAL_WIDE = TileConfig(block_q=128, block_k=32, warps=8, stages=3)


def busy_share(programs: int, sms: int) -> float:
    """Return the share of time that the SMs are busy.

    Equal programs are dealt out to the SMs, and all wait for the SM that got the most.
    """
    return programs / (sms * math.ceil(programs / sms))


def measure(batch: int, heads: int, seqlen: int) -> list[Row]:
    tensors = random_inputs(batch, seqlen, heads, HEAD_DIM, DTYPE)
    hopper = platform.is_hopper(tensors[0].device)
    impls: dict[str, Attend] = {
        "v2": IMPLEMENTATIONS["v2"],
        "by block": ablation_forward,
        "by head": partial(ablation_forward, parallel=False),
        "by head, wide": partial(ablation_forward, parallel=False, tiles=HOPPER_WIDE if hopper else GENERAL_WIDE),
    }
    blocks = seqlen // forward_tiles(HEAD_DIM, DTYPE, hopper, False).block_q
    return [
        row | {"programs": batch * heads * (1 if row["impl"].startswith("by head") else blocks)}
        for row in run_benchmark(impls, FORWARD, tensors)
    ]


CASES = [{"batch": batch, "heads": HEADS, "seqlen": SEQLEN} for batch in (1, 2, 4, 8, 16, 24, 32, 36, 48, 64, 128)]
EXPERIMENT = Experiment("v2_parallel", CASES, measure, PARTS)
