"""This experiment measures the float16 half of the third paper's Table 3, against two baselines and over four seeds.

The paper does not say where its standard attention applies the softmax scale, and the baseline's error depends on it.
"""

import torch
from torch import Tensor

import flashtrio

from ..harness import benchmark
from ..harness.store import Experiment, Row
from ..harness.warm_up import Variant
from . import fp8_emulation as emulation

SEQLEN = 8192
HEADS = 16


def scales_q(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """This is how `flashtrio.reference.standard_attention` does it, which saves a pass over the scores."""
    return ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v


def scales_scores(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """This is how textbooks do it. The scores are rounded twice: once as they are, and again when scaled."""
    return ((q @ k.mT) * q.shape[-1] ** -0.5).softmax(-1) @ v


def measure(head_dim: int, seed: int) -> list[Row]:
    torch.manual_seed(seed)
    with torch.device(benchmark.DEVICE):
        tensors = [emulation.with_outliers(HEADS, SEQLEN, head_dim) for _ in range(3)]
    expected = emulation.in_bands(emulation.exact, *(x.double() for x in tensors), band=SEQLEN)
    q, k, v = (x.half() for x in tensors)
    outputs = {
        "standard, scales Q": emulation.in_bands(scales_q, q, k, v, band=SEQLEN),
        "standard, scales the scores": emulation.in_bands(scales_scores, q, k, v, band=SEQLEN),
        "v3": flashtrio.attention(q[:, :, None], k[:, :, None], v[:, :, None], version=3).reshape(expected.shape),
    }
    return [{"variant": name, "rmse": (out - expected).square().mean().sqrt().item()} for name, out in outputs.items()]


HEAD_DIMS = (64, 128)
CASES = [{"head_dim": head_dim, "seed": seed} for head_dim in HEAD_DIMS for seed in range(4)]
WARM_UPS = [Variant("v3", head_dim, SEQLEN, torch.float16) for head_dim in HEAD_DIMS]
EXPERIMENT = Experiment("fp16_error", CASES, measure, ("v3",), "hopper", WARM_UPS)
