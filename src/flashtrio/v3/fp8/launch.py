"""Launching cuda/forward_fp8.cu. e4m3 tensors come as uint8, and outputs have the padded head dim."""

import functools
import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from ...jit import driver
from ...params import Scoring
from ..arguments import Launch
from ..maps import mapped
from .config import Tiles, forward_tiles, padded_head_dim
from .layout import Blocks, with_channels
from .source import Variant, forward_program

SCALE_TABLE = struct.Struct("<QQQI4x")
# struct Arguments: three tensor maps, Output, Schedule, ScaleTables and a scale. Padded to the maps' alignment.
ARGUMENTS = struct.Struct("<128s128s128s 192s 72s 96s f20x")


def forward_blocks(
    blocks: Blocks, seqlen_q: int, seqlen_k: int, dtype: torch.dtype, scoring: Scoring, tiles: Tiles | None = None
) -> tuple[Tensor, Tensor]:
    """On what the quantiser wrote."""
    q, k, v = (x.flatten(2, 3).transpose(1, 2) for x in blocks[:3])
    head_dim = q.shape[3]
    tiles = tiles or forward_tiles(head_dim, scoring.causal, seqlen_k, block_scales=True)
    variant = Variant(dtype, head_dim, scoring.causal, True, tiles)
    return _run(variant, q[:, :seqlen_q], k[:, :seqlen_k], v, [table.contiguous() for table in blocks[3:]], scoring)


def forward_plain(
    q: Tensor, k: Tensor, v: Tensor, descales: Sequence[Tensor | None], scoring: Scoring, tiles: Tiles | None = None
) -> tuple[Tensor, Tensor]:
    """On (batch, seqlen, heads, head_dim). A descale is (batch, n), where n divides q's heads, or None."""
    head_dim = padded_head_dim(q.shape[3])
    tiles = tiles or forward_tiles(head_dim, scoring.causal, k.shape[1], block_scales=False)
    q, k, v = (with_channels(x, head_dim) for x in (q, k, v))
    return _run(Variant(torch.bfloat16, head_dim, scoring.causal, False, tiles), q, k, v, descales, scoring)


def _run(
    variant: Variant, q: Tensor, k: Tensor, v: Tensor, scales: Sequence[Tensor | None], scoring: Scoring
) -> tuple[Tensor, Tensor]:
    tiles = variant.tiles
    kernel = _kernel(variant, q.device.index)
    launch = Launch(q, k, q.shape[3], variant.dtype, scoring, tiles.block_q)
    v_rows = variant.head_dim if variant.block_scales else tiles.block_k
    (q, q_map), (k, k_map), (v, v_map) = mapped(q, 64), mapped(k, tiles.block_k), mapped(v, v_rows)
    tables = b"".join(_scale_table(table, q.shape[2]) for table in scales)
    scale_log2 = scoring.scale * math.log2(math.e)
    arguments = ARGUMENTS.pack(q_map, k_map, v_map, launch.output, launch.schedule, tables, scale_log2)
    kernel.launch(launch.order.blocks, arguments, launch.order.stream)
    return launch.out, launch.lse


def _scale_table(table: Tensor | None, heads: int) -> bytes:
    if table is None:
        return SCALE_TABLE.pack(0, 0, 0, 1)
    return SCALE_TABLE.pack(table.data_ptr(), table.stride(0), table.stride(1), heads // table.shape[1])


@functools.cache
def _kernel(variant: Variant, device: int) -> driver.Kernel:
    threads = 128 * (1 + variant.tiles.consumers)
    return driver.Kernel(forward_program(variant), "v3_forward_fp8", threads, variant.shared_bytes)
