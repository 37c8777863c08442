"""The keys of a varlen call: flash-attn 2's block_table, leftpad_k and seqused_k, as varlen sequences."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...params import Spans, Varlen, Window
from .._arguments import check_axes, check_between, check_indices, max_seqlen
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


def keys_of(
    q: Tensor, k: Tensor, v: Tensor, sequences: Varlen, window: Window | None = None, table: Tensor | None = None,
    starts: Tensor | None = None, used: Tensor | None = None,
) -> Keys:  # fmt: skip
    cu_q, cu_k = sequences[:2]
    longest_q, longest_k = max_seqlen("max_seqlen_q", sequences[2]), max_seqlen("max_seqlen_k", sequences[3])
    check_axes("q", q, "tokens", "heads", "head_dim")
    if table is None:
        check_axes("k", k, "tokens", "kv_heads", "head_dim")
        sequences = Varlen(cu_q, cu_k, longest_of(q, longest_q), longest_of(k, longest_k))
        if starts is None and used is None:
            return Keys(k, v, sequences)
    else:
        check_axes("with a block_table, k", k, "pages", "page_size", "kv_heads", "head_dim")

    check_axes("v", v, *k.shape[:-1], "head_dim")
    check_bounds("cu_seqlens_q", cu_q, q)
    batch = cu_q.shape[0] - 1
    check_bounds("cu_seqlens_k", cu_k, k, batch)
    for name, x in (("leftpad_k", starts), ("seqused_k", used)):
        if x is not None:
            check_indices(name, x, k, batch)
    ends = cu_k.diff() if used is None else used
    starts = torch.zeros_like(ends) if starts is None else starts
    if table is None:
        copy = without_padding(k, v, cu_k, starts, ends)
        return Keys(copy.k, copy.v, sequences._replace(cu_seqlens_k=copy.bounds), copy.wrong)

    check_indices("block_table", table, k, batch, "pages")
    capacity = table.shape[1] * k.shape[1]
    check_between("the lengths of k", ends, capacity, "block_table's room")
    check_between("leftpad_k", starts, ends, "its sequence's length")
    seen = Spans(starts + first_seen(ends - starts, cu_q.diff(), None if window is None else window[0]), ends)
    check_pages(k, table, seen)
    # The lengths are on the device, and a server's table is far wider than they need. Their sum is at most the first
    # bound if max_seqlen_k is right, and at most the second if no page is shared.
    room = min(batch * capacity, max(batch * longest_k, k.shape[0] * k.shape[1], SMALL_COPY))
    copy = out_of_pages(k, v, table, starts, seen, room)
    return Keys(copy.k, copy.v, Varlen(cu_q, copy.bounds, q.shape[0], capacity), copy.wrong)
