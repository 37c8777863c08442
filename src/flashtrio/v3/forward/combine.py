"""Split-KV: when a few queries meet many keys, the keys are cut into runs, and cuda/combine.cu joins their outputs."""

import functools

import torch

from ..._torch import current_stream
from ...jit import driver
from ...jit.compiler import Program
from ...jit.structs import packer
from ...params import Result
from ..arguments import low_bits_arguments
from ..codegen import SHARED, program
from ..config import low_bits_shape

FOLDER = "v3/forward/cuda"
THREADS = 128
pack_arguments = packer("Arguments", *SHARED, FOLDER, main="combine.cu")


def combine(parts: Result, splits: int, unit: float, saves_low_bits: bool) -> Result:
    """In `parts` each split counts as a head, and has low bits and stats. `unit` is that of the scores."""
    batch, seqlen_q, all_heads, value_dim = parts.out.shape
    heads, device = all_heads // splits, parts.out.get_device()
    out, lse = parts.out.new_empty(batch, seqlen_q, heads, value_dim), parts.lse.new_empty(batch, heads, seqlen_q)
    bits_shape = low_bits_shape(out.shape)
    low_bits = out.new_empty(*bits_shape, dtype=torch.int8) if saves_low_bits else None
    arguments = pack_arguments(
        split_out=parts.out.data_ptr(), split_stats=parts.stats.data_ptr(),
        split_low_bits=low_bits_arguments(parts.low_bits), out=out.data_ptr(), lse=lse.data_ptr(),
        low_bits=low_bits_arguments(low_bits), num_rows=lse.numel(), seqlen_q=seqlen_q, num_heads=heads,
        num_splits=splits, runs=value_dim // 8, unit=unit,
    )  # fmt: skip
    _kernel(out.dtype, device).launch(-(-lse.numel() * bits_shape[2] // THREADS), arguments, current_stream(device))
    return Result(out, lse, lse.new_empty(0), low_bits)


def combine_program(dtype: torch.dtype) -> Program:
    """The kernel reads the head dim at run time, but its headers need one."""
    return program("combine.cu", FOLDER, dtype, dtype, {"head_dim": 64})


@functools.cache
def _kernel(dtype: torch.dtype, device: int) -> driver.Kernel:
    return driver.Kernel(combine_program(dtype), "v3_combine", THREADS, 0)
