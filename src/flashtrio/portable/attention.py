"""The forward and backward passes. Inside, tensors are (batch, kv_heads, group, seqlen, head_dim)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..scoring import BlockLists, Gradients, Result, Scoring
from .dropout import kept

TILE_ELEMENTS = 2**22  # of one tile of scores over all batches and heads


def forward(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Result:
    dtype, kv_heads = q.dtype, k.shape[2]
    q, k, v = (_by_group(x, kv_heads) for x in (q, k, v))
    o = q.new_zeros(*q.shape[:-1], v.shape[-1])
    m = q.new_full((*q.shape[:-1], 1), -torch.inf)
    l = torch.zeros_like(m)

    for i, j, s, keep in _score_tiles(q, k, scoring):
        m_new = torch.maximum(m[i], s.amax(-1, keepdim=True))
        shift = _finite(m_new)
        p, shrink = s.sub_(shift).exp_(), (m[i] - shift).exp_()
        m[i] = m_new
        l[i].mul_(shrink).add_(p.sum(-1, keepdim=True))
        o[i].mul_(shrink).add_((p if keep is None else p.mul_(keep)) @ v[j])

    lse = (m + l.log()).flatten(1, 2).squeeze(-1)
    l.masked_fill_(l == 0, 1)
    stats = torch.cat([_finite(m), l.log()], dim=-1).flatten(1, 2).mT.contiguous()
    return Result(_by_head(o.div_(l), dtype), lse, stats)


def backward(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result, scoring: Scoring
) -> Gradients:
    dtype, kv_heads = q.dtype, k.shape[2]
    do, o, q, k, v = (_by_group(x, kv_heads) for x in (dout, result.out, q, k, v))
    m, log_l = result.stats.unflatten(1, (kv_heads, -1)).mT.split(1, dim=-1)
    delta = (do * o).sum(-1, keepdim=True)
    if dlse is not None:
        delta -= dlse.reshape(delta.shape)
    dq, dk, dv = (torch.zeros_like(x) for x in (q, k, v))

    for i, j, s, keep in _score_tiles(q, k, scoring):
        p = s.sub_(m[i]).sub_(log_l[i]).exp_()
        dv[j].add_(((p if keep is None else p * keep).mT @ do[i]).sum(2, keepdim=True))
        dp = do[i] @ v[j].mT
        ds = (dp if keep is None else dp.mul_(keep)).sub_(delta[i]).mul_(p)
        dq[i].add_(ds @ k[j])
        dk[j].add_((ds.mT @ q[i]).sum(2, keepdim=True))

    return Gradients(*(_by_head(x, dtype) for x in (dq.mul_(scoring.scale), dk.mul_(scoring.scale), dv)))


Index = tuple[slice, ...]


def _score_tiles(q: Tensor, k: Tensor, scoring: Scoring) -> Iterator[tuple[Index, Index, Tensor, Tensor | None]]:
    """For each tile with a visible key: its queries, its keys, its masked scores and what dropout keeps."""
    batch, kv_heads, group, seqlen_q, _ = q.shape
    heads, seqlen_k = kv_heads * group, k.shape[3]
    block = min(max(int((TILE_ELEMENTS / (batch * heads)) ** 0.5) // 32 * 32, 32), 512)
    offset = seqlen_k - seqlen_q
    mask = scoring.mask
    if mask is not None:
        mask = mask.expand(batch, heads, seqlen_q, seqlen_k).unflatten(1, (kv_heads, group))
    if blocks := scoring.blocks:
        block = min(1 << block.bit_length() - 1, max(blocks.size, 128))  # whole blocks, so that tiles can be skipped

    for row in range(0, seqlen_q, block):
        rows = range(row, min(row + block, seqlen_q))
        for col in range(0, rows.stop + offset if scoring.causal else seqlen_k, block):
            cols = range(col, min(col + block, seqlen_k))
            listed = _listed(blocks, rows, cols) if blocks else None
            if listed is not None and q.is_cpu and not listed.any():  # any other device would make the host wait
                continue
            i, j = ((slice(None),) * 3 + (slice(span.start, span.stop),) for span in (rows, cols))
            s = (q[i] @ k[j].mT).mul_(scoring.scale)
            if scoring.causal and cols.stop - 1 > row + offset:
                future = torch.ones(s.shape[-2:], dtype=torch.bool, device=s.device).triu_(row + offset - col + 1)
                s.masked_fill_(future, -torch.inf)
            if mask is not None:
                s.masked_fill_(~mask[(*i, j[-1])], -torch.inf)
            if blocks and listed is not None:
                for axis, span in ((2, rows), (3, cols)):
                    listed = listed.repeat_interleave(min(blocks.size, len(span)), axis).narrow(axis, 0, len(span))
                s.view(batch, heads, len(rows), len(cols)).masked_fill_(~listed, -torch.inf)
            keep = None if scoring.seed is None else kept(scoring, batch, heads, rows, cols).reshape(s.shape)
            yield i, j, s, keep


def _listed(blocks: BlockLists, rows: range, cols: range) -> Tensor:
    """Boolean (batch or 1, heads or 1, query blocks, key blocks), for the blocks that a tile touches."""
    lines = slice(rows.start // blocks.size, rows[-1] // blocks.size + 1)
    return blocks.keys[:, :, lines, 0, cols.start // blocks.size : cols[-1] // blocks.size + 2].diff() > 0


def _finite(m: Tensor) -> Tensor:
    """The row maximum, or 0 for a row that has seen no key, where subtracting -inf would give NaN."""
    return m.masked_fill(m == -torch.inf, 0)


def _by_group(x: Tensor, kv_heads: int) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return x.transpose(1, 2).to(wide).contiguous().unflatten(1, (kv_heads, -1))


def _by_head(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.flatten(1, 2).transpose(1, 2).to(dtype).contiguous()
