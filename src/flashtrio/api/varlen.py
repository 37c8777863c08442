"""Attention over sequences that are packed end to end."""

from typing import Literal, overload

from torch import Tensor

from ..sequences import Sequences
from .autocast import autocast_inputs
from .call import attend
from .checks import check_inputs
from .request import Request, Version, Window, describe
from .varlen_checks import check_packed, check_sequences


@overload
def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    *, causal: bool = ..., scale: float | None = ..., window: Window | None = ..., softcap: float | None = ...,
    alibi_slopes: Tensor | None = ..., sinks: Tensor | None = ..., dropout_p: float = ..., deterministic: bool = ...,
    return_lse: Literal[False] = ..., version: Version | None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    *, causal: bool = ..., scale: float | None = ..., window: Window | None = ..., softcap: float | None = ...,
    alibi_slopes: Tensor | None = ..., sinks: Tensor | None = ..., dropout_p: float = ..., deterministic: bool = ...,
    return_lse: Literal[True], version: Version | None = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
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
    deterministic: bool = False,
    return_lse: bool = False,
    version: Version | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` within each of many sequences, without padding. The options apply by each sequence's own lengths.

    Args:
        q: (tokens_q, heads, head_dim), with any strides.
        k, v: (tokens_k, kv_heads, head_dim). v may have a head dim of its own.
        cu_seqlens_q, cu_seqlens_k: int32 (batch + 1,), on q's device. Sequence b has the tokens from entry b up to
            entry b + 1, and may be empty. A query in no sequence sees no key, and a key in none is not seen.
        max_seqlen_q, max_seqlen_k: at least the longest length.

    Returns:
        The output, (tokens_q, heads, v's head dim), and with `return_lse` the log-sum-exp, (heads, tokens_q).

    Raises:
        TypeError, ValueError: for bad arguments. Only on the CPU are the values in cu_seqlens checked. Elsewhere that
            would make the host wait, so each is clamped between the one before it and the number of tokens.
    """
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_packed(name, x)
    q, k, v = (x[None] for x in autocast_inputs(q, k, v))
    check_inputs(q, k, v, packed=True)
    sequences = Sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    check_sequences(sequences, q, k)
    request = Request(
        causal, scale, window, softcap, alibi_slopes, sinks, dropout_p, deterministic, return_lse, version
    )
    problem = describe(q, k, v, request, cu_seqlens_q.shape[0] - 1)
    out, lse = attend(q, k, v, request, problem._replace(features=(*problem.features, "packed sequences")), sequences)
    return (out.squeeze(0), lse.squeeze(0)) if return_lse else out.squeeze(0)
