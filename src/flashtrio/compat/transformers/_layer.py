"""What each attention layer calls."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils import output_capturing

from ...api.attention import attention
from ...api.request import Version
from ._masks import read_mask
from ._models import USE_EAGER, declares_causality

UNSUPPORTED = {
    "softcap": "soft-capped scores",
    "s_aux": "attention sinks",
    "position_bias": "a position bias",
    "indices": "keys chosen by an indexer",
    "block_indices": "keys chosen by an indexer",
    "cache": "a paged cache",
}


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *,
    version: Version | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From (batch, heads, seqlen, head_dim) to (batch, seqlen, heads, head_dim). Windows arrive in the mask."""
    _check_options(options)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", None)
    if is_causal is None:  # SDPA takes such a layer to be causal, and eager attention does not
        is_causal = declares_causality(type(module).__module__)
    mask, causal, keys = read_mask(attention_mask, is_causal, query.shape[2], key.shape[2])
    boundaries = options.get("cu_seq_lens_q")
    if boundaries is not None and len(boundaries) > len(query) + 1 and (mask is None or mask.shape[2] == 1):
        raise NotImplementedError(
            "flashtrio does not read cu_seq_lens_q. For packed sequences pass position_ids that restart at 0, "
            "use_cache=False and no attention_mask"
        )
    if keys != key.shape[2]:
        key, value = key[:, :, :keys], value[:, :, :keys]
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    out = attention(q, k, v, causal=causal, scale=scaling, mask=mask, dropout_p=dropout, version=version)
    return out.contiguous(), None


def _check_options(options: dict[str, Any]) -> None:
    for option, feature in UNSUPPORTED.items():
        if options.get(option) is not None:
            raise NotImplementedError(f"flashtrio does not support {feature} ({option}): {USE_EAGER}")
    # Some layers, GPT-2's among them, keep output_attentions to themselves. Only the collector of outputs then knows.
    collector = getattr(output_capturing, "_active_collector", None)
    if options.get("output_attentions") or (collector is not None and "attentions" in (collector.get() or ())):
        raise NotImplementedError(f"flashtrio never forms the weights that output_attentions asks for: {USE_EAGER}")
