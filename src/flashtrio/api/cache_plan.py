"""The plan of a call over a KV cache: its checks, its kernel and its prepared launches.

It follows from the options and the tensors' layouts, so one plan serves all the layers and steps of a model. It holds
no tensor and knows no length that lies on the device.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from ..decode.config import FEW_QUERIES, needs_no_balancing
from ..layout import has_aligned_rows
from ..params import E4M3, AttentionParams, Cache, CacheOptions, Reader, Rotary, Writer, output_dtype
from ..portable import append as portable_append
from ..portable import cache as portable_cache
from ..portable.sequences import depths_of
from ..v3.config import LATENT_DIMS, WIDE_LIMIT
from . import dispatch, plans, platform
from .cache_call import Tensors, with_a_batch
from .cache_checks import check_memory, checked_call
from .cache_values import check_values
from .checks import as_length, lse_dtype
from .dispatch import launcher
from .ops import attend


class CachePlan:
    def __init__(self, tensors: Tensors, options: CacheOptions) -> None:
        params = checked_call(tensors, options)
        q, k_cache, v_cache = with_a_batch(tensors.q), tensors.k_cache, tensors.v_cache
        self.seqlen, self.chunk = as_length(options.seqlen), as_length(options.chunk or 0)
        self.interleaved, self.version = bool(options.rotary_interleaved), options.version
        self.same_place = not (params.causal or params.window or self.chunk or tensors.tree_mask is not None)
        self.needs_depths = bool(params.window or self.chunk or tensors.rotary_cos is not None)
        self.params = dispatch.fitted(params._replace(alibi_slopes=None, sinks=None), q.shape[1], tensors.capacity)
        self.is_empty = q.numel() == 0 or tensors.capacity == 0 or tensors.batch == 0
        # The kernels take MLA's one cache as two: the channels that only K has, and V with a second query.
        is_latent = tensors.shares_values and WIDE_LIMIT < v_cache.shape[3] < k_cache.shape[3] and tensors.qv is None
        self.latent = v_cache.shape[3] if is_latent and tensors.k_descale is tensors.v_descale else 0

        cache = self._cache(tensors)
        q, k_cache, cache = self._parted(q, k_cache, cache)
        self.kernel = _chosen_kernel(q, k_cache, v_cache, params, cache, options)
        self.apart: dict[Hashable, None] = {}  # The distances between the caches at which they were found writable.
        self.reader: Reader | None = None
        self.writer: Writer | None = None

    def __call__(self, tensors: Tensors) -> tuple[Tensor, Tensor]:
        k_cache, v_cache, given_q, k, v = tensors[:5]
        q, cache, params, rotary = with_a_batch(given_q), self._cache(tensors), self._params(tensors), None
        if tensors.rotary_cos is not None and tensors.rotary_sin is not None:
            tables = tensors.rotary_cos.contiguous(), tensors.rotary_sin.contiguous()
            rotary = Rotary(*tables, _contiguous(tensors.rotary_seqlens), self.interleaved, self.same_place)
        if q.is_cpu:
            check_values(cache, q, k_cache, params, rotary, k is not None)
        if k is not None and k.numel() > 0 and (distance := v_cache.data_ptr() - k_cache.data_ptr()) not in self.apart:
            check_memory(tensors)
            plans.keep(self.apart, distance, None)
        if k is not None and tensors.capacity > 0 and tensors.batch > 0:
            given = q, with_a_batch(k), v if v is None else with_a_batch(v), k_cache, v_cache, cache, rotary
            self.writer = self.writer or self._writer(*given)
            q = self.writer(*given)
            torch.autograd.graph.increment_version((k_cache, v_cache))  # A graph that saved them refuses its backward.

        q, k_cache, cache = self._parted(q, k_cache, cache)
        if params.scale <= 0:  # Kernels take a positive scale, so its sign moves into the queries, which is exact.
            sign, params = -1 if params.scale else 0, params._replace(scale=-params.scale or 1.0)
            q = q.to(output_dtype(q.dtype)) * sign
            cache = cache if cache.qv is None else cache._replace(qv=cache.qv * sign)
        self.reader = self.reader or self._reader(q, k_cache, v_cache, params, cache)
        out, lse = self.reader(q, k_cache, v_cache, params, cache)
        return (out, lse) if given_q.ndim == 4 else (out[0], lse[0])

    def _cache(self, tensors: Tensors) -> Cache:
        k, qv, tree, depths = tensors.k, tensors.qv, tensors.tree_mask, None
        cu_seqlens_q = _contiguous(tensors.cu_seqlens_q)
        cu_seqlens_new = _contiguous(tensors.cu_seqlens_new)
        if cu_seqlens_new is None and k is not None and k.ndim == 3:
            cu_seqlens_new = cu_seqlens_q
        descales = tensors.q_descale, tensors.k_descale, tensors.v_descale
        if tensors.k_cache.dtype == E4M3:
            shape = tensors.batch, tensors.k_cache.shape[2]
            descales = tuple(x if x is None or x.shape == shape else x.expand(shape) for x in descales)  # type: ignore[assignment]
        if tree is not None:
            tree = (tree if tree.stride(-1) == 1 else tree.contiguous()).expand(*with_a_batch(tensors.q).shape[:2], -1)
            depths = depths_of(tree, cu_seqlens_q) if self.needs_depths and not self.is_empty else None
        return Cache(
            _contiguous(tensors.cache_seqlens), _contiguous(tensors.cache_starts), _contiguous(tensors.page_table),
            cu_seqlens_q, cu_seqlens_new, qv if qv is None else with_a_batch(qv), *descales, tree, depths, self.seqlen,
            0 if k is None else k.shape[-3], self.chunk,
        )  # fmt: skip

    def _params(self, tensors: Tensors) -> AttentionParams:
        if tensors.alibi_slopes is None and tensors.sinks is None:
            return self.params
        wide = lse_dtype(tensors.q.dtype)
        slopes, sinks = (x if x is None else x.to(wide).contiguous() for x in (tensors.alibi_slopes, tensors.sinks))
        return self.params._replace(alibi_slopes=slopes if slopes is None else torch.atleast_2d(slopes), sinks=sinks)

    def _parted(self, q: Tensor, k_cache: Tensor, cache: Cache) -> tuple[Tensor, Tensor, Cache]:
        if not self.latent:
            return q, k_cache, cache
        return q[..., self.latent :], k_cache[..., self.latent :], cache._replace(qv=q[..., : self.latent])

    def _writer(
        self, q: Tensor, k: Tensor, v: Tensor | None, k_cache: Tensor, v_cache: Tensor, cache: Cache,
        rotary: Rotary | None,
    ) -> Writer:  # fmt: skip
        given = q, k, v, k_cache, v_cache, cache, rotary
        has_cuda = self.kernel != "portable" and dispatch.decodes_in_cuda(q) and self.version != 2
        if has_cuda and (writer := launcher("v3.paged.append", "writer_for")(*given)):
            return writer
        has_triton = self.kernel == "v2" or platform.triton_can_build()
        rounds_wrongly = platform.interpreting() and output_dtype(q.dtype) == torch.bfloat16
        if self.kernel == "portable" or not has_triton or rounds_wrongly:
            return portable_append.append
        return launcher("decode.append", "writer_for")(*given)

    def _reader(self, q: Tensor, k_cache: Tensor, v_cache: Tensor, params: AttentionParams, cache: Cache) -> Reader:
        if self.is_empty:
            return _without_keys
        if self.kernel == "attention":
            return _as_a_batch
        if self.kernel == "portable":
            return portable_cache.read
        if self.kernel == "v3":
            return launcher("v3.paged.launch", "reader_for")(q, k_cache, v_cache, params, cache)
        if platform.interpreting() and output_dtype(q.dtype) == torch.bfloat16:
            return _interpreted_in_float32
        return launcher("decode.forward", "reader_for")(q, k_cache, v_cache, params, cache, dispatch.decodes_in_cuda(q))


def _contiguous(x: Tensor | None) -> Tensor | None:
    return x if x is None else x.contiguous()


def _chosen_kernel(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, params: AttentionParams, cache: Cache, options: CacheOptions
) -> str:
    """A key of dispatch.KERNELS, or "attention" for the kernels that `attention` would choose."""
    kind = dispatch.KV_CACHE
    if cache.qv is not None:
        is_latent = (q.shape[3], v_cache.shape[3]) == LATENT_DIMS and k_cache.dtype != E4M3
        kind = dispatch.LATENT_CACHE if is_latent else dispatch.ODD_CACHE
    if not (has_aligned_rows(k_cache) and has_aligned_rows(v_cache)):
        kind = dispatch.ODD_CACHE
    problem = dispatch.problem_of(q, v_cache, params, kind)._replace(dtype=output_dtype(q.dtype))
    choice = dispatch.cached_choice(problem, options.version)
    is_plain = cache.is_plain and k_cache.dtype != E4M3
    if options.version is not None or params.deterministic or not is_plain:
        return choice.kernel
    if q.shape[1] > FEW_QUERIES and all(x is None for x in (cache.seqlens, cache.starts, cache.page_table)):
        return "attention"
    is_even = choice.kernel == "v3" and needs_no_balancing(q, k_cache, v_cache, cache)
    return "v2" if is_even and platform.triton_can_build() else choice.kernel


def _without_keys(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, params: AttentionParams, cache: Cache
) -> tuple[Tensor, Tensor]:
    return dispatch.forward(q.to(output_dtype(q.dtype)), k_cache[:, :0], v_cache[:, :0], params)[:2]


def _as_a_batch(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, params: AttentionParams, cache: Cache
) -> tuple[Tensor, Tensor]:
    """A prefill over equal lengths without pages is an ordinary call on views of the caches."""
    end = cache.seqlen + cache.added
    begin = 0 if params.window is None else max(end - q.shape[1] - params.window[0], 0)  # Earlier slots may hold NaN.
    params = params._replace(causal=params.causal and params.window is None)
    return attend(q, k_cache[:, begin:end], v_cache[:, begin:end], params, None)[:2]


def _interpreted_in_float32(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, params: AttentionParams, cache: Cache
) -> tuple[Tensor, Tensor]:
    """Triton's interpreter multiplies bfloat16 wrongly."""
    k, v = (x if x.dtype == E4M3 else x.float() for x in (k_cache, v_cache))
    wide = q.float(), k, v, params, cache if cache.qv is None else cache._replace(qv=cache.qv.float())
    out, lse = launcher("decode.forward", "reader_for")(*wide, False)(*wide)
    return out.bfloat16(), lse
