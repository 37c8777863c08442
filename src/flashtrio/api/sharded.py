"""Attention on DTensors. Sequences and heads are independent, so each rank runs the ordinary call on its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..params import AttentionParams, BlockLists

BATCH, HEADS = 0, 2  # These are the axes of q that can stay sharded.
Split = list[int | None]  # For each dimension of the mesh: BATCH, HEADS, or None if its ranks all do the same work.


def attend(
    local: Callable[..., tuple[Tensor, Tensor, Tensor]], q: Tensor, k: Tensor, v: Tensor, params: AttentionParams
) -> tuple[Tensor, Tensor, Tensor]:
    """The results are sharded as q is by batch and heads. Whatever is sharded otherwise is first redistributed."""
    if not (isinstance(q, DTensor) and isinstance(k, DTensor) and isinstance(v, DTensor)):
        raise TypeError("q, k and v must all be DTensors, if they or any option is one")
    if params.score_mod is not None or params.mask_mod is not None:
        raise ValueError("score_mod and mask_mod take no DTensors, whose ranks would each count b and h from zero")
    mesh, split = q.device_mesh, _split_of(q, k.shape[2], params)

    def part(x: Any, batch: int | None = None, heads: int | None = None) -> Any:
        """This rank's part of a tensor that has these axes. An ordinary tensor counts as the same on every rank."""
        if x is None:
            return None
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)
        elif x.device_mesh != mesh:
            raise ValueError(f"every DTensor must be on q's mesh, {mesh}, got {x.device_mesh}")
        batch = None if batch is None or x.shape[batch] != q.shape[BATCH] else batch
        heads = None if heads is None or x.shape[heads] == 1 else heads
        placements = _placements(split, batch, heads)
        # Ranks that do different work with one tensor each find only their share of its gradient.
        pairs = zip(split, placements, strict=True)
        shares = [Partial() if axis is not None and each.is_replicate() else each for axis, each in pairs]
        return x.redistribute(mesh, placements).to_local(grad_placements=shares)

    blocks, varlen = params.block_mask, params.varlen
    if blocks is not None:
        blocks = BlockLists(part(blocks.keys, 0, 1), part(blocks.queries, 0, 1), blocks.size)
    if varlen is not None:
        varlen = varlen._replace(cu_seqlens_q=part(varlen.cu_seqlens_q), cu_seqlens_k=part(varlen.cu_seqlens_k))
    params = params._replace(
        bias=part(params.bias, 0, 1), mask=part(params.mask, 0, 1), alibi_slopes=part(params.alibi_slopes, 0, 1),
        sinks=part(params.sinks, None, 0), block_mask=blocks, varlen=varlen, seed=_own_seed(params.seed, q, split),
    )  # fmt: skip
    out, lse, stats = local(part(q, BATCH, HEADS), part(k, BATCH, HEADS), part(v, BATCH, HEADS), params)
    batch, seqlen, heads, _ = q.shape
    return (
        _whole(out, q, _placements(split, BATCH, HEADS), (batch, seqlen, heads, v.shape[3])),
        _whole(lse, q, _placements(split, 0, 1), (batch, heads, seqlen)),
        _whole(stats, q, _placements(split, 0, 1), (batch, heads, 2, seqlen)) if params.return_max else stats,
    )


def _split_of(q: DTensor, kv_heads: int, params: AttentionParams) -> Split:
    """Heads stay sharded only if every rank gets whole groups of them, or all share the one KV head."""
    split: Split = []
    ranks = 1
    for dim, placement in enumerate(q.placements):
        axis = placement.dim if type(placement) is Shard else None
        more = ranks * q.device_mesh.size(dim)
        if axis == HEADS and q.shape[HEADS] % more == 0 and (kv_heads == 1 or kv_heads % more == 0):
            ranks = more
            split.append(HEADS)
        else:
            split.append(BATCH if axis == BATCH and params.varlen is None else None)
    return split


def _placements(split: Split, batch: int | None, heads: int | None) -> list[Placement]:
    axes = [batch if axis == BATCH else heads if axis == HEADS else None for axis in split]
    return [Replicate() if axis is None else Shard(axis) for axis in axes]


def _own_seed(seed: Tensor | None, q: DTensor, split: Split) -> Tensor | None:
    """Ranks that do the same work must drop the same weights, and the others must not, however torch was seeded."""
    if seed is None:
        return None
    mesh = q.device_mesh
    agreed = DTensor.from_local(seed, mesh, [Partial("max") if axis is None else Replicate() for axis in split])
    shard = 0
    for dim, axis in enumerate(split):
        if axis is not None:
            shard = shard * mesh.size(dim) + mesh.get_local_rank(dim)
    return agreed.full_tensor() ^ shard


def _whole(x: Tensor, q: DTensor, placements: list[Placement], shape: Sequence[int]) -> DTensor:
    strides = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(x, q.device_mesh, placements, run_check=False, shape=torch.Size(shape), stride=strides)
