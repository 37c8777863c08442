"""What `attention_varlen` asks of its arguments, beyond what `attention` does."""

from numbers import Integral

import torch
from torch import Tensor

from ..params import Varlen
from .checks import as_length, check_device, check_shapes, check_tensor


def with_a_batch(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From (tokens, heads, head_dim) to a batch of 1, which is how every later step takes them."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x)
        if x.ndim != 3:
            raise ValueError(f"{name} must have shape (tokens, heads, head_dim), got {tuple(x.shape)}")
    return q[None], k[None], v[None]


def checked_varlen(q: Tensor, k: Tensor, v: Tensor, varlen: Varlen) -> Varlen:
    """Returns the sequences as an op takes them. q, k and v have a batch of 1."""
    check_shapes(q, k, v, varlen=True)
    _check_layout(varlen, q)
    return Varlen(*varlen[:2], as_length(varlen.max_seqlen_q), as_length(varlen.max_seqlen_k))


def _check_layout(varlen: Varlen, q: Tensor) -> None:
    """All that can be seen without waiting for the device."""
    for side, bounds, longest in zip("qk", varlen[:2], varlen[2:], strict=True):
        name = f"cu_seqlens_{side}"
        check_tensor(name, bounds)
        if bounds.dtype != torch.int32:
            raise TypeError(f"{name} must be torch.int32, got {bounds.dtype}")
        check_device(name, bounds, q)
        if bounds.ndim != 1 or bounds.shape[0] == 0:
            raise ValueError(f"{name} must have shape (batch + 1,), got {tuple(bounds.shape)}")
        if isinstance(longest, bool) or not isinstance(longest, (int, Integral, torch.SymInt)):
            raise TypeError(f"max_seqlen_{side} must be a Python int, got {type(longest).__name__}")
    if (count_q := varlen.cu_seqlens_q.shape[0]) != (count_k := varlen.cu_seqlens_k.shape[0]):
        raise ValueError(f"cu_seqlens_k must have cu_seqlens_q's {count_q} entries, got {count_k}")


def check_values(varlen: Varlen, tokens_q: int, tokens_k: int) -> None:
    """For the CPU, where reading them costs no wait."""
    for side, bounds, longest, tokens in zip("qk", varlen[:2], varlen[2:], (tokens_q, tokens_k), strict=True):
        lengths = bounds.long().diff()
        if (lengths < 0).any():
            at = int((lengths < 0).nonzero()[0])
            raise ValueError(f"cu_seqlens_{side} must never fall, got {bounds[at]} and then {bounds[at + 1]}")
        if bounds[0] < 0 or bounds[-1] > tokens:
            raise ValueError(
                f"cu_seqlens_{side} must lie between 0 and {side}'s {tokens} tokens, got {bounds[0]} to {bounds[-1]}"
            )
        if (lengths > min(longest, tokens)).any():
            raise ValueError(f"max_seqlen_{side} must be at least the longest length, {lengths.max()}, got {longest}")
