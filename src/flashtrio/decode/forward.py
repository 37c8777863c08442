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
from ..params import AttentionParams, Cache, Forward, Reader, Result, output_dtype
from ..triton_common.scores import factors_of
from ..triton_common.target import is_hopper, processors
from . import combine, split_kv
from .config import cuda_config, problem_of, suits_cuda, triton_config
from .pages import has_whole_rows, with_whole_rows


def forward(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cuda: bool) -> tuple[Tensor, Tensor]:
    """Returns the output and the LSE. It takes no bias or dropout, and only a mask that all queries and heads share.

    `cuda` says that this is a Hopper card with NVRTC, so that the CUDA kernel can run.
    """
    given = q, k, v, params, Cache(seqlen=k.shape[1])
    return reader_for(*given, cuda)(*given)


def reader_for(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache, cuda: bool) -> Reader:
    """`forward` over a KV cache, for calls that differ from this one only in values and addresses."""
    if has_whole_rows(q, k, v, cache.qv):
        run = _prepare(q, k, v, params, cache, cuda)
        return lambda q, k, v, params, cache: run(cache, q, k, v, params)[:2]

    def read_copies(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache) -> tuple[Tensor, Tensor]:
        q, k, v = map(with_whole_rows, (q, k, v))
        cache = cache if cache.qv is None else cache._replace(qv=with_whole_rows(cache.qv))
        return _prepare(q, k, v, params, cache, False)(cache, q, k, v, params)[:2]

    return read_copies


def forward_for(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cuda: bool) -> Forward | None:
    """`forward` for calls without a cache, sinks or slopes that differ from this one only in values and addresses.

    It reads neither the shapes nor the strides of q, k and v, so any views that begin at the same addresses will do.
    It is None if they have to be copied.
    """
    cache = Cache(seqlen=k.shape[1])
    return partial(_prepare(q, k, v, params, cache, cuda), cache) if has_whole_rows(q, k, v) else None


def _prepare(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache, cuda: bool
) -> Callable[[Cache, Tensor, Tensor, Tensor, AttentionParams], Result]:
    """Works out all that follows from the layouts and the options, and returns the function that launches the rest."""
    batch, seqlen_q, heads, _ = q.shape
    v_dim, dtype = v.shape[3], output_dtype(q.dtype)
    window = cache.window(q, k, params)
    problem = problem_of(q, k, v, cache, window[0], params.deterministic)

    # num_splits depends on the batch size and changes the bits, so a deterministic call is never split.
    sms = 0 if params.deterministic else processors(q)
    exp_scale = factors_of(params).exp_scale
    may_use_cuda = cuda and sms and params.mask is None and suits_cuda(q, k, v, cache)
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
    new_out = allocator(device, (batch, seqlen_q, heads, v_dim), dtype)
    new_lse = allocator(device, (batch, heads, seqlen_q), torch.float32)
    new_partial_o = allocator(device, (all_rows, num_splits, v_dim), torch.float32)
    new_stats = allocator(device, (all_rows, num_splits, 2), torch.float32)
    nothing = allocator(device, (0,), torch.float32)

    def run(cache: Cache, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Result:
        out, lse = new_out(), new_lse()
        written = (out, lse) if join is None else (new_partial_o(), new_stats())
        if cache.cu_seqlens_q is not None:  # No program writes the tokens that belong to no sequence.
            written[0].zero_(), written[1].fill_(-torch.inf)
            if join is not None:
                written[1][..., 1] = 0
        launch(q, k, v, params, cache, *written)
        if join is not None:
            join(*written, out, lse)
        return Result(out, lse, nothing())

    return run
