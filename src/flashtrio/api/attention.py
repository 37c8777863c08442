"""The public functions."""

from typing import Literal, overload

import torch
from torch import Tensor

from ..decode.config import FEW_QUERIES
from ..sparse import BlockMask
from . import fp8_checks
from .autocast import autocast, autocast_inputs
from .call import attend, may_decode
from .checks import Problem, check_flag, check_inputs
from .dispatch import choose, name_of
from .fp8 import quantize_and_attend
from .request import Request, Version, Window, describe


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = ..., scale: float | None = ..., window: Window | None = ...,
    softcap: float | None = ..., alibi_slopes: Tensor | None = ..., mask: Tensor | None = ...,
    bias: Tensor | None = ..., block_mask: BlockMask | None = ..., sinks: Tensor | None = ..., dropout_p: float = ...,
    deterministic: bool = ..., fp8: bool = ..., return_lse: Literal[False] = ..., version: Version | None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = ..., scale: float | None = ..., window: Window | None = ...,
    softcap: float | None = ..., alibi_slopes: Tensor | None = ..., mask: Tensor | None = ...,
    bias: Tensor | None = ..., block_mask: BlockMask | None = ..., sinks: Tensor | None = ..., dropout_p: float = ...,
    deterministic: bool = ..., fp8: bool = ..., return_lse: Literal[True], version: Version | None = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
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
    deterministic: bool = False,
    fp8: bool = False,
    return_lse: bool = False,
    version: Version | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Exact attention, softmax(scale * q k^T) v, in memory linear in the lengths. Differentiable once.

    Query i stands at p = i + seqlen_k - seqlen_q. Scores are scaled, capped, given their ALiBi penalty and bias, and
    masked, in that order. Under autocast, q, k and v are cast as the operands of a matmul are.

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
        deterministic: give dQ, too, equal bits from run to run, and each sequence the bits that it would get alone.
            torch.use_deterministic_algorithms(True) does the same, during either pass.
        fp8: run `attention_fp8` on `quantize_fp8(q, k, v)`. It is not exact, and has no gradient, and of the options
            above takes only `causal` and `scale`.
        return_lse: also return each row's log-sum-exp, (batch, heads, seqlen_q), which is differentiable too.
        version: 1, 2 or 3 for that paper's kernel, "portable" for plain PyTorch, None for the fastest that can run.

    Returns:
        The output, (batch, seqlen_q, heads, v's head dim). A row that sees no key is 0, and its log-sum-exp -inf, or
        its sink.

    Raises:
        TypeError, ValueError: for bad arguments, or a version that cannot run them, before anything is launched.
    """
    q, k, v = autocast_inputs(q, k, v)
    request = Request(
        causal, scale, window, softcap, alibi_slopes, sinks, dropout_p, deterministic, return_lse, version,
        mask, bias, block_mask,
    )  # fmt: skip
    problem = _checked(q, k, v, request, fp8)
    out, lse = quantize_and_attend(q, k, v, causal, scale) if fp8 else attend(q, k, v, request, problem)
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
    deterministic: bool = False,
    fp8: bool = False,
    return_lse: bool = False,
    version: Version | None = None,
) -> str:
    """Which kernels `attention` would run for these arguments, and why not faster ones. It launches nothing.

    The text is for people, and its wording may change.
    """
    q, k, v = (autocast(x, shape_only=True) for x in (q, k, v))
    request = Request(
        causal, scale, window, softcap, alibi_slopes, sinks, dropout_p, deterministic, return_lse, version,
        mask, bias, block_mask,
    )  # fmt: skip
    problem = _checked(q, k, v, request, fp8)
    if fp8:
        return "forward: v3 in FP8, after its quantiser\nbackward: none"

    chosen, passed_over = choose(problem, version)
    order = ", deterministic" if deterministic or torch.are_deterministic_algorithms_enabled() else ""
    lines = [f"forward: {name_of(chosen)}", f"backward: {name_of(chosen)}{order}"]
    if q.shape[1] <= FEW_QUERIES and may_decode(q, k, v, request, problem, name_of(chosen)):
        return "forward: v2's decoding kernel, as there are few queries and no gradient is needed\nbackward: none"
    lines += [f"not {name_of(other)}: {'; '.join(obstacles)}" for other, obstacles in passed_over.items()]
    return "\n".join(lines)


def _checked(q: Tensor, k: Tensor, v: Tensor, request: Request, fp8: bool) -> Problem:
    check_flag("fp8", fp8)
    check_inputs(q, k, v)
    problem = describe(q, k, v, request, q.shape[0])
    if fp8:
        fp8_checks.check_call(q, k, v, problem, request.version)
    return problem
