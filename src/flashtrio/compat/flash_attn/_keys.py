"""The keys of a varlen call: flash-attn 2's block_table, leftpad_k and seqused_k."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch import in_forward_mode
from ...api.attention import attention_with_kvcache
from ...params import Spans, Varlen, Window
from .._arguments import check_axes, check_between, check_indices, max_seqlen, own_dtype
from .._copies import check_pages, first_seen, out_of_pages, spoiled, without_padding
from .._tokens import check_bounds, longest_of, places_of

SMALL_COPY = 2**16  # tokens


class Keys(NamedTuple):
    k: Tensor
    v: Tensor
    sequences: Varlen
    wrong: Tensor | None = None  # (batch,)

    def marked(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """The results, with NaN for each sequence whose keys were not found."""
        if self.wrong is None:
            return out, lse
        return spoiled(out, lse, places_of(self.sequences.cu_seqlens_q, out.shape[0]).spread(self.wrong))


def reads_in_place(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
    """Whether `attention_with_kvcache` can take a call with a block_table. It has no gradient and no dropout."""
    trains = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in (q, k, v))
    return not (trains or options["dropout_p"] or in_forward_mode())


def attend_in_place(
    q: Tensor, k: Tensor, v: Tensor, sequences: Varlen, options: dict[str, Any], table: Tensor,
    starts: Tensor | None = None, used: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    _check_paged(q, k, v, sequences, table, starts, used)
    with own_dtype(q, k, v):
        return attention_with_kvcache(
            q, k, v, sequences.cu_seqlens_k.diff() if used is None else used, page_table=table, cache_starts=starts,
            cu_seqlens_q=sequences.cu_seqlens_q, return_lse=True,
            **{name: x for name, x in options.items() if name != "dropout_p"},
        )  # fmt: skip


def keys_of(
    q: Tensor, k: Tensor, v: Tensor, sequences: Varlen, window: Window | None = None, table: Tensor | None = None,
    starts: Tensor | None = None, used: Tensor | None = None,
) -> Keys:  # fmt: skip
    """As varlen tensors, which the kernels for training take. Pages and padding make that a copy."""
    cu_q, cu_k = sequences[:2]
    longest_q, longest_k = max_seqlen("max_seqlen_q", sequences[2]), max_seqlen("max_seqlen_k", sequences[3])
    if table is None:
        check_axes("q", q, "tokens", "heads", "head_dim")
        check_axes("k", k, "tokens", "kv_heads", "head_dim")
        sequences = Varlen(cu_q, cu_k, longest_of(q, longest_q), longest_of(k, longest_k))
        if starts is None and used is None:
            return Keys(k, v, sequences)
        _check_lengths(q, k, v, sequences, starts, used)
    else:
        _check_paged(q, k, v, sequences, table, starts, used)

    ends = cu_k.diff() if used is None else used
    starts = torch.zeros_like(ends) if starts is None else starts
    if table is None:
        copy = without_padding(k, v, cu_k, starts, ends)
        return Keys(copy.k, copy.v, sequences._replace(cu_seqlens_k=copy.bounds), copy.wrong)

    batch, capacity = table.shape[0], table.shape[1] * k.shape[1]
    check_between("the lengths of k", ends, capacity, "block_table's room")
    check_between("leftpad_k", starts, ends, "its sequence's length")
    seen = Spans(starts + first_seen(ends - starts, cu_q.diff(), None if window is None else window[0]), ends)
    check_pages(k, table, seen)
    # The lengths are on the device, and a server's table is far wider than they need. Their sum is at most the first
    # bound if max_seqlen_k is right, and at most the second if no page is shared.
    room = min(batch * capacity, max(batch * longest_k, k.shape[0] * k.shape[1], SMALL_COPY))
    copy = out_of_pages(k, v, table, starts, seen, room)
    return Keys(copy.k, copy.v, Varlen(cu_q, copy.bounds, q.shape[0], capacity), copy.wrong)


def _check_paged(
    q: Tensor, k: Tensor, v: Tensor, sequences: Varlen, table: Tensor, starts: Tensor | None, used: Tensor | None
) -> None:
    max_seqlen("max_seqlen_q", sequences[2])
    max_seqlen("max_seqlen_k", sequences[3])
    check_axes("q", q, "tokens", "heads", "head_dim")
    check_axes("with a block_table, k", k, "pages", "page_size", "kv_heads", "head_dim")
    _check_lengths(q, k, v, sequences, starts, used)
    check_indices("block_table", table, k, sequences.cu_seqlens_q.shape[0] - 1, "pages")


def _check_lengths(
    q: Tensor, k: Tensor, v: Tensor, sequences: Varlen, starts: Tensor | None, used: Tensor | None
) -> None:
    check_axes("v", v, *k.shape[:-1], "head_dim")
    check_bounds("cu_seqlens_q", sequences.cu_seqlens_q, q)
    batch = sequences.cu_seqlens_q.shape[0] - 1
    check_bounds("cu_seqlens_k", sequences.cu_seqlens_k, k, batch)
    for name, x in (("leftpad_k", starts), ("seqused_k", used)):
        if x is not None:
            check_indices(name, x, k, batch)
