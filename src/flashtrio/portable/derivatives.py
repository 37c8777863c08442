"""Forward mode and second derivatives, a tile at a time. The layout is that of batched.py.

A `t` before a name means its tangent: how fast it changes as the inputs move along a direction. U is the scaled product
of Q and K, X what a score_mod is given, S the scores after every modification, and P their softmax.
 The row sum of P * tS is the LSE's tangent, so

    tP = P * (tS - tLSE)        tO = tP V + P tV
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..params import AttentionParams, Direction
from . import batched
from .batched import by_group, by_head
from .dropout import Places
from .scores import Tile, score_tiles, tile_of


class TangentTile(NamedTuple):
    """One tile with its P, and the tangents of its U, X and S."""

    tile: Tile
    p: Tensor
    tu: Tensor
    tx: Tensor
    ts: Tensor


class FirstOrder:
    """Attention and its tangents along one direction. One pass finds O and the row statistics, and a second tO."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, direction: Direction, params: AttentionParams, places: Places | None
    ) -> None:
        self.params = params
        self.places = places
        self.tbias = direction.bias
        kv_heads = k.shape[2]
        result = batched.forward(q, k, v, params, places)
        self.q, self.k, self.v, self.o = (by_group(x, kv_heads) for x in (q, k, v, result.out))
        self.tq, self.tk, self.tv = (by_group(x, kv_heads) for x in direction[:3])
        self.sees_nothing = result.lse == -torch.inf
        self.m, self.l = result.stats.unflatten(1, (kv_heads, -1)).mT.split(1, dim=-1)

        # A sink is one more key, whose value is zero. Without sinks, that key has no weight.
        self.p_sink = torch.zeros_like(self.m)
        if params.sinks is not None:
            self.p_sink = (params.sinks.view(kv_heads, -1, 1, 1) - self.m).exp_().div_(self.l)
        self.tsink = 0.0 if direction.sinks is None else direction.sinks.reshape(kv_heads, -1, 1, 1)

        self.tlse = self.p_sink * self.tsink
        self.to = torch.zeros_like(self.o)
        for tile, p, _, _, ts in self.tiles():
            i, v, tv = tile.queries, tile.of_keys(self.v), tile.of_keys(self.tv)
            h = p * ts
            self.tlse[i].add_(h.sum(-1, keepdim=True))
            self.to[i].add_(tile.over_keys(tile.dropped(h), v) + tile.over_keys(tile.dropped(p), tv))
        self.to.sub_(self.tlse * self.o)

    def tiles(self) -> Iterator[TangentTile]:
        for tile in score_tiles(self.q, self.k, self.params, self.places):
            i, s, k, tk = tile.queries, tile.scores, tile.of_keys(self.k), tile.of_keys(self.tk)
            tu = (self.tq[i] @ k.mT).add_(self.q[i] @ tk.mT).mul_(self.params.scale)
            tx = tu * tile.derivative()
            if self.tbias is not None:
                tx.flatten(1, 2).add_(tile_of(self.tbias, i[-1], tile.keys[-1]))
            ts = tx.masked_fill_(s == -torch.inf, 0) * tile.slope()
            yield TangentTile(tile, s.sub_(self.m[i]).exp_().div_(self.l[i]), tu, tx, ts)


def tangent(
    q: Tensor, k: Tensor, v: Tensor, direction: Direction, params: AttentionParams, places: Places | None = None
) -> tuple[Tensor, Tensor]:
    """The tangents of O and of the LSE, which is the Jacobian-vector product."""
    first = FirstOrder(q, k, v, direction, params, places)
    return by_head(first.to, q.dtype), first.tlse.flatten(1, 2).squeeze(-1)


