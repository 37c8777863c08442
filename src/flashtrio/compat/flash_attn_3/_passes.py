"""FlashAttention-3's forward and backward passes apart. They are private there, but other libraries call them."""

import torch
from torch import Tensor

from ...api.checks import DTYPES, check_device, check_dtype
from ...params import Varlen
from .. import _passes
from .._arguments import check_axes, check_indices, flag, own_dtype
from .._cache import located
from .._copies import without_padding
from ._attend import Settings, attend, check_tuning, settings_of
from ._decode import Additions, decode
from ._fp8 import E4M3
from ._sequences import Side, pieces, side_of


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """All of FA3's forward functions in one. With a cache, k and v are the caches and seqused_k is cache_seqlens.

    Returns:
        The output, which is `out_` if that is given, the LSE, and two empty tensors for FA3's partial results.
    """
    of_cache = any(x is not None for x in (k_new, v_new, page_table, kv_batch_idx, rotary_cos, rotary_sin))
    if of_cache and cu_seqlens_k is not None:
        raise ValueError(
            "k_new, page_table, kv_batch_idx and rotary_cos need k and v to be caches, with no cu_seqlens_k"
        )
    of_cache = of_cache or (cu_seqlens_k is None and (seqused_k is not None or leftpad_k is not None))
    descales, whole = (q_descale, k_descale, v_descale), check_tuning(num_splits, pack_gqa, sm_margin) == 1
    window_size = window_size_left, window_size_right
    settings = settings_of(
        softmax_scale, causal, qv, descales, window_size, attention_chunk, softcap, of_cache and whole
    )
    queries = side_of("q", q, cu_seqlens_q, max_seqlen_q, seqused_q)
    if out_ is not None:
        check_axes("out_", out_, *q.shape[:-1], v.shape[-1])
        check_dtype("out_", out_.dtype, (torch.bfloat16 if q.dtype == E4M3 else q.dtype,))
        check_device("out_", out_, q)

    with own_dtype(q, k, v):
        if of_cache:
            interleaved = flag("rotary_interleaved", rotary_interleaved)
            additions = Additions(k_new, v_new, cu_seqlens_k_new, rotary_cos, rotary_sin, interleaved, seqlens_rotary)
            cache = located(
                k, v, seqused_k, kv_batch_idx, leftpad_k, page_table, "page_table", q, queries.batch, k_new is not None
            )
            out, lse = decode(q, queries, cache, additions, settings)
        else:
            keys = side_of("k", k, cu_seqlens_k, max_seqlen_k, seqused_k)
            out, lse = _attend_past_padding(q, k, v, queries, keys, leftpad_k, settings)
    return out if out_ is None else out_.copy_(out), lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # FA3 spells these two so
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Writes the gradients into dq, dk and dv, and returns rowsum(dout * out), shaped as the LSE.

    `out` and `softmax_lse` may have been merged over more keys than `k`. The gradients are then these keys' share.
    """
    window_size = window_size_left, window_size_right
    options = settings_of(softmax_scale, is_causal, None, (None,) * 3, window_size, 0, softcap, deterministic).options()
    check_tuning(1, None, sm_margin)
    queries = side_of("q", q, cu_seqlens_q, max_seqlen_q, sequed_q)
    keys = side_of("k", k, cu_seqlens_k, max_seqlen_k, sequed_k)
    check_dtype("in a backward pass, q", q.dtype, DTYPES)
    _passes.check_backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv))
    if queries.dense and keys.dense:
        gradients = _passes.backward(dout, q, k, v, out, softmax_lse, options)
    else:
        lse = softmax_lse.transpose(0, 1).flatten(1) if queries.bounds is None else softmax_lse
        gradients = _passes.backward(
            queries.flat(dout), queries.flat(q), keys.flat(k), keys.flat(v), queries.flat(out), lse, options,
            Varlen(*pieces(q, k, queries, keys, 0)),
        )  # fmt: skip
    return _passes.delivered(gradients, (dq, dk, dv), dout, out)


def _attend_past_padding(
    q: Tensor, k: Tensor, v: Tensor, queries: Side, keys: Side, starts: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor]:
    if starts is None or keys.bounds is None:
        return attend(q, k, v, queries, keys, settings)
    check_indices("leftpad_k", starts, k, keys.batch)
    check_axes("v", v, *k.shape[:-1], "head_dim")
    copy = without_padding(k, v, keys.bounds, starts, keys.lengths(k))
    out, lse = attend(q, copy.k, copy.v, queries, keys._replace(bounds=copy.bounds, used=None), settings)
    return queries.marked(out, lse, copy.wrong)
