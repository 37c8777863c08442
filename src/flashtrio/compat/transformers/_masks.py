"""The mask function, which a model calls once in a forward pass for each kind of layer that it has."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from ..._torch import assert_async
from ...params import Version
from ._lazy import Contents, LazyMask
from ._model_call import current_packing
from ._models import USE_EAGER, has_own_attention
from ._padding import kind_of_padding
from ._pattern import Pattern
from ._sequences import bounds_of_documents, sees_neighbour

BASE_PATTERNS = masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function
BLOCKS_IN_A_GRAPH = "under torch.compile, tokens that see ahead, such as an image's, need an attention_mask"


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | LazyMask | None = None,
    *,
    version: Version | None,
    **options: Any,
) -> LazyMask:
    """It is never None, which would leave causality to each layer's `is_causal`. Some models have that wrong."""
    if isinstance(attention_mask, LazyMask):  # with a static cache, `generate` gives the model a finished mask
        return attention_mask
    config = type(options.get("config"))
    if has_own_attention(config):
        raise NotImplementedError(f"the model of {config.__name__} computes attention itself: {USE_EAGER}")
    device = options["device"] = torch.device(options.get("device", "cpu"))
    padding = None if attention_mask is None else attention_mask[:batch_size]  # eager attention ignores further rows
    sizes = batch_size, q_length, kv_length, q_offset, kv_offset
    pattern = _smallest_pattern(*sizes, mask_function, padding, version, options)
    contents = Contents((batch_size, 1, q_length, kv_length), current_packing(options.get("config")), pattern)
    return LazyMask(contents, q_length, options.get("dtype", torch.float32), device)


def _smallest_pattern(
    batch: int,
    queries: int,
    keys: int,
    q_offset: int | Tensor,
    kv_offset: int,
    sees: Callable[..., Any],
    padding: Tensor | None,
    version: Version | None,
    options: dict[str, Any],
) -> Pattern:
    # transformers lays windows, chunks and packing over a causal or bidirectional base with `and_masks`. It asks for
    # vmap if a model has added anything of its own, and it allows a "skip" only without packing.
    base = sees in BASE_PATTERNS
    stock = base or (getattr(sees, "__name__", "") == "and_mask" and options.get("use_vmap") is False)
    causal = sees is BASE_PATTERNS[0] if base else "allow_is_bidirectional_skip" not in options
    skip = options.get("allow_is_causal_skip", True) if causal else options.get("allow_is_bidirectional_skip")
    local = None if base else options.get("local_size")
    chunked = local is not None and local == getattr(options.get("config"), "attention_chunk_size", None)
    rich = not chunked and version != 1  # whether a window or bounds will do: v1 takes only masks
    window = None if local is None else (local - 1, 0) if causal else (local, local)

    # Reading a static cache's offset waits for the device, which decoding must not. Such a cache forbids the skip.
    may_read = queries > 1 or (skip and (causal or local is not None))
    seen = _keys_seen(q_offset, queries, kv_offset) if may_read else None
    tokens = queries if seen == queries and kv_offset == 0 and (causal or queries == keys) else 0
    simple = base or (stock and local is not None and skip)

    if simple and not causal:
        limited = local is not None and max(queries, keys) >= local
        if not limited or (rich and seen == keys):
            real = _real_keys(padding, kv_offset, keys)
            kind = kind_of_padding(real) if version != 1 and queries > 1 else None
            return Pattern(keys, False, real, window if limited else None, tokens, padding=kind)
    elif simple and seen is not None and queries <= seen <= keys:  # a static cache has unwritten keys beyond those seen
        limited = local is not None and (keys >= local if chunked else seen > local)
        if rich or not limited:
            real = _real_keys(padding, kv_offset, seen)
            kind = kind_of_padding(real) if version != 1 and 1 < queries == seen else None
            return Pattern(seen, True, real, window if limited else None, tokens, padding=kind)

    packed = stock and not simple and padding is None and 1 < tokens == keys
    packed = packed and not (causal and _looks_ahead(sees, batch, queries, options["device"]))
    if packed and rich:
        starts = ~sees_neighbour(sees, batch, queries, options["device"], ahead=False)
        bounds = None if is_tracing() else bounds_of_documents(starts)  # a graph cannot count them
        return Pattern(keys, causal, None, window, tokens, starts, bounds)
    options = options | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    whole = masking_utils.sdpa_mask(batch, queries, keys, q_offset, kv_offset, sees, padding, **options)
    return Pattern(keys, False, whole, None, tokens, chunk=local if chunked and causal and (simple or packed) else None)


def _looks_ahead(sees: Callable[..., Any], batch: int, length: int, device: torch.device) -> bool:
    """Whether some token sees the next, as in an image's block beneath the packing. A graph can only refuse that."""
    found = sees_neighbour(sees, batch, length, device, ahead=True).any()
    if is_tracing():
        assert_async(~found, BLOCKS_IN_A_GRAPH)
        return False
    return bool(found)


def _keys_seen(q_offset: int | Tensor, q_length: int, kv_offset: int) -> int | None:
    """How many keys there are up to the last query, or None if that cannot be read."""
    if not isinstance(q_offset, Tensor):
        return q_offset + q_length - kv_offset  # int() would fix a symbolic size
    return None if is_tracing(q_offset) else int(q_offset) + q_length - kv_offset


def _real_keys(padding: Tensor | None, first: int, count: int) -> Tensor | None:
    """(batch, 1, 1, count), or None if all are known to be real. Finding that out waits for the device."""
    if padding is None:
        return None
    real = masking_utils.prepare_padding_mask(padding, count, first)[:, first : first + count].bool()
    if not is_tracing(real) and real.all():
        return None
    # A backward reads it again, by when the caller may have refilled the tensor that it is a view of.
    return (real.clone() if torch.is_grad_enabled() else real)[:, None, None]
