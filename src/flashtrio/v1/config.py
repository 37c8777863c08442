"""v1's configs, by padded head dim. Each key block costs a pass over Q and O, so they are as large as will fit."""

from ..triton_common.config import TileConfig, tile_width

SCORE_COLUMNS = 128  # The forward scores this many of a block's keys at a time, since more would spill registers.

HOPPER_FORWARD = {
    64: TileConfig(block_q=64, block_k=256, warps=4, stages=2),
    128: TileConfig(block_q=64, block_k=128, warps=4, stages=1),
    256: TileConfig(block_q=32, block_k=128, warps=8, stages=1),
}
# This leaves room for a mask that differs among queries, and fits the smaller blocks of a block mask.
HOPPER_NARROW_FORWARD_64 = TileConfig(block_q=64, block_k=128, warps=4, stages=3)
HOPPER_BACKWARD = {
    64: TileConfig(block_q=32, block_k=256, warps=8, stages=3),
    128: TileConfig(block_q=32, block_k=128, warps=8, stages=2),
    256: TileConfig(block_q=16, block_k=64, warps=8, stages=2),
}
# With dropout, a third stage makes the registers spill.
HOPPER_DROPOUT_BACKWARD_64 = HOPPER_BACKWARD[64]._replace(stages=2)
# This serves a block mask whose blocks are too small for HOPPER_BACKWARD[64].
HOPPER_NARROW_BACKWARD_64 = TileConfig(block_q=64, block_k=128, warps=8, stages=3)
# These fit the 99 KB of shared memory that every card since Ampere has.
GENERAL_FORWARD = {
    64: TileConfig(block_q=64, block_k=128, warps=4, stages=2),
    128: TileConfig(block_q=64, block_k=64, warps=4, stages=1),
    256: TileConfig(block_q=32, block_k=32, warps=4, stages=1),
}
GENERAL_BACKWARD = {
    64: TileConfig(block_q=32, block_k=128, warps=8, stages=2),
    128: TileConfig(block_q=16, block_k=64, warps=8, stages=1),
    256: TileConfig(block_q=16, block_k=32, warps=8, stages=1),
}


def forward_tiles(head_dim: int, hopper: bool, block_size: int | None = None, pair_mask: bool = False) -> TileConfig:
    if hopper and head_dim <= 64 and (pair_mask or not _fits(HOPPER_FORWARD[64], block_size)):
        return HOPPER_NARROW_FORWARD_64.within(block_size)
    return (HOPPER_FORWARD if hopper else GENERAL_FORWARD)[max(64, tile_width(head_dim))].within(block_size)


def backward_tiles(head_dim: int, hopper: bool, block_size: int | None = None, dropout: bool = False) -> TileConfig:
    if hopper and head_dim <= 64 and not _fits(HOPPER_BACKWARD[64], block_size):
        return HOPPER_NARROW_BACKWARD_64.within(block_size)
    if hopper and head_dim <= 64 and dropout:
        return HOPPER_DROPOUT_BACKWARD_64
    return (HOPPER_BACKWARD if hopper else GENERAL_BACKWARD)[max(64, tile_width(head_dim))].within(block_size)


def _fits(tiles: TileConfig, block_size: int | None) -> bool:
    return tiles.within(block_size) == tiles
