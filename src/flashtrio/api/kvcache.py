"""`attention_with_kvcache`. An eager call goes straight to its plan, and any other through a torch.library op."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from .._torch import add_autograd_kernels, any_autocast_enabled, autocast_like, in_forward_mode, is_eager, on_device_of
from ..params import Version, Window, output_dtype
from . import plans
from .cache_call import Options, Tensors
from .cache_checks import checked_call, refuse_gradients
from .cache_plan import CachePlan
from .checks import as_length, check_flag, lse_dtype


@overload
def attention_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Tensor | int, *, k: Tensor | None = ...,
    v: Tensor | None = ..., page_table: Tensor | None = ..., cache_starts: Tensor | None = ...,
    cu_seqlens_q: Tensor | None = ..., cu_seqlens_new: Tensor | None = ..., qv: Tensor | None = ...,
    q_descale: Tensor | None = ..., k_descale: Tensor | None = ..., v_descale: Tensor | None = ...,
    rotary_cos: Tensor | None = ..., rotary_sin: Tensor | None = ..., rotary_interleaved: bool = ...,
    rotary_seqlens: Tensor | None = ..., causal: bool = ..., scale: float | None = ..., window: Window | None = ...,
    chunk: int | None = ..., tree_mask: Tensor | None = ..., softcap: float | None = ...,
    alibi_slopes: Tensor | None = ..., sinks: Tensor | None = ..., deterministic: bool = ...,
    return_lse: Literal[False] = ..., version: Version | None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def attention_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Tensor | int, *, k: Tensor | None = ...,
    v: Tensor | None = ..., page_table: Tensor | None = ..., cache_starts: Tensor | None = ...,
    cu_seqlens_q: Tensor | None = ..., cu_seqlens_new: Tensor | None = ..., qv: Tensor | None = ...,
    q_descale: Tensor | None = ..., k_descale: Tensor | None = ..., v_descale: Tensor | None = ...,
    rotary_cos: Tensor | None = ..., rotary_sin: Tensor | None = ..., rotary_interleaved: bool = ...,
    rotary_seqlens: Tensor | None = ..., causal: bool = ..., scale: float | None = ..., window: Window | None = ...,
    chunk: int | None = ..., tree_mask: Tensor | None = ..., softcap: float | None = ...,
    alibi_slopes: Tensor | None = ..., sinks: Tensor | None = ..., deterministic: bool = ..., return_lse: Literal[True],
    version: Version | None = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def attention_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor | int,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    page_table: Tensor | None = None,
    cache_starts: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_new: Tensor | None = None,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    rotary_seqlens: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    chunk: int | None = None,
    tree_mask: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    version: Version | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` over each sequence's cached tokens and any new ones, which it writes into the cache. No gradient.

    A sequence's queries are its last tokens, and the options apply by its own length. Slots outside a sequence or
    behind its window are never read.

    Args:
        q: (batch, seqlen_q, heads, head_dim), or packed as (tokens, heads, head_dim). Under autocast q, k and v take
            the caches' dtype.
        k_cache, v_cache: (batch, capacity, kv_heads, head_dim), or with a table (pages, page_size, kv_heads, head_dim).
            They have q's dtype, or are torch.float8_e4m3fn. For MLA, v_cache is k_cache[..., :512].
        cache_seqlens: the tokens held before this call: an int, or int32 (batch,). The call does not advance it.
        k, v: (batch, new, kv_heads, head_dim) or packed, written from `cache_seqlens` on. For MLA there is only k.
        page_table: int32 (batch, pages). Token t of sequence b is in page page_table[b, t // page_size].
        cache_starts: int32 (batch,). The tokens before it are padding, which `cache_seqlens` counts.
        cu_seqlens_q: int32 (batch + 1,), the bounds of packed queries. The LSE is then (heads, tokens).
        cu_seqlens_new: the bounds of packed k and v, if they are not those of the queries.
        qv: shaped as the output. Its products with the values join the scores, and its head dim the default scale.
        q_descale, k_descale, v_descale: float32 that broadcasts to (batch, kv_heads): what to multiply an e4m3 tensor
            by. New 16-bit tokens are divided by it and rounded to e4m3. An e4m3 q gives a bfloat16 output.
        rotary_cos, rotary_sin: (positions, pairs). New key t is rotated by row cache_seqlens + t. So is query t with
            `causal`, a window or chunks, and else every query by row cache_seqlens.
        rotary_interleaved: whether a pair is the channels 2c and 2c + 1, rather than c and c + pairs.
        rotary_seqlens: int32 (batch,), which takes the place of `cache_seqlens` in the rotation.
        chunk: a sequence's tokens form chunks of this many, and a query sees only the keys of its own.
        tree_mask: boolean (seqlen_q, seqlen_q) or (batch, seqlen_q, seqlen_q), or for packed queries (tokens, nodes).
            It says which of its sequence's queries a query sees: itself and its ancestors. It replaces `causal`, except
            in a sequence of more than `nodes` queries. A query's position, for RoPE too, is one after its parent's.
        deterministic: a token gets the same bits whether it is prefilled, chunked or decoded, alone or in any batch.
        version: 3, 2, "portable" or None.

    Raises:
        TypeError, ValueError: for bad arguments. Values in tensors are checked only on the CPU. Elsewhere a sequence
            that does not fit, starts outside its tokens or uses a page outside the cache gets NaN, and nothing outside
            is written. New tokens must not overwrite each other, or tokens that the call reads.
    """
    if any_autocast_enabled() or torch.is_autocast_enabled("mps"):
        q, qv = autocast_like(k_cache, q), autocast_like(k_cache, qv)
        k, v = autocast_like(k_cache, k), autocast_like(k_cache, v)
    check_flag("return_lse", return_lse)
    seqlens, seqlen = (cache_seqlens, 0) if isinstance(cache_seqlens, Tensor) else (None, cache_seqlens)
    tensors = Tensors(
        k_cache, v_cache, q, k, v, qv, seqlens, cache_starts, page_table, cu_seqlens_q, cu_seqlens_new, rotary_cos,
        rotary_sin, rotary_seqlens, q_descale, k_descale, v_descale, tree_mask, alibi_slopes, sinks,
    )  # fmt: skip
    options = Options(seqlen, causal, scale, softcap, chunk, rotary_interleaved, deterministic, version, window)
    out, lse = run(tensors, options) if is_eager(*tensors) else _by_the_op(tensors, options)
    return (out, lse) if return_lse else out


