"""Keeps packed documents apart, by cu_seq_lens_q if the layer or its model has it, and otherwise by position_ids."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

from ..._torch import assert_async
from ...params import Varlen, Version
from ._lazy import LazyMask
from ._pattern import HIDDEN, Pattern
from ._positions import may_restart, starts_of_documents
from ._sequences import (
    bounds_in_a_graph,
    bounds_of_documents,
    given_sequences,
    of_last_queries,
    same_document,
    starts_of_bounds,
    starts_of_chunks,
)

BOUNDS_BESIDE_PADDING = (
    "cu_seq_lens_q packs several sequences into a row, which cannot be combined with a mask of padding, or with keys "
    "from a cache: pass no attention_mask and no past_key_values"
)


def keep_apart(
    pattern: Pattern, made: LazyMask | None, options: dict[str, Any], q: Tensor, causal_layer: bool,
    version: Version | None,
) -> tuple[Pattern, Varlen | None]:  # fmt: skip
    """The documents as sequences, within which the pattern's mask applies, or else as part of the pattern.

    q is (batch, heads, seqlen, head_dim).
    """
    padding = pattern.mask if pattern.mask is not None and pattern.mask.shape[2] == 1 else None
    names_bounds = "cu_seq_lens_q" in options or "cu_seq_lens_k" in options
    if not (names_bounds or pattern.tokens) and pattern.starts is None:  # This is every step of decoding.
        return pattern, None
    batch, queries, keys = q.shape[0], q.shape[2], pattern.keys
    if made is not None and made.contents.packing and pattern.tokens:  # The keys are the tokens that the caller packed.
        options = made.contents.packing | {name: value for name, value in options.items() if value is not None}
    last_rows = queries < pattern.tokens == keys  # the model has dropped the other queries, and has no cache
    cached = causal_layer and queries != keys and not last_rows
    if _has_bounds(options, batch, padding, cached):
        if padding is not None:  # it is all ones
            pattern = pattern._replace(mask=None)
        sequences = given_sequences(options, q, keys if last_rows else queries, keys)
        if last_rows:
            sequences = sequences._replace(cu_seqlens_q=of_last_queries(sequences.cu_seqlens_q, queries, keys))
        if pattern.chunk is not None:
            pattern = _as_mask(pattern, starts_of_bounds(sequences.cu_seqlens_k, batch, keys), queries)
        return pattern, sequences

    starts, bounds = pattern.starts, pattern.bounds
    if starts is None:
        positions = options.get("position_ids")
        found = _by_positions(positions, pattern, made, q) if may_restart(positions, batch, pattern.tokens) else None
        if found is None:
            return pattern, None
        starts, bounds = found
        if pattern.padding is not None:
            return pattern._replace(starts=starts, bounds=bounds), None
        if pattern.mask is not None or version == 1:
            return _as_mask(pattern, starts, queries), None
    bounds = bounds_in_a_graph(starts) if bounds is None else bounds
    return pattern, Varlen(of_last_queries(bounds, queries, keys), bounds, queries, keys)


def _has_bounds(options: dict[str, Any], batch: int, padding: Tensor | None, cached: bool) -> bool:
    """Whether cu_seq_lens_q and cu_seq_lens_k are to say where the sequences lie."""
    bounds = options.get("cu_seq_lens_q")
    if bounds is None:
        return options.get("cu_seq_lens_k") is not None
    if padding is None and not cached:
        return True
    if len(bounds) <= batch + 1:  # with a sequence to each row, the mask and the cache say all that there is to say
        return False
    if not cached and padding is not None and padding.dtype == torch.bool and is_tracing(padding):
        assert_async(padding.all(), BOUNDS_BESIDE_PADDING)  # a graph cannot tell a mask of ones beforehand
        return True
    raise NotImplementedError(BOUNDS_BESIDE_PADDING)


def _by_positions(
    positions: Any, pattern: Pattern, made: LazyMask | None, q: Tensor
) -> tuple[Tensor, Tensor | None] | None:
    """The starts and, outside a graph, the bounds. None if each row is one document.

    Finding that out waits for the device, so the first layer leaves the answer with the mask for the others.
    """
    batch = q.shape[0]
    kept = None if made is None or is_tracing() else made.contents.found
    if kept is not None and kept[0] is positions:
        return kept[1]
    if is_tracing(positions):
        return starts_of_documents(positions.to(q.device), _real_tokens(pattern), batch), None
    found = None
    if not (positions[..., 1:] > positions[..., :-1]).all():  # Most positions only rise, which takes few ops to see.
        starts = starts_of_documents(positions.to(q.device), _real_tokens(pattern), batch)
        bounds = bounds_of_documents(starts)
        found = (starts, bounds) if len(bounds) > batch + 1 else None
    if made is not None:
        made.contents.found = positions, found
    return found


def _real_tokens(pattern: Pattern) -> Tensor | None:
    """(batch, tokens). Padding is what no query sees, which only a mask with all of its rows can show."""
    mask = pattern.mask
    if mask is None or mask.shape[2] not in (1, pattern.tokens):
        return None
    return (mask > HIDDEN if mask.is_floating_point() else mask)[..., : pattern.tokens].any(2).any(1)


def _as_mask(pattern: Pattern, starts: Tensor, queries: int) -> Pattern:
    mask, tokens = pattern.mask, starts.shape[1]
    if pattern.chunk is not None and queries == tokens:
        # The model's mask counts chunks from the start of the row, so only its padding is kept.
        real = _real_tokens(pattern)
        assert real is not None
        first_real = real & (real.cumsum(1) == 1)
        within = same_document(starts_of_chunks(starts | first_real, pattern.chunk), queries)
        return Pattern(tokens, True, within & real[:, None, None])
    within = pad(same_document(starts, queries), (0, pattern.keys - tokens))
    if mask is not None:
        within = torch.where(within, mask, torch.finfo(mask.dtype).min) if mask.is_floating_point() else within & mask
    return Pattern(pattern.keys, pattern.causal, within, pattern.window)
