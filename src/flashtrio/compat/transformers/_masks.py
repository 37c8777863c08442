"""What a model makes once in a forward pass, and how each of its layers reads that.

    None                    no padding. The layer knows whether it is causal, and if so aligns at the top left
    int8  (batch, 1, 1, n)  causal, aligned at the last of the first n keys, of which 0 marks the padding
    int8  (batch, 1, 0, n)  the same with no padding
    bool or float, 4-D      the whole pattern, as in eager attention. It may broadcast
    Pattern                 one with a window or with bounds. Only for models that do not read their masks

The dtype tells our causal padding from a user's mask of the same shape. Dtypes and named tuples both survive what
models do to masks: moves between devices, checkpointing and compilation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from ...api.request import Version, Window
from ._models import USE_EAGER, declares_causality, has_own_attention, passes_any_mask
from ._sequences import bounds_of_left_padding, bounds_of_packing, sees_neighbour

CAUSAL_KEYS = torch.int8
PLAIN = masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function
BLOCKS_IN_A_GRAPH = "under torch.compile, tokens that see ahead, such as an image's, need an attention_mask"


class Pattern(NamedTuple):
    """Which of the first `keys` keys each query sees. `mask`, `causal` and `window` are flashtrio.attention's."""

    mask: Tensor | None
    causal: bool
    keys: int
    window: Window | None = None
    bounds: Tensor | None = None  # cu_seqlens of the batch's rows, end to end. With a mask, they part left padding off
    packed: bool = False  # `mask` or `bounds` says where packed sequences lie, and nothing else

    @property
    def ndim(self) -> int:
        """With a static cache, `generate` gives the model a finished mask, which transformers knows by its axes."""
        return 4


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Pattern | None = None,
    *,
    version: Version | None,
    **options: Any,
) -> Tensor | Pattern | None:
    """The smallest of the forms above that holds the pattern."""
    if isinstance(attention_mask, Pattern):
        return attention_mask
    config = options.get("config")
    source, sizes = type(config).__module__, (batch_size, q_length, kv_length, q_offset, kv_offset)
    if has_own_attention(source):
        raise NotImplementedError(f"the model of {type(config).__name__} computes attention itself: {USE_EAGER}")
    declared, unread = declares_causality(source), passes_any_mask(source)
    if not (declared or unread):
        return masking_utils.eager_mask(*sizes, mask_function, attention_mask, **options)

    # transformers lays windows, chunks and packing over a plain pattern with `and_masks`, and asks for vmap if a model
    # has added anything of its own. It allows a "skip" only without packing.
    plain = mask_function in PLAIN
    stock = plain or (getattr(mask_function, "__name__", "") == "and_mask" and options.get("use_vmap") is False)
    local = None if plain else options.get("local_size")
    chunked = local is not None and local == getattr(config, "attention_chunk_size", None)
    rich = unread and not chunked and version != 1  # whether a Pattern will do: v1 takes only masks
    skippable = plain or (stock and local is not None)

    if skippable and options.get("allow_is_bidirectional_skip"):
        if local is None or max(q_length, kv_length) < local:
            return _real_keys(attention_mask, kv_offset, kv_length)
        if rich and _keys_seen(q_offset, q_length, kv_offset) == kv_length:
            return Pattern(_real_keys(attention_mask, kv_offset, kv_length), False, kv_length, (local, local))
    elif skippable and options.get("allow_is_causal_skip", True):
        seen = _keys_seen(q_offset, q_length, kv_offset)
        if seen is not None and q_length <= seen <= kv_length:  # a static cache has unwritten keys beyond those seen
            limited = local is not None and (kv_length >= local if chunked else seen > local)
            if rich or not limited:
                real = _real_keys(attention_mask, kv_offset, seen)
                bounds = bounds_of_left_padding(real) if real is not None and rich and 1 < q_length == seen else None
                if limited or bounds is not None:
                    return Pattern(real, True, seen, (local - 1, 0) if limited and local is not None else None, bounds)
                if real is not None:
                    return real.to(CAUSAL_KEYS)
                if declared and seen == (kv_length if q_length == 1 else q_length):
                    return None
                return torch.empty(batch_size, 1, 0, seen, dtype=CAUSAL_KEYS, device=options.get("device"))

    causal = "allow_is_bidirectional_skip" not in options
    packed = rich and stock and not plain and attention_mask is None and 1 < q_length == kv_length
    packed = packed and not isinstance(q_offset, Tensor) and q_offset == kv_offset == 0
    packed = packed and not (causal and _looks_ahead(mask_function, batch_size, q_length, options.get("device")))
    window = None if local is None else (local - 1, 0) if causal else (local, local)
    if packed and not is_tracing():  # a graph cannot count the sequences
        bounds = bounds_of_packing(mask_function, batch_size, q_length, options.get("device"))
        return Pattern(None, causal, kv_length, window, bounds, packed=True)
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    whole = masking_utils.sdpa_mask(*sizes, mask_function, attention_mask, **options)  # only builds a boolean tensor
    return Pattern(whole, causal, kv_length, window, packed=True) if packed else whole


def _looks_ahead(sees: Callable[..., Any], batch: int, length: int, device: torch.device | None) -> bool:
    """Whether some token sees the next, as in an image's block beneath the packing. A graph can only refuse that."""
    found = sees_neighbour(sees, batch, length, device, ahead=True).any()
    if is_tracing():
        torch._assert_async(~found, BLOCKS_IN_A_GRAPH)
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
    real = masking_utils.prepare_padding_mask(padding, count, first)[:, None, None, first : first + count].bool()
    return real if is_tracing(real) or not real.all() else None


def read_mask(mask: Tensor | None, causal_layer: bool, queries: int, keys: int) -> tuple[Tensor | None, bool, int]:
    """The mask, whether the causal rule applies too, and how many of the keys count."""
    if mask is None:
        if not causal_layer or queries == 1:
            return None, False, keys
        if keys < queries:
            raise ValueError(f"a causal layer with no mask has {queries} queries and only {keys} keys")
        return None, True, queries
    if mask.dtype == CAUSAL_KEYS:
        return mask.bool() if mask.shape[2] else None, True, mask.shape[3]
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"a 4-D attention mask must be boolean or floating-point, got {mask.dtype}")
    return mask, False, keys
