"""The forward and backward passes over a batch. Inside, tensors are (batch, kv_heads, group, seqlen, head_dim)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..params import AttentionParams, Gradients, Result
from .dropout import Places
from .scores import Tile, score_tiles, tile_of, tile_size


def forward(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, places: Places | None = None) -> Result:
    """Online softmax over the tiles of scores. The output is not yet rounded to 16 bits."""
    kv_heads = k.shape[2]
    q, k, v = (by_group(x, kv_heads) for x in (q, k, v))
    o = q.new_zeros(*q.shape[:-1], v.shape[-1])
    m = q.new_full((*q.shape[:-1], 1), -torch.inf)
    if params.sinks is not None:  # A sink is a first key, whose value is zero.
        m.copy_(params.sinks.view(kv_heads, -1, 1, 1))
    l = torch.ones_like(m)

    for tile in score_tiles(q, k, params, places):
        i, s, keep = tile.queries, tile.scores, tile.keep
        m_new = torch.maximum(m[i], s.amax(-1, keepdim=True))
        shift = _finite(m_new)
        p = s.sub_(shift).exp_()
        rescale = (m[i] - shift).exp_()
        m[i] = m_new
        l[i].mul_(rescale).add_(p.sum(-1, keepdim=True))
        o[i].mul_(rescale).add_(tile.over_keys(p if keep is None else p.mul_(keep), tile.of_keys(v)))

    out = by_head(o.div_(l.masked_fill_(l == 0, 1)), o.dtype)
    m, l = (x.flatten(1, 2).squeeze(-1) for x in (m, l))
    return Result(out, m + l.log(), torch.stack([_finite(m), l], 2))


def backward(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, out: Tensor, stats: Tensor,
    params: AttentionParams,
    places: Places | None = None,
) -> Gradients:  # fmt: skip
    dtype = q.dtype
    kv_heads = k.shape[2]
    size = tile_size(q.shape[0] * q.shape[2])
    do, o, q, k, v = (by_group(x, kv_heads) for x in (dout, out, q, k, v))
    m, l = stats.unflatten(1, (kv_heads, -1)).mT.split(1, dim=-1)
    # On a GPU the order of a sum depends on the number of rows, so delta is summed a tile at a time.
    delta = torch.cat([(a * b).sum(-1, True) for a, b in zip(do.split(size, 3), o.split(size, 3), strict=True)], 3)
    if dlse is not None:
        delta -= dlse.reshape(delta.shape)
    dq, dk, dv = (torch.zeros_like(x) for x in (q, k, v))
    bias = params.bias if params.bias_gradient else None
    dbias = None if bias is None else q.new_zeros(bias.shape)
    dtrained = None if params.trained is None else torch.zeros_like(params.trained)

    def recomputed() -> Iterator[tuple[Tile, Tensor, Tensor]]:
        """Yields each tile with its P and its dP - delta."""
        for tile in score_tiles(q, k, params, places):
            i, s, keep = tile.queries, tile.scores, tile.keep
            p = s.sub_(m[i]).exp_().div_(l[i])
            dp = do[i] @ tile.of_keys(v).mT
            yield tile, p, (dp if keep is None else dp.mul_(keep)).sub_(delta[i])

    # A row of dS should sum to dLSE, but delta was rounded differently from dP. In float32 the error would show, so a
    # first pass measures it. v2/delta_correction.py does the same.
    correction = None
    if dtype == torch.float32:
        correction = torch.zeros_like(delta) if dlse is None else -dlse.reshape(delta.shape)
        for tile, p, dp in recomputed():
            correction[tile.queries].add_(tile.only_listed(dp.mul_(p)).sum(-1, keepdim=True))
        if params.sinks is not None:  # A sink is one more key, whose dP is zero.
            correction -= (params.sinks.view(kv_heads, -1, 1, 1) - m).exp_().div_(l).mul_(delta)

    for tile, p, dp in recomputed():
        i, j = tile.queries, tile.keys
        dv[j].add_(tile.over_queries(tile.dropped(p), do[i]))
        ds = (dp if correction is None else dp.sub_(correction[i])).mul_(p)
        if tile.modified is not None:
            if dtrained is not None:
                tile.modified.add_gradients(tile.only_listed(ds), dtrained)
            ds.mul_(tile.slope())
        if dbias is not None:
            dbias_tile = tile_of(dbias, i[-1], j[-1])
            dbias_tile.add_(tile.only_listed(ds).flatten(1, 2).sum_to_size(dbias_tile.shape))
        if isinstance(derivative := tile.derivative(), Tensor):
            ds.mul_(derivative)
        dq[i].add_(tile.over_keys(ds, tile.of_keys(k)))
        dk[j].add_(tile.over_queries(ds, q[i]))

    dq, dk, dv = (by_head(x, dtype) for x in (dq.mul_(params.scale), dk.mul_(params.scale), dv))
    dbias = None if bias is None or dbias is None else dbias.to(bias.dtype)
    delta = delta if correction is None else delta + correction
    return Gradients(dq, dk, dv, dbias, delta.flatten(1, 2).squeeze(-1), dtrained)


def _finite(m: Tensor) -> Tensor:
    """The row maximum, or 0 for a row that has seen no key, where subtracting -inf would give NaN."""
    return m.masked_fill(m == -torch.inf, 0)


def by_group(x: Tensor, kv_heads: int) -> Tensor:
    """From (batch, seqlen, heads, head_dim) to this file's layout, in at least float32."""
    wide = torch.promote_types(x.dtype, torch.float32)
    return x.transpose(1, 2).to(wide).contiguous().unflatten(1, (kv_heads, -1))


def by_head(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `by_group`. It always copies, because autograd forbids changing a returned view in place."""
    return x.flatten(1, 2).transpose(1, 2).to(dtype, memory_format=torch.contiguous_format, copy=True)
