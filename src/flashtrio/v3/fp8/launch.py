"""Compiling and launching cuda/forward_fp8.cu. e4m3 tensors come as uint8, and outputs have the padded head dim."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...jit import driver
from ...jit.compiler import Program
from ...jit.structs import packer
from ...params import AttentionParams
from ..arguments import LOG2_E, ForwardLaunch, QueryTiling, TensorMaps
from ..codegen import SHARED, constants_of, program
from ..geometry import Geometry, addressable_inputs
from .config import RAW_STAGES, SCALE_ROWS, TileConfig, forward_tiles, outer_sum_bytes, padded_head_dim
from .layout import Blocks, with_channels

FOLDER = "v3/fp8/cuda"
pack_scale_table = packer("ScaleTable", *SHARED, FOLDER)
pack_arguments = packer("Arguments", *SHARED, FOLDER, main="forward_fp8.cu")


class Variant(NamedTuple):
    dtype: torch.dtype  # of the output
    head_dim: int
    causal: bool
    block_scales: bool  # The inputs come from the quantiser. Otherwise they have per-head scales.
    tiles: TileConfig

    @property
    def shared_bytes(self) -> int:
        return self.tiles.shared_bytes(self.head_dim, self.block_scales)


def forward_blocks(
    blocks: Blocks,
    seqlen_q: int,
    seqlen_k: int,
    dtype: torch.dtype,
    params: AttentionParams,
    tiles: TileConfig | None = None,
) -> tuple[Tensor, Tensor]:
    """The forward with block scales, on what the quantiser wrote."""
    q, k, v = (x.flatten(2, 3).transpose(1, 2) for x in blocks[:3])
    head_dim = q.shape[3]
    tiles = tiles or forward_tiles(head_dim, params.causal, seqlen_k, block_scales=True)
    variant = Variant(dtype, head_dim, params.causal, True, tiles)
    return _run(variant, q[:, :seqlen_q], k[:, :seqlen_k], v, [table.contiguous() for table in blocks[3:]], params)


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
    tiles = tiles or forward_tiles(head_dim, params.causal, k.shape[1], block_scales=False)
    q, k, v = (with_channels(x, head_dim) for x in (q, k, v))
    return _run(Variant(torch.bfloat16, head_dim, params.causal, False, tiles), q, k, v, descales, params)


def _run(
    variant: Variant, q: Tensor, k: Tensor, v: Tensor, scales: Sequence[Tensor | None], params: AttentionParams
) -> tuple[Tensor, Tensor]:
    q, k, v, geometry = addressable_inputs(q, k, v, params)
    launch, q_maps, k_maps, v_maps = prepare(variant, geometry)

    def pack(epilogue: bytes, scheduler: bytes) -> bytes:
        return pack_arguments(
            q=q_maps[q.data_ptr()], k=k_maps[k.data_ptr()], v=v_maps[v.data_ptr()], epilogue=epilogue,
            scheduler=scheduler, scales=b"".join(_scale_table(table, q.shape[2]) for table in scales),
            scale_log2=params.scale * LOG2_E,
        )  # fmt: skip

    return launch.run(q, params, pack)[:2]


@functools.lru_cache(maxsize=256)
def prepare(variant: Variant, geometry: Geometry) -> tuple[ForwardLaunch, TensorMaps, TensorMaps, TensorMaps]:
    kernel, tiles = _kernel(variant, geometry.device), variant.tiles
    launch = ForwardLaunch(kernel, geometry, geometry.q.shape[3], variant.dtype, QueryTiling(tiles.block_q))
    v_rows = variant.head_dim if variant.block_scales else tiles.block_k
    return launch, TensorMaps(geometry.q, 64), TensorMaps(geometry.k, tiles.block_k), TensorMaps(geometry.v, v_rows)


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
        "raw_stages": RAW_STAGES,
        "out_stages": variant.head_dim // 64,
        "outer_sum_bytes": outer_sum_bytes(variant.head_dim),
        "shared_bytes": variant.shared_bytes,
    }
    return program("forward_fp8.cu", FOLDER, torch.float8_e4m3fn, variant.dtype, constants)


@functools.cache
def _kernel(variant: Variant, device: int) -> driver.Kernel:
    threads = 128 * (1 + variant.tiles.consumers)
    return driver.Kernel(forward_program(variant), "v3_forward_fp8", threads, variant.shared_bytes)
