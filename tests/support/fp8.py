"""Inputs and references for FP8. Inputs are drawn on the CPU, so that the card and its model get the same ones."""

import pytest
import torch

import flashtrio
from flashtrio.reference import exact_attention
from flashtrio.v3.fp8.layout import signs

from .backends import DEVICE, runs_v3

E4M3 = torch.float8_e4m3fn
KEY_ORDER = [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15]

on_hopper = [runs_v3, pytest.mark.usefixtures("hopper")]
both_kinds = pytest.mark.parametrize("kind", ["quantised", "plain"])


def normal(seqlen_q, seqlen_k, head_dim=128, batch=1, heads=2, kv_heads=1):
    sizes = (seqlen_q, heads), (seqlen_k, kv_heads), (seqlen_k, kv_heads)
    return [torch.randn(batch, *size, head_dim) for size in sizes]


def placed(x, dtype):
    """On the device, with NaN after each sequence."""
    return torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 3), value=torch.nan).to(dtype).to(DEVICE)[:, :-3]


def rotation(width, seed):
    negated = torch.tensor([signs(seed)[c // 8] >> c % 8 & 1 for c in range(width)])
    hadamard = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(width)] for i in range(width)])
    return (1 - 2 * negated[:, None]) * hadamard.double() / width**0.5


def decoded(blocks):
    """The quantiser's q, k and v, unscaled, as float32 (batch, heads, blocks, tokens, channels) on the CPU."""
    q, k, v = (x.cpu().view(E4M3).float() for x in blocks[:3])
    return q, k, v.unflatten(4, (-1, 16))[..., torch.tensor(KEY_ORDER).argsort()].flatten(4).mT


def prepared(kind, q, k, v, dtype=torch.bfloat16):
    """An argument for attention_fp8, and the float64 q, k and v that it stands for, with zeros in added channels."""
    if kind == "plain":
        tensors = tuple(placed(x, E4M3) for x in (q, k, v))
        return tensors, [x.cpu().double() for x in tensors]
    quantized = flashtrio.quantize_fp8(*(placed(x, dtype) for x in (q, k, v)))
    parts = zip(decoded(quantized._blocks), quantized._blocks[3:], (q, k, v), strict=True)
    scaled = [(x.double() * scales.cpu()[..., None, None], given.shape[1]) for x, scales, given in parts]
    return quantized, [x.flatten(2, 3).transpose(1, 2)[:, :seqlen] for x, seqlen in scaled]


def relative_error(got, exact):
    return ((got.cpu().double() - exact).norm() / exact.norm()).item()


def assert_as_rounding_explains(out, lse, q, k, v, scale=None, causal=False):
    """Against float64 on the rounded inputs, row by row.

    Each weight may be off by half a step of e4m3, independently, and the accumulator may cost 2% of the row.
    """
    head_dim = out.shape[3]
    scale, v = head_dim**-0.5 if scale is None else scale, v[..., :head_dim]
    exact, exact_lse = exact_attention(q, k, v, causal=causal, scale=scale, return_lse=True)
    squares, squares_lse = exact_attention(q, k, v * v, causal=causal, scale=2 * scale, return_lse=True)
    sum_of_squared_weights = (squares_lse - 2 * exact_lse).exp().nan_to_num().transpose(1, 2)
    allowed = (squares.sum(3) * sum_of_squared_weights).sqrt() / 16 + 0.02 * exact.norm(dim=3)
    excess = (out.cpu() - exact).norm(dim=3) - allowed
    assert (excess <= 0).all(), f"{(~(excess <= 0)).sum()} rows are too far off, the worst by {excess.max():.3g}"
    torch.testing.assert_close(lse.cpu().double(), exact_lse, rtol=2e-3, atol=2e-3)
