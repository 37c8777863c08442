"""The public function."""

from __future__ import annotations

from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch import autocast_inputs
from ..api import dispatch
from ..api.checks import check_flag, check_inputs, checked_params, refuse_tangent
from ..api.ops import attend
from ..params import AttentionParams, Version
from .agreement import agreed, check_ordinary
from .autograd import Call, RingAttention
from .layouts import Layout, check_layout, schedule
from .link import Link


@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, group: dist.ProcessGroup | None = ..., causal: bool = ...,
    layout: Layout | None = ..., scale: float | None = ..., softcap: float | None = ..., sinks: Tensor | None = ...,
    deterministic: bool = ..., return_lse: Literal[False] = ..., version: Version | None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, group: dist.ProcessGroup | None = ..., causal: bool = ...,
    layout: Layout | None = ..., scale: float | None = ..., softcap: float | None = ..., sinks: Tensor | None = ...,
    deterministic: bool = ..., return_lse: Literal[True], version: Version | None = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    causal: bool = False,
    layout: Layout | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    version: Version | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` of this rank's queries over the keys of all ranks. Differentiable once.

    Every rank of the group must call it, with equal shapes, dtypes and options, and every rank must run its backward.

    Args:
        q: this rank's shard, (batch, seqlen_q, heads, head_dim), with any strides.
        k, v: this rank's shards, (batch, seqlen_k, kv_heads, head_dim). v may have a head dim of its own.
        group: the ranks that share the sequence. None is all of them.
        causal: a query sees the keys up to its own place in the whole sequence.
        layout: which tokens each rank holds. A causal call over several ranks must name it, as nothing can detect it:
            "zigzag" for the shards that `ring_shard` cuts by default, or "contiguous" for x.chunk(ranks, 1)[rank].
        sinks: (heads,). Their gradient is that of this rank's queries, as it is for any weight that all ranks hold.
        deterministic: give dQ, too, equal bits from run to run.
        scale, softcap, return_lse, version: as in `attention`.

    Returns:
        The output of this rank's queries, and with `return_lse` their log-sum-exp.

    Raises:
        TypeError, ValueError: on all ranks, if one has bad arguments or they disagree. The group stays usable.
        RuntimeError: if another rank has died or failed. The group is then closed.
    """
    options = {"causal": causal, "scale": scale, "softcap": softcap, "sinks": sinks, "deterministic": deterministic}
    run = torch.compiler.disable(_run) if torch.compiler.is_compiling() else _run
    out, lse = run(q, k, v, options, group, layout, return_lse, version)
    return (out, lse) if return_lse else out


def _run(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], group: dist.ProcessGroup | None, layout: Layout | None,
    return_lse: bool, version: Version | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    link = Link(group)
    with agreed(link, "ring_attention", q) as agreement:
        q, k, v = autocast_inputs(q, k, v)
        check_flag("return_lse", return_lse)
        check_inputs(q, k, v)
        params = checked_params(q, k, **options)
        _check_for_a_ring(q, k, v, params, link, layout)
        if link.size == 1:
            return attend(q, k, v, params, version)[:2]
        agreement.facts = _facts(q, k, v, params) | {"deterministic": options["deterministic"]}
        agreement.facts |= {"return_lse": return_lse, "version": version, "layout": layout}
        params = dispatch.select(q, k, v, params, dispatch.problem_of(q, v, params), version, eager=True)
        q, params = dispatch.with_positive_scale(q, params)
    of_parts = params._replace(sinks=None, may_decode=False)  # The merge applies the sinks.
    call = Call(schedule(link.rank, link.size, q.shape[1], params.causal, layout), of_parts, link, agreement.number)
    return RingAttention.apply(q, k, v, params.sinks, call)


def _facts(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> dict[str, object]:
    return {
        **{f"{name}'s shape": tuple(x.shape) for name, x in zip("qkv", (q, k, v), strict=True)},
        "the dtype": q.dtype,
        "the kind of device": q.device.type,
        **{name: getattr(params, name) for name in ("scale", "softcap", "causal")},
        "having sinks": params.sinks is not None,
        "needing gradients": dispatch.needs_gradient(q, k, v, params),
    }


def _check_for_a_ring(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, link: Link, layout: Layout | None
) -> None:
    for name, x in (("q", q), ("k", k), ("v", v), ("sinks", params.sinks)):
        check_ordinary(name, x)
    refuse_tangent("sinks", params.sinks)
    if params.causal and q.shape[1] != k.shape[1]:
        raise ValueError(f"with causal=True, k must have q's length, {q.shape[1]}, got {k.shape[1]}")
    if layout is not None:
        check_layout(layout)
    elif params.causal and link.size > 1:
        raise ValueError(
            "with causal=True over several ranks, layout must say which tokens each rank holds: "
            "layout='zigzag' for the shards of ring_shard, or layout='contiguous' for x.chunk(ranks, 1)[rank]"
        )
    link.wire(q.device)
