"""Compiling and launching cuda/int8_quantize.cu, which also explains its late variant."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch import current_stream
from ...cuda_common.addressing import divisor, strided
from ...jit import driver
from ...jit.compiler import Program
from ...jit.structs import packer
from ...params import E4M3, AttentionParams
from ..arguments import Seqlens
from ..codegen import SHARED, program
from ..config import Features
from ..geometry import Geometry, addressable
from ..launches import Launches
from .config import SCALE_ROWS, padded_head_dim
from .late import late_share
from .layout import PIECE, Blocks, empty_blocks, in_whole_pieces, signs
from .quantize import FOLDER

TEAM_THREADS = 256
SHARED_BYTES = 512
pack_row_source = packer("RowSource", *SHARED, FOLDER)
pack_arguments = packer("Arguments", *SHARED, FOLDER, main="int8_quantize.cu")


class Late(NamedTuple):
    """The heads that are left to the late quantiser."""

    heads: int = 0
    progress: Tensor | None = None
    launches: Launches | None = None  # They have to come directly before the forward's.
    inputs: tuple[Tensor, ...] = ()  # They may be copies, which have to outlive that launch.


NOT_LATE = Late()


def row_source(x: Tensor) -> bytes:
    return pack_row_source(rows=strided(x, x.data_ptr()), signs=signs(0), runs=x.shape[3] // PIECE)


def quantize_early(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> tuple[Blocks, Late]:
    """It quantises K and V, but for the heads that it returns a late launch for."""
    blocks, (late_heads, late_sms) = empty_blocks(q, k, params.varlen, int8=True), late_share(q, k, params)
    (batch, heads, count), device, varlen = blocks.k_scales.shape, q.get_device(), params.varlen
    (k, of_k), (v, of_v) = addressable(in_whole_pieces(k)), addressable(in_whole_pieces(v))
    kernel = functools.partial(_kernel, q.dtype, padded_head_dim(q.shape[3]), varlen is not None, device)
    early, progress = Launches(), q.new_empty(late_heads, dtype=torch.int32)
    seqlens = Seqlens(Geometry(of_k, of_k, of_v, device, False, None, 0 if varlen is None else varlen.rows))
    arguments = pack_arguments(
        k=row_source(k), v=strided(v, v.data_ptr()), k_out=blocks.k.data_ptr(), v_out=blocks.v.data_ptr(),
        k_scales=blocks.k_scales.data_ptr(), v_scales=blocks.v_scales.data_ptr(), progress=progress.data_ptr(),
        seqlens=seqlens.arguments(params, _bounds := seqlens.allocate(), early), heads=divisor(heads),
        blocks=divisor(count), heads_at_once=divisor(batch * heads - late_heads if late_heads else heads),
        late_heads=late_heads,
    )  # fmt: skip
    early.add(kernel(late=False), (batch * heads - late_heads) * count, arguments)
    early.run(current_stream(device))
    if not late_heads:
        return blocks, NOT_LATE
    late = Launches()
    late.add(kernel(late=True), late_sms, arguments)
    return blocks, Late(late_heads, progress, late, (k, v))


def quantize_program(dtype: torch.dtype, head_dim: int, varlen: bool, late: bool) -> Program:
    constants = {"head_dim": head_dim, "block_k": SCALE_ROWS, "shared_bytes": SHARED_BYTES, "late": late}
    return program("int8_quantize.cu", FOLDER, E4M3, dtype, constants, Features(varlen=varlen))


@functools.cache
def _kernel(dtype: torch.dtype, head_dim: int, varlen: bool, device: int, late: bool) -> driver.Kernel:
    threads = TEAM_THREADS * (256 // head_dim if late else 1)
    return driver.Kernel(quantize_program(dtype, head_dim, varlen, late), "v3_quantize_int8", threads, SHARED_BYTES)
