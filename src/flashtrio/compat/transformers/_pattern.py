"""Which keys each query sees, in the smallest form that holds it."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...params import Window
from ._sequences import same_document

HIDDEN = -9984  # the mildest value with which models hide a key is -10,000, and bfloat16 rounds it to this
# Where a batch has padding. A hole is padding between two real tokens of a row, and a graph cannot read a mask.
Padding = Literal["left", "right", "both sides", "holes", "unknown"]


class Pattern(NamedTuple):
    """`mask`, `causal` and `window` are flashtrio.attention's, over the first `keys` keys. No query sees the rest.

    The last query is aligned with the last of those keys, so a pattern also describes any number of its last rows.
    """

    keys: int
    causal: bool = False
    mask: Tensor | None = None  # (batch, 1, 1, keys) for padding, or any 4-D mask, boolean or float
    window: Window | None = None
    tokens: int = 0  # how many of the keys, from the first, are new. It is 0 if the first comes from a cache
    starts: Tensor | None = None  # (batch, keys), true at each document's first token, if the rows are packed
    bounds: Tensor | None = None  # cu_seqlens of those documents, unless a graph has found them
    chunk: int | None = None  # `mask` holds causal chunks of this size and padding, and nothing else
    padding: Padding | None = None  # `mask` holds such padding and nothing else, and the call is no decoding step

    def to(self, device: torch.device) -> "Pattern":
        mask, starts, bounds = (None if x is None else x.to(device) for x in (self.mask, self.starts, self.bounds))
        return Pattern(self.keys, self.causal, mask, self.window, self.tokens, starts, bounds, self.chunk, self.padding)

    def last_rows(self, queries: int) -> "Pattern":
        mask = None if self.mask is None else self.mask[:, :, -queries:]
        return Pattern(self.keys, self.causal, mask, *self[3:])

    def visible(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """The whole boolean mask, of shape (batch, 1, queries, all keys)."""
        queries, keys = shape[2], torch.arange(self.keys, device=device)
        own = torch.arange(self.keys - queries, self.keys, device=device)[:, None]
        visible = keys <= own if self.causal else torch.ones(queries, self.keys, dtype=torch.bool, device=device)
        left, right = self.window or (None, None)
        if left is not None:
            visible = visible & (keys >= own - left)
        if right is not None:
            visible = visible & (keys <= own + right)
        if self.mask is not None:
            visible = visible & self.mask
        if self.starts is not None:
            visible = visible & same_document(self.starts, queries)
        return pad(visible, (0, shape[3] - self.keys)).expand(shape)
