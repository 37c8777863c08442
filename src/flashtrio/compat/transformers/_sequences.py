"""Bounds for attention_varlen. They count tokens through the rows of a batch, laid end to end."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

from ...sequences import Sequences


def sees_neighbour(
    sees: Callable[..., Any], batch: int, length: int, device: torch.device | None, *, ahead: bool
) -> Tensor:
    """Whether each token sees the next one, or else the one before it: (batch, length - 1)."""
    rows, tokens = torch.arange(batch, device=device)[:, None], torch.arange(length, device=device)[None]
    earlier, later = tokens[:, :-1], tokens[:, 1:]
    query, key = (earlier, later) if ahead else (later, earlier)
    return sees(rows, rows.new_zeros(()), query, key).expand(batch, -1)


def bounds_of_packing(sees: Callable[..., Any], batch: int, length: int, device: torch.device | None) -> Tensor:
    """A sequence starts at each token that does not see the one before it. Counting them waits for the device."""
    continues = sees_neighbour(sees, batch, length, device, ahead=False)
    starts = pad(pad(~continues, (1, 0), value=True).flatten(), (0, 1), value=True)
    return starts.nonzero().flatten().int()


def bounds_of_left_padding(real: Tensor) -> Tensor | None:
    """Each row's padding and its tokens, as two sequences. None unless all padding is known to be on the left."""
    real = real[:, 0, 0]
    if is_tracing(real) or (real[:, :-1] & ~real[:, 1:]).any():
        return None
    tokens = real.sum(1)
    return pad(torch.stack([real.shape[1] - tokens, tokens], 1).flatten().cumsum(0), (1, 0)).int()


def given_sequences(options: dict[str, Any], q: Tensor, k: Tensor) -> Sequences:
    """Those of cu_seq_lens_q and its companions, for (batch, seqlen, heads, head_dim) tensors."""
    bounds, longest = [], []
    for side, x in (("q", q), ("k", k)):
        given, length = options.get(f"cu_seq_lens_{side}"), options.get(f"max_length_{side}")
        if given is None:
            raise ValueError(f"cu_seq_lens_q and cu_seq_lens_k must be given together, and cu_seq_lens_{side} is not")
        if not isinstance(given, Tensor) or given.dtype not in (torch.int32, torch.int64):
            got = given.dtype if isinstance(given, Tensor) else type(given).__name__
            raise TypeError(f"cu_seq_lens_{side} must be an int32 or int64 tensor, got {got}")
        if given.ndim != 1:
            raise ValueError(f"cu_seq_lens_{side} must have shape (sequences + 1,), got {tuple(given.shape)}")
        bounds.append(given.to(x.device, torch.int32))
        # Any upper limit will do, and reading a tensor would wait for the device.
        longest.append(x.shape[0] * x.shape[1] if length is None or isinstance(length, Tensor) else length)
    return Sequences(bounds[0], bounds[1], longest[0], longest[1])


def same_sequence(sequences: Sequences, q: Tensor, k: Tensor) -> Tensor:
    """The bounds as a mask, (batch, 1, seqlen_q, seqlen_k), for a call that attention_varlen cannot take."""
    of_query, of_key = (
        torch.bucketize(torch.arange(x.shape[0] * x.shape[1], device=x.device), bounds, right=True).view(x.shape[:2])
        for bounds, x in ((sequences.cu_seqlens_q, q), (sequences.cu_seqlens_k, k))
    )
    in_one = (of_query > 0) & (of_query < len(sequences.cu_seqlens_q))
    return ((of_query[:, :, None] == of_key[:, None]) & in_one[:, :, None])[:, None]
