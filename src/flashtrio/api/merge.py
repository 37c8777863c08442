"""Attention over all keys, from attention over parts of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .checks import DTYPES, check_dtype, check_tensor, lse_dtype


def merge_attention(outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """Combine the results of `attention(..., return_lse=True)` for the same queries and disjoint keys. Differentiable.

    Args:
        outs: each part's output, (batch, seqlen_q, heads, head_dim). A list, a tuple or one stacked tensor.
        lses: each part's log-sum-exp, (batch, heads, seqlen_q). Where it is infinite, the part saw no key and its
            output is ignored. flashtrio marks such a row with -inf, and flash-attn 2 with +inf.

    Returns:
        The output, summed in float32 or wider and rounded once to the parts' dtype, and the log-sum-exp. A row that no
        part saw is 0, and its log-sum-exp -inf.

    Raises:
        TypeError, ValueError: for parts that do not match.
    """
    outs, lses = _parts("outs", outs, 4), _parts("lses", lses, 3)
    _check_parts(outs, lses)
    stacked = torch.stack(lses)
    empty = stacked.isinf()
    stacked, blind = stacked.masked_fill(empty, -torch.inf), empty.all(0)
    stacked = stacked.masked_fill(blind, 0)  # or these rows' gradients would be NaN
    # The softmax subtracts the largest. Subtracting the merged LSE would leave its rounding in every weight.
    weights, total = stacked.softmax(0), lses[0].new_zeros(())
    for out, ignored, weight in zip(outs, empty, weights, strict=True):
        total = total + out.masked_fill(ignored.mT[..., None], 0) * weight.mT[..., None]
    return total.to(outs[0].dtype).contiguous(), stacked.logsumexp(0).masked_fill(blind, -torch.inf)


def _parts(name: str, parts: Sequence[Tensor] | Tensor, axes: int) -> list[Tensor]:
    if isinstance(parts, Tensor):
        check_tensor(name, parts)
        if parts.ndim != axes + 1:
            raise ValueError(f"{name} as one tensor must stack parts of {axes} axes, got shape {tuple(parts.shape)}")
        return list(parts.unbind())
    if not isinstance(parts, (list, tuple)):
        raise TypeError(f"{name} must be a list or tuple of tensors, or one stacked tensor, got {type(parts).__name__}")
    for index, part in enumerate(parts):
        check_tensor(f"{name}[{index}]", part)
    return list(parts)


def _check_parts(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    if not outs or len(outs) != len(lses):
        raise ValueError(f"outs and lses must hold equally many parts, at least one, got {len(outs)} and {len(lses)}")
    first = outs[0]
    if first.ndim != 4:
        raise ValueError(f"outs[0] must have shape (batch, seqlen_q, heads, head_dim), got {tuple(first.shape)}")
    check_dtype("outs[0]", first.dtype, DTYPES)
    batch, seqlen_q, heads, _ = first.shape
    kinds = (
        ("outs", outs, "outs[0]'s shape", tuple(first.shape), first.dtype),
        ("lses", lses, "shape (batch, heads, seqlen_q)", (batch, heads, seqlen_q), lse_dtype(first.dtype)),
    )
    for name, parts, meaning, shape, dtype in kinds:
        for index, part in enumerate(parts):
            check_dtype(f"{name}[{index}]", part.dtype, (dtype,))
            if tuple(part.shape) != shape:
                raise ValueError(f"{name}[{index}] must have {meaning}, {shape}, got {tuple(part.shape)}")
            if part.device != first.device:
                raise ValueError(f"{name}[{index}] must be on outs[0]'s device, {first.device}, got {part.device}")
