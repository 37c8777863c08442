"""The decoding kernels' configs, and the choice of num_splits. Importing this needs no Triton."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..layout import has_aligned_rows
from ..params import AttentionParams, Cache, output_dtype
from ..triton_common.config import TileConfig, tile_width

FEW_QUERIES = 16  # With up to this many queries, `attention` also runs the decoding kernel.
MAX_SPLITS = 128
MIN_KEYS_PER_SPLIT = 256
# Balancing sequences of different lengths takes a few microseconds. It cannot win those back if a sequence has room for
# no more keys than this, or the whole batch for no more bytes.
SHORT_CACHE = 512
SMALL_CACHE_BYTES = 64 * 2**20
FEW_SPLITS = 16  # A single warp combines up to this many.

# The Triton kernel's configs on Hopper, for up to 16 rows and 256 bytes of a key. About 64 KB in flight on each SM
# keeps HBM busy, and more slows it down.
ONE_PER_SM = TileConfig(block_q=16, block_k=64, warps=4, stages=3)
TWO_PER_SM = TileConfig(block_q=16, block_k=32, warps=2, stages=3)
SMALL_PAGES = TileConfig(block_q=16, block_k=128, warps=4, stages=2)  # Each key then has a page to look up.
# Float32 matmuls do not run on the tensor cores, and their operands take registers.
FLOAT32 = TileConfig(block_q=16, block_k=16, warps=8, stages=1)

CUDA_BLOCK_K = 16  # BLOCK_K in cuda/kv_loader.cuh
CUDA_HEAD_DIMS = (64, 128)
# If L2 evicts the keys first, what earlier kernels wrote stays there, and is not written back to HBM during the call.
# In a call that reads much more than this, those writes leave anyway, one by one, and cost more.
EVICT_FIRST_BYTES = 200 * 2**20


class Problem(NamedTuple):
    """The sizes that a config is chosen from."""

    head_dim: int  # the larger of K's and V's
    dtype: torch.dtype
    heads: int  # KV heads, over the whole batch
    rows: int  # the queries of all the query heads that share one KV head
    keys: int  # the most that a row can see
    page_size: int | None  # None if a sequence has one page


class CudaConfig(NamedTuple):
    rows: int
    warps: int
    stages: int


# Either split-KV kernel, once prepared, takes q, k, v, the params, the cache, and the output and the LSE to write. With
# several splits, the last two are each split's O in float32, not normalised, and each split's m and l.
Launch = Callable[[Tensor, Tensor, Tensor, AttentionParams, Cache, Tensor, Tensor], None]
Combine = Callable[[Tensor, Tensor, Tensor, Tensor], None]  # It takes the splits' O and stats, the output and the LSE.


def page_size(cache: Cache, k_cache: Tensor) -> int | None:
    return k_cache.shape[1] if cache.page_table is not None and cache.page_table.shape[1] > 1 else None


def problem_of(q: Tensor, k: Tensor, v: Tensor, cache: Cache, left: int, deterministic: bool = False) -> Problem:
    """`left` is the window's left side. For packed queries the rows are a mean."""
    batch, kv_heads, capacity = cache.batch(q), k.shape[2], cache.capacity(k)
    queries = -(-q.shape[0] * q.shape[1] // batch)
    keys = min(capacity if cache.seqlens is not None else cache.seqlen + cache.added, left + queries)
    # The config changes the bits, so a deterministic call has the same one for any number of queries.
    rows = 64 if deterministic else queries * q.shape[2] // kv_heads
    return Problem(
        max(k.shape[3], v.shape[3]), output_dtype(q.dtype), batch * kv_heads, rows, keys, page_size(cache, k)
    )


def suits_cuda(q: Tensor, k: Tensor, v: Tensor, cache: Cache) -> bool:
    """What the CUDA kernel asks of a call, beside what `cuda_config` does."""
    is_alike = k.shape[3] == v.shape[3] and k.dtype == q.dtype and k.element_size() == 2
    return is_alike and cache.is_plain and all(map(has_aligned_rows, (q, k, v)))


def needs_no_balancing(q: Tensor, k: Tensor, v: Tensor, cache: Cache) -> bool:
    """Whether the CUDA kernel takes the call, and would gain nothing from knowing the lengths beforehand."""
    if q.numel() == 0 or not suits_cuda(q, k, v, cache):
        return False
    problem = problem_of(q, k, v, cache, cache.capacity(k))
    is_even = (cache.seqlens is None and cache.starts is None) or len(q) == 1
    is_small = problem.keys <= SHORT_CACHE or 4 * problem.heads * problem.keys * problem.head_dim <= SMALL_CACHE_BYTES
    return (is_even or is_small) and cuda_config(problem, 1) is not None


def triton_config(problem: Problem, hopper: bool, sms: int) -> tuple[TileConfig, int]:
    """The Triton kernel's config and num_splits. With `sms=0` nothing is split, and the batch size has no effect."""
    row_bytes = tile_width(problem.head_dim) * problem.dtype.itemsize
    block_q = 16 if problem.rows <= 16 or row_bytes > 512 or problem.dtype == torch.float32 else 64
    programs = problem.heads * -(-problem.rows // block_q)
    # Two programs on an SM hide each other's waits. One is nearly as fast unless it looks up pages, and it saves the
    # combine kernel.
    enough = problem.page_size is None and programs >= 0.9 * sms
    num_splits = 1 if enough else _limited(2 * sms // programs, problem)

    if problem.dtype == torch.float32:
        return FLOAT32, num_splits
    if not hopper or block_q > 16 or row_bytes > 256:
        return TileConfig(block_q, block_k=min(64, 2**14 // row_bytes), warps=4, stages=3 if hopper else 2), num_splits
    if problem.page_size is not None and problem.page_size % TWO_PER_SM.block_k:
        return SMALL_PAGES, num_splits
    return TWO_PER_SM if programs * num_splits > 1.75 * sms > 0 else ONE_PER_SM, num_splits


def cuda_config(problem: Problem, sms: int) -> tuple[CudaConfig, int] | None:
    """The CUDA kernel's config and num_splits, or None if it does not take this problem."""
    whole_blocks = problem.page_size is None or problem.page_size % CUDA_BLOCK_K == 0
    if problem.dtype.itemsize != 2 or problem.head_dim not in CUDA_HEAD_DIMS or problem.rows > 16 or not whole_blocks:
        return None
    num_splits = sms // problem.heads
    if 1 < num_splits <= FEW_SPLITS // 2:  # Two thread blocks on an SM even out sequences of different lengths.
        num_splits = 2 * sms // problem.heads
    num_splits = _limited(num_splits, problem)
    blocks = problem.heads * num_splits
    rows = 8 if problem.rows <= 8 else 16
    if blocks > 2 * sms:  # The blocks then queue for the SMs, and HBM is fastest if few sequences are read at once.
        return CudaConfig(rows, warps=8, stages=2), num_splits
    too_little_in_flight = blocks * problem.head_dim < 0.7 * 128 * sms
    return CudaConfig(rows, warps=4, stages=3 if too_little_in_flight else 2), num_splits


def _limited(num_splits: int, problem: Problem) -> int:
    return max(min(num_splits, problem.keys // MIN_KEYS_PER_SPLIT, MAX_SPLITS), 1)
