"""The public functions of 16-bit and wider attention. Each checks its arguments and builds one AttentionParams."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from .._torch import any_autocast_enabled, autocast, autocast_inputs, autocast_like
from ..params import CacheOptions, Fp8, MaskMod, ScoreMod, Varlen, Version, Window
from ..sparse import BlockMask
from . import dispatch, fp8_checks, kvcache, plans, repeated, report, vmap  # noqa: F401  # Importing vmap registers its rule.
from .cache_call import Tensors
from .checks import check_flag, check_limits, check_shapes, checked_params
from .fp8 import quantize_and_attend
from .ops import attend, run
from .varlen_checks import check_values, checked_varlen, with_a_batch


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = ..., scale: float | None = ..., window: Window | None = ...,
    softcap: float | None = ..., alibi_slopes: Tensor | None = ..., mask: Tensor | None = ...,
    bias: Tensor | None = ..., block_mask: BlockMask | None = ..., sinks: Tensor | None = ..., dropout_p: float = ...,
    score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    deterministic: bool = ..., fp8: Fp8 = ..., return_lse: Literal[False] = ..., return_max: Literal[False] = ...,
    version: Version | None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = ..., scale: float | None = ..., window: Window | None = ...,
    softcap: float | None = ..., alibi_slopes: Tensor | None = ..., mask: Tensor | None = ...,
    bias: Tensor | None = ..., block_mask: BlockMask | None = ..., sinks: Tensor | None = ..., dropout_p: float = ...,
    score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    deterministic: bool = ..., fp8: Fp8 = ..., return_lse: Literal[True], return_max: Literal[False] = ...,
    version: Version | None = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = ..., scale: float | None = ..., window: Window | None = ...,
    softcap: float | None = ..., alibi_slopes: Tensor | None = ..., mask: Tensor | None = ...,
    bias: Tensor | None = ..., block_mask: BlockMask | None = ..., sinks: Tensor | None = ..., dropout_p: float = ...,
    score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ...,
    deterministic: bool = ..., fp8: Fp8 = ..., return_lse: bool = ..., return_max: Literal[True],
    version: Version | None = ...,
) -> tuple[Tensor, ...]: ...  # fmt: skip
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    block_mask: BlockMask | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    deterministic: bool = False,
    fp8: Fp8 = False,
    return_lse: bool = False,
    return_max: bool = False,
    version: Version | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Exact attention, softmax(scale * q k^T) v, in memory linear in the lengths. Differentiable twice, in either mode.

    Query i stands at p = i + seqlen_k - seqlen_q. Scores are scaled, capped, given their ALiBi penalty and bias, passed
    through score_mod, and masked, in that order. Under autocast, q, k and v are cast as the operands of a matmul are.

    Args:
        q: (batch, seqlen_q, heads, head_dim), with any strides.
        k, v: (batch, seqlen_k, kv_heads, head_dim). Query head h reads head h // (heads // kv_heads). v may have a head
            dim of its own.
        causal: a query sees the keys j <= p, so the last query sees them all.
        scale: head_dim ** -0.5 unless given.
        window: (left, right). A query sees the keys p - left <= j <= p + right, and None is no limit.
        softcap: a score s becomes softcap * tanh(s / softcap).
        alibi_slopes: (heads,) or (batch, heads). A score loses slope * |p - j|. It has no gradient.
        mask: boolean, True where a query attends. It broadcasts to (batch, heads, seqlen_q, seqlen_k).
        bias: added to the scores. It broadcasts as the mask does, and is differentiable.
        block_mask: the blocks that attend. The others cost nothing, and all other options apply within it.
        sinks: (heads,). One more logit in each row's denominator and log-sum-exp, with no value. It is differentiable.
        dropout_p: the chance that a weight is dropped. The draw follows torch's generator for the device.
        score_mod: a function of (score, b, h, q_idx, kv_idx) that returns the new score, as in FlexAttention. Each is
            one number, and both indices count from 0. It may index tensors that it captures, which get gradients.
        mask_mod: a function of (b, h, q_idx, kv_idx) that is True where a query attends.
        deterministic: give dQ, too, equal bits from run to run, and each sequence the bits that it would get alone.
            torch.use_deterministic_algorithms(True) does the same, during either pass.
        fp8: compute the forward in 8 bits, on Hopper, which is not exact. "int8" takes integers for Q and K, and
            has about half the error. True is the third paper's FP8. The backward runs in 16 bits. Of the options above
            they take `causal`, `scale`, `window`, `softcap` and `sinks`.
        return_lse: also return each row's log-sum-exp, (batch, heads, seqlen_q), which is differentiable too.
        return_max: also return, last, each row's largest score or sink, in the log-sum-exp's shape. It has no gradient.
        version: 1, 2 or 3 for that paper's kernel, "portable" for eager PyTorch, None for the fastest that can run.

    Returns:
        The output, (batch, seqlen_q, heads, v's head dim). A row that sees no key is 0, and its log-sum-exp -inf, or
        its sink.

    Raises:
        TypeError, ValueError: for bad arguments, or a version that cannot run them, before anything is launched.
    """
    q, k, v = autocast_inputs(q, k, v)
    key, others = None, () if mask is None else (mask,)
    if alibi_slopes is bias is block_mask is sinks is score_mod is mask_mod is None and fp8 is False:
        options = causal, scale, softcap, dropout_p, deterministic, return_lse, return_max, version
        key = plans.key_of((q, k, v), others, window, options)
    if key is not None and (plan := plans.PLANS.get(key)):
        if plan.bare is not None and not return_lse:
            return repeated.run(plan, q, k, v, others)
        return _asked_for(*run(q, k, v, plans.completed(plan, plan.params, others), True, plan.launch), return_lse)

    fp8_checks.check_mode(fp8)
    check_flag("return_lse", return_lse)
    check_shapes(q, k, v)
    params = checked_params(
        q, k, causal=causal, scale=scale, window=window, softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks,
        deterministic=deterministic, dropout_p=dropout_p, mask=mask, bias=bias, block_mask=block_mask,
        return_max=return_max, score_mod=score_mod, mask_mod=mask_mod,
    )  # fmt: skip
    if fp8:
        return _asked_for(*quantize_and_attend(q, k, v, fp8, params, version), return_lse)
    if key is None:
        return _asked_for(*attend(q, k, v, params, version), return_lse)
    plan = plans.remember(key, q, k, v, params, version)
    return _asked_for(*run(q, k, v, plans.completed(plan, plan.params, others), True, plan.launch), return_lse)


