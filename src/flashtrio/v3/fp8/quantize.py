"""Launching cuda/quantize.cu."""

import functools
import itertools
from enum import IntEnum

import torch
from torch import Tensor

from ..._torch import current_stream
from ...jit import driver
from ...jit.compiler import Program
from ...jit.structs import packer
from ..codegen import SHARED, program
from ..geometry import Layout, addressable
from .config import SCALE_ROWS, padded_head_dim
from .layout import Blocks, empty_blocks, signs, with_channels

FOLDER = "v3/fp8/cuda"
pack_source = packer("Source", *SHARED, FOLDER, main="quantize.cu")
pack_arguments = packer("Arguments", *SHARED, FOLDER, main="quantize.cu")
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
    empty = Layout((), (0, 0, 0), 2)
    inputs = [addressable(with_channels(x, pieces * PIECE)) if x.numel() else (x, empty) for x in (q, k, v)]
    sources = b"".join(
        pack_source(
            data=x.data_ptr(),
            batch_stride=layout.strides[0] // PIECE,
            row_stride=layout.strides[1] // PIECE,
            head_stride=layout.strides[2] // PIECE,
            out=out.data_ptr(),
            scales=table.data_ptr(),
            rows=x.shape[1],
            heads=table.shape[1],
            blocks=table.shape[2],
            first_tile=start,
        )
        for (x, layout), out, table, start in zip(inputs, blocks[:3], tables, starts, strict=True)
    )
    kernel = _kernel(q.dtype, padded_head_dim(q.shape[3]), q.device.index)
    stream = current_stream(q.get_device())

    def run(task: Task) -> None:
        arguments = pack_arguments(sources=sources, signs=signs(seed), pieces_in_row=pieces, rotate=rotate, task=task)
        kernel.launch(tiles, arguments, stream)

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


def quantize_program(dtype: torch.dtype, head_dim: int) -> Program:
    constants = {"head_dim": head_dim, "block_k": SCALE_ROWS, "shared_bytes": quantize_shared_bytes(head_dim)}
    return program("quantize.cu", FOLDER, torch.float8_e4m3fn, dtype, constants)


def quantize_shared_bytes(head_dim: int) -> int:
    return 2 * SCALE_ROWS * head_dim + 1024
