"""The FP8 kernels' tiles, and the shapes of what the quantiser writes. Importing it needs no CUDA."""

from typing import NamedTuple

WIDTHS = (64, 128, 256)  # the head dims that are compiled
SCALE_ROWS = 128  # rows that share one scale


class TileConfig(NamedTuple):
    consumers: int  # warpgroups of 64 queries each
    block_k: int
    q_stages: int
    kv_stages: int
    pingpong: bool = True
    overlap: bool = True
    span: int = 1024  # How many keys the tensor cores sum before O is added to the outer sum. 0 means all of them.

    @property
    def block_q(self) -> int:
        return 64 * self.consumers

    def shared_bytes(self, head_dim: int, block_scales: bool) -> int:
        blocks = 2 * self.kv_stages + (0 if block_scales or transposes_in_place(head_dim) else raw_stages(head_dim))
        rows = self.block_q * (self.q_stages + outer_sum_bytes(head_dim)) + blocks * self.block_k
        return rows * head_dim + 1024 * (self.consumers + 1)

    def int8_shared_bytes(self, head_dim: int) -> int:
        rows = self.block_q * (1 + outer_sum_bytes(head_dim)) + 2 * self.kv_stages * self.block_k
        return rows * head_dim + 1024 * (self.kv_stages + 1)


def transposes_in_place(head_dim: int) -> bool:
    """For a V that the kernel has yet to transpose. Otherwise that has buffers of its own."""
    return head_dim == 256


def raw_stages(head_dim: int) -> int:
    """How many such buffers there are, or in place how many slabs."""
    return 4 if transposes_in_place(head_dim) else 2


def outer_sum_bytes(head_dim: int) -> int:
    """How many bytes shared memory has for each element of O in the two-level accumulation."""
    return 4 if head_dim <= 128 else 2


WIDE_64 = TileConfig(consumers=3, block_k=128, q_stages=2, kv_stages=4)
# Without overlap, a consumer passes over the blocks on the diagonal that it sees nothing of.
SERIAL_64 = WIDE_64._replace(pingpong=False, overlap=False)
# Without overlap there are registers for a third consumer, which hides more of the softmax.
WIDE_128 = TileConfig(consumers=3, block_k=128, q_stages=1, kv_stages=2, pingpong=False, overlap=False)
SQUARE_256 = TileConfig(consumers=2, block_k=128, q_stages=1, kv_stages=2)
# The INT8 kernel has neither ping-pong nor overlap, and reads neither field.
INT8_TILES = {64: WIDE_64, 128: WIDE_128._replace(kv_stages=3), 256: SQUARE_256}


def forward_tiles(head_dim: int, causal: bool, seqlen_k: int, block_scales: bool = False) -> TileConfig:
    if head_dim == 64:
        return SERIAL_64 if causal and seqlen_k <= 6144 else WIDE_64
    return WIDE_128 if head_dim == 128 else SQUARE_256._replace(pingpong=not block_scales)


def padded_head_dim(head_dim: int) -> int:
    return next(width for width in WIDTHS if head_dim <= width)
