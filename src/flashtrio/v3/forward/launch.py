"""Compiling and launching cuda/forward.cu."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...jit import driver
from ...jit.compiler import Program
from ...jit.structs import packer
from ...params import AttentionParams, Result
from ..arguments import ForwardLaunch, features_of, mapped, score_mod_arguments, score_unit
from ..codegen import SHARED, constants_of, program
from ..config import NO_FEATURES, Features, widths
from .config import TileConfig, forward_tiles

FOLDER = "v3/forward/cuda"
LOG2_E = math.log2(math.e)
pack_arguments = packer("Arguments", *SHARED, FOLDER, main="forward.cu")


def forward(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, tiles: TileConfig | None = None) -> Result:
    features, unit, value_dim = features_of(params, is_forward=True), score_unit(params), v.shape[3]
    shape = q.dtype, q.shape[3], value_dim, k.shape[1]
    kernel, block_q, block_k = _choose(*shape, params.causal, features, params.saves_low_bits, tiles, q.get_device())
    launch = ForwardLaunch(q, k, value_dim, q.dtype, params, block_q)
    q, q_map = mapped(q, 64, features.varlen)
    k, k_map = mapped(k, block_k, features.varlen)
    v, v_map = mapped(v, block_k, features.varlen)
    arguments = pack_arguments(
        q=q_map, k=k_map, v=v_map, epilogue=launch.epilogue, scheduler=launch.scheduler_arguments,
        score_mod=score_mod_arguments(params), unit=unit, unit_log2=unit * LOG2_E,
    )  # fmt: skip
    kernel.launch(launch.scheduler.grid, arguments, launch.scheduler.stream)
    return Result(launch.out, launch.lse, launch.stats, launch.low_bits)


@functools.lru_cache(maxsize=1024)
def _choose(
    dtype: torch.dtype, head_dim: int, value_dim: int, seqlen_k: int, causal: bool, features: Features,
    saves_low_bits: bool, tiles: TileConfig | None, device: int,
) -> tuple[driver.Kernel, int, int]:  # fmt: skip
    """The kernel for a shape, and its numbers of queries and keys in a block."""
    width, value_width = widths(head_dim, value_dim)
    tiles = tiles or forward_tiles(width, causal, seqlen_k, features, value_dim)
    if features.row_max:
        tiles = tiles._replace(lazy_max=False, speculative_max=False)
    variant = Variant(dtype, width, causal, tiles, features, value_width, saves_low_bits)
    return _kernel(variant, device), tiles.block_q, tiles.block_k


class Variant(NamedTuple):
    dtype: torch.dtype
    head_dim: int
    causal: bool
    tiles: TileConfig
    features: Features = NO_FEATURES
    value_dim: int | None = None  # if it is not head_dim
    saves_low_bits: bool = False

    @property
    def shared_bytes(self) -> int:
        return self.tiles.shared_bytes(self.head_dim, self.value_dim)


def forward_program(variant: Variant) -> Program:
    dtype, head_dim, causal, tiles, features, value_dim, saves_low_bits = variant
    sizes = {"head_dim": head_dim, "value_dim": value_dim or head_dim, "shared_bytes": variant.shared_bytes}
    constants = constants_of(tiles, causal=causal, saves_low_bits=saves_low_bits, **sizes)
    return program("forward.cu", FOLDER, dtype, dtype, constants, features)


@functools.cache
def _kernel(variant: Variant, device: int) -> driver.Kernel:
    return driver.Kernel(forward_program(variant), "v3_forward", variant.tiles.threads, variant.shared_bytes)