def run(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    key = _key_of(tensors, options)
    if key is None or (plan := plans.CACHE_PLANS.get(key)) is None:
        plan = CachePlan(tensors, options)
        if key is not None:
            plans.keep(plans.CACHE_PLANS, key, plan)
    refuse_gradients(tensors)
    return on_device_of(tensors.q, plan, tensors)


def _key_of(tensors: Tensors, options: Options) -> tuple[Any, ...] | None:
    """All that a CachePlan follows from, as in plans.key_of. Nothing is checked yet."""
    window = options.window
    if (
        tensors.k_cache is None
        or tensors.v_cache is None
        or in_forward_mode()
        or type(window) not in (tuple, type(None))
    ):
        return None
    numbers = options if window is None else (*options[:-1], len(window), *window)
    types = tuple(map(type, numbers))
    if not plans.PLAIN.issuperset(types):
        return None
    is_shared = tensors.k_cache.data_ptr() == tensors.v_cache.data_ptr()
    layouts = [x if x is None else (x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % 16) for x in tensors]
    one_descale = tensors.k_descale is tensors.v_descale
    return numbers, types, torch.are_deterministic_algorithms_enabled(), is_shared, one_descale, *layouts


def _by_the_op(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    params = checked_call(tensors, options)
    chunk = None if options.chunk is None else as_length(options.chunk)
    version = None if options.version is None else {2: "2", 3: "3", "portable": "portable", 1: "1"}[options.version]
    return (read_op if tensors.k is None else append_op)(
        *tensors, as_length(options.seqlen), params.causal, params.scale, params.softcap, chunk,
        bool(options.rotary_interleaved), params.deterministic, version, *(params.window or (None, None)),
    )  # fmt: skip


def _body(*arguments: Any) -> tuple[Tensor, Tensor]:
    *numbers, version, left, right = arguments[len(Tensors._fields) :]
    options = Options._make((*numbers, int(version) if version in ("1", "2", "3") else version, (left, right)))
    return run(Tensors._make(arguments[: len(Tensors._fields)]), options)


def _empty_results(k_cache: Tensor, v_cache: Tensor, q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *batch, seqlen_q, heads, _ = q.shape
    out = q.new_empty((*q.shape[:-1], v_cache.shape[3]), dtype=output_dtype(q.dtype))
    return out, q.new_empty((*batch, heads, seqlen_q), dtype=lse_dtype(q.dtype))


def _op(name: str, writes: bool) -> Any:
    caches = "Tensor(a!) k_cache, Tensor(b!) v_cache" if writes else "Tensor k_cache, Tensor v_cache"
    others = ", ".join(f"Tensor? {field}" for field in Tensors._fields[3:])
    schema = (
        f"({caches}, Tensor q, {others}, SymInt seqlen, bool causal, float scale, float? softcap, SymInt? chunk, "
        "bool rotary_interleaved, bool deterministic, str? version, SymInt? left, SymInt? right) -> (Tensor, Tensor)"
    )
    op = torch.library.custom_op(name, _body, mutates_args=("k_cache", "v_cache") if writes else (), schema=schema)
    op.register_fake(_empty_results)
    add_autograd_kernels(op)
    return op


read_op, append_op = _op("flashtrio::read_cache", False), _op("flashtrio::append_and_read_cache", True)
