"""What each attention layer calls."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from ..._torch import assert_async, autocast_inputs
from ...api.attention import attend_sequences, attention
from ...decode.config import FEW_QUERIES
from ...params import Fp8, Version, Window
from ._keywords import check_keywords
from ._layout import Layout
from ._lazy import LazyMask
from ._model_call import current_step
from ._models import USE_EAGER, is_eager_only
from ._packing import keep_apart
from ._padding import without_padding
from ._paged_layer import attend_in_step
from ._pattern import HIDDEN, Pattern
from ._repeats import repeat_last_layer, run_plan
from ._sequences import same_document, same_sequence

V1_BIAS = "version=1 cannot add a bias to the scores: a float mask may hold only 0, and -10000 or less to hide a key"


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | LazyMask | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *,
    version: Version | None,
    fp8: Fp8 = False,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | LazyMask | None = None,
    sliding_window: int | Window | None = None,
    deterministic: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From (batch, heads, seqlen, head_dim) to (batch, seqlen, heads, head_dim)."""
    check_keywords(options)
    if (step := current_step()) is not None:
        out = attend_in_step(
            step, module, query, key, value, attention_mask, position_bias, is_causal, sliding_window, scale=scaling,
            softcap=softcap, sinks=s_aux, deterministic=bool(deterministic), version=version,
        )  # fmt: skip
        return out, None
    if is_causal is None:
        is_causal = bool(getattr(module, "is_causal", False))
        if is_causal and attention_mask is None and is_eager_only(type(module)):
            is_causal = False
    made = attention_mask if isinstance(attention_mask, LazyMask) else None
    plain = s_aux is None and position_bias is None
    deterministic = bool(deterministic)
    layer = module, options, (dropout, scaling, version, softcap, deterministic, is_causal, sliding_window, fp8)
    query, key, value = autocast_inputs(query, key, value)
    if plain and made is not None and (out := repeat_last_layer(made, layer, query, key, value)) is not None:
        return out, None

    batch, queries, all_keys = query.shape[0], query.shape[2], key.shape[2]
    pattern = _read_mask(attention_mask, module, is_causal, batch, queries, all_keys)
    pattern, sequences = keep_apart(pattern, made, options, query, is_causal, version)
    keys, causal, mask, window = pattern.keys, pattern.causal, pattern.mask, pattern.window
    # As in eager attention, a mask that holds a window or the whole pattern has the last word.
    open_to_window = causal or (attention_mask is None and (is_causal or queries == keys))
    if sliding_window is not None and window is None and open_to_window:
        window = _window(sliding_window, keys)

    bias = position_bias.tensor() if isinstance(position_bias, LazyMask) else position_bias
    if keys != all_keys:
        key, value, bias = key[:, :, :keys], value[:, :, :keys], None if bias is None else bias[..., :keys]
    if mask is not None and mask.is_floating_point():
        mask, bias = _read_float_mask(mask, bias, query.dtype, version)

    fp8 = fp8 if fp8 and queries > FEW_QUERIES and not dropout and bias is None else False
    layout = None
    if bias is None and sequences is None and pattern.padding is not None:
        layout = without_padding(pattern._replace(window=window), made, query, value, version)
    elif bias is None and mask is None and sequences is not None:
        layout = Layout(sequences)
    if layout is not None:
        mask, sequences = None, layout.sequences
        causal, window = layout.sides(causal, window)
    elif sequences is not None:
        together = same_sequence(sequences, query, key)
        mask, sequences = together if mask is None else together & mask, None
    elif pattern.starts is not None and mask is not None:
        mask = same_document(pattern.starts, queries) & mask
    fp8 = fp8 if mask is None else False

    if plain and bias is None and not fp8 and not (layout is not None and layout.moves_tokens):
        keeper = made if keys == all_keys else None
        if (out := run_plan(keeper, layer, query, key, value, mask, sequences, window, causal)) is not None:
            return out, None

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if layout is not None:
        out = attend_sequences(
            *layout.inputs(q, k, v), layout.sequences, causal=causal, scale=scaling, window=window, softcap=softcap,
            sinks=s_aux, dropout_p=dropout, deterministic=deterministic, version=version, fp8=fp8,
        )  # fmt: skip
        return layout.output(out, q).contiguous(), None
    # [excerpt: transformers call]
    out = attention(
        q, k, v, causal=causal, scale=scaling, window=window, softcap=softcap, mask=mask, bias=bias, sinks=s_aux,
        dropout_p=dropout, deterministic=deterministic, version=version, fp8=fp8,
    )  # fmt: skip
    return out.contiguous(), None


def _read_mask(
    given: Tensor | LazyMask | None, module: torch.nn.Module, causal_layer: bool, batch: int, queries: int, keys: int
) -> Pattern:
    own_keys = causal_layer or not _may_cross(module)
    tokens = keys if queries == keys and own_keys else 0
    if given is None:
        if causal_layer and 1 < queries != keys:
            raise NotImplementedError(
                f"a causal layer with no mask has {queries} queries and {keys} keys, which may align at either end: "
                f"{USE_EAGER}"
            )
        return Pattern(keys, causal_layer and queries > 1, tokens=tokens)
    if not isinstance(given, LazyMask):
        return Pattern(keys, False, _checked(given))  # a user's mask is the whole pattern, whatever the positions

    pattern = given.pattern()
    if pattern is None:
        return Pattern(keys, False, _checked(given.tensor()), None, tokens)
    if not pattern.causal and pattern.window is None and pattern.starts is None:
        if pattern.mask is None:
            return Pattern(keys, tokens=tokens)
        if pattern.mask.shape[2] == 1:
            return Pattern(keys, False, pattern.mask, None, tokens, padding=pattern.padding)
    if given.shape != (batch, 1, queries, keys):  # it broadcasts, or fails to, as in eager attention
        return Pattern(keys, False, pattern.visible(given.shape, given.device), None, tokens)
    return (
        pattern if pattern.causal or own_keys else Pattern(keys, False, pattern.mask, pattern.window, 0, *pattern[5:])
    )


def _checked(mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"a 4-D attention mask must be boolean or floating-point, got {mask.dtype}")
    return mask


def _may_cross(module: torch.nn.Module) -> bool:
    """Cross-attention is handed the decoder's position_ids too, which say nothing about its keys."""
    config = getattr(module, "config", None)
    flags = ("is_encoder_decoder", "is_decoder", "add_cross_attention")
    return "Cross" in type(module).__name__ or any(getattr(config, flag, False) for flag in flags)


def _window(size: int | Window, keys: int) -> Window | None:
    """transformers' size counts the query's own key. A pair is flash-attn's, where a negative side has no limit."""
    left, right = size if isinstance(size, (tuple, list)) else (size - 1, size - 1)
    left, right = (side if side is not None and 0 <= side < keys - 1 else None for side in (left, right))
    return None if left is None and right is None else (left, right)


def _read_float_mask(
    mask: Tensor, bias: Tensor | None, dtype: torch.dtype, version: Version | None
) -> tuple[Tensor | None, Tensor | None]:
    """A boolean mask and a bias. v1 takes only the first, at the price of a check that waits for the device."""
    if version != 1:
        mask = mask.float() if mask.dtype == torch.float64 != dtype else mask
        return None, mask if bias is None else bias + mask
    visible = mask == 0
    only_hides = (visible | (mask <= HIDDEN)).all()
    if mask.requires_grad or not (is_tracing(mask) or only_hides):
        raise NotImplementedError(V1_BIAS)
    if is_tracing(mask):
        assert_async(only_hides, V1_BIAS)
    return visible, bias
