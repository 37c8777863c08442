"""The shared memory of the kernels above head dim 256, which cuda/sliced.cuh describes. Importing it needs no CUDA."""

from typing import NamedTuple

from .config import row_bytes

THREADS = 512
TOKENS = 64  # in every tile


class SlicedConfig(NamedTuple):
    fixed_tiles: int
    slice_slabs: int  # A slice of the streamed tile has this many slabs of 64 channels.
    slice_stages: int
    weight_stages: int
    lazy_max: bool = False  # Only the forward has a running maximum.
    block_q: int = TOKENS
    block_k: int = TOKENS

    @property
    def threads(self) -> int:
        return THREADS

    def shared_bytes(self, head_dim: int, value_dim: int | None = None) -> int:
        tiles = TOKENS * (self.fixed_tiles * row_bytes(head_dim) + row_bytes(value_dim or head_dim))
        return tiles + TOKENS * 128 * (self.slice_slabs * self.slice_stages + self.weight_stages) + 1024


ONE_FIXED = SlicedConfig(fixed_tiles=1, slice_slabs=2, slice_stages=5, weight_stages=2)


def two_fixed(head_dim: int) -> SlicedConfig:
    """The ring of slices gets what two fixed tiles leave."""
    return SlicedConfig(fixed_tiles=2, slice_slabs=1, slice_stages=3 if head_dim == 512 else 8, weight_stages=1)
