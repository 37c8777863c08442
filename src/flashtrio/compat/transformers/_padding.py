"""Turns a mask of padding into sequences for attention_varlen, where that is faster than the mask.

It is if no token has to move. Moving them pays only for packed documents, whose mask would hold every pair, and at head
dims where v3 takes no mask.

Padding is left out of the keys only. Its queries keep what the mask gives them, since a model or a loss may read that.
"""

import operator
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

from ...api import dispatch
from ...params import Varlen, Version
from ._layout import Layout
from ._lazy import LazyMask
from ._pattern import Padding, Pattern
from ._sequences import bounds_in_a_graph


def kind_of_padding(real: Tensor | None) -> Padding | None:
    """`real` is (batch, 1, 1, keys). Reading it waits for the device."""
    if real is None:
        return None
    if is_tracing(real):
        return "unknown"
    rises, falls = real[..., 1:] & ~real[..., :-1], real[..., :-1] & ~real[..., 1:]
    runs = rises.sum(3) + real[..., 0]
    left, right, holes = torch.stack([rises.any(), falls.any(), (runs > 1).any()]).tolist()
    if holes:
        return "holes"
    return "left" if not right else "both sides" if left else "right"


def without_padding(
    pattern: Pattern, made: LazyMask | None, q: Tensor, v: Tensor, version: Version | None
) -> Layout | None:
    """None if the mask has to stay, or if dropping it would bring no faster kernel. q and v have their heads first."""
    batch, _, queries, _ = q.shape
    if made is None or pattern.padding is None or pattern.mask is None or queries == 1:
        return None
    if pattern.mask.shape != (batch, 1, 1, pattern.keys):
        return None
    arrange = _arrangement(pattern, queries)
    if arrange is None:
        return None
    # The first layer leaves its layout with the mask, which saves the others a dozen launches each.
    key = arrange, queries, pattern.causal, version, q.device, q.dtype, q.shape[3], v.shape[3]
    kept = None if is_tracing() else made.contents.layout
    if kept is not None and kept[0] == key and kept[1] is pattern.starts:
        return kept[2]
    if not ((arrange is _in_place and pattern.causal) or _reaches_v3(q, v, version, "varlen")):
        return None
    if arrange is not _in_place and pattern.starts is None and _reaches_v3(q, v, version, "mask"):
        return None
    real = pattern.mask[:, 0, 0]
    layout = arrange(real, pattern, queries)
    if not is_tracing(real):
        made.contents.layout = key, pattern.starts, layout
    return layout


def _arrangement(pattern: Pattern, queries: int) -> Callable[[Tensor, Pattern, int], Layout] | None:
    """The cheapest that gives every query its keys."""
    padding, packed = pattern.padding, pattern.starts is not None
    ordered = pattern.causal or pattern.window is not None  # whether it matters where a key stands
    if not packed and (padding == "left" or (not ordered and padding in ("right", "both sides"))):
        return _in_place
    if (packed or ordered) and queries != pattern.keys:
        return None
    if not ordered:
        return _keys_gathered
    if padding == "right" or (pattern.causal and padding in ("left", "both sides")):
        return _reversed
    # A window counts the tokens in a hole, so a graph, which cannot rule holes out, keeps its mask.
    return _reversed if padding == "unknown" and pattern.window is None else None


def _reaches_v3(q: Tensor, v: Tensor, version: Version | None, feature: str) -> bool:
    problem = dispatch.Problem(q.device, q.dtype, operator.index(q.shape[3]), operator.index(v.shape[3]), (feature,))
    return version in (None, 3) and not dispatch.unsupported_reasons("v3", problem)


def _in_place(real: Tensor, pattern: Pattern, queries: int) -> Layout:
    """Each row's real keys adjoin. The padding between two rows' keys is a sequence with no queries."""
    rows = torch.arange(len(real), device=real.device)
    first = rows * pattern.keys + (real.cumsum(1) == 0).sum(1)
    of_queries = torch.stack([rows, rows + 1], 1).flatten() * queries
    of_keys = torch.stack([first, first + real.sum(1)], 1).flatten()
    longest = pattern.keys if pattern.padding == "left" else 2 * pattern.keys
    return Layout(Varlen(of_queries.int(), of_keys.int(), queries, longest))


def _keys_gathered(real: Tensor, pattern: Pattern, queries: int) -> Layout:
    """Every query sees all the real keys of its document, so closing the gaps between them changes nothing."""
    bounds = _documents(real, pattern)
    of_queries = bounds // pattern.keys * queries if pattern.starts is None else bounds
    places, of_keys = _gathered(real.flatten(), bounds)
    return Layout(Varlen(of_queries, of_keys, queries, pattern.keys), places)


def _reversed(real: Tensor, pattern: Pattern, queries: int) -> Layout:
    """Padding on the right gives a document more queries than keys, and the first of each must be aligned.

    attention_varlen aligns the last of each, so the tokens are reversed. Padding before a real token gets no keys.
    """
    bounds, real = _documents(real, pattern), real.flatten()
    tokens = torch.arange(real.shape[0], device=real.device)
    key_places, of_keys = _gathered(real, bounds)
    after_last_key = real.cumsum(0) == of_keys[torch.bucketize(tokens, bounds, right=True)]
    query_places, of_queries = _gathered(real | after_last_key, bounds)
    end = real.shape[0]
    key_places, query_places = end - 1 - key_places, end - 1 - query_places
    sequences = Varlen(end - of_queries.flip(0), end - of_keys.flip(0), queries, pattern.keys)
    # After a write to integers, a graph's later layers could no longer tell that their positions are a plain range.
    return Layout(sequences, key_places, query_places, tokens.index_copy(0, query_places, tokens))


def _documents(real: Tensor, pattern: Pattern) -> Tensor:
    """Their bounds, with the padding in them."""
    if pattern.starts is None:
        return torch.arange(real.shape[0] + 1, dtype=torch.int32, device=real.device) * pattern.keys
    return bounds_in_a_graph(pattern.starts) if pattern.bounds is None else pattern.bounds


def _gathered(kept: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's place once the kept ones have moved to the front, in order, and the bounds of only those."""
    before = pad(kept.cumsum(0), (1, 0))
    others = torch.arange(kept.shape[0], device=kept.device) - before[:-1]
    return torch.where(kept, before[:-1], before[-1:] + others), before[bounds].int()
