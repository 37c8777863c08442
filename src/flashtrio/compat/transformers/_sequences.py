"""Bounds for attention_varlen. They count tokens through the rows of a batch, laid end to end."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

from ..._torch import assert_async
from ...api import platform
from ...params import Varlen

SPARE = 128  # each empty document costs a kernel a little time, so a graph cannot leave room for one in every token
TOO_MANY = (
    f"a compiled or captured model has room for rows + {SPARE} + tokens / {SPARE} documents packed by position_ids: "
    "pass cu_seq_lens_q and cu_seq_lens_k"
)


def sees_neighbour(
    sees: Callable[..., Any], batch: int, length: int, device: torch.device | None, *, ahead: bool
) -> Tensor:
    """Whether each token sees the next one, or else the one before it: (batch, length). False where there is none."""
    rows, tokens = torch.arange(batch, device=device)[:, None], torch.arange(length, device=device)[None]
    neighbours = (tokens + (1 if ahead else -1)).clamp(0, length - 1)
    return (sees(rows, rows.new_zeros(()), tokens, neighbours) & (neighbours != tokens)).expand(batch, -1)


def bounds_of_documents(starts: Tensor) -> Tensor:
    """`starts` is (batch, length), and true at each document's first token. Counting them waits for the device."""
    return pad(starts.flatten(), (0, 1), value=True).nonzero().flatten().int()


def bounds_in_a_graph(starts: Tensor) -> Tensor:
    """The same with no wait. A graph needs their number beforehand, so there are spare ones, of empty documents."""
    room = starts.shape[0] + SPARE + starts.numel() // SPARE
    begun = starts.flatten().cumsum(0)
    assert_async(begun[-1] <= room, TOO_MANY)
    return torch.searchsorted(begun, torch.arange(1, room + 2, device=starts.device)).int()


def of_last_queries(bounds: Tensor, queries: int, length: int) -> Tensor:
    """Bounds over rows of `length` tokens, counted through only the last `queries` of each row."""
    return bounds if queries == length else bounds // length * queries + (bounds % length - length + queries).clamp(0)


def given_sequences(options: dict[str, Any], q: Tensor, queries: int, keys: int) -> Varlen:
    """Those of cu_seq_lens_q and its companions, for q's batch and device, and rows of these lengths."""
    bounds, longest = [], []
    for side, seqlen in (("q", queries), ("k", keys)):
        given, length = options.get(f"cu_seq_lens_{side}"), options.get(f"max_length_{side}")
        if given is None:
            raise ValueError(f"cu_seq_lens_q and cu_seq_lens_k must be given together, and cu_seq_lens_{side} is not")
        if not isinstance(given, Tensor) or given.dtype not in (torch.int32, torch.int64):
            got = given.dtype if isinstance(given, Tensor) else type(given).__name__
            raise TypeError(f"cu_seq_lens_{side} must be an int32 or int64 tensor, got {got}")
        if given.ndim != 1:
            raise ValueError(f"cu_seq_lens_{side} must have shape (sequences + 1,), got {tuple(given.shape)}")
        if given.is_cpu and not is_tracing(given) and given[:1].tolist() != [0]:
            raise ValueError(f"cu_seq_lens_{side} must start with 0, got {given[:3].tolist()}")
        bounds.append(given.to(q.device, torch.int32))
        longest.append(_upper_limit(given, q, seqlen) if length is None or isinstance(length, Tensor) else length)
    return Varlen(bounds[0], bounds[1], longest[0], longest[1])


def _upper_limit(bounds: Tensor, x: Tensor, seqlen: int) -> int:
    """A `max_seqlen` for these bounds.

    Finding the true one waits for the device, which pays only where `portable` would pad each sequence to it.
    """
    if x.is_cpu or x.is_meta or is_tracing(x) or len(bounds) < 2 or platform.triton_fault(x.device) is None:
        return x.shape[0] * seqlen
    return int(bounds.diff().max())


def same_sequence(sequences: Varlen, q: Tensor, k: Tensor) -> Tensor:
    """The bounds as a mask, (batch, 1, seqlen_q, seqlen_k), for a call that attention_varlen cannot take.

    q and k are (batch, heads, seqlen, head_dim).
    """
    of_query, of_key = (
        torch.bucketize(torch.arange(x.shape[0] * x.shape[2], device=x.device), bounds, right=True).view(x.shape[::2])
        for bounds, x in ((sequences.cu_seqlens_q, q), (sequences.cu_seqlens_k, k))
    )
    in_one = (of_query > 0) & (of_query < len(sequences.cu_seqlens_q))
    return ((of_query[:, :, None] == of_key[:, None]) & in_one[:, :, None])[:, None]


def same_document(starts: Tensor, queries: int) -> Tensor:
    """(batch, 1, queries, tokens), for the last `queries` of the tokens."""
    document = starts.cumsum(1)
    return (document[:, -queries:, None] == document[:, None])[:, None]


def starts_of_chunks(starts: Tensor, size: int) -> Tensor:
    """Chunked attention counts its chunks from each document's first token."""
    tokens = torch.arange(starts.shape[1], device=starts.device)
    return (tokens - (tokens * starts).cummax(1).values) % size == 0


def starts_of_bounds(bounds: Tensor, batch: int, length: int) -> Tensor:
    sequence = torch.bucketize(torch.arange(batch * length, device=bounds.device), bounds, right=True)
    return pad(sequence.view(batch, length).diff() != 0, (1, 0), value=True)