def second_tangent(
    q: Tensor, k: Tensor, v: Tensor, one: Direction, other: Direction, params: AttentionParams,
    places: Places | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """How the tangents along one direction change along the other. A `tt` before a name means that."""
    a, b = (FirstOrder(q, k, v, direction, params, places) for direction in (one, other))
    ttlse = a.p_sink * (a.tsink - a.tlse) * (b.tsink - b.tlse)
    tto = torch.zeros_like(a.o)
    for (tile, p, tu_a, tx_a, ts_a), (_, _, tu_b, tx_b, ts_b) in zip(a.tiles(), b.tiles(), strict=True):
        i, j = tile.queries, tile.keys
        ttu = (a.tq[i] @ b.tk[j].mT + b.tq[i] @ a.tk[j].mT) * params.scale
        ttx = ttu * tile.derivative() + tu_a * tu_b * tile.second_derivative(params)
        tts = (ttx * tile.slope() + tx_a * tx_b * tile.curvature()).masked_fill_(p == 0, 0)
        ts_a.sub_(a.tlse[i])
        ts_b.sub_(b.tlse[i])
        h = p * (ts_a * ts_b + tts)
        ttlse[i].add_(h.sum(-1, keepdim=True))
        for weights, values in ((h, a.v), (p * ts_a, b.tv), (p * ts_b, a.tv)):
            tto[i].add_(tile.over_keys(tile.dropped(weights), tile.of_keys(values)))
    return by_head(tto.sub_(ttlse * a.o), q.dtype), ttlse.flatten(1, 2).squeeze(-1)


def hessian_product(
    dout: Tensor, dlse: Tensor, q: Tensor, k: Tensor, v: Tensor, direction: Direction, params: AttentionParams,
    places: Places | None = None,
) -> Direction:  # fmt: skip
    """The tangents of the gradients at a fixed dO and dLSE. Each step is the product rule on one of the backward's."""
    x = FirstOrder(q, k, v, direction, params, places)
    do = by_group(dout, k.shape[2])
    delta = (do * x.o).sum(-1, keepdim=True) - dlse.masked_fill(x.sees_nothing, 0).reshape(x.m.shape)
    tdelta = (do * x.to).sum(-1, keepdim=True)
    tdq, tdk, tdv = (torch.zeros_like(each) for each in (x.q, x.k, x.v))
    bias = params.bias if params.bias_gradient else None
    tdbias = None if bias is None else do.new_zeros(bias.shape)

    for tile, p, tu, tx, ts in x.tiles():
        i, j = tile.queries, tile.keys
        tp = p * ts.sub_(x.tlse[i])
        tdv[j].add_(tile.over_queries(tile.dropped(tp), do[i]))
        dp = tile.dropped(do[i] @ tile.of_keys(x.v).mT).sub_(delta[i])
        tdp = tile.dropped(do[i] @ tile.of_keys(x.tv).mT).sub_(tdelta[i])
        ds = p * dp
        tds = tp * dp + p * tdp
        dx = ds * tile.slope()
        tdx = tds * tile.slope() + ds * tx * tile.curvature()
        if tdbias is not None:
            bias_tile = tile_of(tdbias, i[-1], j[-1])
            bias_tile.add_(tile.only_listed(tdx).flatten(1, 2).sum_to_size(bias_tile.shape))
        du = dx * tile.derivative()
        tdu = tdx * tile.derivative() + dx * tu * tile.second_derivative(params)
        tdq[i].add_(tile.over_keys(tdu, tile.of_keys(x.k)) + tile.over_keys(du, tile.of_keys(x.tk)))
        tdk[j].add_(tile.over_queries(tdu, x.q[i]) + tile.over_queries(du, x.tq[i]))

    tdsinks = -(x.p_sink * ((x.tsink - x.tlse) * delta + tdelta)).sum((0, 3, 4)).flatten()
    tdq, tdk, tdv = (by_head(each, q.dtype) for each in (tdq.mul_(params.scale), tdk.mul_(params.scale), tdv))
    tdbias = None if bias is None or tdbias is None else tdbias.to(bias.dtype)
    return Direction(tdq, tdk, tdv, tdbias, None if params.sinks is None else tdsinks)
