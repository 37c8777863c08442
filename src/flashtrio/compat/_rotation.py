"""Rotary position embedding in eager PyTorch."""

import torch
from torch import Tensor

from ..api.checks import DTYPES, check_device, check_dtype
from ._arguments import check_axes, check_between
from ._tokens import picked


def check_tables(names: tuple[str, str], cos: Tensor, sin: Tensor, x: Tensor) -> None:
    check_axes(names[0], cos, "places", "pairs")
    check_axes(names[1], sin, *cos.shape)
    if cos.shape[0] == 0 or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(f"{names[0]} must have a place, and at most {x.shape[-1] // 2} pairs, got {tuple(cos.shape)}")
    for name, table in zip(names, (cos, sin), strict=True):
        check_dtype(name, table.dtype, (*DTYPES, torch.float8_e4m3fn))
        check_device(name, table, x)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, places: Tensor, interleaved: bool) -> Tensor:
    """`x`, (..., heads, head_dim), in float32 or wider. `places` gives each token's row of the tables.

    A token whose row is missing becomes NaN.
    """
    count, wide = cos.shape[0], x.to(torch.float64 if x.dtype == torch.float64 else torch.float32, copy=True)
    check_between("a token's place in the rotary tables", places, count - 1, f"the last, {count - 1}")
    nearest = places.clamp(0, count - 1)
    cos, sin = (picked(table, nearest).to(wide.dtype).unsqueeze(-2) for table in (cos, sin))
    return apply_rope(wide, cos.masked_fill((places != nearest)[..., None, None], torch.nan), sin, interleaved)


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Each pair of channels (a, b) becomes (a cos - b sin, b cos + a sin). Later channels stay as they are."""
    end = 2 * cos.shape[-1]
    a, b = unpaired(x[..., :end], interleaved)
    return torch.cat([paired(a * cos - b * sin, b * cos + a * sin, interleaved), x[..., end:]], -1)


def unpaired(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The first channel of each pair, and the second."""
    pairs = x.shape[-1] // 2
    return (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :pairs], x[..., pairs:])


def paired(a: Tensor, b: Tensor, interleaved: bool) -> Tensor:
    return torch.stack([a, b], -1 if interleaved else -2).flatten(-2)
