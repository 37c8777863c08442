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

from ..params import AttentionParams, Cache, Forward, Result
from ..triton_common.scores import factors_of
from ..triton_common.target import is_hopper, processors
from . import split_kv
from .combine import combine
from .config import LaunchArgs, Problem, cuda_config, triton_config
from .pages import page_size


def forward(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache | None = None, cuda: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns the output and the LSE. It takes no bias or dropout, and only a mask that all queries and heads share.

    `cuda` says that this is a Hopper card with NVRTC, so that the CUDA kernel can run.
    """
    cache = Cache(seqlen=k.shape[1]) if cache is None else cache
    return _prepare(q, k, v, params, cache, cuda)(q, k, v, params, cache)


def forward_for(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cuda: bool) -> Forward:
    """`forward` for calls without a cache that differ from this one only in their tensors' values and addresses."""
    cache = Cache(seqlen=k.shape[1])
    run = _prepare(q, k, v, params, cache, cuda)

    def forward(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Result:
        out, lse = run(q, k, v, params, cache)
        return Result(out, lse, lse.new_empty(0))

    return forward


def _prepare(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache, cuda: bool
) -> Callable[[Tensor, Tensor, Tensor, AttentionParams, Cache], tuple[Tensor, Tensor]]:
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
    may_use_cuda = cuda and sms and head_dim == v_dim and params.mask is None and all(map(_is_aligned, (q, k, v)))
    if may_use_cuda and (choice := cuda_config(problem, sms)):
        from . import split_kv_cuda  # It needs cuda-bindings.

        config, num_splits = choice
        launch = split_kv_cuda.prepare(config, q, k, v, params, cache, num_splits, window)
    else:
        tiles, num_splits = triton_config(problem, is_hopper(), sms)
        launch = partial(split_kv.launch, tiles)

    exp_scale = factors_of(params).exp_scale

    def run(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache) -> tuple[Tensor, Tensor]:
        out = q.new_empty(batch, seqlen_q, heads, v_dim)
        lse = q.new_empty(batch, heads, seqlen_q, dtype=torch.float32)
        if num_splits == 1:
            launch(q, k, v, params, cache, LaunchArgs(out, lse, num_splits, exp_scale, window))
        else:
            partial_o = lse.new_empty(batch * heads * seqlen_q, num_splits, v_dim)
            stats = lse.new_empty(batch * heads * seqlen_q, num_splits, 2)
            launch(q, k, v, params, cache, LaunchArgs(partial_o, stats, num_splits, exp_scale, window))
            combine(partial_o, stats, out, lse, exp_scale)
        return out, lse

    return run


def _is_aligned(x: Tensor) -> bool:
    """Whether each row of a 16-bit tensor is made of aligned runs of 16 bytes."""
    batch, row, head, channel = x.stride()
    return channel == 1 and x.data_ptr() % 16 == 0 and (batch | row | head) % 8 == 0
