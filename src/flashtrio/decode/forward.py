"""The forward pass for a few queries, whose whole cost is reading K and V.

Under GQA, the query heads that share a KV head also share a tile, so that the head is read once. Where that leaves too
few programs for the SMs, each sequence's keys are divided into `num_splits` splits (split-KV), and combine.py joins
their results. The launch depends only on shapes. Each program finds its keys from the lengths on the device, so a CUDA
graph can be replayed as those change.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._torch import allocator
from ..params import AttentionParams, Cache, Forward, Result
from ..triton_common.scores import factors_of
from ..triton_common.target import is_hopper, processors
from . import combine, split_kv
from .config import Problem, cuda_config, triton_config
from .pages import page_size


def forward(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache | None = None, cuda: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns the output and the LSE. It takes no bias or dropout, and only a mask that all queries and heads share.

    `cuda` says that this is a Hopper card with NVRTC, so that the CUDA kernel can run.
    """
    cache = Cache(seqlen=k.shape[1]) if cache is None else cache
    if not _has_whole_rows(q, k, v):
        q, k, v = (x if _has_whole_rows(x) else x.contiguous() for x in (q, k, v))
        cuda = False
    return _prepare(q, k, v, params, cache, cuda)(cache, q, k, v, params)[:2]


def forward_for(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cuda: bool) -> Forward | None:
    """`forward` for calls without a cache, sinks or slopes that differ from this one only in values and addresses.

    It reads neither the shapes nor the strides of q, k and v, so any views that begin at the same addresses will do.
    It is None if they have to be copied.
    """
    cache = Cache(seqlen=k.shape[1])
    return partial(_prepare(q, k, v, params, cache, cuda), cache) if _has_whole_rows(q, k, v) else None


def _prepare(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache, cuda: bool
) -> Callable[[Cache, Tensor, Tensor, Tensor, AttentionParams], Result]:
    """Works out all that follows from the layouts and the options, and returns the function that launches the rest."""
    batch, seqlen_q, heads, head_dim = q.shape
    _, _, kv_heads, v_dim = v.shape
    capacity = cache.capacity(k)
    window = params.window or (capacity, 0 if params.causal else seqlen_q)
    rows = seqlen_q * heads // kv_heads
    keys = min(capacity if cache.seqlens is not None else cache.seqlen + cache.added, window[0] + seqlen_q)
    problem = Problem(max(head_dim, v_dim), q.dtype, batch * kv_heads, rows, keys, page_size(cache, k))

    # num_splits depends on the batch size and changes the bits, so a deterministic call is never split.
    sms = 0 if params.deterministic else processors(q)
    exp_scale = factors_of(params).exp_scale
    may_use_cuda = cuda and sms and head_dim == v_dim and params.mask is None and all(map(_is_aligned, (q, k, v)))
    if may_use_cuda and (choice := cuda_config(problem, sms)):
        from . import split_kv_cuda  # It needs cuda-bindings.

        config, num_splits = choice
        launch = split_kv_cuda.prepare(config, q, k, v, params, cache, num_splits, window)
        join = None if num_splits == 1 else split_kv_cuda.prepare_combine(q, num_splits, exp_scale)
    else:
        hopper = cuda or is_hopper()
        tiles, num_splits = triton_config(problem, hopper, sms)
        launch = split_kv.prepare(tiles, q, k, v, params, cache, num_splits, window)
        join = None if num_splits == 1 else combine.prepare(q, v_dim, num_splits, exp_scale, hopper)

    device, all_rows = q.get_device(), batch * heads * seqlen_q
    new_out = allocator(device, (batch, seqlen_q, heads, v_dim), q.dtype)
    new_lse = allocator(device, (batch, heads, seqlen_q), torch.float32)
    new_partial_o = allocator(device, (all_rows, num_splits, v_dim), torch.float32)
    new_stats = allocator(device, (all_rows, num_splits, 2), torch.float32)
    nothing = allocator(device, (0,), torch.float32)

    def run(cache: Cache, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Result:
        out, lse = new_out(), new_lse()
        if join is None:
            launch(q, k, v, params, cache, out, lse)
        else:
            partial_o, stats = new_partial_o(), new_stats()
            launch(q, k, v, params, cache, partial_o, stats)
            join(partial_o, stats, out, lse)
        return Result(out, lse, nothing())

    return run


def _has_whole_rows(*tensors: Tensor) -> bool:
    """Whether the channels of each row adjoin, as both kernels need."""
    return all(x.stride(3) == 1 for x in tensors)


def _is_aligned(x: Tensor) -> bool:
    """Whether each row of a 16-bit tensor is made of aligned runs of 16 bytes."""
    batch, row, head, _ = x.stride()
    return x.data_ptr() % 16 == 0 and (batch | row | head) % 8 == 0
