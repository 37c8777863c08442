"""Combining the parts of forward.py by online softmax. They keep m and l apart, so huge logits lose nothing."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from ..triton_common.softmax import finite, nonzero, weigh
from ..triton_common.target import interpreted, is_hopper
from .config import FEW_PARTS, MOST_PARTS


@triton.jit(do_not_specialize=["heads", "seqlen_q", "parts"])
def v2_merge(
    Parts: tl.tensor,
    Stats: tl.tensor,
    Out: tl.tensor,
    Lse: tl.tensor,
    unit: tl.tensor,
    heads: tl.tensor,
    seqlen_q: tl.tensor,
    parts: tl.tensor,
    EARLY: tl.constexpr,  # launched while the kernel before still runs
    V_DIM: tl.constexpr,
    PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row, channels = tl.program_id(0), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    at, exists = row * parts + tl.arange(0, PARTS), tl.arange(0, PARTS) < parts
    if EARLY:
        gdc_wait()
    ms, ls = tl.load(Stats + 2 * at, exists, other=float("-inf")), tl.load(Stats + 2 * at + 1, exists, other=0.0)
    inside = exists[:, None] & (channels < V_DIM)[None, :]
    os = tl.load(Parts + at[:, None] * V_DIM + channels[None, :], inside, other=0.0)
    # [excerpt: decode combine]
    m = tl.max(ms, 0)
    weights = weigh(ms, finite(m), unit)
    l = nonzero(tl.sum(weights * ls, 0))
    o = tl.sum(weights[:, None] * os, 0) * (1 / l)
    # [end: decode combine]
    tl.store(Out + row * V_DIM + channels, o.to(Out.dtype.element_ty), channels < V_DIM)
    batch, query, head = row // heads // seqlen_q, row // heads % seqlen_q, row % heads
    tl.store(Lse + (batch * heads + head) * seqlen_q + query, m * unit + tl.log(l), tl.program_id(1) == 0)


def merge(parts: Tensor, stats: Tensor, out: Tensor, lse: Tensor, unit: float) -> None:
    """Only a call with few rows is split, so offsets fit 32 bits."""
    (rows, count, v_dim), early = parts.shape, is_hopper() and not interpreted()
    most, channels, warps = (FEW_PARTS, 32, 1) if count <= FEW_PARTS else (MOST_PARTS, 32, 4)  # for each program
    v2_merge[(rows, -(-v_dim // channels))](
        parts, stats, out, lse, unit, *lse.shape[1:], count, early, v_dim, most, channels,
        num_warps=warps, launch_pdl=early,
    )  # fmt: skip
