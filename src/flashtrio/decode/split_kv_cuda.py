"""The launches of cuda/split_kv.cu and cuda/combine.cu, which take the commonest decoding calls on Hopper.

The kernel is written in CUDA as well because Triton's pipelined loads cannot tell L2 what to evict first.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch import current_stream
from ..cuda_common.addressing import divisor, strided
from ..jit import driver
from ..jit.compiler import Program
from ..jit.sources import cuda_files, variant_header
from ..jit.structs import address, packer, pointer_setter
from ..params import AttentionParams, Cache
from ..triton_common.scores import factors_of
from .config import CUDA_BLOCK_K, EVICT_FIRST_BYTES, Combine, CudaConfig, Launch

FOLDERS = "cuda_common", "decode/cuda"
pack_cache = packer("Cache", *FOLDERS)
pack_arguments = packer("Arguments", *FOLDERS, main="split_kv.cu")
with_addresses = pointer_setter(
    "Arguments", *FOLDERS, main="split_kv.cu", q="q.base", k="cache.k.base", v="cache.v.base", out="out", lse="lse"
)
with_tables = pointer_setter(
    "Arguments", *FOLDERS, main="split_kv.cu", seqlens="cache.seqlens", starts="cache.starts",
    page_table="cache.page_table", sinks="sinks", slopes="slopes",
)  # fmt: skip
pack_combine = packer("Arguments", *FOLDERS, main="combine.cu")
COMBINE_THREADS, LANE_SPLITS = 128, 4  # As in cuda/combine.cu.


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


def program(variant: Variant, main: str = "split_kv.cu") -> Program:
    constants = {name: x for name, x in (variant._asdict() | variant.config._asdict()).items() if isinstance(x, int)}
    files = cuda_files(*FOLDERS) | {"variant.cuh": variant_header(variant.dtype, constants)}
    return Program(main, files, "sm_90")


def prepare(
    config: CudaConfig, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache, num_splits: int,
    window: tuple[int, int],
) -> Launch:  # fmt: skip
    """Returns the function that launches the kernel on tensors with these layouts. It keeps none of them."""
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
        k=strided(k),
        v=strided(v),
        seqlens=0,
        starts=0,
        page_table=0,
        page_size=divisor(page_size),
        seqlen=cache.seqlen,
        added=cache.added,
        capacity=capacity,
        num_pages=num_pages,
        pages_per_sequence=capacity // page_size,
        evict_first_keys=EVICT_FIRST_BYTES // (batch * kv_heads * 4 * head_dim),
    )
    layouts_and_options = pack_arguments(
        cache=cache_arguments,
        q=strided(q),
        out=0,
        lse=0,
        sinks=0,
        slopes=0,
        kv_heads=divisor(kv_heads),
        group=divisor(heads // kv_heads),
        num_splits=divisor(num_splits),
        seqlen_q=seqlen_q,
        left=window[0],
        right=window[1],
        slope_stride=0 if slopes is None or len(slopes) == 1 else heads,
        gain=factors.gain,
        cap=factors.cap,
        exp_scale=factors.exp_scale,
    )
    without_tables, add_tables = with_addresses(layouts_and_options), with_tables(layouts_and_options)
    has_tables = any(x is not None for x in (*cache[:3], params.sinks, slopes))

    def launch(
        q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache, out: Tensor, lse: Tensor
    ) -> None:
        pack = without_tables
        if has_tables:
            tables = add_tables(
                seqlens=address(cache.seqlens), starts=address(cache.starts), page_table=address(cache.page_table),
                sinks=address(params.sinks), slopes=address(params.alibi_slopes),
            )  # fmt: skip
            pack = with_addresses(tables)
        arguments = pack(q=q.data_ptr(), k=k.data_ptr(), v=v.data_ptr(), out=out.data_ptr(), lse=lse.data_ptr())
        kernel.launch(blocks, arguments, current_stream(device))

    return launch


def prepare_combine(q: Tensor, num_splits: int, exp_scale: float) -> Combine:
    """Like combine.prepare."""
    (batch, seqlen_q, heads, head_dim), device = q.shape, q.get_device()
    rows, kernel = batch * seqlen_q * heads, _combine_kernel(q.dtype, head_dim, device)
    warp_quads_log2 = min((32 * LANE_SPLITS // num_splits).bit_length() - 1, 3)
    blocks = -(-(rows * head_dim // 4 * 32 >> warp_quads_log2) // COMBINE_THREADS)
    by_heads, by_queries = divisor(heads), divisor(seqlen_q)

    def launch(partial_o: Tensor, stats: Tensor, out: Tensor, lse: Tensor) -> None:
        arguments = pack_combine(
            partial_o=partial_o.data_ptr(), stats=stats.data_ptr(), out=out.data_ptr(), lse=lse.data_ptr(),
            heads=by_heads, seqlen_q=by_queries, rows=rows, num_splits=num_splits, warp_quads_log2=warp_quads_log2,
            exp_scale=exp_scale,
        )  # fmt: skip
        kernel.launch(blocks, arguments, current_stream(device), True)

    return launch


def combine_program(dtype: torch.dtype, head_dim: int) -> Program:
    """The kernel reads nothing of the config, but its headers need one."""
    return program(Variant(dtype, head_dim, CudaConfig(rows=8, warps=4, stages=2)), "combine.cu")


@functools.cache
def _kernel(variant: Variant, device: int) -> driver.Kernel:
    return driver.Kernel(program(variant), "decode_split_kv_cuda", 32 * variant.config.warps, variant.shared_bytes)


@functools.cache
def _combine_kernel(dtype: torch.dtype, head_dim: int, device: int) -> driver.Kernel:
    return driver.Kernel(combine_program(dtype, head_dim), "decode_combine_cuda", COMBINE_THREADS, 0)
