"""Argument checks. What passes them becomes one frozen description of the call."""

import math
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor
from torch.autograd import forward_ad

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SCALE_RANGE = (1e-30, 1e30)  # kernels hold the scale in float32
MAX_SEQLEN = 2**30  # kernels count tokens in 32 bits


@dataclass(frozen=True)
class Problem:
    """All that the choice of kernel depends on."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    masked: bool
    dropout: bool
    repeatable_gradients: bool  # torch.use_deterministic_algorithms is on, and a gradient is needed


def describe(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, mask: Tensor | None, dropout_p: float
) -> Problem:
    check_inputs(q, k, v)
    check_flag("causal", causal)
    check_scale(scale)
    _check_number("dropout_p", dropout_p)
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {dropout_p}")
    if mask is not None:
        _check_mask(mask, q, k)
    repeatable = (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
        and torch.is_grad_enabled()
        and (q.requires_grad or k.requires_grad or v.requires_grad)
    )
    return Problem(q.device, q.dtype, q.shape[3], v.shape[3], mask is not None, bool(dropout_p > 0), repeatable)


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def check_scale(scale: float | None) -> None:
    if scale is not None:
        _check_number("scale", scale)
        size = abs(scale if isinstance(scale, int) else float(scale))
        if size != 0 and not SCALE_RANGE[0] <= size <= SCALE_RANGE[1]:
            raise ValueError(f"scale must be 0 or between {SCALE_RANGE[0]} and {SCALE_RANGE[1]} in size, got {scale}")


def _check_number(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")


def check_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
    if x.is_nested or x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if x.is_nested else x.layout} one")


def check_inputs(q: Tensor, k: Tensor, v: Tensor, dtypes: tuple[torch.dtype, ...] = DTYPES) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x)
        if x.ndim != 4:
            raise ValueError(f"{name} must have shape (batch, seqlen, heads, head_dim), got {tuple(x.shape)}")
        if x.dtype not in dtypes:
            raise TypeError(f"{name} must be {_one_of(dtypes)}, got {x.dtype}{_advice(x.dtype, dtypes)}")
        if x.dtype != q.dtype:
            raise TypeError(f"{name} must have q's dtype, {q.dtype}, got {x.dtype}")
        if x.device != q.device:
            raise ValueError(f"{name} must be on q's device, {q.device}, got {x.device}")
        if x.shape[1] > MAX_SEQLEN:
            raise ValueError(f"{name} may have at most {MAX_SEQLEN} tokens in a sequence, got {x.shape[1]}")
        if forward_ad.unpack_dual(x).tangent is not None:
            raise ValueError(f"{name} carries a forward-mode tangent, and attention has only a reverse-mode derivative")
        if x.shape[3] == 0:
            raise ValueError(f"{name} must have a head dim of at least 1, got shape {tuple(x.shape)}")

    if k.shape[0] != q.shape[0]:
        raise ValueError(f"k must have q's batch size, {q.shape[0]}, got {k.shape[0]}")
    if k.shape[3] != q.shape[3]:
        raise ValueError(f"k must have q's head dim, {q.shape[3]}, got {k.shape[3]}")
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v must have k's (batch, seqlen, heads), {tuple(k.shape[:3])}, got {tuple(v.shape[:3])}")
    if k.shape[2] == 0:
        raise ValueError(f"k must have at least one head, got shape {tuple(k.shape)}")
    if q.shape[2] % k.shape[2]:
        raise ValueError(
            f"k's number of heads must divide q's {q.shape[2]}, got {k.shape[2]}. "
            "The layout is (batch, seqlen, heads, head_dim)"
        )


def _one_of(dtypes: tuple[torch.dtype, ...]) -> str:
    *others, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
    return f"{', '.join(others)} or {last}" if others else last


def _advice(dtype: torch.dtype, accepted: tuple[torch.dtype, ...]) -> str:
    if dtype == torch.float8_e4m3fn:
        return ". attention_fp8((q, k, v)) takes e4m3 tensors"
    if dtype in DTYPES and torch.float8_e4m3fn in accepted:
        return ". quantize_fp8(q, k, v) rounds 16-bit tensors"
    return ""


def _check_mask(mask: Tensor, q: Tensor, k: Tensor) -> None:
    check_tensor("mask", mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be torch.bool, True where a query attends, got {mask.dtype}")
    if mask.device != q.device:
        raise ValueError(f"mask must be on q's device, {q.device}, got {mask.device}")
    full = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    if mask.ndim > 4 or any(size not in (1, want) for size, want in zip(mask.shape[::-1], full[::-1], strict=False)):
        raise ValueError(
            f"mask must broadcast to (batch, heads, seqlen_q, seqlen_k) = {full}, got {tuple(mask.shape)}. "
            "A padding mask of shape (batch, seqlen_k) is passed as mask[:, None, None, :]"
        )
