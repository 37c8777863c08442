"""In place of `flash_attn.bert_padding`: from a padded batch to packed sequences and back. All is differentiable."""

import torch
from torch import Tensor

from .._arguments import check_axes
from .._tokens import bounds_of

__all__ = ["index_first_axis", "pad_input", "unpad_input"]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """input[indices]."""
    return input.index_select(0, indices)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens of (batch, seqlen, ...) that either mask marks. Their number makes the host wait for the device.

    Args:
        attention_mask: (batch, seqlen), not zero at the tokens in use.
        unused_mask: likewise, at tokens that are packed and not used.

    Returns:
        The tokens, their indices among batch * seqlen, cu_seqlens, the longest length, and the lengths in use.
    """
    check_axes("attention_mask", attention_mask, *hidden_states.shape[:2])
    kept = used = attention_mask != 0
    if unused_mask is not None:
        check_axes("unused_mask", unused_mask, *hidden_states.shape[:2])
        kept = used | (unused_mask != 0)
    indices, lengths = kept.flatten().nonzero()[:, 0], kept.sum(1)
    longest = int(lengths.max()) if len(lengths) else 0
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, bounds_of(lengths), longest, used.sum(1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`: (tokens, ...) becomes (batch, seqlen, ...), with zeros in the padding."""
    check_axes("indices", indices, hidden_states.shape[0])
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_put_((indices,), hidden_states).unflatten(0, (batch, seqlen))
