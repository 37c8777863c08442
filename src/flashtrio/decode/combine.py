"""The combine kernel of split-KV decoding, which joins the splits' results by one step of online softmax.

Each split keeps m and l apart, and not as an LSE, so nothing is lost at huge logits.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from ..triton_common.softmax import exp_shifted, finite, nonzero
from ..triton_common.target import interpreted
from .config import FEW_SPLITS, MAX_SPLITS, Combine
from .relaunch import relauncher


@triton.jit(do_not_specialize=["heads", "seqlen_q", "num_splits"])
def decode_combine(
    PartialO: tl.tensor,  # (rows, num_splits, V_DIM), not normalised
    Stats: tl.tensor,  # (rows, num_splits, 2): m and l
    Out: tl.tensor,
    Lse: tl.tensor,
    exp_scale: tl.tensor,
    heads: tl.tensor,
    seqlen_q: tl.tensor,
    num_splits: tl.tensor,
    EARLY: tl.constexpr,  # whether it is launched while the split-KV kernel still runs (programmatic dependent launch)
    V_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    at = row * num_splits + tl.arange(0, BLOCK_SPLITS)
    exists = tl.arange(0, BLOCK_SPLITS) < num_splits
    if EARLY:
        gdc_wait()
    ms = tl.load(Stats + 2 * at, exists, other=float("-inf"))
    ls = tl.load(Stats + 2 * at + 1, exists, other=0.0)
    inside = exists[:, None] & (channels < V_DIM)[None, :]
    os = tl.load(PartialO + at[:, None] * V_DIM + channels[None, :], inside, other=0.0)
    # [excerpt: decode combine]
    m = tl.max(ms, 0)
    rescale = exp_shifted(ms, finite(m), exp_scale)
    l = nonzero(tl.sum(rescale * ls, 0))
    o = tl.sum(rescale[:, None] * os, 0) * (1 / l)
    # [end: decode combine]
    tl.store(Out + row * V_DIM + channels, o.to(Out.dtype.element_ty), channels < V_DIM)
    batch, query, head = row // heads // seqlen_q, row // heads % seqlen_q, row % heads
    tl.store(Lse + (batch * heads + head) * seqlen_q + query, m * exp_scale + tl.log(l), tl.program_id(1) == 0)


def prepare(q: Tensor, v_dim: int, num_splits: int, exp_scale: float, hopper: bool) -> Combine:
    """Returns the function that launches the kernel on its four tensors.

    Only a call with few rows is split, so the kernel's offsets fit 32 bits.
    """
    batch, seqlen_q, heads, _ = q.shape
    early = hopper and not interpreted()
    block_splits, warps = (FEW_SPLITS, 1) if num_splits <= FEW_SPLITS else (MAX_SPLITS, 4)
    channels = 32  # for each program
    grid = batch * heads * seqlen_q, -(-v_dim // channels)
    kernel = relauncher(decode_combine, grid, q.get_device(), num_warps=warps, launch_pdl=early)
    numbers = exp_scale, heads, seqlen_q, num_splits, early, v_dim, block_splits, channels
    return lambda *tensors: kernel(*tensors, *numbers)
