"""Checks of q, k, v and single values, and the frozen description of a call that has passed."""

import math
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SCALE_RANGE = (1e-30, 1e30)  # kernels hold the scale in float32
MAX_SEQLEN = 2**30  # kernels count tokens in 32 bits
# Blocks of 16 tokens, over all heads. A launch has at most 2**31 - 1 programs, and some take four to a block.
MAX_BLOCKS = 2**28


class Problem(NamedTuple):
    """All that the choice of kernel depends on."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    features: tuple[str, ...] = ()  # those in use, by the names that errors give them


def lse_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def broadcasts(size: int, full: int) -> bool:
    """Not `size in (1, full)`, which Dynamo takes to be False for a fixed size and a symbol."""
    return size == 1 or size == full


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def check_scale(scale: float | None) -> None:
    if scale is not None:
        check_number("scale", scale)
        size = abs(scale if isinstance(scale, int) else float(scale))
        if size != 0 and not SCALE_RANGE[0] <= size <= SCALE_RANGE[1]:
            raise ValueError(f"scale must be 0 or between {SCALE_RANGE[0]} and {SCALE_RANGE[1]} in size, got {scale}")


def check_number(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")


def check_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
    if x.is_nested or x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if x.is_nested else x.layout} one")


def check_dtype(name: str, dtype: torch.dtype, accepted: tuple[torch.dtype, ...]) -> None:
    if dtype not in accepted:
        raise TypeError(f"{name} must be {_one_of(accepted)}, got {dtype}{_advice(dtype, accepted)}")


def check_device(name: str, x: Tensor, q: Tensor) -> None:
    if x.device != q.device:
        raise ValueError(f"{name} must be on q's device, {q.device}, got {x.device}")


def refuse_tangent(name: str, x: Tensor | None) -> None:
    if forward_ad._current_level >= 0 and x is not None and forward_ad.unpack_dual(x).tangent is not None:
        raise ValueError(f"{name} carries a forward-mode tangent, and attention has only a reverse-mode derivative")


def check_inputs(
    q: Tensor, k: Tensor, v: Tensor, dtypes: tuple[torch.dtype, ...] = DTYPES, packed: bool = False,
    paged: bool = False, names: tuple[str, str] = ("k", "v"),
) -> None:  # fmt: skip
    """`packed` tensors have been given a batch of 1, which errors leave out. A `paged` k's first axis is no batch."""
    k_name, v_name = names
    batch, seqlen_q, heads, head_dim = _checked_shape("q", q, q, dtypes)
    k_batch, seqlen_k, kv_heads, k_dim = _checked_shape(k_name, k, q, dtypes)
    v_batch, seqlen_v, v_heads, _ = _checked_shape(v_name, v, q, dtypes)
    if k_batch != batch and not paged:
        raise ValueError(f"{k_name} must have q's batch size, {batch}, got {k_batch}")
    if k_dim != head_dim:
        raise ValueError(f"{k_name} must have q's head dim, {head_dim}, got {k_dim}")
    if v_batch != k_batch or seqlen_v != seqlen_k or v_heads != kv_heads:
        axes, want, got = "tokens" if packed else "batch, seqlen", k.shape[packed:3], v.shape[packed:3]
        raise ValueError(f"{v_name} must have {k_name}'s ({axes}, heads), {tuple(want)}, got {tuple(got)}")
    if kv_heads == 0:
        raise ValueError(f"{k_name} must have at least one head, got shape {tuple(k.shape[packed:])}")
    if heads % kv_heads:
        raise ValueError(
            f"{k_name}'s number of heads must divide q's {heads}, got {kv_heads}. "
            f"The layout is ({'tokens' if packed else 'batch, seqlen'}, heads, head_dim)"
        )
    for seqlen in (seqlen_q, seqlen_k):
        check_size("batch * heads * ceil(seqlen / 16)", batch * heads * ((seqlen + 15) // 16))


def check_size(formula: str, blocks: int) -> None:
    if blocks > MAX_BLOCKS:
        raise ValueError(f"q and k are too large for one call: {formula} may be at most {MAX_BLOCKS}, got {blocks}")


def _checked_shape(name: str, x: Tensor, q: Tensor, dtypes: tuple[torch.dtype, ...]) -> torch.Size:
    check_tensor(name, x)
    shape, dtype = x.shape, x.dtype
    if len(shape) != 4:
        raise ValueError(f"{name} must have shape (batch, seqlen, heads, head_dim), got {tuple(shape)}")
    check_dtype(name, dtype, dtypes)
    if dtype != q.dtype:
        raise TypeError(f"{name} must have q's dtype, {q.dtype}, got {dtype}")
    check_device(name, x, q)
    if shape[1] > MAX_SEQLEN:
        raise ValueError(f"{name} may have at most {MAX_SEQLEN} tokens in a sequence, got {shape[1]}")
    refuse_tangent(name, x)
    if shape[3] == 0:
        raise ValueError(f"{name} must have a head dim of at least 1, got 0")
    return shape


def _one_of(dtypes: tuple[torch.dtype, ...]) -> str:
    *others, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
    return f"{', '.join(others)} or {last}" if others else last


def _advice(dtype: torch.dtype, accepted: tuple[torch.dtype, ...]) -> str:
    if dtype == torch.float8_e4m3fn:
        return ". attention_fp8((q, k, v)) takes e4m3 tensors"
    if dtype in DTYPES and torch.float8_e4m3fn in accepted:
        return ". quantize_fp8(q, k, v) rounds 16-bit tensors"
    return ""
