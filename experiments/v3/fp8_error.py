"""This experiment measures the third paper's Table 3 with the kernels, and emulates it on the same inputs.

The sweep varies one thing at a time from head dim 128, 8k tokens, outliers of size 10 and blocks of 128 tokens.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import flashtrio
from flashtrio.params import AttentionParams
from flashtrio.reference import standard_attention
from flashtrio.v3.fp8.config import SCALE_ROWS
from flashtrio.v3.fp8.layout import signs

from ..harness.store import Experiment, Row
from . import fp8_emulation as emulation

DEVICE = "cuda"
TOKENS = 2**17  # These are the tokens of all heads together. A few rows dominate the RMSE, so it takes many to settle.
FP8_VARIANTS = emulation.FP8_VARIANTS | {"fp8 neither": (False, False)}

Outputs = dict[str, Tensor]


def from_kernels(q: Tensor, k: Tensor, v: Tensor, block: int) -> Outputs:
    from flashtrio.v3.fp8.launch import forward_blocks
    from flashtrio.v3.fp8.quantize import quantize

    q, k, v = (x[:, :, None] for x in (q, k, v))
    one_by_one: list[Any] = list(map(standard_attention, q.split(1), k.split(1), v.split(1)))
    outputs = {
        "fp16 standard": torch.cat(one_by_one),
        "fp16 v2": flashtrio.attention(q, k, v, version=2),
        "fp16 fused": flashtrio.attention(q, k, v, version=3),
    }
    for name, (blocks, rotate) in FP8_VARIANTS.items():
        if not blocks or block % SCALE_ROWS == 0:
            quantized = quantize(q, k, v, block if blocks else None, rotate, seed=0)
            outputs[name] = forward_blocks(
                quantized, q.shape[1], k.shape[1], q.dtype, AttentionParams(q.shape[3] ** -0.5)
            )[0]
    return {name: out[:, :, 0] for name, out in outputs.items()}


def emulated(q: Tensor, k: Tensor, v: Tensor, block: int) -> Outputs:
    negated = torch.tensor([signs(0)[channel // 8] >> channel % 8 & 1 for channel in range(q.shape[2])])
    rotation = emulation.rotation(q.shape[2], negated).to(q.device)
    return emulation.table_3(q, k, v, rotation, FP8_VARIANTS, block, band=q.shape[1])


def measure(head_dim: int, seqlen: int, outliers: float, block: int) -> list[Row]:
    """The median row shows what happens to the many rows that meet no outlier."""
    with torch.device(DEVICE):
        tensors = [emulation.with_outliers(TOKENS // seqlen, seqlen, head_dim, size=outliers) for _ in range(3)]
    q, k, v = (x.double() for x in tensors)
    expected = emulation.in_bands(emulation.exact, q, k, v, band=seqlen)
    rows = []
    for source, run in (("kernel", from_kernels), ("emulation", emulated)):
        for variant, out in run(q.half(), k.half(), v.half(), block).items():
            error = out.reshape(expected.shape) - expected
            rmse = error.square().mean().sqrt()
            by_row = error.norm(dim=1) / expected.norm(dim=1)
            rows.append(
                {"source": source, "variant": variant, "rmse": rmse.item(), "median_row": by_row.median().item()}
            )
    return rows


def _run_once(head_dim: int) -> None:
    q = torch.randn(1, CENTRE["seqlen"], head_dim, dtype=torch.float16, device=DEVICE)
    from_kernels(q, q, q, SCALE_ROWS)


CENTRE = {"head_dim": 128, "seqlen": 8192, "outliers": 10, "block": SCALE_ROWS}
SWEEP = {
    "head_dim": (64, 256),
    "seqlen": (512, 2048, 16384),
    "outliers": (0, 3, 30, 100, 1000),
    "block": (8, 32, 512, 2048),  # The kernel has no blocks smaller than SCALE_ROWS.
}
CASES = [CENTRE, *(CENTRE | {name: value} for name, values in SWEEP.items() for value in values)]
WARM_UPS = [partial(_run_once, head_dim) for head_dim in (CENTRE["head_dim"], *SWEEP["head_dim"])]
EXPERIMENT = Experiment("fp8_error", CASES, measure, ("fp8", "reference", "v2", "v3"), "hopper", WARM_UPS)
