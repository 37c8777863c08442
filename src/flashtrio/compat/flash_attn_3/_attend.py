"""FA3's options without a cache: which of the core's functions serves them, and with what inputs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...api.attention import attention, attention_varlen
from ...api.checks import MAX_SEQLEN, check_device, check_dtype
from ...api.fp8 import attention_fp8
from ...params import Window
from .._arguments import cap, check_axes, flag, integer, number, window
from .._gradients import refusing_backward
from . import _fp8
from ._sequences import Side, pieces


class Settings(NamedTuple):
    scale: float | None
    causal: bool
    qv: Tensor | None
    descales: _fp8.Descales
    window: Window | None
    chunk: int
    softcap: float | None
    deterministic: bool

    def options(self) -> dict[str, Any]:
        """Those that the core has."""
        return {
            "causal": self.causal, "scale": self.scale, "window": self.window, "softcap": self.softcap,
            "deterministic": self.deterministic,
        }  # fmt: skip


def settings_of(
    scale: float | None, causal: bool, qv: Tensor | None, descales: _fp8.Descales, window_size: tuple[int, int],
    chunk: int, softcap: float, deterministic: bool,
) -> Settings:  # fmt: skip
    return Settings(
        number(scale), flag("causal", causal), qv, descales, window(window_size),
        min(integer("attention_chunk", chunk), MAX_SEQLEN), cap(softcap), flag("deterministic", deterministic),
    )  # fmt: skip


def check_tuning(num_splits: int, pack_gqa: bool | None, sm_margin: int) -> int:
    """A wrong type here is likely an argument in the wrong position. Returns num_splits."""
    if pack_gqa is not None:
        flag("pack_gqa", pack_gqa)
    integer("sm_margin", sm_margin)
    return integer("num_splits", num_splits, None)


def attend(q: Tensor, k: Tensor, v: Tensor, queries: Side, keys: Side, settings: Settings) -> tuple[Tensor, Tensor]:
    check_axes("v", v, *k.shape[:-1], "head_dim")
    if keys.batch != queries.batch:
        raise ValueError(f"k must have q's {queries.batch} sequences, got {keys.batch}")
    _check_extras(q, k, v, queries.batch, settings)
    if q.dtype != _fp8.E4M3:
        return _attend_widened(q, k, v, queries, keys, settings)

    unmodified = (
        queries.dense and keys.dense and not settings.chunk and settings.window is None and settings.softcap is None
    )
    with torch.no_grad():
        if unmodified and _fp8.has_kernel(q, v):
            q_descale, k_descale, v_descale = settings.descales
            out, lse = attention_fp8(
                (q, k, v), causal=settings.causal, scale=settings.scale, q_descale=q_descale, k_descale=k_descale,
                v_descale=v_descale, return_lse=True,
            )  # fmt: skip
        else:
            out, lse = _attend_widened(q, k, v, queries, keys, settings)
    return refusing_backward(out, lse, q, k, v, *settings.descales, why=_fp8.NO_GRADIENT)


def _attend_widened(
    q: Tensor, k: Tensor, v: Tensor, queries: Side, keys: Side, settings: Settings
) -> tuple[Tensor, Tensor]:
    """For checked inputs. e4m3 ones run in bfloat16."""
    gain = None
    if k.dtype == _fp8.E4M3:
        q, k, v, gain = _fp8.widened(q, k, v, queries, settings.descales)
    if settings.qv is not None:  # q k^T + qv v^T is one product
        q, k = torch.cat([q, settings.qv], -1), torch.cat([k, v], -1)

    if queries.dense and keys.dense and not settings.chunk:
        out, lse = attention(q, k, v, return_lse=True, **settings.options())
    else:
        sequences = pieces(q, k, queries, keys, settings.chunk)
        out, lse = attention_varlen(
            queries.flat(q), keys.flat(k), keys.flat(v), *sequences, return_lse=True, **settings.options()
        )
        if queries.bounds is None:
            out, lse = out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()
    return out if gain is None else (out * gain).to(out.dtype), lse


def _check_extras(q: Tensor, k: Tensor, v: Tensor, batch: int, settings: Settings) -> None:
    """qv and the descales."""
    _fp8.check(q, k, v, batch, settings.descales)
    if settings.qv is not None:
        if q.dtype == _fp8.E4M3:
            raise NotImplementedError("qv does not work with e4m3 inputs, in FlashAttention-3 or here")
        check_axes("qv", settings.qv, *q.shape[:-1], v.shape[-1])
        check_dtype("qv", settings.qv.dtype, (q.dtype,))
        check_dtype("v", v.dtype, (k.dtype,))
        check_device("qv", settings.qv, q)
