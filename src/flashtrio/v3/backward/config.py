"""The backward's tiles, by head dim. Importing it needs no CUDA."""

from typing import NamedTuple

from ..config import NO_FEATURES, Features, row_bytes

NARROW_LIMIT = 128  # Up to this head dim, a consumer has the registers for both dK and dV of 64 keys.
LONG_ROWS = 1536  # From this many queries of each head in the average work tile on, LONG_128 is faster.
STEP_ROWS = 24  # What a step costs besides its queries, in queries.


class TileConfig(NamedTuple):
    block_q: int
    block_k: int
    k_stages: int
    q_stages: int
    do_stages: int
    dv_first: bool = False  # Start dV before dS is shared, and not after the dQ of the step before.

    def piece_rows(self, head_dim: int) -> int:
        """dQ is computed in pieces of 64 channels by this many queries. Each consumer needs at least one."""
        return self.block_q // 2 if head_dim <= 64 else self.block_q

    def pieces(self, head_dim: int) -> int:
        return max(row_bytes(head_dim) // 128, 2)

    @property
    def lse_delta_bytes(self) -> int:
        """The size of LseDeltaOperand in cuda/lse_delta.cuh."""
        return 16 * self.block_q + 128

    def shared_bytes(self, head_dim: int, value_dim: int | None = None) -> int:
        tiles = (self.k_stages * self.block_k + self.q_stages * self.block_q) * row_bytes(head_dim)
        tiles += (self.block_k + self.do_stages * self.block_q) * row_bytes(value_dim or head_dim)
        scores, piece = 2 * self.block_q * self.block_k, 256 * self.piece_rows(head_dim)
        exchange = 2 * (piece + scores) if head_dim <= NARROW_LIMIT else max(piece, 2 * scores) + scores + piece
        small = -(-(self.q_stages * self.lse_delta_bytes + 256) // 1024) * 1024
        return tiles + exchange + small


NARROW_64 = TileConfig(block_q=128, block_k=128, k_stages=2, q_stages=2, do_stages=2)
NARROW_128 = TileConfig(block_q=64, block_k=128, k_stages=2, q_stages=2, do_stages=2, dv_first=True)
# A step has a quarter more work for the same waits, but K has one stage, so the pipeline drains after each work tile.
LONG_128 = NARROW_128._replace(block_q=80, k_stages=1)
WIDE_192 = TileConfig(block_q=64, block_k=96, k_stages=1, q_stages=2, do_stages=2)
WIDE_256 = TileConfig(block_q=64, block_k=80, k_stages=1, q_stages=2, do_stages=1)
SLICED = TileConfig(block_q=64, block_k=64, k_stages=1, q_stages=1, do_stages=1)  # It only shapes the workspace.


def backward_tiles(
    head_dim: int, features: Features = NO_FEATURES, seqlen_q: int | None = None, one_tile: bool = False,
    causal: bool = False, deterministic: bool = False,
) -> TileConfig:  # fmt: skip
    """`seqlen_q` is None if the lengths vary. With `one_tile`, a narrow work tile holds all of a sequence's keys.

    Each choice is a kernel to compile, so there are at most three.
    """
    if head_dim <= NARROW_LIMIT:
        if features.extras.free_scores:  # K gives a stage to the tiles of a bias.
            return NARROW_128._replace(k_stages=1) if features.extras.tiled_bias and head_dim > 64 else NARROW_128
        crowded = features.p_factors > 1  # With two such features, the larger tile spills registers.
        if head_dim > 64 or crowded:
            plain = features == NO_FEATURES and not (one_tile or deterministic)
            return LONG_128 if plain and (seqlen_q or 0) >= LONG_ROWS * (1 + causal) else NARROW_128
        if features.extras.has_masks:  # They mostly come in blocks of 128.
            return NARROW_64._replace(dv_first=True)
        if seqlen_q is None:
            return NARROW_64
        block_q = min((128, 96), key=lambda rows: -(-seqlen_q // rows) * (rows + STEP_ROWS))
        if one_tile:  # Head dim 32 mostly serves windows of at most 64 tokens.
            block_q = 64 if head_dim == 32 else 128
        return NARROW_64._replace(block_q=block_q, dv_first=block_q < 128)
    if head_dim == 192:
        return WIDE_192
    return WIDE_256
