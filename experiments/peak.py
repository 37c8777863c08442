"""The ceiling and the headline: a large GEMM, and the forward at 16k, both rested and sustained."""

from collections.abc import Mapping

import torch

from . import grid
from .contenders import CONTENDERS
from .race import FORWARD, flops, prepare, race
from .store import ON_EVERY_PATH, Experiment, Row
from .timer import rested, sustained

GEMM_SIZE, SEQLEN = 8192, 16384
# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first pattern found in the card's name applies.
DATA_SHEET: Mapping[str, float] = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
}


def data_sheet_tflops(card: str) -> float:
    return next((rate for pattern, rate in DATA_SHEET.items() if pattern in card), float("nan"))


def measure(head_dim: int) -> list[Row]:
    a, b = torch.randn(2, GEMM_SIZE, GEMM_SIZE, dtype=torch.bfloat16, device="cuda")
    torch.testing.assert_close((a @ b)[-1].double(), a[-1].double() @ b.double(), rtol=0.01, atol=0.5)
    work = 2 * GEMM_SIZE**3 / 1e9
    rates = {
        "tflops": work / rested({"gemm": lambda: a @ b})["gemm"],
        "sustained_tflops": work / sustained(lambda: a @ b),
    }

    tensors = grid.inputs(head_dim, SEQLEN)
    rows = race({name: CONTENDERS[name] for name in ("v2", "v3", "cudnn", "fa3")}, FORWARD, tensors)
    for row in rows:
        if row["outcome"] == "ok":
            ms = sustained(prepare(CONTENDERS[row["impl"]], FORWARD, tensors))
            row["sustained_tflops"] = flops(tensors[0]) / ms / 1e9
    return [*rows, {"pass": FORWARD, "impl": "gemm", "outcome": "ok"} | rates]


CASES = [{"head_dim": head_dim} for head_dim in (64, 128, 256)]
EXPERIMENT = Experiment("peak", CASES, measure, (*ON_EVERY_PATH, "jit", "v2", "v3", "v3/cuda"))
