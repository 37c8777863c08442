"""This ablation compares normalising O once at the end with doing so at every step (second paper, section 3.1)."""

from functools import partial
from typing import Any

from torch import Tensor

from flashtrio.api import platform
from flashtrio.v2.config import forward_tiles

from ..harness.baselines import IMPLEMENTATIONS, Attend
from ..harness.benchmark import FORWARD, run_benchmark
from ..harness.store import Experiment, Row
from ..v3 import grid

PARTS = ("v2", "v2_ablation")


def ablation_forward(q: Tensor, k: Tensor, v: Tensor, **switches: Any) -> Tensor:
    from flashtrio.v2.ablation.loops import forward

    return forward(q, k, v, **switches)[0]


def measure(head_dim: int, seqlen: int) -> list[Row]:
    impls: dict[str, Attend] = {
        "v2": IMPLEMENTATIONS["v2"],
        "late": ablation_forward,
        "every step": partial(ablation_forward, late=False),
    }
    tensors = grid.inputs(head_dim, seqlen)
    tiles = forward_tiles(head_dim, tensors[0].dtype, platform.is_hopper(tensors[0].device), False)
    return [row | {"block_k": tiles.block_k} for row in run_benchmark(impls, FORWARD, tensors)]


def _run_once(late: bool, head_dim: int, seqlen: int) -> None:
    ablation_forward(*grid.inputs(head_dim, seqlen)[:3], late=late)


CASES = [{"head_dim": head_dim, "seqlen": 4096} for head_dim in (64, 128)]
WARM_UPS = [partial(_run_once, late, **case) for case in CASES for late in (True, False)]
EXPERIMENT = Experiment("v2_late", CASES, measure, PARTS, warm_ups=WARM_UPS)
