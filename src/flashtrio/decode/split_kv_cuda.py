"""split.py's commonest work in CUDA, for Hopper. Triton's pipelined loads cannot tell L2 what to evict first."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ..caching import Cache
from ..jit import driver
from ..jit.compiler import Program
from ..jit.sources import cuda_files
from ..params import Scoring
from .config import PASSING_BYTES, STREAM_KEYS, Job, Stream

# struct Arguments: Cache, with K and V, then Q, four addresses, the sizes and the three factors of a score.
ARGUMENTS = struct.Struct("<4Q4Q3Q3I6i4x 4Q 4Q 9I4i3f")
PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}


class Variant(NamedTuple):
    dtype: torch.dtype
    head_dim: int
    stream: Stream
    paged: bool = False
    skips: bool = False  # whether keys before some place may be unseen
    softcap: bool = False
    alibi: bool = False

    @property
    def shared_bytes(self) -> int:
        return self.stream.warps * self.stream.stages * STREAM_KEYS * 4 * self.head_dim


def program(variant: Variant) -> Program:
    constants = variant._asdict() | variant.stream._asdict()
    lines = [
        f"constexpr int {name.upper()} = {value:d};" for name, value in constants.items() if isinstance(value, int)
    ]
    generated = {"variant.cuh": "\n".join([f'#define ELEMENT "{PTX_TYPES[variant.dtype]}"', *lines, ""])}
    return Program("split_kv.cu", cuda_files("cuda_common", "decode/cuda") | generated, "sm_90")


def launch(stream: Stream, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, cache: Cache, job: Job) -> None:
    (batch, seqlen_q, heads, head_dim), (cache_rows, page_size, kv_heads, _) = q.shape, k.shape
    capacity, device, slopes, cap = cache.capacity(k), q.get_device(), scoring.slopes, scoring.softcap
    skips = scoring.window is not None or cache.starts is not None
    variant = Variant(q.dtype, head_dim, stream, cache.page_table is not None, skips, bool(cap), slopes is not None)
    slope_stride = 0 if slopes is None or len(slopes) == 1 else heads
    arguments = ARGUMENTS.pack(
        *_strided(k), *_strided(v), *map(_address, cache[:3]), *divisor(page_size), cache.seqlen, cache.added,
        capacity, cache_rows, capacity // page_size, PASSING_BYTES // (batch * kv_heads * 4 * head_dim),
        *_strided(q), *map(_address, (job.out, job.lse, scoring.sinks, slopes)),
        *divisor(kv_heads), *divisor(heads // kv_heads), *divisor(job.parts), seqlen_q, *job.window, slope_stride,
        scoring.scale / (cap or job.unit), cap or 0, job.unit,
    )  # fmt: skip
    _kernel(variant, device).launch(batch * job.parts * kv_heads, arguments, torch._C._cuda_getCurrentRawStream(device))


def divisor(value: int) -> tuple[int, int, int]:
    """struct Divisor. The multiplier's rounding adds under 1 / value to a quotient, too little to reach the next."""
    shift = 31 + (value - 1).bit_length()
    return value, -(-(1 << shift) // value), shift


def _strided(x: Tensor) -> tuple[int, ...]:
    batch, row, head, _ = x.stride()
    return x.data_ptr(), 2 * batch, 2 * row, 2 * head


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


@functools.cache
def _kernel(variant: Variant, device: int) -> driver.Kernel:
    return driver.Kernel(program(variant), "v2_stream", 32 * variant.stream.warps, variant.shared_bytes)
