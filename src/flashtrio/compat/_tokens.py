"""Finding tokens among varlen sequences and in pages, on the device, so that the host never waits."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..params import as_bytes
from ._arguments import check_indices


class Places(NamedTuple):
    """Where varlen tokens belong. Each field is (tokens,)."""

    sequence: Tensor  # the number of sequences, for a token that is in none
    position: Tensor
    inside: Tensor

    def spread(self, values: Tensor) -> Tensor:
        """From (batch, ...) to (tokens, ...), with 0 for a token in no sequence."""
        return _with_spare_row(values)[self.sequence]


def places_of(bounds: Tensor, tokens: int) -> Places:
    index, batch = torch.arange(tokens, dtype=bounds.dtype, device=bounds.device), bounds.shape[0] - 1
    sequence = torch.searchsorted(bounds.contiguous(), index, right=True) - 1
    sequence = sequence.masked_fill(sequence < 0, batch)
    return Places(sequence, (index - bounds[sequence]).long(), sequence < batch)


def even_bounds(x: Tensor) -> Tensor:
    """The cu_seqlens of (batch, seqlen, ...) once those axes are joined."""
    return torch.arange(x.shape[0] + 1, dtype=torch.int32, device=x.device) * x.shape[1]


def bounds_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def longest_of(x: Tensor, max_seqlen: int) -> int:
    """The max_seqlen to give the core for a varlen `x`. flash-attn takes one that is too small, and the CPU would not.

    Only `portable` on another device has a use for the number, and is slow with one that is far too large.
    """
    return x.shape[0] if x.is_cpu else max_seqlen


def check_bounds(name: str, bounds: Tensor, q: Tensor, batch: int | None = None) -> None:
    check_indices(name, bounds, q, "batch + 1" if batch is None else batch + 1)
    if bounds.shape[0] == 0:
        raise ValueError(f"{name} must have shape (batch + 1), got (0,)")


def pages_of(cache: Tensor, table: Tensor, places: Places) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's page, its slot there, and whether it has one. If not, the first two still lie within the cache."""
    (pages, size), column = cache.shape[:2], places.position // cache.shape[1]
    page = _with_spare_row(table)[places.sequence, column.clamp(0, table.shape[1] - 1)].long()
    listed = places.inside & (column >= 0) & (column < table.shape[1])
    return page.clamp(0, pages - 1), places.position % size, listed & (page >= 0) & (page < pages)


def picked(x: Tensor, *indices: Tensor) -> Tensor:
    return as_bytes(x)[indices].view(x.dtype) if x.dtype == torch.float8_e4m3fn else x[indices]


def _with_spare_row(x: Tensor) -> Tensor:
    return torch.cat([x, x.new_zeros(1, *x.shape[1:])])
