"""This experiment times both passes of v3, cuDNN and the official FA3 on shapes outside the papers' grid."""

from functools import partial

import torch

from ..harness.baselines import IMPLEMENTATIONS
from ..harness.benchmark import BACKWARD, FORWARD, prepare, random_inputs, run_benchmark
from ..harness.store import Experiment, Row

FA3_HEAD_DIMS = (64, 128, 256)
CENTRE = {  # Every case is a change to this cell of the grid.
    "batch": 4,
    "seqlen": 4096,
    "heads": 16,
    "kv_heads": 16,
    "head_dim": 128,
    "dtype": "bfloat16",
    "causal": False,
    "deterministic": False,
}
CHANGES: dict[str, Row] = {
    "N 1000": {"batch": 16, "seqlen": 1000},
    "N 1000, causal": {"batch": 16, "seqlen": 1000, "causal": True},
    "N 3000, causal": {"batch": 5, "seqlen": 3000, "causal": True},
    "N 64k, 4 heads, causal": {"batch": 1, "seqlen": 65536, "heads": 4, "kv_heads": 4, "causal": True},
    "batch 1, 4 heads": {"batch": 1, "heads": 4, "kv_heads": 4},
    "32 heads on 8, causal": {"batch": 2, "heads": 32, "kv_heads": 8, "causal": True},
    "16 heads on 1": {"kv_heads": 1},
    "float16": {"dtype": "float16"},
    "d 80": {"head_dim": 80},
    "d 96": {"head_dim": 96},
    "d 192": {"head_dim": 192},
    "deterministic, d 64": {"heads": 32, "kv_heads": 32, "head_dim": 64, "deterministic": True},
    "deterministic, d 128": {"deterministic": True},
    "deterministic, d 128, causal": {"causal": True, "deterministic": True},
    "deterministic, d 256": {"heads": 8, "kv_heads": 8, "head_dim": 256, "deterministic": True},
}
CASES: list[Row] = [{"case": name} | CENTRE | changes for name, changes in CHANGES.items()]


def left_out(head_dim: int, deterministic: bool) -> dict[str, str]:
    """Return the rivals that would run, but not do the same work, and why."""
    reasons = {}
    if head_dim not in FA3_HEAD_DIMS:
        reasons["fa3"] = "a build with only head dims 64, 128 and 256 would run the next larger kernel"
    if deterministic:
        reasons["cudnn"] = "SDPA has no argument that makes its backward deterministic"
    return reasons


def measure(case: str, dtype: str, causal: bool, deterministic: bool, **shape: int) -> list[Row]:
    tensors = random_inputs(dtype=getattr(torch, dtype), **shape)
    reasons = left_out(shape["head_dim"], deterministic)
    impls = {name: IMPLEMENTATIONS[name] for name in ("v3", "cudnn", "fa3") if name not in reasons}
    options = {"deterministic": True} if deterministic else {}
    rows = []
    # The forward is always deterministic, so those cases time only the backward.
    for direction in [BACKWARD] if deterministic else [FORWARD, BACKWARD]:
        rows += run_benchmark(impls, direction, tensors, causal=causal, **options)
        rows += [{"pass": direction, "impl": name, "outcome": f"skipped: {why}"} for name, why in reasons.items()]
    return rows


def _run_once(name: str, case: str, dtype: str, causal: bool, deterministic: bool, **shape: int) -> None:
    if name not in left_out(shape["head_dim"], deterministic):
        tensors = random_inputs(dtype=getattr(torch, dtype), **shape)
        options = {"deterministic": True} if deterministic else {}
        for direction in (FORWARD, BACKWARD):
            prepare(IMPLEMENTATIONS[name], direction, tensors, causal=causal, **options)()


WARM_UPS = [partial(_run_once, name, **case) for case in CASES for name in ("v3", "cudnn")]
EXPERIMENT = Experiment("off_grid", CASES, measure, ("v3", "v3_deterministic"), "hopper", WARM_UPS)
