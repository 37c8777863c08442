"""One step of continuous batching: a row of tokens from many requests, and the slots of the cache that they use.

Nothing here reads a value from the device, and each choice follows from numbers by which transformers tells its CUDA
graphs apart. In a graph the row ends with padding, and the last requests may be empty.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...params import Varlen
from ._paged_cache import LayerCache
from ._sequences import given_sequences

# What transformers adds to a model's arguments. The longest lengths have had two names.
KEYWORDS = (
    "cache", "read_index", "write_index", "block_table", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q",
    "max_length_k", "max_seqlen_q", "max_seqlen_k", "logits_indices", "logits_processor_args", "is_causal",
)  # fmt: skip
NO_MASK = (1, 1, 1, 1)  # A model that is given a 4-D mask builds none, so it gets an unused one of this shape.


class InPlace(NamedTuple):
    """The new tokens are written first, and then all keys are read through a page table."""

    written: Tensor  # (tokens,), each new token's slot
    lengths: Tensor  # (requests,), with the new tokens
    page_table: Tensor
    page_size: int
    cu_seqlens_q: Tensor | None  # None if each request has one token


class Gathered(NamedTuple):
    """The new tokens would overwrite keys that their own queries see, so the keys are first laid end to end."""

    written: Tensor
    read: Tensor  # (keys,), each key's slot. It is empty if nothing is cached yet.
    is_new: Tensor  # (keys, 1, 1)
    token: Tensor  # (keys,), which new token a key is, if it is one
    sequences: Varlen


class Step:
    """It lasts for one call of the model. transformers captures a graph with the very tensors of the call before."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.given, self.cache = given, given["cache"]
        self.layers: set[int] = set()  # those that have run
        self._routes: dict[int, InPlace | Gathered] = {}

    def route(self, layer: LayerCache) -> InPlace | Gathered:
        """The first layer of each group works it out for the others."""
        if layer.group not in self._routes:
            self._routes[layer.group] = self._find_route(layer)
        return self._routes[layer.group]

    def _find_route(self, layer: LayerCache) -> InPlace | Gathered:
        given, page_size = self.given, layer.keys.shape[1]
        longest = "max_length" if "max_length_q" in given else "max_seqlen"
        bounds_q, longest_q = given["cu_seq_lens_q"], given[f"{longest}_q"]
        bounds_k, longest_k = (_of_kind(given[name], layer) for name in ("cu_seq_lens_k", f"{longest}_k"))
        if given.get("block_table") is not None:
            return _by_block_table(given["block_table"][layer.group], bounds_k.diff(), page_size, layer.spare)

        read, written = given["read_index"][layer.group], given["write_index"][layer.group]
        if layer.window is None or longest_k < layer.window:  # No ring has come round yet.
            return _by_slots(read, written, bounds_q, bounds_k, longest_k, page_size)
        if longest_q == 1:  # A single token overwrites only the key that has just left its window.
            return _by_slots(read, written, bounds_q, bounds_k, layer.window, 1)
        is_new = read == layer.placeholder
        bounds = {"cu_seq_lens_q": bounds_q, "cu_seq_lens_k": bounds_k, "max_length_q": longest_q}
        sequences = given_sequences(bounds, written[None], len(written), max(len(read), len(written)))
        return Gathered(written, read, is_new[:, None, None], (is_new.cumsum(0) - 1).clamp(min=0), sequences)


def is_a_step(kwargs: dict[str, Any]) -> bool:
    return "write_index" in kwargs and kwargs.get("cache") is not None


def take_step(kwargs: dict[str, Any]) -> tuple[Step, dict[str, Any]]:
    """The step, and the model's other arguments. Without the cache, its layers hand attention only the new tokens."""
    others = {name: value for name, value in kwargs.items() if name not in KEYWORDS}
    others["attention_mask"] = torch.empty(NO_MASK, dtype=torch.bool, device=kwargs["cu_seq_lens_q"].device)
    return Step(kwargs), others


def _of_kind(value: Any, layer: LayerCache) -> Any:
    kind = "full_attention" if layer.window is None else "sliding_attention"
    return value[kind] if isinstance(value, dict) else value


def _by_block_table(table: Tensor, lengths: Tensor, page_size: int, spare: int) -> InPlace:
    """transformers gives a page table, and no slots, if each request has one token."""
    last = (lengths.long() - 1).clamp(min=0)
    pages = table.gather(1, (last // page_size)[:, None])[:, 0].long()
    return InPlace(
        torch.where(lengths > 0, pages * page_size + last % page_size, spare), lengths, table, page_size, None
    )


def _by_slots(read: Tensor, written: Tensor, bounds_q: Tensor, bounds_k: Tensor, longest: int, size: int) -> InPlace:
    """Makes a table of pages of `size` tokens, from the slot of each page's first token."""
    lengths = bounds_k.diff()
    first = torch.arange(0, longest, size, device=lengths.device)
    from_end = first - lengths[:, None]
    token = bounds_q[1:, None] + from_end
    slots = written[token.clamp(0, len(written) - 1)]
    if len(read):
        cached = read[(bounds_k[1:, None] + from_end).clamp(0, len(read) - 1)]
        slots = torch.where(token < bounds_q[:-1, None], cached, slots)
    return InPlace(written, lengths, (slots // size).int(), size, bounds_q)
