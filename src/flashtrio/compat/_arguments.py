"""flash-attn's ways of writing an argument, turned into the core's. What is wrong passes through, for it to name."""

import contextlib
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from ..api.choice import HALVES
from ..api.problem import check_device, check_flag, check_tensor
from ..api.request import Window


def flag(name: str, value: bool) -> bool:
    """flash-attn also takes 0 and 1."""
    if type(value) is int and 0 <= value <= 1:
        return bool(value)
    check_flag(name, value)
    return value


def integer(name: str, value: int | Tensor | None, least: int | None = 0) -> int:
    """flash-attn also takes a tensor of one integer, and waits for its device."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()  # type: ignore[assignment]
    if isinstance(value, bool) or not isinstance(value, (int, Integral, torch.SymInt)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)  # int() would fix a symbolic size


def window(window_size: tuple[int, int]) -> Window | None:
    """A negative side is no limit."""
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), with -1 for no limit, got {window_size!r}")
    left, right = (integer("a side of window_size", side, None) for side in window_size)
    return None if left < 0 and right < 0 else (None if left < 0 else left, None if right < 0 else right)


def cap(softcap: float) -> float | None:
    return None if isinstance(softcap, (float, int, Real)) and softcap <= 0 else softcap


def own_dtype(*tensors: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Autocast leaves flash-attn's 16-bit inputs as they are."""
    q = tensors[0]
    alike = torch._C._is_any_autocast_enabled() and all(isinstance(x, Tensor) and x.dtype == q.dtype for x in tensors)
    if alike and q.dtype in (*HALVES, torch.float8_e4m3fn) and not q.is_meta:
        return torch.autocast(q.device.type, enabled=False)
    return contextlib.nullcontext()


def check_axes(name: str, x: Tensor, *axes: str | int) -> None:
    """An axis is given by its size, or by a name if any size will do."""
    check_tensor(name, x)
    if x.ndim != len(axes) or any(not isinstance(a, str) and a != size for a, size in zip(axes, x.shape, strict=True)):
        raise ValueError(f"{name} must have shape ({', '.join(str(axis) for axis in axes)}), got {tuple(x.shape)}")


def check_indices(name: str, x: Tensor, q: Tensor, *axes: str | int) -> None:
    check_axes(name, x, *axes)
    if x.dtype != torch.int32:
        raise TypeError(f"{name} must be torch.int32, got {x.dtype}")
    check_device(name, x, q)


def check_between(name: str, values: Tensor, highest: Tensor | int, meaning: str) -> None:
    """Only where reading the values costs no wait and breaks no graph."""
    if values.is_cpu and not torch.compiler.is_compiling() and (wrong := (values < 0) | (values > highest)).any():
        raise ValueError(f"{name} must lie between 0 and {meaning}, got {values[wrong][0]}")
