"""The forward's tiles, by head dim, mask and length. Importing it needs no CUDA."""

from typing import NamedTuple

from ..config import NO_EXTRAS, NO_FEATURES, WIDE_LIMIT, Features, row_bytes
from ..sliced import ONE_FIXED, SlicedConfig

MOST_SPLITS = 32
SPLIT_KEYS = 512  # A split has at least this many keys.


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
    residents: int = 1  # How many thread blocks share an SM.
    short_keys: int = 0  # A consumer that sees no more of the block on the diagonal leaves the other keys out.

    @property
    def block_q(self) -> int:
        return 64 * self.consumers

    @property
    def threads(self) -> int:
        return 128 * (self.specialised + self.consumers)

    def shared_bytes(self, head_dim: int, value_dim: int | None = None) -> int:
        queries, keys = self.block_q * self.q_stages, self.block_k * self.kv_stages
        tiles = (queries + keys) * row_bytes(head_dim) + keys * row_bytes(value_dim or head_dim)
        return tiles + 4 * self.consumers * self.out_stages * 2048 + 2048


# Head dim 64 is bound by exponentials, and a third consumer keeps that unit busy.
WIDE_64 = TileConfig(consumers=3, block_k=128, q_stages=2, kv_stages=3, out_stages=1, speculative_max=True)
SCORE_MOD_64 = WIDE_64._replace(speculative_max=False)
# Dropout's bits need the registers.
DROPOUT_64 = TileConfig(consumers=2, block_k=128, q_stages=2, kv_stages=4, out_stages=1)
# Short sequences and windows waste little in small tiles, and three thread blocks hide each other's waits.
SMALL_64 = TileConfig(consumers=1, block_k=64, q_stages=2, kv_stages=3, out_stages=1, pingpong=False, residents=3)
WIDE_96 = TileConfig(consumers=3, block_k=96, q_stages=1, kv_stages=2, out_stages=1)
SQUARE_128 = TileConfig(consumers=2, block_k=128, q_stages=2, kv_stages=2, out_stages=2, pingpong=False)
# It is no faster on a rested card, but takes less energy, which is what limits a long call.
LONG_128 = SQUARE_128._replace(block_k=176, q_stages=1, out_stages=1)
WIDE_192 = TileConfig(consumers=2, block_k=96, q_stages=1, kv_stages=2, out_stages=2)
SQUARE_192 = TileConfig(consumers=2, block_k=128, q_stages=1, kv_stages=2, out_stages=1)  # for a V of 128
WIDE_256 = TileConfig(consumers=2, block_k=80, q_stages=1, kv_stages=2, out_stages=0, pingpong=False)
NARROW_256 = TileConfig(consumers=2, block_k=64, q_stages=1, kv_stages=2, out_stages=2)


def forward_tiles(
    head_dim: int, causal: bool, seqlen_k: int, features: Features = NO_FEATURES, value_dim: int | None = None,
    seqlen_q: int | None = None,
) -> TileConfig | SlicedConfig:  # fmt: skip
    """`head_dim` is the kernel's, and `value_dim` is V's true head dim.

    For varlen sequences both lengths are means. `seqlen_q` is None if the tiles must not depend on them.
    """
    if head_dim > WIDE_LIMIT:
        return ONE_FIXED._replace(lazy_max=not features.row_max)
    tiles = _unsliced_tiles(head_dim, causal, seqlen_k, features, value_dim, seqlen_q)
    # A lazy or a speculative maximum may stay below the true one.
    return tiles._replace(lazy_max=False, speculative_max=False) if features.row_max else tiles


def _unsliced_tiles(
    head_dim: int, causal: bool, seqlen_k: int, features: Features, value_dim: int | None, seqlen_q: int | None
) -> TileConfig:
    if features.extras != NO_EXTRAS:
        return _with_extras(head_dim, features.extras.tiled_bias)
    short_causal = causal and seqlen_k <= 1536 and not features.varlen
    # Beside a feature, the short matmuls on the diagonal make ptxas serialise the others.
    plain_causal = causal and features == NO_FEATURES
    if head_dim <= 64:
        short = seqlen_q is not None and (seqlen_q <= 320 or seqlen_k <= 128)
        if short or short_causal or features.window:
            return SMALL_64._replace(speculative_max=not (features.dropout or features.modifies_scores))
        return DROPOUT_64 if features.dropout else SCORE_MOD_64 if features.modifies_scores else WIDE_64
    if head_dim <= 96 and not (short_causal or features.window or features.dropout or features.modifies_scores):
        return WIDE_96
    if head_dim == 128 and not causal and features == NO_FEATURES and min(seqlen_q or 0, seqlen_k) >= 8192:
        return LONG_128
    if head_dim <= 128:
        return SQUARE_128._replace(short_keys=64 * (plain_causal and head_dim == 128))
    if head_dim == 192:
        return SQUARE_192 if value_dim and value_dim <= 128 else WIDE_192
    padded = value_dim not in (None, head_dim)  # Only TMA can leave channels out of a store.
    short = seqlen_k <= (3072 if causal else 768) and not features.varlen
    tiles = NARROW_256 if padded or short else WIDE_256._replace(pingpong=not causal)
    return tiles._replace(short_keys=16 * plain_causal)


def _with_extras(head_dim: int, tiled_bias: bool) -> TileConfig:
    """Masks mostly come in blocks of 128, which these tiles divide. A bias needs room for its own tiles."""
    if head_dim <= 64:
        return DROPOUT_64._replace(kv_stages=2) if tiled_bias else DROPOUT_64
    if head_dim <= 128:
        return SQUARE_128._replace(block_k=64, kv_stages=3, out_stages=1) if tiled_bias else SQUARE_128
    return NARROW_256


def key_splits(work_tiles: int, slots: int, seqlen_q: int, seqlen_k: int) -> int:
    """Into how many runs the keys are cut, so that few queries still fill the `slots` for thread blocks."""
    if seqlen_k < 4 * max(seqlen_q, SPLIT_KEYS):
        return 1
    return max(min(slots // work_tiles, seqlen_k // SPLIT_KEYS, MOST_SPLITS), 1)
