"""In place of `flash_attn.bert_padding`: from a padded batch to varlen sequences and back. All is differentiable."""

import torch
from torch import Tensor

from .._arguments import check_axes, check_between, integer
from .._tokens import bounds_of

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """input[indices]."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """input[indices], and input itself for a residual connection."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` in the rows `indices`."""
    check_axes("indices", indices, values.shape[0])
    rows = values.new_zeros(integer("first_axis_dim", first_axis_dim), *values.shape[1:])
    return rows.index_put_((indices,), values)


# In flash-attn these are autograd functions, and some models call their `apply`.
class IndexFirstAxis:
    apply = staticmethod(index_first_axis)


class IndexFirstAxisResidual:
    apply = staticmethod(index_first_axis_residual)


class IndexPutFirstAxis:
    apply = staticmethod(index_put_first_axis)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens of (batch, seqlen, ...) that either mask marks. Their number makes the host wait for the device.

    Args:
        attention_mask: (batch, seqlen), not zero at the tokens in use.
        unused_mask: likewise, at tokens that are kept and not used.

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


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """`unpad_input` for rows that each hold several sequences, end to end and followed by padding.

    Args:
        attention_mask_in_length: (batch, seqlen). Each row lists its sequences' lengths, and is otherwise zero.

    Returns:
        The tokens, their indices among batch * seqlen, cu_seqlens, and the longest length.
    """
    check_axes("attention_mask_in_length", attention_mask_in_length, *hidden_states.shape[:2])
    seqlen, totals = hidden_states.shape[1], attention_mask_in_length.sum(1, keepdim=True)
    check_between("the sum of a row of attention_mask_in_length", totals.cpu(), seqlen, f"seqlen, {seqlen}")
    tokens, indices, *_ = unpad_input(hidden_states, torch.arange(seqlen, device=totals.device) < totals)
    lengths = attention_mask_in_length[attention_mask_in_length != 0]
    return tokens, indices, bounds_of(lengths), int(lengths.max()) if len(lengths) else 0


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`: (tokens, ...) becomes (batch, seqlen, ...), with zeros in the padding."""
    batch, seqlen = integer("batch", batch), integer("seqlen", seqlen)
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
