"""The forward and the backward round. Queries stay, and keys and values travel from each rank to the next.

Every step posts its transfer, then runs a kernel, and only then waits for the transfer.
"""

import torch
from torch import Tensor

from ..api import dispatch
from ..api.checks import lse_dtype
from ..params import AttentionParams, Result
from .layouts import Part
from .link import Link
from .merge import Merged, RunningMerge


def forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, parts: list[Part], params: AttentionParams, link: Link
) -> tuple[Merged, bool]:
    """The result, still in float32 or wider, and whether the kernel's backward needs more of a row than its LSE."""
    first, *visitors, last = parts
    merge, kv, has_stats = RunningMerge(q, v.shape[3], sinks), [k, v], False
    for step, of_step in enumerate([(first, last), *zip(visitors)]):
        arrival = link.pass_on(kv if step < link.size - 1 else [])
        for part in of_step:
            result = dispatch.forward(*_call(part, q, kv, params))
            merge.add(part.rows, dispatch.unrounded_output(result, params.kernel), result.lse)
            has_stats |= result.stats.numel() > 0
        kv = arrival()
    return merge.finish(), has_stats


def backward(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, merged: Merged, has_stats: bool,
    parts: list[Part], params: AttentionParams, link: Link,
) -> list[Tensor]:  # fmt: skip
    """dQ, dK and dV. The sums of a rank's dK and dV follow its keys one step behind, and so end where they belong."""
    first, *later = parts
    dq = _zero_sum(q)
    if not has_stats:
        # The kernels take O in 16 bits, and subtract dLSE from rowsum(dO * O). So dLSE carries what rounding removes.
        rounded = merged.out.to(q.dtype)
        removed = ((merged.out - rounded) * dout).sum(3).mT
        merged, dlse = merged._replace(out=rounded), -removed if dlse is None else dlse - removed

    def differentiate(part: Part, kv: list[Tensor]) -> list[Tensor]:
        rows, call = part.rows, _call(part, q, kv, params)
        own_dlse = None if dlse is None else dlse[..., rows]
        share, *dkv = _gradients(dout[:, rows], own_dlse, merged.of_rows(rows), has_stats, *call)
        dq[:, rows].add_(share)
        return dkv

    arrival = link.pass_on([k, v])
    own = differentiate(first, [k, v])
    kv = arrival()
    sums: list[Tensor] = []
    for step, part in enumerate(later, 1):
        onward = kv if step < link.size - 1 else []
        arrival = link.pass_on(onward + sums)
        dkv = differentiate(part, kv)
        arrived = arrival()
        kv = arrived[:2] if onward else [k, v]
        sums = arrived[-2:] if sums else [_zero_sum(k), _zero_sum(v)]
        _add(sums, part, dkv)
    _add(sums, first, own)
    return [x.to(q.dtype) for x in (dq, *sums)]


def _call(
    part: Part, q: Tensor, kv: list[Tensor], params: AttentionParams
) -> tuple[Tensor, Tensor, Tensor, AttentionParams]:
    """`portable` computes in float32 anyway, and given that, it does not round a part's results."""
    dtype = q.dtype
    if params.kernel == "portable":
        dtype, params = lse_dtype(q.dtype), params._replace(saves_low_bits=False)
    k, v = (x[:, part.keys].to(dtype) for x in kv)
    return q[:, part.rows].to(dtype), k, v, params._replace(causal=part.causal)


def _gradients(
    dout: Tensor, dlse: Tensor | None, merged: Merged, has_stats: bool, q: Tensor, k: Tensor, v: Tensor,
    params: AttentionParams,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """One part's shares of dQ, dK and dV.

    A kernel that takes its weights from the LSE and delta from dO . O needs only the merged ones. A kernel with stats
    has units of its own, and may sum delta over its keys. It gets the part's own result, computed again, and the
    gradients that the merge sends back to that.
    """
    if has_stats:
        result = dispatch.forward(q, k, v, params)
        weight, dlse = merged.gradients_of_part(
            dout, dlse, dispatch.unrounded_output(result, params.kernel), result.lse
        )
        dout = (dout * weight).to(q.dtype)
    else:
        result = Result(merged.out.contiguous(), merged.lse, merged.lse.new_empty(0))
    return dispatch.backward(dout, dlse, q, k, v, result, False, params)[:3]


def _zero_sum(x: Tensor) -> Tensor:
    return torch.zeros(x.shape, dtype=lse_dtype(x.dtype), device=x.device)


def _add(sums: list[Tensor], part: Part, shares: list[Tensor]) -> None:
    for total, share in zip(sums, shares, strict=True):
        total[:, part.keys].add_(share)
