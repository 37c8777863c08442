"""The arithmetic of the 8-bit kernels under a causal mask, in eager PyTorch, so that a CPU can run it inside a model.

Q, K, V and the weights are rounded as in the kernels. The sums are in float32, so the bits that the FP8 accumulator
loses are left out. Tensors are (heads, tokens, head_dim), in float32.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from flashtrio.v3.fp8.layout import signs

from .fp8_emulation import BLOCK, E4M3_MAX, e4m3, rotation

INT8_MAX = 127.0
LOG2_E = 1.4426950408889634
MODES = ("bfloat16", "per-tensor", "e4m3", "int8")  # "e4m3" is the paper's FP8, with block scales and the rotation.


def bfloat16(x: Tensor) -> Tensor:
    return x.bfloat16().float()


def rounded(x: Tensor, rows: int | None, top: float = E4M3_MAX, in_powers_of_two: bool = False) -> Tensor:
    """Round to e4m3, or to integers up to `top`, and back. `rows` tokens of a head share a scale, or with None all."""
    parts = []
    for part in x.split(rows, 1) if rows and rows > 1 else [x]:
        largest = part.abs().amax({None: (0, 1, 2), 1: (2,)}.get(rows, (1, 2)), keepdim=True)
        scale = largest.clamp_min(1e-30) / top
        scale = scale.log2().ceil().exp2() if in_powers_of_two else scale
        parts.append((e4m3(part / scale) if top == E4M3_MAX else (part / scale).round()) * scale)
    return torch.cat(parts, 1)


def operands(mode: str, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return what the tensor cores multiply, with the scales applied again."""
    if mode == "bfloat16":
        return q, k, v
    if mode == "per-tensor":
        return rounded(q, None), rounded(k, None), rounded(v, None, in_powers_of_two=True)
    head_dim = q.shape[2]
    turn = rotation(head_dim, torch.tensor([signs(0)[c // 8] >> c % 8 & 1 for c in range(head_dim)]))
    q_rows, top = (1, INT8_MAX) if mode == "int8" else (BLOCK, E4M3_MAX)
    return rounded(q @ turn, q_rows, top), rounded(k @ turn, BLOCK, top), rounded(v, BLOCK, in_powers_of_two=True)


def exponentials(exponents: Tensor, rounding: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Return the weights as P V gets them, and as the row sum does.

    The kernel starts at the last block, whose largest weight is 128. It keeps that reference until a weight would
    pass e4m3's range.
    """
    references = exponents.amax(3, keepdim=True)
    reference = torch.full_like(references[:, :, 0], -torch.inf)
    for block in reversed(range(references.shape[2])):
        top = references[:, :, block]
        reference = references[:, :, block] = torch.where(top - reference > 8.8, top - 7, reference)
    unit = (references - references.amax(2, keepdim=True)).exp2()
    weights = (exponents - references).exp2()
    return rounding(weights) * unit, weights * unit


def bytes_as_weights(exponents: Tensor) -> Tensor:
    """Return the INT8 mode's weights: e4m3 bytes that are linear in the score, with each block's largest at 256."""
    references = exponents.amax(3, keepdim=True)
    references = references.maximum(references.amax(2, keepdim=True) - 24)
    codes = (8 * (exponents - references) + 120.04).clamp_min(0).to(torch.uint8)
    return codes.view(torch.float8_e4m3fn).float() * (references - references.amax(2, keepdim=True)).exp2()


def attend(mode: str, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """K and V may have fewer heads than Q. The number of tokens must be a multiple of 128."""
    q, k, v = operands(mode, bfloat16(q), bfloat16(k), bfloat16(v))
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    future = torch.ones(BLOCK, BLOCK, dtype=torch.bool).triu(1)
    bands = []
    for end in range(BLOCK, q.shape[1] + 1, BLOCK):
        exponents = (q[:, end - BLOCK : end] @ k[:, :end].mT * (scale * LOG2_E)).unflatten(2, (-1, BLOCK))
        exponents[:, :, -1].masked_fill_(future, -torch.inf)
        if mode == "int8":
            weights = summed = bytes_as_weights(exponents)
        else:
            weights, summed = exponentials(exponents, bfloat16 if mode == "bfloat16" else e4m3)
        bands.append(weights.flatten(2) @ v[:, :end] / summed.sum((2, 3))[..., None])
    return bfloat16(torch.cat(bands, 1))
