"""v3's tiles, by head dim, mask and length. Importing it needs no CUDA."""

from typing import NamedTuple

HEAD_DIMS = (64, 128, 256)


class Tiles(NamedTuple):
    consumers: int  # warpgroups of 64 queries each
    block_k: int
    q_stages: int
    kv_stages: int
    out_stages: int  # 2 KB buffers for each warp's output; with none it is stored from registers
    pingpong: bool = True
    late_rescale: bool = False  # rescale O under the next step's first matmul, not at the end of this step
    overlap: bool = True

    @property
    def block_q(self) -> int:
        return 64 * self.consumers

    def shared_bytes(self, head_dim: int) -> int:
        rows = self.block_q * self.q_stages + 2 * self.block_k * self.kv_stages
        return rows * head_dim * 2 + 4 * self.consumers * self.out_stages * 2048 + 1024


def forward_tiles(head_dim: int, causal: bool, seqlen_k: int) -> Tiles:
    return {64: Tiles(3, 128, 2, 3, 1), 128: Tiles(2, 128, 2, 2, 2), 256: Tiles(2, 80, 1, 2, 0)}[head_dim]
