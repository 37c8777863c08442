"""The tiles of cuda/warps.cu for each way of splitting, and what they cost in shared memory."""

from enum import IntEnum
from typing import NamedTuple


class Split(IntEnum):
    """cuda/warps.cu describes the three."""

    Q = 0
    K = 1
    K_ONCE = 2


class Traffic(NamedTuple):
    """Bytes to and from shared memory."""

    copied: int  # Q, K and V, from HBM or L2
    operands: int  # read for the tensor cores
    exchanged: int  # written and read between warps


class WarpTiles(NamedTuple):
    split: Split
    block_q: int
    block_k: int
    warps: int = 4
    hold_q: bool = False  # Q stays in registers, and is not read again at each step
    resident: int = 2  # thread blocks that an SM's registers must hold

    @property
    def of_a_warp(self) -> tuple[int, int]:
        """Its queries and keys."""
        if self.split == Split.Q:
            return self.block_q // self.warps, self.block_k
        return self.block_q, self.block_k // self.warps

    def shared_bytes(self, head_dim: int) -> int:
        exchange = 0 if self.split == Split.Q else 4 * self.warps * self.block_q * (8 * self.warps + 1)
        return 2 * head_dim * (self.block_q + 2 * self.block_k) + exchange

    def traffic(self, head_dim: int, seqlen_q: int, seqlen_k: int) -> Traffic:
        """For one head, by walking the kernel's loops."""
        (rows, keys), steps, row_bytes = self.of_a_warp, seqlen_k // self.block_k, 2 * head_dim
        copied = (self.block_q + 2 * seqlen_k) * row_bytes
        operands = self.warps * (rows * (1 if self.hold_q else steps) + 2 * keys * steps) * row_bytes
        # For each row, a warp writes one number and reads all warps'. Its part of O is written once and read once.
        statistic, output = 4 * self.warps * rows * (1 + self.warps), 2 * 4 * self.warps * rows * head_dim
        merges = {Split.Q: 0, Split.K: steps, Split.K_ONCE: 1}[self.split]
        exchanged = merges * (statistic + output) + (statistic if merges else 0)
        return Traffic(*(seqlen_q // self.block_q * count for count in (copied, operands, exchanged)))


HEAD_DIMS = (64, 128)
# These fit the 99 KB of shared memory that every card since Ampere has.
GENERAL = {
    (Split.Q, 64): WarpTiles(Split.Q, block_q=128, block_k=128),
    (Split.Q, 128): WarpTiles(Split.Q, block_q=128, block_k=64),
    (Split.K, 64): WarpTiles(Split.K, block_q=32, block_k=256, hold_q=True),
    (Split.K, 128): WarpTiles(Split.K, block_q=32, block_k=128),
    (Split.K_ONCE, 64): WarpTiles(Split.K_ONCE, block_q=64, block_k=128),
    (Split.K_ONCE, 128): WarpTiles(Split.K_ONCE, block_q=32, block_k=128),
}
# Searched on an H100. Some spill a few registers, and still beat every tile that does not.
HOPPER = GENERAL | {
    (Split.K, 64): WarpTiles(Split.K, block_q=64, block_k=256),
    (Split.K, 128): WarpTiles(Split.K, block_q=64, block_k=128),
    (Split.K_ONCE, 64): WarpTiles(Split.K_ONCE, block_q=32, block_k=256, hold_q=True),
    (Split.K_ONCE, 128): WarpTiles(Split.K_ONCE, block_q=32, block_k=64, warps=2, resident=4),
}
