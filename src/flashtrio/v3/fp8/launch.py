"""Compiling and launching cuda/forward_fp8.cu or cuda/forward_int8.cu.

e4m3 tensors come as uint8, and outputs have the padded head dim.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...cuda_common.wgmma import int8_wrappers
from ...jit import driver
from ...jit.compiler import Program
from ...jit.structs import address, packer
from ...params import E4M3, AttentionParams
from ..arguments import LOG2_E, ForwardLaunch, QueryTiling, TensorMaps, first_row_of
from ..codegen import SHARED, constants_of, program
from ..config import NO_FEATURES, Features
from ..geometry import Geometry, addressable_inputs, features_of
from .config import (
    INT8_TILES,
    SCALE_ROWS,
    TileConfig,
    forward_tiles,
    outer_sum_bytes,
    padded_head_dim,
    raw_stages,
    transposes_in_place,
)
from .int8_quantize import NOT_LATE, Late, quantize_early, row_source
from .layout import Blocks, in_whole_pieces, with_channels
from .quantize import FOLDER, quantize

pack_scale_table, pack_arguments = (packer(name, *SHARED, FOLDER) for name in ("ScaleTable", "Arguments"))


class Variant(NamedTuple):
    dtype: torch.dtype  # of the output
    head_dim: int
    causal: bool
    block_scales: bool  # The inputs come from the quantiser. Otherwise they have per-head scales.
    tiles: TileConfig
    features: Features = NO_FEATURES
    int8: bool = False

    @property
    def shared_bytes(self) -> int:
        tiles = self.tiles
        return (
            tiles.int8_shared_bytes(self.head_dim)
            if self.int8
            else tiles.shared_bytes(self.head_dim, self.block_scales)
        )


def quantize_and_forward(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, int8: bool) -> tuple[Tensor, Tensor]:
    """From 16-bit tensors."""
    if int8:
        blocks, late = quantize_early(q, k, v, params)
    else:
        blocks, late = quantize(q, k, v, SCALE_ROWS, True, 0, params), NOT_LATE
    return forward_blocks(blocks, q.shape[1], k.shape[1], q.dtype, params, None, q if int8 else None, late)


def forward_blocks(
    blocks: Blocks, seqlen_q: int, seqlen_k: int, dtype: torch.dtype, params: AttentionParams,
    tiles: TileConfig | None = None, wide_q: Tensor | None = None, late: Late = NOT_LATE,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The forward with block scales, on what the quantiser wrote. In the INT8 mode it gets `wide_q` as it was given."""
    q, k, v = (x.flatten(2, 3).transpose(1, 2) for x in blocks[:3])
    q = q[:, :seqlen_q] if wide_q is None else in_whole_pieces(wide_q)
    # With `deterministic`, a varlen sequence's bits must not depend on the lengths of the others.
    mean = seqlen_k if params.varlen is None else seqlen_k // max(len(params.varlen.cu_seqlens_k) - 1, 1)
    mean = 0 if params.varlen is not None and params.deterministic else mean
    keys, width = mean if params.window is None else min(mean, sum(params.window)), k.shape[3]
    tiles = tiles or (forward_tiles(width, params.causal, keys, True) if wide_q is None else INT8_TILES[width])
    variant = Variant(dtype, width, params.causal, True, tiles, int8=wide_q is not None)
    return _run(variant, q, k[:, :seqlen_k], v, [table.contiguous() for table in blocks[3:]], params, late)


def forward_per_head(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    descales: Sequence[Tensor | None],
    params: AttentionParams,
    tiles: TileConfig | None = None,
) -> tuple[Tensor, Tensor]:
    """The forward with per-head scales, on (batch, seqlen, heads, head_dim) tensors.

    A descale is None, or has the shape (batch, n), where n divides the number of query heads.
    """
    head_dim = padded_head_dim(q.shape[3])
    tiles = tiles or forward_tiles(head_dim, params.causal, k.shape[1])
    q, k, v = (with_channels(x, head_dim) for x in (q, k, v))
    return _run(Variant(torch.bfloat16, head_dim, params.causal, False, tiles), q, k, v, descales, params)


def _run(
    variant: Variant, q: Tensor, k: Tensor, v: Tensor, scales: Sequence[Tensor | None], params: AttentionParams,
    late: Late = NOT_LATE,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    q, k, v, geometry = addressable_inputs(q, k, v, params)
    variant = variant._replace(features=features_of(params, geometry, variant.dtype, is_forward=True))
    launch, q_maps, k_maps, v_maps = prepare(variant, geometry)
    wide_q = row_source(q) if variant.int8 else b""

    def pack(epilogue: bytes, scheduler: bytes) -> bytes:
        return pack_arguments(
            q=q_maps[q.data_ptr()], k=k_maps[k.data_ptr()], v=v_maps[v.data_ptr()], epilogue=epilogue,
            scheduler=scheduler, scales=b"".join(_scale_table(table, q.shape[2]) for table in scales), wide_q=wide_q,
            sinks=address(params.sinks), scale_log2=params.scale * LOG2_E, cap_log2=params.score_factor * LOG2_E,
            progress=address(late.progress), late_heads=late.heads,
        )  # fmt: skip

    return launch.run(q, params, pack, overlapped=late.launches)[:2]


@functools.lru_cache(maxsize=256)
def prepare(variant: Variant, geometry: Geometry) -> tuple[ForwardLaunch, TensorMaps, TensorMaps, TensorMaps]:
    kernel, tiles, varlen = _kernel(variant, geometry.device), variant.tiles, variant.features.varlen
    first_row = first_row_of(geometry, tiles.block_q) if tiles.block_q > tiles.block_k else 0
    launch = ForwardLaunch(kernel, geometry, variant.head_dim, variant.dtype, QueryTiling(tiles.block_q, 1, first_row))
    v_maps = TensorMaps(geometry.v, variant.head_dim if variant.block_scales else tiles.block_k, varlen)
    return launch, TensorMaps(geometry.q, 64, varlen), TensorMaps(geometry.k, tiles.block_k, varlen), v_maps


def _scale_table(table: Tensor | None, heads: int) -> bytes:
    if table is None:
        return pack_scale_table(data=0, batch_stride=0, head_stride=0, group=1)
    return pack_scale_table(
        data=table.data_ptr(), batch_stride=table.stride(0), head_stride=table.stride(1), group=heads // table.shape[1]
    )


def forward_program(variant: Variant) -> Program:
    constants = constants_of(variant.tiles) | {
        "head_dim": variant.head_dim,
        "causal": variant.causal,
        "block_scales": variant.block_scales,
        "scale_rows": SCALE_ROWS,
        "raw_stages": raw_stages(variant.head_dim),
        "in_place": transposes_in_place(variant.head_dim),
        "out_stages": variant.head_dim // 64,
        "outer_sum_bytes": outer_sum_bytes(variant.head_dim),
        "shared_bytes": variant.shared_bytes,
    }
    if not variant.int8:
        return program("forward_fp8.cu", FOLDER, E4M3, variant.dtype, constants, variant.features)
    constants["summed_dim"] = min(variant.head_dim, 128) + 8  # The channels of the matmul that holds the row sums.
    plain = program("forward_int8.cu", FOLDER, E4M3, variant.dtype, constants, variant.features)
    return plain._replace(files={**plain.files, "wgmma_int8.cuh": int8_wrappers(variant.tiles.block_k)})


@functools.cache
def _kernel(variant: Variant, device: int) -> driver.Kernel:
    threads = 128 * (1 + variant.tiles.consumers)
    return driver.Kernel(forward_program(variant), "v3_forward_fp8", threads, variant.shared_bytes)
