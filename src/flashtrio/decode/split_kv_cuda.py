"""The launch of cuda/split_kv.cu, which takes the commonest decoding calls on Hopper.

The kernel is written in CUDA as well because Triton's pipelined loads cannot tell L2 what to evict first.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch import current_stream
from ..jit import driver
from ..jit.compiler import Program
from ..jit.sources import cuda_files, variant_header
from ..jit.structs import address, packer, pointer_setter
from ..params import AttentionParams, Cache
from ..triton_common.scores import factors_of
from .config import CUDA_BLOCK_K, EVICT_FIRST_BYTES, CudaConfig, Launch

FOLDERS = "cuda_common", "decode/cuda"
pack_divisor = packer("Divisor", "decode/cuda")
pack_strided = packer("Strided", "decode/cuda")
pack_cache = packer("Cache", "decode/cuda")
pack_arguments = packer("Arguments", "decode/cuda", main="split_kv.cu")
with_addresses = pointer_setter(
    "Arguments", "decode/cuda", main="split_kv.cu", q="q.base", k="cache.k.base", v="cache.v.base", out="out", lse="lse"
)


class Variant(NamedTuple):
    """What the kernel is compiled for. Each int and flag becomes a constant in variant.cuh."""

    dtype: torch.dtype
    head_dim: int
    config: CudaConfig
    paged: bool = False
    skips_start: bool = False  # whether a window or left padding may hide the first keys
    capped: bool = False
    alibi: bool = False

    @property
    def shared_bytes(self) -> int:
        return self.config.warps * self.config.stages * CUDA_BLOCK_K * 4 * self.head_dim


def program(variant: Variant) -> Program:
    constants = {name: x for name, x in (variant._asdict() | variant.config._asdict()).items() if isinstance(x, int)}
    files = cuda_files(*FOLDERS) | {"variant.cuh": variant_header(variant.dtype, constants)}
    return Program("split_kv.cu", files, "sm_90")


def prepare(
    config: CudaConfig, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache, num_splits: int,
    window: tuple[int, int],
) -> Launch:  # fmt: skip
    """Returns the function that launches the kernel on a q, k and v with these layouts. It keeps no tensor.

    The tensors in the params and the cache must stay the ones given here.
    """
    batch, seqlen_q, heads, head_dim = q.shape
    num_pages, page_size, kv_heads, _ = k.shape
    capacity = cache.capacity(k)
    slopes = params.alibi_slopes
    factors = factors_of(params)
    variant = Variant(
        q.dtype,
        head_dim,
        config,
        paged=cache.page_table is not None,
        skips_start=params.window is not None or cache.starts is not None,
        capped=factors.cap != 0,
        alibi=slopes is not None,
    )
    device, blocks = q.get_device(), batch * num_splits * kv_heads
    kernel = _kernel(variant, device)
    cache_arguments = pack_cache(
        k=_strided(k),
        v=_strided(v),
        seqlens=address(cache.seqlens),
        starts=address(cache.starts),
        page_table=address(cache.page_table),
        page_size=_divisor(page_size),
        seqlen=cache.seqlen,
        added=cache.added,
        capacity=capacity,
        num_pages=num_pages,
        pages_per_sequence=capacity // page_size,
        evict_first_keys=EVICT_FIRST_BYTES // (batch * kv_heads * 4 * head_dim),
    )
    layouts_and_options = pack_arguments(
        cache=cache_arguments,
        q=_strided(q),
        out=0,
        lse=0,
        sinks=address(params.sinks),
        slopes=address(slopes),
        kv_heads=_divisor(kv_heads),
        group=_divisor(heads // kv_heads),
        num_splits=_divisor(num_splits),
        seqlen_q=seqlen_q,
        left=window[0],
        right=window[1],
        slope_stride=0 if slopes is None or len(slopes) == 1 else heads,
        gain=factors.gain,
        cap=factors.cap,
        exp_scale=factors.exp_scale,
    )
    pack = with_addresses(layouts_and_options)

    def launch(
        q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache, out: Tensor, lse: Tensor
    ) -> None:
        arguments = pack(q=q.data_ptr(), k=k.data_ptr(), v=v.data_ptr(), out=out.data_ptr(), lse=lse.data_ptr())
        kernel.launch(blocks, arguments, current_stream(device))

    return launch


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
    return pack_strided(base=0, batch=2 * batch, row=2 * row, head=2 * head)


@functools.cache
def _kernel(variant: Variant, device: int) -> driver.Kernel:
    return driver.Kernel(program(variant), "decode_split_kv_cuda", 32 * variant.config.warps, variant.shared_bytes)
