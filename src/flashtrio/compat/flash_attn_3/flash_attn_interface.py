"""FlashAttention-3's functions. What they return depends on a flag, so it is typed as Any, as it is there.

num_splits, pack_gqa, sm_margin and scheduler_metadata tune FA3's speed. Our kernels make those choices themselves.
"""

from typing import Any

import torch
from torch import Tensor

from ...api.checks import DTYPES, check_device, check_dtype
from ...api.merge import merge_attention
from .._arguments import check_axes, check_indices, flag, integer, own_dtype, split_heads, window
from .._cache import located
from ._attend import attend, check_tuning, settings_of
from ._decode import Additions, decode
from ._passes import _flash_attn_backward as _flash_attn_backward
from ._passes import _flash_attn_forward as _flash_attn_forward
from ._sequences import side_of

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flashtrio.attention` on (batch, seqlen, heads, head_dim). A negative side of the window is no limit.

    Args:
        q, k, v: may be torch.float8_e4m3fn. Then the output is bfloat16, and a backward pass that reaches it raises.
        qv: shaped as the output. qv v^T joins the scores, and its head dim joins q's in the default scale.
        q_descale, k_descale, v_descale: float32 (batch, kv_heads), what to multiply e4m3 inputs by. Others ignore them.
        attention_chunk: if above 0, the keys form chunks of this many, and a query sees only the one that it stands in.

    Returns:
        The output, or with `return_attn_probs` the output and the LSE, (batch, heads, seqlen_q).
    """
    with_lse = flag("return_attn_probs", return_attn_probs)
    descales = q_descale, k_descale, v_descale
    settings = settings_of(softmax_scale, causal, qv, descales, window_size, attention_chunk, softcap, deterministic)
    check_tuning(num_splits, pack_gqa, sm_margin)
    with own_dtype(q, k, v):
        out, lse = attend(q, k, v, side_of("q", q), side_of("k", k), settings)
    return (out, lse) if with_lse else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on (batch, seqlen, 3, heads, head_dim) or (batch, seqlen, num_heads_q + 2 * kv_heads, ...)."""
    return flash_attn_func(
        *split_heads(qkv, num_heads_q), softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size,
        attention_chunk, softcap, deterministic=deterministic, sm_margin=sm_margin, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` within varlen sequences, (tokens, heads, head_dim). The LSE is (heads, tokens_q).

    seqused_q and seqused_k are int32 (batch,): only so many leading tokens of each sequence count, and the others get
    zeros. Where cu_seqlens is None, its tensors are (batch, seqlen, heads, head_dim).
    """
    with_lse = flag("return_attn_probs", return_attn_probs)
    descales = q_descale, k_descale, v_descale
    settings = settings_of(softmax_scale, causal, qv, descales, window_size, attention_chunk, softcap, deterministic)
    check_tuning(num_splits, pack_gqa, sm_margin)
    queries = side_of("q", q, cu_seqlens_q, max_seqlen_q, seqused_q)
    keys = side_of("k", k, cu_seqlens_k, max_seqlen_k, seqused_k)
    with own_dtype(q, k, v):
        out, lse = attend(q, k, v, queries, keys, settings)
    return (out, lse) if with_lse else out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`flashtrio.attention_with_kvcache`: write k and v at cache_seqlens, which is not advanced, and attend.

    With cu_seqlens_q, q is varlen, and with cu_seqlens_k_new so are k and v. rotary_seqlens takes the place of
    cache_seqlens in the rotation. num_splits=1 keeps the keys whole. There is no gradient: a backward pass that reaches
    the result raises.

    Returns:
        The output, or with `return_softmax_lse` the output, the LSE, and two empty tensors for FA3's partial results.
    """
    with_lse = flag("return_softmax_lse", return_softmax_lse)
    descales, whole = (q_descale, k_descale, v_descale), check_tuning(num_splits, pack_gqa, sm_margin) == 1
    settings = settings_of(softmax_scale, causal, qv, descales, window_size, attention_chunk, softcap, whole)
    queries = side_of("q", q, cu_seqlens_q, max_seqlen_q)
    interleaved = flag("rotary_interleaved", rotary_interleaved)
    additions = Additions(k, v, cu_seqlens_k_new, rotary_cos, rotary_sin, interleaved, rotary_seqlens)
    with own_dtype(q, k_cache, v_cache):
        cache = located(
            k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table, "page_table", q, queries.batch,
            k is not None,
        )  # fmt: skip
        out, lse = decode(q, queries, cache, additions, settings)
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if with_lse else out


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """`flashtrio.merge_attention`: attention over all keys, from attention over parts of them.

    Args:
        out_partial: (parts, batch, seqlen, heads, head_dim).
        lse_partial: float32 (parts, batch, seqlen, heads). Where it is infinite, the part is ignored.
        out: where to write the output.
        out_dtype: that of `out`, or else of `out_partial`, unless given.

    Returns:
        The output, and the LSE, (batch, seqlen, heads).
    """
    check_axes("out_partial", out_partial, "parts", "batch", "seqlen", "heads", "head_dim")
    check_axes("lse_partial", lse_partial, *out_partial.shape[:4])
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, DTYPES)
    if out is not None:
        check_axes("out", out, *out_partial.shape[1:])
        check_dtype("out", out.dtype, DTYPES if out_dtype is None else (out_dtype,))
        check_device("out", out, out_partial)
    merged, lse = merge_attention(out_partial, lse_partial.mT)
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """A tensor to pass as `scheduler_metadata`. Our kernel plans its own work as it starts, so this holds one zero."""
    check_indices("cache_seqlens", cache_seqlens, cache_seqlens, integer("batch_size", batch_size))
    flag("causal", causal)
    window(window_size)
    check_tuning(num_splits, pack_gqa, sm_margin)
    return cache_seqlens.new_zeros(1)
