"""Attention as it is defined, with the scores S and the weights P held in memory.

Tensors are (batch, seqlen, heads, head_dim), and the options mean what they do in `flashtrio.attention`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._torch import autocast
from .api.checks import DTYPES, check_dtype, check_flag, check_inputs, check_tensor, checked_mask, checked_params
from .params import MaskMod, ScoreMod

__all__ = ["exact_attention", "standard_attention"]


def standard_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    keep: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The papers' baseline: two matmuls and a softmax in the inputs' dtype, the mask filled in place.

    ALiBi, a score_mod, and a bias or sinks of a wider dtype, widen the softmax. The two mods run under vmap.
    `keep` is a boolean (batch, heads, seqlen_q, seqlen_k) that takes the place of dropout's random draw.
    """
    check_flag("return_lse", return_lse)
    _check(
        q, k, v, keep, causal=causal, scale=scale, window=window, softcap=softcap, alibi_slopes=alibi_slopes, mask=mask,
        bias=bias, sinks=sinks, dropout_p=dropout_p,
    )  # fmt: skip
    seqlen_q, heads, head_dim = q.shape[1:]
    seqlen_k, kv_heads = k.shape[1:3]
    if kv_heads != heads:
        k, v = (x.repeat_interleave(heads // kv_heads, dim=2) for x in (k, v))
    q = q * (head_dim**-0.5 if scale is None else scale)
    s = q.transpose(1, 2) @ k.permute(0, 2, 3, 1)

    if softcap is not None:
        s = softcap * (s / softcap).tanh()
    if alibi_slopes is not None:
        places = torch.arange(seqlen_k - seqlen_q, seqlen_k, device=q.device)
        distances = (places[:, None] - torch.arange(seqlen_k, device=q.device)).abs()
        s = s - alibi_slopes.to(torch.promote_types(s.dtype, torch.float32))[..., None, None] * distances
    if bias is not None:
        s, mask = s + bias, (bias != -torch.inf) & (True if mask is None else mask)
    if score_mod is not None and s.numel():
        s = s.to(torch.promote_types(s.dtype, torch.float32), copy=True)
        # A hidden score of -inf would give NaN to the gradient of whatever multiplies it.
        s = _for_each_score(score_mod, s, s if mask is None else s.masked_fill_(~mask, 0))
        s = s.to(torch.promote_types(q.dtype, torch.float32), memory_format=torch.contiguous_format, copy=True)
        mask = (s != -torch.inf) & (True if mask is None else mask)
    if mask_mod is not None and s.numel():
        mask = _for_each_score(mask_mod, s) & (True if mask is None else mask)

    visible, (left, right) = mask, window or (None, None)
    if causal or window:
        band, offset = torch.ones(seqlen_q, seqlen_k, dtype=torch.bool, device=q.device), seqlen_k - seqlen_q
        band = band if left is None else band.triu_(offset - min(left, seqlen_k))
        band = band.tril_(offset + (0 if causal else seqlen_q if right is None else min(right, seqlen_q)))
        visible = band if mask is None else mask & band
    if sinks is not None:  # one more key, whose value is zero
        s = s if visible is None else s.masked_fill(~visible, -torch.inf)
        s = torch.cat([s, sinks[:, None, None].expand(*s.shape[:3], 1)], 3)
        visible = s != -torch.inf
    # A row that sees no key is left unmasked and zeroed afterwards, which avoids NaN without another pass over S.
    blind = None
    if visible is not None:
        if mask is not None or sinks is not None or seqlen_q > seqlen_k:
            blind = ~torch.atleast_1d(visible).any(-1, keepdim=True)
        s.masked_fill_(~visible if blind is None else ~(visible | blind), -torch.inf)
    if blind is not None and any(x is not None for x in (bias, sinks, score_mod)):  # these may be -inf themselves
        s.masked_fill_(blind, 0)

    lse = s.logsumexp(-1, keepdim=True) if return_lse else None
    # [excerpt: standard softmax]
    p = s.softmax(-1)
    del s
    p = (p if sinks is None else p[..., :-1]).to(v.dtype)
    if keep is not None:
        p = p * keep / (1 - dropout_p)
    elif dropout_p:
        p = torch.nn.functional.dropout(p, dropout_p)
    out = p @ v.transpose(1, 2)

    if blind is not None:
        out = out.masked_fill(blind, 0)
        lse = None if lse is None else lse.masked_fill(blind, -torch.inf)
    return out.transpose(1, 2) if lse is None else (out.transpose(1, 2), lse.squeeze(-1))


def exact_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    keep: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The same in float64, which every kernel's error is measured against."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x)
        check_dtype(name, x.dtype, (*DTYPES, torch.float8_e4m3fn, torch.float8_e5m2))
    q, k, v = q.double(), k.double(), v.double()
    return standard_attention(
        q, k, v, causal=causal, scale=scale, window=window, softcap=softcap, alibi_slopes=alibi_slopes, mask=mask,
        bias=bias, sinks=sinks, dropout_p=dropout_p, score_mod=score_mod, mask_mod=mask_mod, keep=keep,
        return_lse=return_lse,
    )  # fmt: skip


def _for_each_score(mod: Callable[..., Any], like: Tensor, *scores: Tensor) -> Tensor:
    """Calls a mod as if on single numbers, for which `table[h][q_idx]` has another meaning than for tensors."""

    def mapped(*arguments: Tensor) -> Tensor:
        result = mod(*arguments)
        return (result if isinstance(result, Tensor) else torch.tensor(result)).to(like.device).reshape(())

    for axis in reversed(range(4)):
        mapped = torch.vmap(mapped, (*[0 for _ in scores], *[0 if each == axis else None for each in range(4)]))
    return mapped(*scores, *(torch.arange(size, device=like.device) for size in like.shape))


def _check(q: Tensor, k: Tensor, v: Tensor, keep: Tensor | None, **options: Any) -> None:
    """The checks of `flashtrio.attention`. They get detached tensors, because here every derivative exists."""
    q, k, v = (autocast(_detached(x), shape_only=True) for x in (q, k, v))
    check_inputs(q, k, v)
    checked_params(q, k, **{name: _detached(value) for name, value in options.items()})
    if keep is not None:
        checked_mask("keep", keep, q, k)


def _detached(x: Any) -> Any:
    return x.detach() if isinstance(x, Tensor) else x
