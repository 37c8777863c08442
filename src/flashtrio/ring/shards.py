"""From a whole sequence to this rank's shard of it, and back."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from ..api.checks import check_tensor, refuse_tangent
from .agreement import agreed, check_ordinary
from .layouts import Layout, check_layout, halves, pieces
from .link import Link


def ring_shard(x: Tensor, *, dim: int = 1, group: dist.ProcessGroup | None = None, layout: Layout = "zigzag") -> Tensor:
    """A copy of this rank's tokens of `x`, in one of the layouts that `ring_attention` takes. It sends nothing.

    `x` may be token ids, labels, positions or activations, and the result is differentiable. The group's size must
    divide its length along `dim`.
    """
    link, dim = Link(group), _checked_dim(x, dim)
    check_layout(layout)
    tokens, rest = divmod(x.shape[dim], link.size)
    if rest:
        raise ValueError(f"x's length along dim {dim} must be a multiple of the {link.size} ranks, got {x.shape[dim]}")
    return torch.cat([_cut(x, dim, piece) for piece in pieces(link.rank, link.size, tokens, layout)], dim)


def ring_unshard(
    x: Tensor, *, dim: int = 1, group: dist.ProcessGroup | None = None, layout: Layout = "zigzag"
) -> Tensor:
    """The whole sequence in its own order, from each rank's shard `x`. Every rank must call it. It has no gradient."""
    return (torch.compiler.disable(_unshard) if torch.compiler.is_compiling() else _unshard)(x, dim, group, layout)


def _unshard(x: Tensor, dim: int, group: dist.ProcessGroup | None, layout: Layout) -> Tensor:
    link = Link(group)
    with agreed(link, "ring_unshard", x) as agreement:
        dim = _checked_dim(x, dim)
        check_layout(layout)
        check_ordinary("x", x)
        refuse_tangent("x", x)
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError("x requires a gradient, and gets none. Detach it, or compute the loss on the shards")
        wire = link.wire(x.device)
        agreement.facts = {"x's shape": tuple(x.shape), "the dtype": x.dtype, "dim": dim, "layout": layout}
        agreement.facts["the kind of device"] = x.device.type
    with link.in_step():
        shards = link.gather(x.to(wire))
    if layout == "contiguous":
        return torch.cat(shards, dim).to(x.device)
    front, back = halves(x.shape[dim])
    ordered = [_cut(shard, dim, front) for shard in shards] + [_cut(shard, dim, back) for shard in reversed(shards)]
    return torch.cat(ordered, dim).to(x.device)


def _checked_dim(x: Tensor, dim: int) -> int:
    check_tensor("x", x)
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise TypeError(f"dim must be a Python int, got {type(dim).__name__}")
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim must be an axis of x, which has shape {tuple(x.shape)}, got {dim}")
    return dim % x.ndim


def _cut(x: Tensor, dim: int, piece: slice) -> Tensor:
    return x.narrow(dim, piece.start, piece.stop - piece.start)
