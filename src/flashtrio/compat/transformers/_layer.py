"""What each attention layer calls."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils import output_capturing
from transformers.utils.import_utils import is_tracing

from ...api.attention import attention
from ...api.request import Version, Window
from ...api.varlen import attention_varlen
from ...sequences import Sequences
from ._masks import Pattern, read_mask
from ._models import USE_EAGER, declares_causality
from ._sequences import given_sequences, same_sequence

UNSUPPORTED = {
    "indices": "keys chosen by an indexer",
    "block_indices": "keys chosen by an indexer",
    "cache": "a paged cache",
    "block_table": "a paged cache",
    "read_index": "a paged cache",
}
HIDDEN = -9984  # the mildest value with which models hide a key is -10,000, and bfloat16 rounds it to this
V1_BIAS = "version=1 cannot add a bias to the scores: a float mask may hold only 0, and -10000 or less to hide a key"


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | Pattern | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *,
    version: Version | None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    sliding_window: int | Window | None = None,
    deterministic: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From (batch, heads, seqlen, head_dim) to (batch, seqlen, heads, head_dim)."""
    _check_options(options)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", None)
    if is_causal is None:  # SDPA takes such a layer to be causal, and eager attention does not
        is_causal = declares_causality(type(module).__module__)
    queries, all_keys = query.shape[2], key.shape[2]
    if isinstance(attention_mask, Pattern):
        mask, causal, keys, window, bounds, packed = attention_mask
    else:
        mask, causal, keys = read_mask(attention_mask, is_causal, queries, all_keys)
        window, bounds, packed = None, None, False
    # As in eager attention, a mask that holds a window or the whole pattern has the last word.
    open_to_window = causal or (attention_mask is None and (is_causal or queries == keys))
    if sliding_window is not None and window is None and open_to_window:
        window = _window(sliding_window, keys)

    bias = position_bias
    if keys != all_keys:
        key, value, bias = key[:, :, :keys], value[:, :, :keys], None if bias is None else bias[..., :keys]
    if mask is not None and mask.is_floating_point():
        mask, bias = _read_float_mask(mask, bias, query.dtype, version)

    q, k, v = (query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
    sequences = padding = None
    if _is_packed(options, q, k, mask is not None and mask.shape[2] == 1, is_causal):
        sequences, mask = given_sequences(options, q, k), None if packed else mask
    elif packed and bounds is not None:
        sequences = Sequences(bounds, bounds, queries, keys)
    elif bounds is not None and mask is not None and bias is None and len(mask) == len(q):
        sequences, padding, mask = Sequences(bounds, bounds, queries, keys), ~mask.transpose(1, 3), None

    if sequences is not None:
        if mask is None and bias is None:
            out = attention_varlen(
                q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *sequences, causal=causal, scale=scaling,
                window=window, softcap=softcap, sinks=s_aux, dropout_p=dropout, deterministic=bool(deterministic),
                version=version,
            ).unflatten(0, q.shape[:2])  # fmt: skip
            out = out if padding is None else out.masked_fill(padding, 0)  # as under a mask, where it sees no key
            return out.contiguous(), None
        mask = same_sequence(sequences, q, k) if mask is None else same_sequence(sequences, q, k) & mask
    out = attention(
        q, k, v, causal=causal, scale=scaling, window=window, softcap=softcap, mask=mask, bias=bias, sinks=s_aux,
        dropout_p=dropout, deterministic=bool(deterministic), version=version,
    )  # fmt: skip
    return out.contiguous(), None


def _check_options(options: dict[str, Any]) -> None:
    for option, feature in UNSUPPORTED.items():
        if options.get(option) is not None:
            raise NotImplementedError(f"flashtrio does not support {feature} ({option}): {USE_EAGER}")
    # Some layers, GPT-2's among them, keep output_attentions to themselves. Only the collector of outputs then knows.
    collector = getattr(output_capturing, "_active_collector", None)
    if options.get("output_attentions") or (collector is not None and "attentions" in (collector.get() or ())):
        raise NotImplementedError(f"flashtrio never forms the weights that output_attentions asks for: {USE_EAGER}")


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
        torch._assert_async(only_hides, V1_BIAS)
    return visible, bias


def _is_packed(options: dict[str, Any], q: Tensor, k: Tensor, padded: bool, causal_layer: bool) -> bool:
    """Whether cu_seq_lens_q and cu_seq_lens_k are to say where the sequences lie."""
    bounds = options.get("cu_seq_lens_q")
    if bounds is None:
        return options.get("cu_seq_lens_k") is not None
    if not padded and not (causal_layer and q.shape[1] != k.shape[1]):
        return True
    if len(bounds) > len(q) + 1:  # with a sequence to each row, the mask and the cache say all that there is to say
        raise NotImplementedError(
            "cu_seq_lens_q packs several sequences into a row, which cannot be combined with a mask of padding, or "
            "with keys from a cache: pass no attention_mask and no past_key_values"
        )
    return False
