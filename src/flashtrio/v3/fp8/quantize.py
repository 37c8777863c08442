"""Launching cuda/quantize.cu."""

import functools
import itertools
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch import current_stream
from ...jit import driver
from ...jit.compiler import Program
from ...jit.structs import address, packer
from ...params import E4M3, AttentionParams
from ..arguments import Seqlens
from ..codegen import SHARED, program
from ..config import Features
from ..geometry import Geometry, Layout, addressable
from ..launches import Launches
from .config import SCALE_ROWS, padded_head_dim
from .layout import PIECE, Blocks, block_count, empty_blocks, in_whole_pieces, signs

FOLDER = "v3/fp8/cuda"
pack_source = packer("Source", *SHARED, FOLDER, main="quantize.cu")
pack_arguments = packer("Arguments", *SHARED, FOLDER, main="quantize.cu")
DENSE = AttentionParams(scale=1.0)


class Task(IntEnum):
    SCALE_AND_ROUND = 0
    SCALE_ONLY = 1
    ROUND_ONLY = 2


class Variant(NamedTuple):
    dtype: torch.dtype
    head_dim: int
    int8_qk: bool = False
    varlen: bool = False
    dequantises: bool = False


def quantize(
    q: Tensor, k: Tensor, v: Tensor, scale_rows: int | None, rotate: bool, seed: int, params: AttentionParams = DENSE
) -> Blocks:
    """`scale_rows`, a multiple of SCALE_ROWS, is how many tokens share a scale. With None a whole tensor does."""
    blocks = empty_blocks(q, k, params.varlen)
    tables = blocks[3:]
    variant = Variant(q.dtype, padded_head_dim(q.shape[3]), varlen=params.varlen is not None)
    run = _prepare(variant, (q, k, v), blocks[:3], tables, [table.shape[2] for table in tables], params, rotate, seed)
    if scale_rows == SCALE_ROWS:
        run(Task.SCALE_AND_ROUND)
    else:
        run(Task.SCALE_ONLY)
        for table in filter(Tensor.numel, tables):
            _share_largest(table, scale_rows)
        run(Task.ROUND_ONLY)
    return blocks


def dequantised(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, int8: bool) -> list[Tensor]:
    """What the forward of `attention(fp8=...)` has multiplied: rotated, rounded, and with the padded head dim."""
    width, inputs = padded_head_dim(q.shape[3]), (q, k, v)
    results = [x.new_empty(*x.shape[:3], width) for x in inputs]
    variant = Variant(q.dtype, width, int8, params.varlen is not None, dequantises=True)
    counts = [block_count(x, params.varlen) for x in inputs]
    _prepare(variant, inputs, results, [None] * 3, counts, params, rotate=True, seed=0)(Task.SCALE_AND_ROUND)
    return results


def _prepare(
    variant: Variant, inputs: Sequence[Tensor], results: Sequence[Tensor], tables: Sequence[Tensor | None],
    counts: Sequence[int], params: AttentionParams, rotate: bool, seed: int,
) -> Callable[[Task], None]:  # fmt: skip
    """Each sequence has an item for q, k and v. `counts` are their numbers of blocks in a head."""
    device, pieces = inputs[0].get_device(), -(-inputs[0].shape[3] // PIECE)
    sizes = (x.shape[0] * x.shape[2] * count for x, count in zip(inputs, counts, strict=True))
    *starts, tiles = itertools.accumulate(sizes, initial=0)
    if tiles == 0:
        return lambda task: None
    read = [
        addressable(in_whole_pieces(x)) if x.numel() and count else (x, Layout(x.shape, (0, 0, 0), 2))
        for x, count in zip(inputs, counts, strict=True)
    ]
    sources = b"".join(
        pack_source(
            data=x.data_ptr(),
            batch_stride=layout.strides[0] // PIECE,
            row_stride=layout.strides[1] // PIECE,
            head_stride=layout.strides[2] // PIECE,
            out=out.data_ptr(),
            scales=address(table),
            heads=x.shape[2],
            blocks=count,
            first_tile=start,
        )
        for (x, layout), out, table, count, start in zip(read, results, tables, counts, starts, strict=True)
    )
    stream, rows = current_stream(device), 0 if params.varlen is None else params.varlen.rows
    geometry = Geometry(read[0][1], read[1][1], read[2][1], device, False, None, rows)
    lengths, launches = Seqlens(geometry), Launches()
    seqlens = lengths.arguments(params, bounds := lengths.allocate(), launches)
    launches.run(stream)

    def run(task: Task, kept: object = (read, bounds)) -> None:
        arguments = pack_arguments(
            sources=sources, seqlens=seqlens, signs=signs(seed), pieces_in_row=pieces, rotate=rotate, task=task
        )
        _kernel(variant, device).launch(tiles, arguments, stream)

    return run


def _share_largest(scales: Tensor, scale_rows: int | None) -> None:
    if scale_rows is None:
        scales.copy_(scales.amax())
    else:
        for group in scales.split(scale_rows // SCALE_ROWS, 2):
            group.copy_(group.amax(2, keepdim=True))


@functools.cache
def _kernel(variant: Variant, device: int) -> driver.Kernel:
    threads, shared_bytes = SCALE_ROWS * variant.head_dim // 32, quantize_shared_bytes(variant.head_dim)
    return driver.Kernel(quantize_program(variant), "v3_quantize_fp8", threads, shared_bytes)


def quantize_program(variant: Variant) -> Program:
    dtype, head_dim, int8_qk, varlen, dequantises = variant
    constants = {"head_dim": head_dim, "block_k": SCALE_ROWS, "shared_bytes": quantize_shared_bytes(head_dim)}
    constants |= {"int8_qk": int8_qk, "dequantises": dequantises}
    return program("quantize.cu", FOLDER, E4M3, dtype, constants, Features(varlen=varlen))


def quantize_shared_bytes(head_dim: int) -> int:
    return 2 * SCALE_ROWS * head_dim + 1024
