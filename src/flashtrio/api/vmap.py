"""The rule for torch.func.vmap, which would otherwise call an op once for each entry."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._torch import argument_names
from . import derivative_ops, fp8_ops  # noqa: F401  # They register the ops, and so does their import of ops.py.

Tensors = tuple[Tensor, ...]
BY_BATCH = ("mask", "alibi_slopes", "block_mask_keys", "block_mask_queries")  # Their first axis may broadcast.


def _vmapped(op: Any, info: Any, axes: Sequence[int | None], *inputs: Any) -> tuple[Tensors, tuple[int, ...]]:
    """Entries join the batch, for one launch, unless something depends on its place in it or is summed over it."""
    count, named = info.batch_size, dict(zip(argument_names(op), inputs, strict=False))
    stacked = {
        name: x.expand(count, *x.shape) if axis is None else x.movedim(axis, 0)
        for (name, x), axis in zip(named.items(), axes, strict=False)
        if isinstance(x, Tensor)
    }
    if stacked.keys() & {"seed", "bias", "sinks", "varlen_cu_seqlens_q"} or named["score_mod"] or named["mask_mod"]:
        stacked = {name: x if count else x.new_zeros(1, *x.shape[1:]) for name, x in stacked.items()}  # for the shapes
        entries = [op(*(named | {name: x[i] for name, x in stacked.items()}).values()) for i in range(max(count, 1))]
        results = [torch.stack(parts)[:count] for parts in zip(*entries, strict=True)]
    else:
        batch = stacked["q"].shape[1]
        joined = op(*(named | {name: _joined(name, x, batch) for name, x in stacked.items()}).values())
        results = [x.unflatten(0, (count, batch if x.ndim > 1 else 0)) for x in joined]
    return tuple(results), (0,) * len(results)


def _joined(name: str, x: Tensor, batch: int) -> Tensor:
    if x.ndim == 2:  # no stats, or no low bits
        return x.flatten()
    if name in BY_BATCH and x.shape[1] == 1 and len(x) and x.stride(0) == 0:
        return x[0]  # all share it, so it still broadcasts
    return x.expand(-1, batch, *x.shape[2:]).flatten(0, 1)


for _name in ("forward", "backward", "tangent", "second_tangent", "hessian_product", "forward_8bit", "backward_8bit"):
    _op = getattr(torch.ops.flashtrio, _name).default
    torch.library.register_vmap(_op, partial(_vmapped, _op))
