"""v2's configs, by the larger padded head dim of K and V. They were searched offline."""

import torch

from ..params import AttentionParams
from ..triton_common.config import TileConfig, tile_width

Configs = dict[int, TileConfig]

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
HOPPER_DETERMINISTIC_DQ = {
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
# Tiles of a mask or a bias need shared memory too. So these replace some of the configs above. Each key is the largest
# `extra_bytes` that its configs leave room for.
HOPPER_FORWARD_WITH_BIAS = {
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
HOPPER_BACKWARD_WITH_BIAS = {2: {}, 5: {64: TileConfig(block_q=32, block_k=64, warps=4, stages=3)}}
HOPPER_DETERMINISTIC_DQ_WITH_BIAS = {
    2: {},
    5: dict.fromkeys((64, 128), TileConfig(block_q=64, block_k=32, warps=4, stages=3)),
}
HOPPER_BIAS_GRADIENT_WITH_BIAS = {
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
GENERAL_DETERMINISTIC_DQ = {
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
GENERAL_FORWARD_WITH_BIAS = {
    1: {},
    5: {
        64: TileConfig(block_q=64, block_k=64, warps=4, stages=2),
        128: TileConfig(block_q=64, block_k=32, warps=4, stages=3),
    },
}
# Forward mode loads twice the forward's tiles. Only Hopper's were searched.
HOPPER_TANGENT = {
    64: TileConfig(block_q=64, block_k=64, warps=4, stages=3),
    128: TileConfig(block_q=128, block_k=64, warps=8, stages=2),
    256: TileConfig(block_q=128, block_k=64, warps=8, stages=1),
}
GENERAL_TANGENT = {
    64: TileConfig(block_q=64, block_k=32, warps=4, stages=2),
    128: TileConfig(block_q=64, block_k=16, warps=4, stages=2),
    256: TileConfig(block_q=32, block_k=16, warps=8, stages=1),
}
# Float32 matmuls do not run on the tensor cores, and their operands take registers.
FLOAT32 = TileConfig(block_q=16, block_k=16, warps=8, stages=1)


def extra_bytes(params: AttentionParams) -> int:
    """The bytes of mask and bias that a kernel loads for each score. Per-key tensors count as 1 in all.

    Triton reads a bias with unaligned rows number by number, and wide tiles would spill. So that counts as float32.
    The gradient of a score_mod's trained tensors would spill too, so it counts as the most that there can be.
    """
    if params.trained is not None:
        return 5
    mask = params.mask
    bias = params.bias
    if bias is None or bias.shape[2] == 1 or bias.stride(2) == 0:
        return int(mask is not None or bias is not None)
    size = 4 if bias.stride(2) % 8 or bias.stride(3) != 1 else bias.element_size()
    return size + (mask is not None and mask.shape[2] > 1)


def needs_halves(head_dim: int, v_dim: int, dtype: torch.dtype, hopper: bool) -> bool:
    """Whether even the backward's smallest tiles of Q, K, V and dO exceed 99 KB of shared memory."""
    return dtype == torch.float32 and not hopper and min(head_dim, v_dim) > 256


def forward_tiles(
    head_dim: int, dtype: torch.dtype, hopper: bool, extra: int, block_size: int | None = None
) -> TileConfig:
    if hopper:
        configs = _with_room(HOPPER_FORWARD, HOPPER_FORWARD_WITH_BIAS, extra)
    else:
        configs = _with_room(GENERAL_FORWARD, GENERAL_FORWARD_WITH_BIAS, extra)
    return _look_up(configs, head_dim, dtype, block_size)


def backward_tiles(
    head_dim: int, dtype: torch.dtype, hopper: bool, extra: int, block_size: int | None = None
) -> TileConfig:
    configs = _with_room(HOPPER_BACKWARD, HOPPER_BACKWARD_WITH_BIAS, extra) if hopper else GENERAL_BACKWARD
    return _look_up(configs, head_dim, dtype, block_size)


def deterministic_dq_tiles(
    head_dim: int, dtype: torch.dtype, hopper: bool, extra: int, block_size: int | None
) -> TileConfig:
    if hopper:
        configs = _with_room(HOPPER_DETERMINISTIC_DQ, HOPPER_DETERMINISTIC_DQ_WITH_BIAS, extra)
    else:
        configs = GENERAL_DETERMINISTIC_DQ
    return _look_up(configs, head_dim, dtype, block_size)


def bias_gradient_tiles(
    head_dim: int, dtype: torch.dtype, hopper: bool, extra: int, block_size: int | None
) -> TileConfig:
    if hopper:
        configs = _with_room(HOPPER_BIAS_GRADIENT, HOPPER_BIAS_GRADIENT_WITH_BIAS, extra)
    else:
        configs = GENERAL_BIAS_GRADIENT
    tiles = _look_up(configs, head_dim, dtype, block_size)
    # Steps on such narrow heads are too short to hide a load behind one of them.
    return tiles._replace(stages=3) if hopper and head_dim <= 32 and tiles.stages == 2 else tiles


def tangent_tiles(head_dim: int, hopper: bool, block_size: int | None) -> TileConfig:
    return (HOPPER_TANGENT if hopper else GENERAL_TANGENT)[max(64, tile_width(head_dim))].within(block_size)


def _with_room(configs: Configs, with_bias: dict[int, Configs], extra: int) -> Configs:
    return configs | with_bias[min(most for most in with_bias if most >= extra)] if extra else configs


def _look_up(configs: Configs, head_dim: int, dtype: torch.dtype, block_size: int | None) -> TileConfig:
    return FLOAT32 if dtype == torch.float32 else configs[max(64, tile_width(head_dim))].within(block_size)
