"""Where a layer's keys and values lie in the cache of continuous batching. transformers has had two layouts."""

from typing import Any, NamedTuple

from torch import Tensor


class LayerCache(NamedTuple):
    """A slot holds one token, and slots are counted through the pages."""

    keys: Tensor  # (pages, page_size, kv_heads, head_dim), a view of transformers' memory
    values: Tensor
    group: int  # The layers of a group keep a token in the same slot.
    window: int | None  # A sliding layer keeps position p in place p % window of its pages, which form a ring.
    placeholder: int  # In a sliding layer's list of slots to read, this stands for a new token.
    spare: int  # Padding is written to this slot, which nothing reads.


def cache_of_layer(cache: Any, layer: int) -> LayerCache:
    if hasattr(cache, "layer_to_allocator"):  # All layers share one tensor.
        owner = cache.layer_to_allocator[layer]
        keys, values = owner._kv_page_views[layer]
        group, window = owner.index, getattr(owner, "sliding_window", None)
    else:
        owner, (group, place) = cache, cache.layer_index_to_group_indices[layer]
        keys, values = (x[place].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache))
        window = getattr(cache.group_cache_managers[group], "sliding_window", None)
    return LayerCache(keys, values, group, window, owner.sentinel_index, owner.write_trash_index)
