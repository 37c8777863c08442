"""The options of a call as the user gave them, and their checks."""

from numbers import Integral
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..sparse import BlockMask
from .checks import (
    DTYPES,
    SCALE_RANGE,
    Problem,
    broadcasts,
    check_device,
    check_dtype,
    check_flag,
    check_number,
    check_scale,
    check_tensor,
    refuse_tangent,
)

Version = Literal[1, 2, 3, "portable"]
Window = tuple[int | None, int | None]


class Request(NamedTuple):
    causal: bool
    scale: float | None
    window: Window | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    dropout_p: float
    deterministic: bool
    return_lse: bool
    version: Version | None
    mask: Tensor | None = None
    bias: Tensor | None = None
    block_mask: BlockMask | None = None


def describe(q: Tensor, k: Tensor, v: Tensor, request: Request, batch: int) -> Problem:
    """For q, k and v that have passed their checks."""
    check_flag("causal", request.causal)
    check_flag("deterministic", request.deterministic)
    check_flag("return_lse", request.return_lse)
    check_scale(request.scale)
    check_number("dropout_p", request.dropout_p)
    if not 0 <= request.dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {request.dropout_p}")

    features = ["dropout"] if request.dropout_p > 0 else []
    if request.window is not None and _check_window(request.window):
        features.append("window")
    if request.softcap is not None:
        _check_softcap(request.softcap, q.shape[3] ** -0.5 if request.scale is None else request.scale)
        features.append("softcap")
    if request.alibi_slopes is not None:
        _check_slopes(request.alibi_slopes, q, batch)
        features.append("alibi_slopes")
    if request.sinks is not None:
        check_floats("sinks", request.sinks, q)
        if request.sinks.shape != (q.shape[2],):
            raise ValueError(f"sinks must have shape (heads,) = ({q.shape[2]},), got {tuple(request.sinks.shape)}")
        features.append("sinks")
    if request.mask is not None:
        check_mask("mask", request.mask, q, k)
        features.append("mask")
    if request.bias is not None:
        _check_bias(request.bias, q, k)
        features.append("bias")
    if request.block_mask is not None:
        _check_block_mask(request.block_mask, q, k)
        features.append("block_mask")
    return Problem(q.device, q.dtype, q.shape[3], v.shape[3], tuple(features))


def _check_window(window: Window) -> bool:
    """Whether it sets a limit."""
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right), such as (w - 1, 0) for the last w keys, got {window!r}")
    for side in window:
        if side is None:
            continue
        if isinstance(side, bool) or not isinstance(side, (int, Integral, torch.SymInt)):
            raise TypeError(f"window must hold Python ints or None, got {type(side).__name__}")
        if side < 0:
            raise ValueError(f"window's sides must be at least 0, or None for no limit, got {window}")
    return window[0] is not None or window[1] is not None


def _check_softcap(softcap: float, scale: float) -> None:
    check_number("softcap", softcap)
    low, high = SCALE_RANGE
    if not low <= softcap <= high:
        raise ValueError(f"softcap must be between {low} and {high}, or None for no cap, got {softcap}")
    if scale != 0 and not low <= abs(scale) / softcap <= high:
        raise ValueError(f"scale / softcap must be between {low} and {high} in size, got {scale} / {softcap}")


def check_floats(name: str, x: Tensor, q: Tensor, dtypes: tuple[torch.dtype, ...] = DTYPES) -> None:
    check_tensor(name, x)
    check_dtype(name, x.dtype, dtypes)
    check_device(name, x, q)
    refuse_tangent(name, x)


def _check_slopes(slopes: Tensor, q: Tensor, batch: int) -> None:
    check_floats("alibi_slopes", slopes, q)
    heads = q.shape[2]
    if slopes.ndim not in (1, 2) or slopes.shape[-1] != heads or not broadcasts((1, *slopes.shape)[-2], batch):
        raise ValueError(
            f"alibi_slopes must have shape (heads,) or (batch, heads) = {batch, heads}, got {tuple(slopes.shape)}"
        )
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes requires a gradient, and gets none. Detach it, or pass the penalties as a bias")


def check_mask(name: str, mask: Tensor, q: Tensor, k: Tensor) -> None:
    check_tensor(name, mask)
    if mask.dtype != torch.bool:
        advice = ". Numbers to add to the scores are passed as bias" if mask.is_floating_point() else ""
        raise TypeError(f"{name} must be torch.bool, True where a query attends, got {mask.dtype}{advice}")
    check_device(name, mask, q)
    _check_broadcast(name, mask, q, k)


def _check_bias(bias: Tensor, q: Tensor, k: Tensor) -> None:
    check_floats("bias", bias, q, DTYPES if q.dtype == torch.float64 else DTYPES[:-1])
    _check_broadcast("bias", bias, q, k)


def _check_broadcast(name: str, x: Tensor, q: Tensor, k: Tensor) -> None:
    full = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    if x.ndim > 4 or any(not broadcasts(size, want) for size, want in zip(x.shape[::-1], full[::-1], strict=False)):
        raise ValueError(
            f"{name} must broadcast to (batch, heads, seqlen_q, seqlen_k) = {full}, got {tuple(x.shape)}. "
            f"A padding {name} of shape (batch, seqlen_k) is passed as {name}[:, None, None, :]"
        )


def _check_block_mask(block_mask: BlockMask, q: Tensor, k: Tensor) -> None:
    if not isinstance(block_mask, BlockMask):
        got = f"{type(block_mask).__module__}.{type(block_mask).__name__}"
        raise TypeError(f"block_mask must be a flashtrio.BlockMask, which a boolean tensor can build, got {got}")
    keys, queries, size = block_mask._lists
    if keys.device != q.device:
        raise ValueError(f"block_mask must be on q's device, {q.device}, got {keys.device}. Move it once, with .to()")
    shape = (keys.shape[0], keys.shape[1], keys.shape[2], queries.shape[2])
    full = (q.shape[0], q.shape[2], (q.shape[1] + size - 1) // size, (k.shape[1] + size - 1) // size)
    if shape[2:] != full[2:] or not broadcasts(shape[0], full[0]) or not broadcasts(shape[1], full[1]):
        raise ValueError(
            f"block_mask must have (batch or 1, heads or 1, query blocks, key blocks) = {full} for {q.shape[1]} "
            f"queries and {k.shape[1]} keys in blocks of {size}, got {shape}"
        )
