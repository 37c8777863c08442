"""The record that the config.py of each Triton package is made of. Importing it needs no Triton."""

from typing import NamedTuple


class TileConfig(NamedTuple):
    block_q: int  # the papers' Br
    block_k: int  # the papers' Bc
    warps: int
    stages: int  # how many iterations' loads are in flight

    def within(self, block_size: int | None) -> "TileConfig":
        """This config, cut down so that no tile straddles two blocks of a block mask, if there is one."""
        if block_size is None:
            return self
        return self._replace(block_q=min(self.block_q, block_size), block_k=min(self.block_k, block_size))


def tile_width(head_dim: int) -> int:
    """The head dim as tiles hold it: a power of two, and at least one matrix instruction deep."""
    return max(16, 1 << (head_dim - 1).bit_length())
