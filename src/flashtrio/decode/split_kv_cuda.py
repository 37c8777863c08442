"""split.py's commonest work in CUDA, for Hopper. Triton's pipelined loads cannot tell L2 what to evict first."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch import current_stream
from ..jit import driver
from ..jit.compiler import Program
from ..jit.sources import cuda_files, variant_header
from ..jit.structs import address, packer
from ..params import AttentionParams, Cache
from ..triton_common.scores import factors_of
from .config import PASSING_BYTES, STREAM_KEYS, Job, Stream

FOLDERS = "cuda_common", "decode/cuda"
pack_divisor = packer("Divisor", "decode/cuda")
pack_strided = packer("Strided", "decode/cuda")
pack_cache = packer("Cache", "decode/cuda")
pack_arguments = packer("Arguments", "decode/cuda", main="split_kv.cu")


class Variant(NamedTuple):
    dtype: torch.dtype
    head_dim: int
    stream: Stream
    paged: bool = False
    skips: bool = False  # whether keys before some place may be unseen
    capped: bool = False
    alibi: bool = False

    @property
    def shared_bytes(self) -> int:
        return self.stream.warps * self.stream.stages * STREAM_KEYS * 4 * self.head_dim


def program(variant: Variant) -> Program:
    constants = {name: x for name, x in (variant._asdict() | variant.stream._asdict()).items() if isinstance(x, int)}
    return Program(
        "split_kv.cu", cuda_files(*FOLDERS) | {"variant.cuh": variant_header(variant.dtype, constants)}, "sm_90"
    )


def launch(stream: Stream, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache, job: Job) -> None:
    (batch, seqlen_q, heads, head_dim), (cache_rows, page_size, kv_heads, _) = q.shape, k.shape
    capacity, device, slopes, factors = cache.capacity(k), q.get_device(), params.alibi_slopes, factors_of(params)
    paged, skips = cache.page_table is not None, params.window is not None or cache.starts is not None
    variant = Variant(q.dtype, head_dim, stream, paged, skips, capped=factors.cap != 0, alibi=slopes is not None)
    cache_arguments = pack_cache(
        k=_strided(k), v=_strided(v),
        seqlens=address(cache.seqlens), starts=address(cache.starts), table=address(cache.page_table),
        page_size=_divisor(page_size), seqlen=cache.seqlen, added=cache.added, capacity=capacity, rows=cache_rows,
        pages=capacity // page_size, passing_keys=PASSING_BYTES // (batch * kv_heads * 4 * head_dim),
    )  # fmt: skip
    arguments = pack_arguments(
        cache=cache_arguments, q=_strided(q), out=job.out.data_ptr(), lse=job.lse.data_ptr(),
        sinks=address(params.sinks), slopes=address(slopes),
        kv_heads=_divisor(kv_heads), group=_divisor(heads // kv_heads), parts=_divisor(job.parts),
        seqlen_q=seqlen_q, left=job.window[0], right=job.window[1],
        slope_stride=0 if slopes is None or len(slopes) == 1 else heads,
        gain=factors.gain, cap=factors.cap, unit=factors.unit,
    )  # fmt: skip
    _kernel(variant, device).launch(batch * job.parts * kv_heads, arguments, current_stream(device))


def divisor(value: int) -> tuple[int, int]:
    """A multiplier and a shift that divide by `value`. The rounding adds too little to reach the next quotient."""
    shift = 31 + (value - 1).bit_length()
    return -(-(1 << shift) // value), shift


@functools.lru_cache(maxsize=256)
def _divisor(value: int) -> bytes:
    multiplier, shift = divisor(value)
    return pack_divisor(value=value, multiplier=multiplier, shift=shift)


def _strided(x: Tensor) -> bytes:
    batch, row, head, _ = x.stride()
    return pack_strided(base=x.data_ptr(), batch=2 * batch, row=2 * row, head=2 * head)


@functools.cache
def _kernel(variant: Variant, device: int) -> driver.Kernel:
    return driver.Kernel(program(variant), "v2_stream", 32 * variant.stream.warps, variant.shared_bytes)
