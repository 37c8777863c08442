"""The tiles of the kernels over a KV cache, and how a call is divided among the SMs. Importing it needs no CUDA.

A gang is a few thread blocks that read the same keys at the same time, for neighbouring heads. A grain is a quarter of
a block of keys, and is the unit in which work is divided.
"""

from typing import NamedTuple

from ..config import LATENT_DIMS, row_bytes

BOX_KEYS = 16  # As in cuda/paged_call.cuh.
MOST_SHORT_TILES = 4  # A sequence with more tiles for each KV head is a long one. cuda/planner.cuh defines both kinds.
LEAST_RUN_KEYS = 256
EVICT_FIRST_BYTES = 200 * 2**20  # As in decode/config.py, which gives the reason.
LARGEST_GANG = 8
WIDE_BYTES = 1024
LEAN_PRODUCER = 88  # registers


class Tiles(NamedTuple):
    block_q: int
    block_k: int
    stages: int  # tiles of K or V in the ring
    raw_stages: int = 1  # tiles of an e4m3 cache that are on their way, or wait to be widened
    early: int = 12  # As in forward/config.py.
    producer_registers: int = LEAN_PRODUCER
    overhead_keys: int = 128  # A work tile's prologue and epilogue take about as long as reading this many keys.

    def with_room_for_features(self) -> "Tiles":
        """The consumers need more registers for them. That changes no bits."""
        return self._replace(producer_registers=LEAN_PRODUCER)

    def shared_bytes(self, head_dim: int, value_dim: int, is_e4m3: bool) -> int:
        if (head_dim, value_dim) == LATENT_DIMS:
            return (
                (self.block_q + 2 * self.block_k) * row_bytes(head_dim + value_dim)
                + 2 * self.block_q * self.block_k
                + 2048
            )
        tile = self.block_k * row_bytes(max(head_dim, value_dim))
        return self.block_q * row_bytes(head_dim) + self.stages * tile + is_e4m3 * self.raw_stages * tile // 2 + 1024


LATENT = Tiles(block_q=64, block_k=64, stages=4, overhead_keys=192)  # Each stage is half a block.
# By the slabs of 64 channels in a row: over a 16-bit cache, and over an e4m3 one.
BY_SLABS = {
    1: (Tiles(128, 128, stages=8), Tiles(128, 128, stages=4, raw_stages=8)),
    2: (Tiles(128, 128, stages=4, early=24), Tiles(128, 128, stages=4, raw_stages=4, early=24, producer_registers=104)),
    3: (Tiles(128, 64, stages=6), Tiles(128, 64, stages=4, raw_stages=5)),
    4: (Tiles(128, 64, stages=5), Tiles(128, 64, stages=3, raw_stages=4)),
}


def tiles_for(head_dim: int, value_dim: int, is_e4m3: bool) -> Tiles:
    """They must not depend on the batch or the lengths, or a deterministic call's bits would."""
    return LATENT if (head_dim, value_dim) == LATENT_DIMS else BY_SLABS[-(-max(head_dim, value_dim) // 64)][is_e4m3]


def gang_size(kv_heads: int, short_tiles: int, row_bytes: int, sms: int) -> int:
    """For short sequences with this many tiles in each head. A gang must divide all tiles, and leave few SMs over.

    A larger gang reads longer runs of HBM, which stops mattering at WIDE_BYTES.
    """
    sizes = [size for size in range(1, LARGEST_GANG + 1) if kv_heads * short_tiles % size == 0]
    exact = [size for size in sizes if sms % size == 0 and size // short_tiles * row_bytes >= WIDE_BYTES]
    return max(exact or [size for size in sizes if sms % size <= sms // 32])


def combine_threads(slot_values: int) -> int:
    """For a slot with this many values of O. A thread then takes about two runs of eight."""
    return 128 if slot_values <= 2048 else 256 if slot_values <= 4096 else 512
