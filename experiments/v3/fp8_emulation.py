"""This experiment emulates the third paper's Table 3 in eager PyTorch on a CPU, rounding as a kernel would.

No FP8 kernel runs here. Sums are in float32, so the emulation leaves out the bits that Hopper's FP8 accumulator
loses. The paper states no shape, block size or scaling of P, so the choices below are ours.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from ..harness.store import Experiment, Row

BLOCK = 128  # This many rows share one scale.
E4M3_MAX = 448.0
P_GAIN = 256.0  # Weights lie in [0, 1], and are scaled up into e4m3's range before rounding.
BAND = 128  # This many queries are computed at a time, so that their scores stay in the CPU's cache.
QUERIES = 2048  # Each sequence has this many queries. Rows are independent, so more would only smooth the average.
FP8_VARIANTS = {  # The flags say whether blocks have their own scales, and whether Q and K are rotated.
    "fp8 blocks and rotation": (True, True),
    "fp8 rotation only": (False, True),
    "fp8 blocks only": (True, False),
}


def with_outliers(*shape: int, size: float = 10) -> Tensor:
    """Draw from N(0, 1), and add a draw from N(0, size^2) to one entry in a thousand."""
    return torch.randn(shape) + size * torch.randn(shape) * (torch.rand(shape) < 0.001)


def e4m3(x: Tensor) -> Tensor:
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).float()


def half(x: Tensor) -> Tensor:
    return x.half().float()


def quantised(x: Tensor, block: int | None) -> Tensor:
    """Round x, (heads, rows, head_dim), to e4m3 and back, with one scale for each block of rows or one in all."""
    groups = x.reshape(-1, block * x.shape[-1]) if block else x.reshape(1, -1)
    scale = groups.abs().amax(1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny) / E4M3_MAX
    return (e4m3(groups / scale) * scale).reshape(x.shape)


def rotation(head_dim: int, negated: Tensor | None = None) -> Tensor:
    """Return random signs times a Hadamard matrix. It is orthogonal, so rotating Q and K leaves Q K^T alone."""
    hadamard = torch.ones(1, 1)
    while len(hadamard) < head_dim:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
    signs = torch.randint(2, (head_dim, 1)) * 2 - 1 if negated is None else 1 - 2 * negated[:, None]
    return signs * hadamard / head_dim**0.5


def standard(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Emulate standard attention in float16, where the scaled Q, S and P are each rounded on their way to memory."""
    return half(half(half(half(q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1)) @ v)


def fused(q: Tensor, k: Tensor, v: Tensor, fp8: bool) -> Tensor:
    """S and the row sums stay in float32. Only the weights are rounded, on their way into the second matmul."""
    s = q @ k.mT * q.shape[-1] ** -0.5
    p = (s - s.amax(-1, keepdim=True)).exp()
    return half((e4m3(p * P_GAIN) / P_GAIN if fp8 else half(p)) @ v / p.sum(-1, keepdim=True))


def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def in_bands(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *, band: int = BAND) -> Tensor:
    return torch.cat([attend(rows, k[head], v[head]) for head in range(len(q)) for rows in q[head].split(band)])


def table_3(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rotation_matrix: Tensor,
    variants: Mapping[str, tuple[bool, bool]] = FP8_VARIANTS,
    block: int = BLOCK,
    band: int = BAND,
) -> dict[str, Tensor]:
    """Return the output for each row of the table, from the inputs rounded to float16."""
    unrotated = (half(q), half(k), half(v))
    banded = partial(in_bands, band=band)
    rotated = (unrotated[0] @ rotation_matrix, unrotated[1] @ rotation_matrix, unrotated[2])
    outputs = {
        "fp16 standard": banded(standard, *unrotated),
        "fp16 fused": banded(partial(fused, fp8=False), *unrotated),
        "fp8 per-tensor baseline": banded(standard, *(quantised(x, None) for x in unrotated)),
    }
    for name, (blocks, rotate) in variants.items():
        rounded = (quantised(x, block if blocks else None) for x in (rotated if rotate else unrotated))
        outputs[name] = banded(partial(fused, fp8=True), *rounded)
    return outputs


def measure(head_dim: int, seqlen: int) -> list[Row]:
    heads = 2**15 // seqlen
    q, k, v = (with_outliers(heads, rows, head_dim) for rows in (min(seqlen, QUERIES), seqlen, seqlen))
    expected = in_bands(exact, q.double(), k.double(), v.double())
    outputs = table_3(q, k, v, rotation(head_dim))
    return [{"variant": name, "rmse": (out - expected).square().mean().sqrt().item()} for name, out in outputs.items()]


CASES = [{"head_dim": 128, "seqlen": 8192}]  # fp8_error sweeps the shapes, on the card
EXPERIMENT = Experiment("fp8_emulation", CASES, measure, (), needs="cpu")