def _asked_for(out: Tensor, lse: Tensor, row_max: Tensor | None, return_lse: bool) -> Tensor | tuple[Tensor, ...]:
    if row_max is None:
        return (out, lse) if return_lse else out
    return (out, lse, row_max) if return_lse else (out, row_max)


@overload
def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    *, causal: bool = ..., scale: float | None = ..., window: Window | None = ..., softcap: float | None = ...,
    alibi_slopes: Tensor | None = ..., sinks: Tensor | None = ..., dropout_p: float = ..., deterministic: bool = ...,
    score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ..., fp8: Fp8 = ...,
    return_lse: Literal[False] = ..., return_max: Literal[False] = ..., version: Version | None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    *, causal: bool = ..., scale: float | None = ..., window: Window | None = ..., softcap: float | None = ...,
    alibi_slopes: Tensor | None = ..., sinks: Tensor | None = ..., dropout_p: float = ..., deterministic: bool = ...,
    score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ..., fp8: Fp8 = ...,
    return_lse: Literal[True], return_max: Literal[False] = ..., version: Version | None = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    *, causal: bool = ..., scale: float | None = ..., window: Window | None = ..., softcap: float | None = ...,
    alibi_slopes: Tensor | None = ..., sinks: Tensor | None = ..., dropout_p: float = ..., deterministic: bool = ...,
    score_mod: ScoreMod | None = ..., mask_mod: MaskMod | None = ..., fp8: Fp8 = ...,
    return_lse: bool = ..., return_max: Literal[True], version: Version | None = ...,
) -> tuple[Tensor, ...]: ...  # fmt: skip
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    deterministic: bool = False,
    fp8: Fp8 = False,
    return_lse: bool = False,
    return_max: bool = False,
    version: Version | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """`attention` within each of many sequences, without padding. The options apply by each sequence's own lengths.

    Args:
        q: (tokens_q, heads, head_dim), with any strides.
        k, v: (tokens_k, kv_heads, head_dim). v may have a head dim of its own.
        cu_seqlens_q, cu_seqlens_k: int32 (batch + 1,), on q's device. Sequence b has the tokens from entry b up to
            entry b + 1, and may be empty. A query in no sequence sees no key, and a key in none is not seen.
        max_seqlen_q, max_seqlen_k: at least the longest length.
        score_mod, mask_mod: b is the sequence's index, and q_idx and kv_idx count from its first query and key.

    Returns:
        The output, (tokens_q, heads, v's head dim), and if asked for the log-sum-exp and the row maxima, each
        (heads, tokens_q).

    Raises:
        TypeError, ValueError: for bad arguments. Only on the CPU are the values in cu_seqlens checked. Elsewhere that
            would make the host wait, so each is clamped between the one before it and the number of tokens.
    """
    results = attend_sequences(
        *with_a_batch(*autocast_inputs(q, k, v)), Varlen(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
        causal=causal, scale=scale, window=window, softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks,
        dropout_p=dropout_p, deterministic=deterministic, return_lse=return_lse, return_max=return_max, version=version,
        score_mod=score_mod, mask_mod=mask_mod, fp8=fp8,
    )  # fmt: skip
    return results.squeeze(0) if isinstance(results, Tensor) else tuple(x.squeeze(0) for x in results)


def attend_sequences(
    q: Tensor, k: Tensor, v: Tensor, varlen: Varlen, *, causal: bool, scale: float | None, window: Window | None,
    softcap: float | None, sinks: Tensor | None, dropout_p: float, deterministic: bool, version: Version | None,
    alibi_slopes: Tensor | None = None, return_lse: bool = False, return_max: bool = False,
    score_mod: ScoreMod | None = None, mask_mod: MaskMod | None = None, fp8: Fp8 = False,
) -> Any:  # fmt: skip
    """`attention_varlen` after autocast, for tensors and results with a batch of 1.

    Each view adds a node to the autograd graph, so a caller that has to reshape anyway comes here directly.
    """
    key, others = None, varlen[:2]
    if alibi_slopes is sinks is score_mod is mask_mod is None and fp8 is False:
        options = causal, scale, softcap, dropout_p, deterministic, return_lse, return_max, version
        key = plans.key_of((q, k, v), others, window, options + varlen[2:])
    if key is None or not (plan := plans.PLANS.get(key)):
        fp8_checks.check_mode(fp8)
        check_flag("return_lse", return_lse)
        params = checked_params(
            q, k, varlen=checked_varlen(q, k, v, varlen), causal=causal, scale=scale, window=window, softcap=softcap,
            alibi_slopes=alibi_slopes, sinks=sinks, deterministic=deterministic, dropout_p=dropout_p,
            return_max=return_max, score_mod=score_mod, mask_mod=mask_mod,
        )  # fmt: skip
        if fp8:
            return _asked_for(*quantize_and_attend(q, k, v, fp8, params, version), return_lse)
        if key is None:
            return _asked_for(*attend(q, k, v, params, version), return_lse)
        plan = plans.remember(key, q, k, v, params, version)
    elif plan.bare is not None and not return_lse:
        if q.is_cpu:
            check_values(varlen, q.shape[1], k.shape[1])
        return repeated.run(plan, q, k, v, others)
    return _asked_for(*run(q, k, v, plans.completed(plan, plan.params, others), True, plan.launch), return_lse)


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
            by. New 16-bit tokens are divided by it and rounded to e4m3. An e4m3 q gives a bfloat16 output. Each is 1
            by default, but under MLA one descale serves both k and v.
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
    options = CacheOptions(seqlen, chunk, rotary_interleaved, version, causal, scale, softcap, deterministic, window)
    out, lse = kvcache.attend(tensors, options)
    return (out, lse) if return_lse else out


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    block_mask: BlockMask | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    deterministic: bool = False,
    fp8: Fp8 = False,
    return_lse: bool = False,
    return_max: bool = False,
    version: Version | None = None,
) -> str:
    """Which kernels `attention` would run for these arguments, and why not faster ones. It launches nothing.

    The text is for people, and its wording may change.
    """
    q, k, v = (autocast(x, shape_only=True) for x in (q, k, v))
    fp8_checks.check_mode(fp8)
    check_flag("return_lse", return_lse)
    check_shapes(q, k, v)
    params = checked_params(
        q, k, causal=causal, scale=scale, window=window, softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks,
        deterministic=deterministic, dropout_p=dropout_p, mask=mask, bias=bias, block_mask=block_mask,
        return_max=return_max, score_mod=score_mod, mask_mod=mask_mod,
    )  # fmt: skip
    if fp8:
        fp8_checks.check_call(q, k, v, params, version)
        formats = "FP8 with Q and K in INT8" if fp8 == "int8" else "FP8"
        return f"forward: v3 in {formats}, after its quantiser\nbackward: v3, on the rounded inputs"

    check_limits(q, k, None)
    dispatch.check_version(version)
    choice = dispatch.choose(dispatch.problem_of(q, v, params), version)
    params = dispatch.with_choice(q, k, v, params, choice)
    if dispatch.decodes(q, params):
        return "forward: v2's decoding kernel, as there are few queries and no gradient is needed\nbackward: none"
    lines = [
        f"forward: {params.kernel}",
        f"backward: {params.kernel}{', deterministic' if params.deterministic else ''}",
    ]
    return "\n".join(lines + report.why_not(choice.passed_over))
