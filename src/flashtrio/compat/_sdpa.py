"""torch's scaled_dot_product_attention: its layout, its broadcasting and its top-left causal rule."""

import math

import torch
from torch import Tensor

from .._torch import autocast_inputs, is_dtensor, is_eager
from ..api import repeated
from ..api.attention import attention
from ..api.checks import DTYPES, broadcasts, check_device, check_dtype, check_flag, check_number, check_tensor


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """In place of torch.nn.functional.scaled_dot_product_attention.

    Args:
        query: (..., heads, seqlen_q, head_dim). The axes before the last two may be missing, and broadcast.
        key, value: (..., heads, seqlen_k, head_dim). value may have a head dim of its own.
        attn_mask: booleans, True to attend, or floats to add to the scores, which are differentiable. It broadcasts to
            (..., heads, seqlen_q, seqlen_k). It may also be a torch.nn.attention.bias.CausalBias.
        is_causal: query i sees the keys j <= i, whatever the lengths. A mask applies as well.
        enable_gqa: key and value may have fewer heads than query, each shared by a run of query's.

    Returns:
        (..., heads, seqlen_q, value's head dim), contiguous if query is. A row that sees no key is 0.
    """
    check_flag("is_causal", is_causal)
    check_flag("enable_gqa", enable_gqa)
    check_number("dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, got {dropout_p}")
    if attn_mask is None and dropout_p < 1 and _needs_only_views(query, key, value, is_causal, enable_gqa):
        return _by_views(query, key, value, dropout_p, is_causal, scale)
    leading = _leading_axes(query, key, value, enable_gqa)
    seqlen_q, seqlen_k, lower_right = query.shape[-2], key.shape[-2], False
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":  # to import its module takes seconds
        lower_right = _is_lower_right(attn_mask, seqlen_q, seqlen_k, is_causal)
        attn_mask, is_causal = None, not lower_right
    if attn_mask is not None:
        _check_mask(attn_mask, query, (*leading, seqlen_q, seqlen_k))

    # The core aligns at the bottom right. Keys beyond the last query are never seen, and with too few keys the
    # diagonal moves to the right, as a window's edge does.
    window = (None, seqlen_q - seqlen_k) if is_causal and seqlen_q > seqlen_k else None
    if is_causal and seqlen_q < seqlen_k:
        key, value = key[..., :seqlen_q, :], value[..., :seqlen_q, :]
        attn_mask = None if attn_mask is None else torch.atleast_1d(attn_mask)[..., :seqlen_q]

    q, k, v, axes = query, key, value, leading
    if attn_mask is None and query.is_contiguous() and all(_joins_freely(x, leading) for x in (q, k, v)):
        # With the heads in the batch, the core's result is contiguous in our layout too.
        q, k, v, axes = q.unsqueeze(-3), k.unsqueeze(-3), v.unsqueeze(-3), (*leading, 1)
    batch, heads = axes[:-1], axes[-1] if axes else 1
    kv_heads = _heads(k) if broadcasts(_heads(v), _heads(k)) else _heads(v) if _heads(k) == 1 else heads
    q, k, v = _folded(q, batch, heads), _folded(k, batch, kv_heads), _folded(v, batch, kv_heads)
    mask = None if attn_mask is None else _folded_mask(attn_mask, batch)
    mask, bias = (mask, None) if mask is None or mask.dtype == torch.bool else (None, mask)

    out = attention(
        q, k, v, causal=lower_right or (is_causal and window is None), scale=scale, window=window, mask=mask,
        bias=bias, dropout_p=0.0 if dropout_p == 1 else dropout_p,
    )  # fmt: skip
    out = (out * 0 if dropout_p == 1 else out).transpose(1, 2).reshape(*leading, seqlen_q, value.shape[-1])
    return out.contiguous() if query.is_contiguous() else out


def _needs_only_views(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, enable_gqa: bool) -> bool:
    """Whether this is a model's usual eager call. The general rules cost the host twice what the core does."""
    if query is None or key is None or value is None or not is_eager(query, key, value):
        return False
    if not query.ndim == key.ndim == value.ndim == 4:
        return False
    (batch, heads, seqlen_q, _), (k_batch, kv_heads, seqlen_k, _) = query.shape, key.shape
    if k_batch != batch or value.shape[:3] != (batch, kv_heads, seqlen_k) or (is_causal and seqlen_q != seqlen_k):
        return False
    if query.is_contiguous():
        return kv_heads == heads and key.is_contiguous() and value.is_contiguous()
    return kv_heads == heads or (enable_gqa and kv_heads > 0 and heads % kv_heads == 0)


