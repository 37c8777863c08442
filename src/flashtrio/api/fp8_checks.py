"""What FP8 asks of its arguments, beyond what `attention` does."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..params import AttentionParams, Version
from ..v3.fp8.config import WIDTHS
from .checks import HALVES, broadcasts, check_device, check_dtype, check_inputs, check_tensor, refuse_tangent
from .dispatch import FP8_SUPPORTS, problem_of
from .platform import hopper_fault, varlen_map_fault


def check_mode(mode: object) -> None:
    if isinstance(mode, str) and mode != "int8":
        raise ValueError(f"fp8 must be True, False or 'int8', got {mode!r}")
    if not isinstance(mode, (str, bool, torch.SymBool)):
        raise TypeError(f"fp8 must be True, False or 'int8', got {mode!r}")


def check_version(version: Version | None) -> None:
    if version is not None and (type(version) is not int or version != 3):
        raise ValueError(f"fp8 needs version=3 or None, got {version!r}")


def check_call(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, version: Version | None) -> None:
    """For `attention` and `attention_varlen` with `fp8`."""
    if features := [name for name in problem_of(q, v, params).features if name not in FP8_SUPPORTS]:
        raise ValueError(f"fp8 takes no {features[0]}. Leave out one or the other")
    check_version(version)
    check_dtype("with fp8, q", q.dtype, HALVES)
    check_inputs(q, k, v, HALVES)
    refuse_tangent("sinks", params.sinks)
    _check_for_kernel(q, k, v)
    if params.varlen is not None and (fault := varlen_map_fault()):
        raise ValueError(f"FP8 attention cannot run: {fault}")


def check_quantizable(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_inputs(q, k, v, HALVES)
    _refuse_gradients(q, k, v)
    _check_for_kernel(q, k, v)


def check_e4m3(inputs: object, descales: Mapping[str, Tensor | None]) -> None:
    if not isinstance(inputs, (tuple, list)) or len(inputs) != 3:
        got = f"{len(inputs)} items" if isinstance(inputs, (tuple, list)) else type(inputs).__name__
        raise TypeError(
            f"quantized must be what quantize_fp8 returned, or a tuple (q, k, v) of e4m3 tensors, got {got}"
        )
    q, k, v = inputs
    check_inputs(q, k, v, (torch.float8_e4m3fn,))
    for name, descale in descales.items():
        if descale is not None:
            _check_descale(name, descale, q, k)
    _refuse_gradients(q, k, v)
    _check_for_kernel(q, k, v)


def expanded_descale(descale: Tensor | None, batch: int) -> Tensor | None:
    return None if descale is None else descale[(None,) * (2 - descale.ndim)].expand(batch, -1)


def _check_descale(name: str, descale: Tensor, q: Tensor, k: Tensor) -> None:
    check_tensor(name, descale)
    if descale.dtype != torch.float32:
        raise TypeError(f"{name} must be float32, got {descale.dtype}")
    check_device(name, descale, q)
    batch, heads = (1, 1, *descale.shape)[-2:]
    for_q = name == "q_descale"
    heads_fit = broadcasts(heads, k.shape[2]) or (for_q and heads == q.shape[2])
    if descale.ndim > 2 or not broadcasts(batch, q.shape[0]) or not heads_fit:
        also = f" or (batch, heads) = {q.shape[0], q.shape[2]}" if for_q else ""
        raise ValueError(
            f"{name} must broadcast to (batch, kv_heads) = {k.shape[0], k.shape[2]}{also}, got {tuple(descale.shape)}"
        )
    _refuse_gradient(name, descale)


def _refuse_gradients(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        _refuse_gradient(name, x)


def _check_for_kernel(q: Tensor, k: Tensor, v: Tensor) -> None:
    if q.shape[3] > WIDTHS[-1]:
        raise ValueError(f"FP8 takes head dims up to {WIDTHS[-1]}, not {q.shape[3]}")
    if v.shape[3] != k.shape[3]:
        raise ValueError(f"FP8 needs v's head dim to be k's, {k.shape[3]}, not {v.shape[3]}")
    if fault := hopper_fault(q.device):
        raise ValueError(f"FP8 attention cannot run: {fault}")


def _refuse_gradient(name: str, x: Tensor) -> None:
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, and quantize_fp8 and attention_fp8 have none. "
            "Detach it, call under torch.no_grad(), or train with attention(fp8=True)"
        )
