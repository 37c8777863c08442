"""The tiles of scores that both passes loop over, with every score modification and mask applied.

q and k are (batch, kv_heads, group, seqlen, head_dim).
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..params import AttentionParams, BlockLists
from .dropout import Places, kept
from .mods import Modified, apply_mods

TILE_ELEMENTS = 2**22  # of one tile of scores over all batches and heads
SMALLEST_TILE, LARGEST_TILE = 32, 512


class Tile(NamedTuple):
    queries: tuple[slice, ...]  # an index into q
    keys: tuple[slice, ...]  # an index into k
    scores: Tensor  # as the softmax takes them
    tanh: Tensor | None  # softcap's, from which its derivative follows
    keep: Tensor | None  # the weights that dropout keeps
    unlisted: Tensor | None  # under a block mask, the pairs that it leaves out. It broadcasts to the scores
    block_size: int
    modified: Modified | None  # what score_mod made of the scores
    unseen: Tensor | None  # (..., keys, 1): the keys that mask_mod hides from all of this tile's queries

    def of_keys(self, x: Tensor) -> Tensor:
        """This tile's rows of K, V or a tangent of those. A weight of zero would not keep out NaN in an unseen one."""
        return x[self.keys] if self.unseen is None else x[self.keys].masked_fill(self.unseen, 0)

    def over_keys(self, weights: Tensor, x: Tensor) -> Tensor:
        """weights @ x, for weights in the scores' shape."""
        return weights @ x if self.unlisted is None else _by_blocks(weights, x, self.unlisted, self.block_size)

    def over_queries(self, weights: Tensor, x: Tensor) -> Tensor:
        """weights.mT @ x, summed over the query heads that share a KV head."""
        unlisted = self.unlisted
        product = weights.mT @ x if unlisted is None else _by_blocks(weights.mT, x, unlisted.mT, self.block_size)
        return product.sum(2, keepdim=True)

    def dropped(self, weights: Tensor) -> Tensor:
        """The weights with dropout's zeros."""
        return weights if self.keep is None else weights * self.keep

    def slope(self) -> Tensor | float:
        """The derivative of a score with respect to what score_mod was given, and so to the bias."""
        return 1.0 if self.modified is None else self.modified.slope()

    def curvature(self) -> Tensor | float:
        """The second derivative of a score with respect to what score_mod was given."""
        return 0.0 if self.modified is None else self.modified.curvature()

    def derivative(self) -> Tensor | float:
        """The derivative of what score_mod was given, with respect to the scaled product q . k that it comes from."""
        return 1.0 if self.tanh is None else 1 - self.tanh.square()

    def second_derivative(self, params: AttentionParams) -> Tensor | float:
        """The second derivative of the same."""
        if self.tanh is None or params.softcap is None:
            return 0.0
        return self.tanh * self.derivative() * (-2 / params.softcap)

    def only_listed(self, x: Tensor) -> Tensor:
        """Zeroes, in place, what the block mask leaves out."""
        return x if self.unlisted is None else x.masked_fill_(self.unlisted, 0)


def _by_blocks(weights: Tensor, x: Tensor, unlisted: Tensor, size: int) -> Tensor:
    """weights @ x, without the unlisted blocks.

    A weight of zero would not keep out a NaN in `x`, so each block has a matmul of its own, which can be dropped.
    """
    starts = range(0, x.shape[-2], size)
    products = (weights[..., at : at + size] @ x[..., at : at + size, :] for at in starts)
    kept = (product.masked_fill_(unlisted[..., at, None], 0) for at, product in zip(starts, products, strict=True))
    return functools.reduce(Tensor.add_, kept)


def tile_size(matrices: int) -> int:
    """The side of a tile, for that many sequences times heads."""
    side = int((TILE_ELEMENTS / matrices) ** 0.5) // SMALLEST_TILE * SMALLEST_TILE
    return min(max(side, SMALLEST_TILE), LARGEST_TILE)


def tile_of(x: Tensor, rows: slice, cols: slice) -> Tensor:
    """One tile of a mask or bias. An axis that broadcasts stays as it is."""
    return x[:, :, rows if x.shape[2] > 1 else slice(1), cols if x.shape[3] > 1 else slice(1)]


