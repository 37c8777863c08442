"""These are the attentions that are swapped, and their check against float64."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from flashtrio import BlockMask
from flashtrio.params import AttentionParams
from flashtrio.portable.dropout import kept
from flashtrio.reference import exact_attention

from ...harness import benchmark
from ...harness.baselines import IMPLEMENTATIONS, Attend
from .encoder import DTYPE
from .tasks import HEAD_DIM, HEADS

PARTS = ("reference", "v1", "v2")
CHECKED_QUERIES = 512


def pattern(impl: str, seqlen: int) -> BlockMask | None:
    return BlockMask.butterfly(seqlen, device=benchmark.DEVICE) if impl.endswith(" sparse") else None


def attention(impl: str, blocks: BlockMask | None) -> Attend:
    """With "none", each token keeps its own value, which leaves the cost of the rest of the model."""
    if impl == "none":
        return lambda q, k, v, **options: v
    attend = IMPLEMENTATIONS[impl.removesuffix(" sparse")]
    return attend if blocks is None else partial(attend, block_mask=blocks)


def check(impl: str, seqlen: int, dropout_p: float) -> None:
    """Compare the output and gradients for the first queries, over all keys, with standard attention in float64.

    The reference gets the block pattern as a dense mask, and drops the very weights that the kernel drops.
    """
    rows = min(seqlen, CHECKED_QUERIES)
    # The inputs have the model's layout.
    qkv = torch.randn(2, seqlen, 3, HEADS, HEAD_DIM, dtype=DTYPE, device=benchmark.DEVICE)
    tensors = [qkv[:, :rows, 0], qkv[:, :, 1], qkv[:, :, 2], torch.randn_like(qkv[:, :rows, 0])]
    visible = mask = torch.rand(2, 1, 1, seqlen, device=benchmark.DEVICE) < 0.7
    if (blocks := pattern(impl, seqlen)) is not None:
        visible = mask & benchmark.spelled_out(blocks, seqlen, slice(rows))
        size = blocks.block_size
        blocks = BlockMask(blocks.blocks[..., : -(-rows // size), :], size)
    # Standard attention is checked without dropout, because torch's own draw cannot be replayed.
    dropout_p = 0.0 if impl == "standard" else dropout_p
    keep = _next_draw(dropout_p, rows, seqlen) if dropout_p else None

    ours = _results(attention(impl, blocks), tensors, mask=mask, dropout_p=dropout_p)
    exact = _results(exact_attention, tensors, mask=visible, dropout_p=dropout_p, keep=keep)
    for name, got, want in zip(("O", "dQ", "dK", "dV"), ours, exact, strict=True):
        error = ((got - want).norm() / want.norm()).item()
        if not error < benchmark.TOLERANCE:
            raise ArithmeticError(f"{impl} is wrong at length {seqlen}: {name} has a relative error of {error:.3g}")


def _next_draw(dropout_p: float, rows: int, cols: int) -> Tensor:
    """Return the mask of the weights that the dropout of flashtrio's next call will keep."""
    with torch.random.fork_rng([0] if benchmark.DEVICE == "cuda" else []):
        seed = torch.randint(2**63 - 1, (1,), device=benchmark.DEVICE)
    return kept(AttentionParams(1.0, dropout_p=dropout_p, seed=seed), 2, HEADS, range(rows), range(cols))


def _results(attend: Attend, tensors: list[Tensor], **options: Any) -> list[Tensor]:
    *inputs, dout = tensors
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = attend(*leaves, **options)
    return [x.double() for x in (out.detach(), *torch.autograd.grad(out, leaves, dout.to(out.dtype)))]
