"""v2's tiles, by the width of the wider of K and V."""

import torch

from ..params import AttentionParams
from ..triton_common.config import TileConfig, tile_width

Table = dict[int, TileConfig]

HOPPER_FORWARD = {
    64: TileConfig(block_q=64, block_k=64, warps=4, stages=3),
    128: TileConfig(block_q=64, block_k=64, warps=4, stages=3),
    256: TileConfig(block_q=64, block_k=64, warps=4, stages=3),
    512: TileConfig(block_q=64, block_k=32, warps=8, stages=2),
}
HOPPER_BACKWARD = {
    64: TileConfig(block_q=64, block_k=64, warps=4, stages=3),
    128: TileConfig(block_q=32, block_k=64, warps=4, stages=3),
    256: TileConfig(block_q=32, block_k=64, warps=8, stages=3),
    512: TileConfig(block_q=16, block_k=32, warps=8, stages=2),
}
HOPPER_ORDERED_DQ = {
    64: TileConfig(block_q=64, block_k=64, warps=4, stages=3),
    128: TileConfig(block_q=64, block_k=64, warps=4, stages=2),
    256: TileConfig(block_q=128, block_k=32, warps=8, stages=2),
    512: TileConfig(block_q=64, block_k=16, warps=8, stages=2),
}
HOPPER_BIAS_GRADIENT = {
    64: TileConfig(block_q=64, block_k=64, warps=4, stages=2),
    128: TileConfig(block_q=64, block_k=128, warps=4, stages=1),
    256: TileConfig(block_q=64, block_k=64, warps=4, stages=1),
    512: TileConfig(block_q=64, block_k=32, warps=4, stages=1),
}
# Where a mask or a bias streams beside K and V, these take the place of the above: {most extra_bytes: table}.
HOPPER_LOADED_FORWARD = {
    1: {256: TileConfig(block_q=128, block_k=32, warps=8, stages=3)},
    2: {
        128: TileConfig(block_q=128, block_k=64, warps=8, stages=3),
        256: TileConfig(block_q=128, block_k=32, warps=8, stages=3),
    },
    5: {
        64: TileConfig(block_q=64, block_k=32, warps=4, stages=3),
        128: TileConfig(block_q=64, block_k=32, warps=4, stages=3),
        256: TileConfig(block_q=128, block_k=32, warps=8, stages=3),
    },
}
HOPPER_LOADED_BACKWARD = {2: {}, 5: {64: TileConfig(block_q=32, block_k=64, warps=4, stages=3)}}
HOPPER_LOADED_ORDERED_DQ = {2: {}, 5: dict.fromkeys((64, 128), TileConfig(block_q=64, block_k=32, warps=4, stages=3))}
HOPPER_LOADED_BIAS_GRADIENT = {
    2: {},
    5: dict.fromkeys((64, 128), TileConfig(block_q=64, block_k=32, warps=4, stages=1)),
}
# These fit the 99 KB of shared memory that every card since Ampere has.
GENERAL_FORWARD = {
    64: TileConfig(block_q=128, block_k=64, warps=4, stages=3),
    128: TileConfig(block_q=128, block_k=32, warps=4, stages=3),
    256: TileConfig(block_q=64, block_k=32, warps=4, stages=2),
    512: TileConfig(block_q=32, block_k=16, warps=8, stages=2),
}
GENERAL_BACKWARD = {
    64: TileConfig(block_q=32, block_k=128, warps=8, stages=2),
    128: TileConfig(block_q=32, block_k=64, warps=8, stages=2),
    256: TileConfig(block_q=16, block_k=32, warps=8, stages=2),
    512: TileConfig(block_q=16, block_k=16, warps=8, stages=1),
}
GENERAL_ORDERED_DQ = {
    64: TileConfig(block_q=64, block_k=32, warps=4, stages=3),
    128: TileConfig(block_q=64, block_k=32, warps=4, stages=2),
    256: TileConfig(block_q=32, block_k=32, warps=8, stages=2),
    512: TileConfig(block_q=16, block_k=16, warps=8, stages=2),
}
GENERAL_BIAS_GRADIENT = {
    64: TileConfig(block_q=64, block_k=64, warps=4, stages=2),
    128: TileConfig(block_q=64, block_k=64, warps=4, stages=1),
    256: TileConfig(block_q=32, block_k=32, warps=4, stages=1),
    512: TileConfig(block_q=16, block_k=16, warps=4, stages=1),
}
GENERAL_LOADED_FORWARD = {
    1: {},
    5: {
        64: TileConfig(block_q=64, block_k=64, warps=4, stages=2),
        128: TileConfig(block_q=64, block_k=32, warps=4, stages=3),
    },
}
# Float32 products run on the ordinary cores, with their operands in registers.
FLOAT32 = TileConfig(block_q=16, block_k=16, warps=8, stages=1)


def extra_bytes(params: AttentionParams) -> int:
    """For each score, of a mask and a bias over pairs. Those that all queries share count as 1 in all.

    A bias with unaligned rows counts as float32: Triton reads it number by number, and wide tiles would spill.
    """
    mask, bias = params.mask, params.bias
    if bias is None or bias.shape[2] == 1 or bias.stride(2) == 0:
        return int(mask is not None or bias is not None)
    size = 4 if bias.stride(2) % 8 or bias.stride(3) != 1 else bias.element_size()
    return size + (mask is not None and mask.shape[2] > 1)


def needs_halves(head_dim: int, v_dim: int, dtype: torch.dtype, hopper: bool) -> bool:
    """Whether the backward's smallest tiles of Q, K, V and dO are too much for 99 KB."""
    return dtype == torch.float32 and not hopper and min(head_dim, v_dim) > 256


def forward_tiles(
    head_dim: int, dtype: torch.dtype, hopper: bool, extra: int, block_size: int | None = None
) -> TileConfig:
    table, loaded = (HOPPER_FORWARD, HOPPER_LOADED_FORWARD) if hopper else (GENERAL_FORWARD, GENERAL_LOADED_FORWARD)
    return _look_up(_with_room(table, loaded, extra), head_dim, dtype, block_size)


def backward_tiles(
    head_dim: int, dtype: torch.dtype, hopper: bool, extra: int, block_size: int | None = None
) -> TileConfig:
    table = _with_room(HOPPER_BACKWARD, HOPPER_LOADED_BACKWARD, extra) if hopper else GENERAL_BACKWARD
    return _look_up(table, head_dim, dtype, block_size)


def ordered_dq_tiles(head_dim: int, dtype: torch.dtype, hopper: bool, extra: int, block_size: int | None) -> TileConfig:
    table = _with_room(HOPPER_ORDERED_DQ, HOPPER_LOADED_ORDERED_DQ, extra) if hopper else GENERAL_ORDERED_DQ
    return _look_up(table, head_dim, dtype, block_size)


def bias_gradient_tiles(
    head_dim: int, dtype: torch.dtype, hopper: bool, extra: int, block_size: int | None
) -> TileConfig:
    table = _with_room(HOPPER_BIAS_GRADIENT, HOPPER_LOADED_BIAS_GRADIENT, extra) if hopper else GENERAL_BIAS_GRADIENT
    return _look_up(table, head_dim, dtype, block_size)


def _with_room(table: Table, loaded: dict[int, Table], extra: int) -> Table:
    return table | loaded[min(most for most in loaded if most >= extra)] if extra else table


def _look_up(table: Table, head_dim: int, dtype: torch.dtype, block_size: int | None) -> TileConfig:
    return FLOAT32 if dtype == torch.float32 else table[max(64, tile_width(head_dim))].within(block_size)