def score_tiles(q: Tensor, k: Tensor, params: AttentionParams, places: Places | None) -> Iterator[Tile]:
    """Yields the tiles that may have a visible key."""
    batch, kv_heads, group, seqlen_q, _ = q.shape
    heads = kv_heads * group
    seqlen_k = k.shape[3]
    size = tile_size(batch * heads)
    offset = seqlen_k - seqlen_q
    left, right = params.window or (None, 0 if params.causal else None)
    if blocks := params.block_mask:
        size = min(1 << size.bit_length() - 1, max(blocks.size, 128))  # whole blocks, so that tiles can be skipped

    for row in range(0, seqlen_q, size):
        rows = range(row, min(row + size, seqlen_q))
        first = 0 if left is None else max(row + offset - left, 0) // size * size
        for col in range(first, seqlen_k if right is None else min(rows.stop + offset + right, seqlen_k), size):
            cols = range(col, min(col + size, seqlen_k))
            listed = _listed(blocks, rows, cols) if blocks else None
            if listed is not None and q.is_cpu and not listed.any():  # Any other device would make the host wait.
                continue
            i, j = ((slice(None),) * 3 + (slice(span.start, span.stop),) for span in (rows, cols))
            # Each score is rounded as in standard attention: q is scaled first, and K is repeated for GQA before it is
            # transposed. matmul would repeat it afterwards, and the BLAS would then sum less accurately.
            keys = k[j] if group == 1 else k[j].repeat(1, 1, group, 1, 1)
            scores, tanh = capped((q[i] * params.scale) @ keys.mT, params)
            s = scores.view(batch, heads, len(rows), len(cols))
            diagonal = row + offset - col
            if params.alibi_slopes is not None:
                s.sub_(params.alibi_slopes[..., None, None] * _ahead(s, diagonal).abs_())
            if params.bias is not None:
                bias = tile_of(params.bias, i[-1], j[-1])
                s.add_(bias).masked_fill_(bias == -torch.inf, -torch.inf)  # -inf hides even a score that overflowed.
            modified = unseen = None
            if params.score_mod is not None or params.mask_mod is not None:
                modified = apply_mods(scores, params, rows, cols, places)
            if right is not None and len(cols) - 1 - diagonal > right:
                s.masked_fill_(_ahead(s, diagonal) > right, -torch.inf)
            if left is not None and len(rows) - 1 + diagonal > left:
                s.masked_fill_(_ahead(s, diagonal) < -left, -torch.inf)
            if params.mask is not None:
                s.masked_fill_(~tile_of(params.mask, i[-1], j[-1]), -torch.inf)
            unlisted = None
            if blocks and listed is not None:
                for axis, span in ((2, rows), (3, cols)):
                    listed = listed.repeat_interleave(min(blocks.size, len(span)), axis).narrow(axis, 0, len(span))
                unlisted = ~listed.unflatten(1, (kv_heads, group) if listed.shape[1] > 1 else (1, 1))
                scores.masked_fill_(unlisted, -torch.inf)
            keep = None if params.seed is None else kept(params, batch, heads, rows, cols, places)
            keep = None if keep is None else keep.reshape(scores.shape)
            if modified is not None:
                modified.hidden = scores == -torch.inf
            if params.mask_mod is not None:
                unseen = (scores == -torch.inf).all(3)[..., None]
                tanh = None if tanh is None else tanh.masked_fill_(unseen.mT, 0)
            yield Tile(i, j, scores, tanh, keep, unlisted, blocks.size if blocks else size, modified, unseen)


def capped(scores: Tensor, params: AttentionParams) -> tuple[Tensor, Tensor | None]:
    if params.softcap is None:
        return scores, None
    tanh = scores.div_(params.softcap).tanh_()
    return tanh * params.softcap, tanh


def _ahead(s: Tensor, diagonal: int) -> Tensor:
    """How far each key of a tile lies past each query's position. The first query stands at column `diagonal`."""
    rows, cols = (torch.arange(size, dtype=torch.int32, device=s.device) for size in s.shape[2:])
    return cols - (rows[:, None] + diagonal)


def _listed(blocks: BlockLists, rows: range, cols: range) -> Tensor:
    """Boolean (batch or 1, heads or 1, query blocks, key blocks), for the blocks that a tile touches."""
    lines = slice(rows.start // blocks.size, rows[-1] // blocks.size + 1)
    return blocks.keys[:, :, lines, 0, cols.start // blocks.size : cols[-1] // blocks.size + 2].diff() > 0
