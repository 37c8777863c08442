"""Compiling and launching cuda/forward.cu."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...jit import driver
from ...jit.compiler import Program
from ...jit.structs import packer
from ...params import AttentionParams, Forward, Result
from ..arguments import (
    ForwardLaunch,
    Geometry,
    TensorMaps,
    addressable_inputs,
    features_of,
    score_mod_arguments,
    score_unit,
)
from ..codegen import SHARED, constants_of, program
from ..config import NO_FEATURES, Features, widths
from .config import TileConfig, forward_tiles

FOLDER = "v3/forward/cuda"
LOG2_E = math.log2(math.e)
pack_arguments = packer("Arguments", *SHARED, FOLDER, main="forward.cu")


def forward(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, tiles: TileConfig | None = None) -> Result:
    q, k, v, geometry = addressable_inputs(q, k, v, params)
    features = features_of(params, is_forward=True)
    return prepare(geometry, q.dtype, features, params.saves_low_bits, tiles)(q, k, v, params)


def forward_for(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Forward:
    """`forward` for calls that differ from this one only in their tensors' values and 16-byte aligned addresses."""
    *inputs, geometry = addressable_inputs(q, k, v, params)
    if any(x is not given for x, given in zip(inputs, (q, k, v), strict=True)):
        return forward
    return prepare(geometry, q.dtype, features_of(params, is_forward=True), params.saves_low_bits, None)


@functools.lru_cache(maxsize=256)
def prepare(
    geometry: Geometry, dtype: torch.dtype, features: Features, saves_low_bits: bool, tiles: TileConfig | None
) -> Forward:
    """Chooses and loads the kernel, and returns the function that launches it."""
    (_, seqlen_k, _, head_dim), value_dim = geometry.k.shape, geometry.v.shape[3]
    width, value_width = widths(head_dim, value_dim)
    tiles = tiles or forward_tiles(width, geometry.causal, seqlen_k, features, value_dim)
    variant = Variant(dtype, width, geometry.causal, tiles, features, value_width, saves_low_bits)
    launch = ForwardLaunch(_kernel(variant, geometry.device), geometry, value_dim, dtype, tiles.block_q)
    q_maps = TensorMaps(geometry.q, 64, features.varlen)
    k_maps = TensorMaps(geometry.k, tiles.block_k, features.varlen)
    v_maps = TensorMaps(geometry.v, tiles.block_k, features.varlen)

    def run(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Result:
        def pack(epilogue: bytes, scheduler: bytes) -> bytes:
            unit = score_unit(params)
            return pack_arguments(
                q=q_maps[q.data_ptr()], k=k_maps[k.data_ptr()], v=v_maps[v.data_ptr()], epilogue=epilogue,
                scheduler=scheduler, score_mod=score_mod_arguments(params), unit=unit, unit_log2=unit * LOG2_E,
            )  # fmt: skip

        return launch.run(q, params, pack)

    return run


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
