"""flash-attn's ways of writing an argument, turned into the core's. What is wrong passes through, for it to name."""

import contextlib
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from .._torch import any_autocast_enabled
from ..api.checks import HALVES, MAX_SEQLEN, check_device, check_flag, check_tensor, refuse_tangent
from ..params import Window

AS_IT_IS = contextlib.nullcontext()


def number(value: Any) -> Any:
    """flash-attn also takes a tensor or a NumPy array of one number, and waits for the tensor's device."""
    if value is None or isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return value
    if isinstance(value, Tensor):  # one that needs a gradient would silently get none
        refuse_tangent("a tensor that stands for a number", value)
        return value.item() if value.numel() == 1 and not (value.requires_grad and torch.is_grad_enabled()) else value
    return value.item() if getattr(value, "size", None) == 1 and hasattr(value, "item") else value


def flag(name: str, value: bool) -> bool:
    """flash-attn also takes 0 and 1."""
    if type(value) is bool:
        return value
    value = number(value)
    if type(value) is int and 0 <= value <= 1:
        return bool(value)
    check_flag(name, value)
    return value


def integer(name: str, value: int | Tensor | None, least: int | None = 0) -> int:
    whole: Any = value
    if type(whole) is not int:
        whole = number(value)
        if isinstance(whole, bool) or not isinstance(whole, (int, Integral, torch.SymInt)):
            raise TypeError(f"{name} must be an int, got {type(whole).__name__}")
        whole = whole if isinstance(whole, (int, torch.SymInt)) else int(whole)  # int() would fix a symbolic size
    if least is not None and whole < least:
        raise ValueError(f"{name} must be at least {least}, got {whole}")
    return whole


def max_seqlen(name: str, value: int | Tensor | None) -> int:
    """In a graph it may come from a tensor, and then cannot be compared."""
    return integer(name, value, None if torch.compiler.is_compiling() else 0)


def window(window_size: tuple[int, int]) -> Window | None:
    """A negative side is no limit. The pair may be a tensor or a NumPy array."""
    is_pair = len(window_size) == 2 if isinstance(window_size, (tuple, list)) else _shape_of(window_size) == (2,)
    if not is_pair:
        raise TypeError(f"window_size must be a pair (left, right), with -1 for no limit, got {window_size!r}")
    name = "a side of window_size"
    left, right = integer(name, window_size[0], None), integer(name, window_size[1], None)
    if left < 0 and right < 0:
        return None
    return None if left < 0 else min(left, MAX_SEQLEN), None if right < 0 else min(right, MAX_SEQLEN)


def _shape_of(x: object) -> tuple[int, ...]:
    return tuple(getattr(x, "shape", ()))


def cap(softcap: float) -> float | None:
    softcap = number(softcap)
    return None if isinstance(softcap, (float, int, Real)) and softcap <= 0 else softcap


def own_dtype(*tensors: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Autocast leaves flash-attn's 16-bit inputs as they are."""
    if not any_autocast_enabled():
        return AS_IT_IS
    q = tensors[0]
    alike = all(isinstance(x, Tensor) and x.dtype == q.dtype for x in tensors)
    if alike and q.dtype in (*HALVES, torch.float8_e4m3fn) and not q.is_meta:
        return torch.autocast(q.device.type, enabled=False)
    return AS_IT_IS


def check_axes(name: str, x: Tensor, *axes: str | int) -> None:
    """An axis is given by its size, or by a name if any size will do."""
    check_tensor(name, x)
    shape = x.shape
    fits = len(shape) == len(axes)
    for axis, size in zip(axes, shape, strict=False):
        fits = fits and (type(axis) is str or axis == size)
    if not fits:
        raise ValueError(f"{name} must have shape ({', '.join(str(axis) for axis in axes)}), got {tuple(x.shape)}")


def split_heads(qkv: Tensor, heads: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v from (batch, seqlen, 3, heads, head_dim), or from (batch, seqlen, heads + 2 * kv_heads, head_dim)."""
    check_tensor("qkv", qkv)
    if qkv.ndim != 4:
        check_axes("qkv", qkv, "batch", "seqlen", 3, "heads", "head_dim")
        q, k, v = qkv.unbind(2)
        return q, k, v
    heads = integer("with a qkv of four axes, num_heads_q", heads)
    kv_heads = (qkv.shape[2] - heads) // 2
    if kv_heads < 1 or heads + 2 * kv_heads != qkv.shape[2]:
        raise ValueError(
            f"qkv must have {heads} heads of q, then equally many of k and of v, got {qkv.shape[2]} in all"
        )
    q, k, v = qkv.split([heads, kv_heads, kv_heads], 2)
    return q, k, v


def check_indices(name: str, x: Tensor, q: Tensor, *axes: str | int) -> None:
    check_axes(name, x, *axes)
    if x.dtype != torch.int32:
        raise TypeError(f"{name} must be torch.int32, got {x.dtype}")
    check_device(name, x, q)


def readable(values: Tensor) -> bool:
    """Whether reading the values costs no wait and breaks no graph."""
    return values.is_cpu and not torch.compiler.is_compiling()


def check_between(name: str, values: Tensor, highest: Tensor | int, meaning: str) -> None:
    if readable(values) and (wrong := (values < 0) | (values > highest)).any():
        raise ValueError(f"{name} must lie between 0 and {meaning}, got {values[wrong][0]}")