def _by_views(query: Tensor, key: Tensor, value: Tensor, dropout_p: float, causal: bool, scale: float | None) -> Tensor:
    """It makes the same call of the core as the general rules would."""
    if not query.is_contiguous():
        query, key, value = autocast_inputs(query, key, value)
        options = causal, scale, None, dropout_p, False, False, False, None
        if plan := repeated.heads_first_plan(query, key, value, (), None, options):
            return repeated.run(plan, query, key, value, (), heads_first=True).transpose(1, 2)
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        return attention(q, k, v, causal=causal, scale=scale, dropout_p=dropout_p).transpose(1, 2)
    batch, heads, seqlen_q, _ = query.shape
    q, k, v = (x.view(batch * heads, x.shape[2], 1, x.shape[3]) for x in (query, key, value))
    out = attention(q, k, v, causal=causal, scale=scale, dropout_p=dropout_p)
    return out.view(batch, heads, seqlen_q, value.shape[3])


def _heads(x: Tensor) -> int:
    return x.shape[-3] if x.ndim > 2 else 1


def _joins_freely(x: Tensor, leading: tuple[int, ...]) -> bool:
    """Whether its heads can join its batch without a copy, or a gather from other ranks."""
    if is_dtensor(x):
        return False
    return x.shape[:-2] == leading and (x.ndim < 4 or x.stride(-4) == x.shape[-3] * x.stride(-3))


def _folded(x: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """As the core takes it: (batch, seqlen, heads, head_dim)."""
    if not broadcasts(_heads(x), heads):
        x = x.repeat_interleave(heads // _heads(x), -3)
    if x.ndim != 4 or x.shape[:2] != (*batch, heads):
        x = x.expand(*batch, heads, *x.shape[-2:]).reshape(math.prod(batch), heads, *x.shape[-2:])
    return x.transpose(1, 2)


def _folded_mask(mask: Tensor, batch: tuple[int, ...]) -> Tensor:
    """With one batch axis at most. It is copied only if it varies along some of several batch axes and not all."""
    if len(batch) < 2 or mask.ndim < 4:
        return mask
    if not mask.requires_grad:  # or a copy would spell out what the caller has expanded
        mask = mask[tuple(slice(1) if stride == 0 else slice(None) for stride in mask.stride())]
    if all(size == 1 for size in mask.shape[:-3]):
        return mask.reshape(mask.shape[-3:])
    return mask.expand(*batch, *mask.shape[-3:]).flatten(0, -4)


def _leading_axes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The result's, with the heads."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, x)
        if x.ndim < 2:
            raise ValueError(f"{name} must have shape (..., seqlen, head_dim), got {tuple(x.shape)}")
    if value.shape[-2] != key.shape[-2]:
        raise ValueError(f"value must have key's length, {key.shape[-2]}, got {value.shape[-2]}")

    leading = tuple(query.shape[:-2])
    for name, x in (("key", key), ("value", value)):
        own = tuple(x.shape[:-2])
        if enable_gqa and own:
            if own[-1] == 0 or _heads(query) % own[-1]:
                raise ValueError(f"{name}'s number of heads must divide query's {_heads(query)}, got {own[-1]}")
            own = (*own[:-1], 1)
        count = max(len(leading), len(own))
        pairs = list(zip((1,) * (count - len(leading)) + leading, (1,) * (count - len(own)) + own, strict=True))
        if any(a != b and a != 1 and b != 1 for a, b in pairs):
            advice = "" if enable_gqa else ". For GQA, pass enable_gqa=True"
            raise ValueError(f"{name}'s leading axes must broadcast with {leading}, got {tuple(x.shape[:-2])}{advice}")
        leading = tuple(b if a == 1 else a for a, b in pairs)
    return leading


def _check_mask(mask: Tensor, query: Tensor, full: tuple[int, ...]) -> None:
    check_tensor("attn_mask", mask)
    check_dtype("attn_mask", mask.dtype, (torch.bool, *(DTYPES if query.dtype == torch.float64 else DTYPES[:-1])))
    check_device("attn_mask", mask, query)
    sizes = zip(mask.shape[::-1], full[::-1], strict=False)
    if mask.ndim > len(full) or any(size != 1 and size != want for size, want in sizes):
        raise ValueError(f"attn_mask must broadcast to (..., seqlen_q, seqlen_k) = {full}, got {tuple(mask.shape)}")


def _is_lower_right(bias: Tensor, seqlen_q: int, seqlen_k: int, is_causal: bool) -> bool:
    """A CausalBias only names a rule. Its elements are uninitialised."""
    variant, *lengths = (getattr(bias, name) for name in ("variant", "seq_len_q", "seq_len_kv"))
    if is_causal:
        raise ValueError("attn_mask is a CausalBias, so is_causal must be False")
    if lengths[0] != seqlen_q or lengths[1] != seqlen_k:
        raise ValueError(f"attn_mask must be a CausalBias for the lengths {[seqlen_q, seqlen_k]}, got {lengths}")
    return variant.name == "LOWER_RIGHT"
