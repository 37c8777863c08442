"""This experiment measures how Hopper's short FP8 accumulator spoils long sums, and tests two cures.

One cure centres V. The other is two-level accumulation, which the stored results call "float32 sums".
"""

from collections.abc import Callable

import torch
from torch import Tensor

import flashtrio
from flashtrio.reference import exact_attention

from ..harness.baselines import UnavailableError, as_e4m3, fp8_without_float32_sums, official_fa3
from ..harness.benchmark import outcome_of
from ..harness.store import Experiment, Row

DEVICE = "cuda"
QUERIES = 256
# Each function gives V's mean at a key's place, from 0 to 1. After centring, the two halves of a ramp err in
# opposite directions and cancel, but the unequal parts of a step do not.
MEANS: dict[str, Callable[[Tensor], Tensor]] = {
    "zero": torch.zeros_like,
    "one": torch.ones_like,
    "ramp": lambda place: 6 * place - 2,
    "step": lambda place: 4.0 * (place > 0.75),
}


def uncured(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return fp8_without_float32_sums(flashtrio.quantize_fp8(q, k, v))


def centred(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A row's weights sum to 1, so V's mean can be taken out before the quantiser and added to the output."""
    mean = v.mean(1, keepdim=True, dtype=torch.float32)
    return uncured(q.half(), k.half(), (v - mean).half()) + mean  # bfloat16 would round a small mean away


# The keys are stored in the results. "plain" stands for e4m3 inputs with per-head scales.
CURES: dict[str, Callable[..., Tensor]] = {
    "no cure": uncured,
    "centred V": centred,
    "float32 sums": lambda *tensors: flashtrio.attention(*tensors, fp8=True),
    "float32 sums, plain": lambda *tensors: flashtrio.attention_fp8(as_e4m3(*tensors)),
    "fa3 fp8": lambda *tensors: official_fa3(*as_e4m3(*tensors)),
}


def measure(head_dim: int, mean: str, seqlen: int) -> list[Row]:
    """Errors are relative, against float64 on the bfloat16 inputs, so they include the rounding to e4m3."""
    q, k, v = (torch.randn(1, rows, 1, head_dim, device=DEVICE) for rows in (QUERIES, seqlen, seqlen))
    v += MEANS[mean](torch.linspace(0, 1, seqlen, device=DEVICE))[:, None, None]
    q, k, v = q.bfloat16(), k.bfloat16(), v.bfloat16()
    expected = exact_attention(q, k, v)
    assert isinstance(expected, Tensor)
    rows: list[Row] = []
    for name, attend in CURES.items():
        try:
            error = (attend(q, k, v) - expected).norm() / expected.norm()
            rows.append({"impl": name, "outcome": "ok", "error": error.item()})
        except (RuntimeError, UnavailableError) as refusal:
            rows.append({"impl": name, "outcome": outcome_of(name, refusal)})
    return rows


CASES = [
    {"head_dim": head_dim, "mean": mean, "seqlen": 2**power}
    for head_dim in (128, 256)
    for mean in MEANS
    for power in range(10, 18)
]
EXPERIMENT = Experiment("fp8_drift", CASES, measure, ("fp8", "v3"), needs="hopper")
