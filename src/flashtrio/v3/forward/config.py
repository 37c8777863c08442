"""The forward's tiles, by head dim, mask and length. Importing it needs no CUDA."""

from typing import NamedTuple

from ..config import NO_FEATURES, Features, row_bytes


class TileConfig(NamedTuple):
    consumers: int  # warpgroups of 64 queries each
    block_k: int
    q_stages: int
    kv_stages: int
    out_stages: int  # Each warp's 2 KB staging buffers for the epilogue. With none, O is stored from registers.
    pingpong: bool = True  # The consumers take turns at the tensor cores.
    overlap: bool = True  # A consumer computes the softmax while its own P V runs.
    early: int = 12  # How many of its weights a thread computes during P V. The rest overlap the rounding of P.
    speculative_max: bool = False  # Look for a row's largest score only after its weights have grown too large.
    specialised: bool = True  # The loads have a warpgroup of their own, the producer.
    lazy_max: bool = True  # Update a row's maximum, and rescale O, only when a weight would grow too large.

    @property
    def block_q(self) -> int:
        return 64 * self.consumers

    @property
    def threads(self) -> int:
        return 128 * (self.specialised + self.consumers)

    def shared_bytes(self, head_dim: int, value_dim: int | None = None) -> int:
        queries, keys = self.block_q * self.q_stages, self.block_k * self.kv_stages
        tiles = (queries + keys) * row_bytes(head_dim) + keys * row_bytes(value_dim or head_dim)
        return tiles + 4 * self.consumers * self.out_stages * 2048 + 1024


# Head dim 64 is bound by exponentials, and a third consumer keeps that unit busy.
WIDE_64 = TileConfig(consumers=3, block_k=128, q_stages=2, kv_stages=3, out_stages=1, speculative_max=True)
SCORE_MOD_64 = WIDE_64._replace(speculative_max=False)
# Short causal sequences waste less on the diagonal with smaller tiles.
NARROW_64 = TileConfig(consumers=2, block_k=128, q_stages=2, kv_stages=4, out_stages=1, pingpong=False)
WIDE_96 = TileConfig(consumers=3, block_k=96, q_stages=1, kv_stages=2, out_stages=1)
SQUARE_128 = TileConfig(consumers=2, block_k=128, q_stages=2, kv_stages=2, out_stages=2, pingpong=False)
WIDE_192 = TileConfig(consumers=2, block_k=96, q_stages=1, kv_stages=2, out_stages=2)
SQUARE_192 = TileConfig(consumers=2, block_k=128, q_stages=1, kv_stages=2, out_stages=1)  # for a V of 128
WIDE_256 = TileConfig(consumers=2, block_k=80, q_stages=1, kv_stages=2, out_stages=0, pingpong=False)
NARROW_256 = TileConfig(consumers=2, block_k=64, q_stages=1, kv_stages=2, out_stages=2)


def forward_tiles(
    head_dim: int, causal: bool, seqlen_k: int, features: Features = NO_FEATURES, value_dim: int | None = None
) -> TileConfig:
    """`head_dim` is the kernel's, and `value_dim` is V's true head dim.

    A varlen sequence's bits must not depend on the other sequences, so its tiles do not depend on `seqlen_k`.
    """
    if features.row_max:  # A lazy or a speculative maximum may stay below the true one.
        tiles = forward_tiles(head_dim, causal, seqlen_k, features._replace(row_max=False), value_dim)
        return tiles._replace(lazy_max=False, speculative_max=False)
    short_causal = causal and seqlen_k <= 1536 and not features.varlen
    narrow = short_causal or features.window or features.dropout  # Dropout's bits need the registers.
    if head_dim == 64 and not narrow:
        return SCORE_MOD_64 if features.modifies_scores else WIDE_64
    if head_dim <= 96 and not (narrow or features.modifies_scores):
        return WIDE_96
    if head_dim <= 128:
        return NARROW_64._replace(pingpong=features.dropout) if head_dim == 64 else SQUARE_128
    if head_dim == 192:
        return SQUARE_192 if value_dim and value_dim <= 128 else WIDE_192
    padded = value_dim not in (None, head_dim)  # Only TMA can leave channels out of a store.
    return NARROW_256 if padded or (short_causal and seqlen_k <= 768) else WIDE_256
