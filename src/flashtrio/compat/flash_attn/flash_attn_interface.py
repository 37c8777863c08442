"""flash-attn 2's seven functions. What they return depends on a flag, so it is typed as Any, as it is there."""

from typing import Any

from torch import Tensor

from ...api.attention import attention, attention_varlen, attention_with_kvcache
from ...params import Varlen
from .._arguments import cap, check_axes, flag, integer, number, own_dtype, window
from .._cache import located
from .._gradients import refusing_backward, without_gradients
from ._keys import attend_in_place, keys_of, reads_in_place
from ._options import FIXED_SLOPES, options_of
from ._passes import _flash_attn_backward, _flash_attn_forward, _flash_attn_varlen_backward, _flash_attn_varlen_forward

# In flash-attn these are the same four as registered ops, for torch.compile. Ours compile as they are.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flashtrio.attention` on (batch, seqlen, heads, head_dim). A negative side of the window is no limit.

    Returns:
        The output, or with `return_attn_probs` the output, the LSE (batch, heads, seqlen_q) and an empty S_dmask.

    Raises:
        NotImplementedError: for `return_attn_probs` with dropout, where flash-attn returns all the weights.
    """
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    options, with_lse = options_of(*tail)
    with own_dtype(q, k, v):
        out, lse = attention(q, k, v, return_lse=True, **options)
    return _returned(out, lse, alibi_slopes, with_lse)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on (batch, seqlen, 3, heads, head_dim)."""
    check_axes("qkv", qkv, "batch", "seqlen", 3, "heads", "head_dim")
    q, k, v = qkv.unbind(2)
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *tail)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with k and v in (batch, seqlen_k, 2, kv_heads, head_dim)."""
    check_axes("kv", kv, "batch", "seqlen_k", 2, "kv_heads", "head_dim")
    k, v = kv.unbind(2)
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *tail)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` within varlen sequences, (tokens, heads, head_dim). The LSE is (heads, tokens_q).

    With `block_table`, int32 (batch, pages), k and v are (pages, page_size, kv_heads, head_dim), and cu_seqlens_k gives
    only their lengths. They are read in place, unless the call has dropout or needs a gradient.
    """
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    options, with_lse = options_of(*tail)
    sequences = Varlen(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if block_table is not None and reads_in_place(q, k, v, options):
        return _returned(*attend_in_place(q, k, v, sequences, options, block_table), alibi_slopes, with_lse)
    keys = keys_of(q, k, v, sequences, options["window"], block_table)
    with own_dtype(q, k, v):
        out, lse = attention_varlen(q, keys.k, keys.v, *keys.sequences, return_lse=True, **options)
    return _returned(*keys.marked(out, lse), alibi_slopes, with_lse)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on (tokens, 3, heads, head_dim)."""
    check_axes("qkv", qkv, "tokens", 3, "heads", "head_dim")
    (q, k, v), max_seqlen = qkv.unbind(1), integer("max_seqlen", max_seqlen)
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *tail)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with k and v in (tokens_k, 2, kv_heads, head_dim)."""
    check_axes("kv", kv, "tokens_k", 2, "kv_heads", "head_dim")
    k, v = kv.unbind(1)
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *tail)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`flashtrio.attention_with_kvcache`: write k and v at cache_seqlens, which is not advanced, and attend.

    num_splits=1 keeps the keys whole, and any other number leaves the split to the kernel. There is no gradient: a
    backward pass that reaches the result raises.

    Returns:
        The output, or with `return_softmax_lse` the output and the LSE, (batch, heads, seqlen_q).
    """
    check_axes("q", q, "batch", "seqlen_q", "heads", "head_dim")
    with_lse = flag("return_softmax_lse", return_softmax_lse)
    with without_gradients(), own_dtype(q, k_cache, v_cache):
        cache = located(
            k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table, "block_table", q, q.shape[0],
            k is not None, spare_rows=True,
        )  # fmt: skip
        out, lse = attention_with_kvcache(
            q, cache.k, cache.v, cache.seqlens, k=k, v=v, page_table=cache.table, cache_starts=cache.starts,
            rotary_cos=rotary_cos, rotary_sin=rotary_sin,
            rotary_interleaved=flag("rotary_interleaved", rotary_interleaved), causal=flag("causal", causal),
            scale=number(softmax_scale), window=window(window_size), softcap=cap(softcap), alibi_slopes=alibi_slopes,
            deterministic=integer("num_splits", num_splits, None) == 1, return_lse=True,
        )  # fmt: skip
    out, lse = refusing_backward(out, lse, q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, alibi_slopes)
    return (out, lse) if with_lse else out


def _returned(out: Tensor, lse: Tensor, slopes: Tensor | None, with_lse: bool) -> Any:
    out, lse = refusing_backward(out, lse, slopes, why=FIXED_SLOPES)
    return (out, lse, out.new_empty(0)) if with_lse else out
