"""This experiment times attention at 16k beside a large GEMM, which is its ceiling, both rested and sustained."""

import math
import re
from collections.abc import Mapping

import torch

from ..harness.baselines import IMPLEMENTATIONS
from ..harness.benchmark import BACKWARD, FORWARD, prepare, run_benchmark
from ..harness.store import Experiment, Row
from ..harness.timer import Call, rested, sustained
from ..v3 import grid

GEMM_SIZE = 8192
SEQLEN = 16384
BACKWARD_HEAD_DIM = 128
# These are the dense 16-bit TFLOP/s in NVIDIA's data sheets. The first pattern found in the card's name applies.
DATA_SHEET: Mapping[str, float] = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "A100": 312,
}


def data_sheet_tflops(card: str) -> float:
    return next((rate for pattern, rate in DATA_SHEET.items() if re.search(rf"\b{pattern}\b", card)), math.nan)


def _sustained_columns(call: Call, gflops: float) -> Row:
    ms, mhz, watts = sustained(call)
    return {"sustained_tflops": gflops / ms, "sustained_mhz": mhz, "sustained_watts": watts}


def measure(head_dim: int) -> list[Row]:
    tensors = grid.inputs(head_dim, SEQLEN)
    a, b = torch.randn(2, GEMM_SIZE, GEMM_SIZE, dtype=torch.bfloat16, device=tensors[0].device)
    torch.testing.assert_close((a @ b)[-1].double(), a[-1].double() @ b.double(), rtol=0.01, atol=0.5)
    work = 2 * GEMM_SIZE**3 / 1e9
    rates = {"tflops": work / rested({"gemm": lambda: a @ b})["gemm"]} | _sustained_columns(lambda: a @ b, work)

    rows = run_benchmark({name: IMPLEMENTATIONS[name] for name in ("v2", "v3", "cudnn", "fa3")}, FORWARD, tensors)
    if head_dim == BACKWARD_HEAD_DIM:
        rows += run_benchmark({name: IMPLEMENTATIONS[name] for name in ("v3", "cudnn", "fa3")}, BACKWARD, tensors)
    for row in rows:
        if row["outcome"] == "ok":
            call = prepare(IMPLEMENTATIONS[row["impl"]], row["pass"], tensors)
            row |= _sustained_columns(call, row["tflops"] * row["ms"])
    return [*rows, {"pass": FORWARD, "impl": "gemm", "outcome": "ok"} | rates]


CASES = [{"head_dim": head_dim} for head_dim in (64, 128, 256)]
EXPERIMENT = Experiment("peak", CASES, measure, ("v2", "v3"))
