"""This experiment times the grid of the second and third papers: 16k tokens, hidden size 2048, bfloat16."""

from functools import partial

import torch

from ..harness.baselines import FLEX_IMPORTS, IMPLEMENTATIONS
from ..harness.benchmark import BACKWARD, FORWARD, prepare, random_inputs, run_benchmark
from ..harness.store import Experiment, Row, WarmUp

TOKENS = 16384
HIDDEN = 2048
CASES: list[Row] = [
    {"head_dim": head_dim, "causal": causal, "seqlen": 2**power}
    for head_dim in (64, 128, 256)
    for causal in (False, True)
    for power in range(9, 15)
]


def inputs(head_dim: int, seqlen: int) -> list[torch.Tensor]:
    return random_inputs(TOKENS // seqlen, seqlen, HIDDEN // head_dim, head_dim, torch.bfloat16)


def backward_impls(head_dim: int) -> list[str]:
    """Head dim 256 is only in the third paper, which has no v1 and no backward at that size."""
    return ["v2", "v3", "fa2", "cudnn", "fa3", "fa4"] + (["v1", "flex", "standard"] if head_dim < 256 else [])


def measure(head_dim: int, causal: bool, seqlen: int) -> list[Row]:
    tensors = inputs(head_dim, seqlen)
    forward = [name for name in IMPLEMENTATIONS if name != "v1" or head_dim < 256]
    rows = []
    for direction, names in ((FORWARD, forward), (BACKWARD, backward_impls(head_dim))):
        rows += run_benchmark({name: IMPLEMENTATIONS[name] for name in names}, direction, tensors, causal=causal)
    return [{"batch": TOKENS // seqlen, "heads": HIDDEN // head_dim} | row for row in rows]


def _run_once(name: str, head_dim: int, causal: bool, seqlen: int) -> None:
    tensors = inputs(head_dim, seqlen)
    for direction in [FORWARD, BACKWARD] if name in backward_impls(head_dim) else [FORWARD]:
        prepare(IMPLEMENTATIONS[name], direction, tensors, causal=causal)()


WARM_UPS: list[WarmUp] = [
    *(partial(_run_once, "fa4", **case) for case in CASES if case["seqlen"] == 512),
    *(partial(_run_once, "flex", **case) for case in CASES),
    *(partial(_run_once, name, **case) for case in CASES if case["seqlen"] == 512 for name in ("v2", "cudnn")),
    *(partial(_run_once, "v1", **case) for case in CASES if case["seqlen"] == 512 and case["head_dim"] < 256),
    *(partial(_run_once, "v3", **case) for case in CASES if case["seqlen"] in (512, 2048)),
]
EXPERIMENT = Experiment(
    "grid", CASES, measure, ("reference", "v1", "v2", "v3"), warm_ups=WARM_UPS, imports=FLEX_IMPORTS
)
