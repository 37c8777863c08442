"""This experiment times each of the three steps of standard attention's forward, on the second paper's grid.

It shows where the baseline's time goes, and so why its rate is not smooth in the length.
"""

import torch

from ..harness.benchmark import judge
from ..harness.store import Experiment, Row
from ..harness.timer import rested
from ..v3 import grid

HEAD_DIM = 64


def measure(seqlen: int) -> list[Row]:
    q, k, v = (x.transpose(1, 2).contiguous() for x in grid.inputs(HEAD_DIM, seqlen)[:3])
    q = q * HEAD_DIM**-0.5
    scores = q @ k.mT
    weights = scores.softmax(-1)
    expected = (q[-1, -1, -128:].double() @ k[-1, -1].double().mT).softmax(-1) @ v[-1, -1].double()
    judge("standard attention", ((weights @ v)[-1, -1, -128:] - expected).norm() / expected.norm())

    # Each step writes into a tensor that exists, so that only two N x N matrices are ever held.
    steps = {
        "scores": lambda: torch.matmul(q, k.mT, out=scores),
        "softmax": lambda: torch.softmax(scores, -1, out=weights),
        "values": lambda: weights @ v,
    }
    moved = {"scores": (q, k, scores), "softmax": (scores, weights), "values": (weights, v, q)}
    return [
        {"step": step, "ms": ms, "counted_gb": sum(x.nbytes for x in moved[step]) / 1e9}
        for step, ms in rested(steps).items()
    ]


# At 16k the two matrices take 32 GiB, which an A100 of 40 GB still holds.
CASES = [{"seqlen": 2**power} for power in range(9, 15)]
EXPERIMENT = Experiment("standard_steps", CASES, measure, ())
