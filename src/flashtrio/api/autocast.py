"""Under autocast, attention takes its inputs as a matmul does."""

from typing import TypeVar

import torch
from torch import Tensor

NARROWED = (torch.float16, torch.bfloat16, torch.float32)
Given = TypeVar("Given", Tensor, Tensor | None)


def autocast_inputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps"):  # "any" leaves that one out
        return autocast(q), autocast(k), autocast(v)
    return q, k, v


def autocast_like(cache: Tensor, x: Given) -> Given:
    """A cache is not cast, so under autocast what meets it takes its dtype."""
    if isinstance(x, Tensor) and isinstance(cache, Tensor) and x.dtype != cache.dtype:
        kind = x.device.type
        if x.dtype in NARROWED and cache.dtype in NARROWED and kind != "meta" and torch.is_autocast_enabled(kind):
            return x.to(cache.dtype)
    return x


def autocast(x: Tensor, shape_only: bool = False) -> Tensor:
    """`x` in autocast's dtype, if that is on for its device. With `shape_only`, a stand-in that costs no copy.

    What is no valid input passes through, for the checks to name.
    """
    if not isinstance(x, Tensor) or x.dtype not in NARROWED or x.is_nested or x.layout != torch.strided:
        return x
    kind = x.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return x
    dtype = torch.get_autocast_dtype(kind)
    if shape_only:
        return x.new_empty((), dtype=dtype).requires_grad_(x.requires_grad).expand(x.shape)
    return x.to(dtype)
