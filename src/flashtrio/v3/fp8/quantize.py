"""Launching cuda/quantize.cu."""

import functools
import itertools
import struct
from enum import IntEnum

import torch
from torch import Tensor

from ...jit import driver
from ..arguments import current_stream
from ..maps import addressable
from .config import SCALE_ROWS, padded_head_dim
from .layout import Blocks, empty_blocks, signs, with_channels
from .source import quantize_program, quantize_shared_bytes

SOURCE = struct.Struct("<Q QQQ QQ IIII")
ARGUMENTS = struct.Struct("<192s 32s iii4x")
PIECE = 8  # channels that a thread loads at once


class Task(IntEnum):
    SCALE_AND_ROUND = 0
    SCALE_ONLY = 1
    ROUND_ONLY = 2


def quantize(q: Tensor, k: Tensor, v: Tensor, scale_rows: int | None, rotate: bool, seed: int) -> Blocks:
    """`scale_rows`, a multiple of SCALE_ROWS, is how many tokens share a scale. With None a whole tensor does."""
    blocks = empty_blocks(q, k)
    tables, pieces = blocks[3:], -(-q.shape[3] // PIECE)
    *starts, tiles = itertools.accumulate((table.numel() for table in tables), initial=0)
    if tiles == 0:
        return blocks
    inputs = [addressable(with_channels(x, pieces * PIECE)) if x.numel() else (x, [0, 0, 0]) for x in (q, k, v)]
    sources = b"".join(
        SOURCE.pack(
            *(x.data_ptr(), *(stride // PIECE for stride in strides), out.data_ptr(), table.data_ptr()),
            *(x.shape[1], *table.shape[1:], start),
        )
        for (x, strides), out, table, start in zip(inputs, blocks[:3], tables, starts, strict=True)
    )
    kernel = _kernel(q.dtype, padded_head_dim(q.shape[3]), q.device.index)
    stream = current_stream(q.get_device())

    def run(task: Task) -> None:
        kernel.launch(tiles, ARGUMENTS.pack(sources, signs(seed), pieces, rotate, task), stream)

    if scale_rows == SCALE_ROWS:
        run(Task.SCALE_AND_ROUND)
    else:
        run(Task.SCALE_ONLY)
        for table in filter(Tensor.numel, tables):
            _share_largest(table, scale_rows)
        run(Task.ROUND_ONLY)
    return blocks


def _share_largest(scales: Tensor, scale_rows: int | None) -> None:
    if scale_rows is None:
        scales.copy_(scales.amax())
    else:
        for group in scales.split(scale_rows // SCALE_ROWS, 2):
            group.copy_(group.amax(2, keepdim=True))


@functools.cache
def _kernel(dtype: torch.dtype, head_dim: int, device: int) -> driver.Kernel:
    threads = SCALE_ROWS * head_dim // 32
    return driver.Kernel(quantize_program(dtype, head_dim), "v3_quantize_fp8", threads, quantize_shared_bytes(head_dim))
