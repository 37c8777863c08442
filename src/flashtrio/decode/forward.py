"""The forward pass for few queries, where reading K and V is all the cost.

The query heads that share a head of K share a tile, so that it is read once. Where that leaves too few programs for the
SMs, each sequence's keys are split into parts, and merge.py combines those. The launch depends only on shapes: each
program finds its keys from the lengths on the device, so a CUDA graph can be replayed as they change.
"""

from functools import partial

import torch
from torch import Tensor

from ..params import AttentionParams, Cache
from ..triton_common.scores import factors_of
from ..triton_common.target import is_hopper, processors
from . import split_kv
from .combine import merge
from .config import Job, Work, plan_for, stream_for
from .pages import page_size


def forward(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache | None = None, cuda: bool = False
) -> tuple[Tensor, Tensor]:
    """The output and the LSE. Of masks it takes only one that all queries and heads share, and no bias or dropout.

    `cuda` says that this is a Hopper card with NVRTC.
    """
    (batch, seqlen_q, heads, head_dim), (_, _, kv_heads, v_dim) = q.shape, v.shape
    cache = Cache(seqlen=k.shape[1]) if cache is None else cache
    capacity, rows = cache.capacity(k), seqlen_q * heads // kv_heads
    window = params.window or (capacity, 0 if params.causal else seqlen_q)
    keys = min(capacity if cache.seqlens is not None else cache.seqlen + cache.added, window[0] + seqlen_q)
    work = Work(max(head_dim, v_dim), q.dtype, batch * kv_heads, rows, keys, page_size(cache, k))
    room = 0 if params.deterministic else processors(q)  # parts follow the batch size, and change the bits
    streams = cuda and room and head_dim == v_dim and params.mask is None and all(map(_in_chunks, (q, k, v)))
    if streams and (streamed := stream_for(work, room)):
        from . import split_kv_cuda  # needs cuda-bindings

        launch, parts = partial(split_kv_cuda.launch, streamed[0]), streamed[1]
    else:
        tiles, parts = plan_for(work, is_hopper(), room)
        launch = partial(split_kv.launch, tiles)

    out = results = q.new_empty((batch, seqlen_q, heads, v_dim))
    lse = stats = q.new_empty((batch, heads, seqlen_q), dtype=torch.float32)
    if parts > 1:
        results, stats = (lse.new_empty((lse.numel(), parts, size)) for size in (v_dim, 2))
    unit = factors_of(params).unit
    launch(q, k, v, params, cache, Job(results, stats, parts, unit, window))
    if parts > 1:
        merge(results, stats, out, lse, unit)
    return out, lse


def _in_chunks(x: Tensor) -> bool:
    """Whether each row of a 16-bit tensor is made of aligned runs of 16 bytes."""
    batch, row, head, channel = x.stride()
    return channel == 1 and x.data_ptr() % 16 == 0 and (batch | row | head) % 8 == 0
