"""The backward's preprocess kernel, and the buffer `LseDelta` that it writes for the other kernels.

The buffer is (query blocks, FIELDS, BLOCK_Q), so a block's numbers lie together and need no bounds check. For each
query it holds the first 2, 3 or 4 of these fields:

    shift       the LSE, or the row maximum m if the forward saved m and l
    delta       rowsum(dO * O) - dLSE
    inverse_l   1 / l, if the forward saved m and l
    correction  for float32 inputs, what delta_correction.py adds to delta
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..triton_common.grid import QUERIES, Sizes, first_block, first_row, head_at, own_block
from ..triton_common.low_bits import with_low_bits
from ..triton_common.memory import Strided, load_tile, store_tile
from ..triton_common.scores import ScoreMod
from ..triton_common.softmax import LOG2_E, exp_shifted, nonzero


@triton.jit(do_not_specialize=["count", "heads", "seqlen_q"])
def v2_preprocess(
    Out: Strided,
    LowBits: Strided,
    dOut: Strided,
    SumdQ: Strided,
    Lse: tl.tensor,
    Stats: tl.tensor,
    dLse: tl.tensor,
    Delta: tl.tensor,
    LseDelta: tl.tensor,
    Bounds: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    seqlen_q: tl.tensor,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    V_DIM: tl.constexpr,
    V_WIDTH: tl.constexpr,
    FIELDS: tl.constexpr,
    BLOCK_Q: tl.constexpr,
) -> None:
    """Writes one block of `LseDelta`, and zeroes that block of dQ's buffer."""
    sizes = Sizes(count, heads, 1, seqlen_q, 0, 0, 0)
    row, batch, head = own_block(Bounds, sizes, QUERIES, BLOCK_Q, False)
    if Bounds is not None and row < 0:
        return
    q_head = head_at(Bounds, sizes, QUERIES, batch, head)
    rows = row + tl.arange(0, BLOCK_Q)
    inside = rows < q_head.seqlen
    at = first_row(Bounds, sizes, q_head, 1) + rows
    o = load_tile(Out, q_head, row, BLOCK_Q, V_WIDTH, V_DIM)
    if LowBits is not None:
        o = with_low_bits(o, load_tile(LowBits, q_head, row, BLOCK_Q, V_WIDTH, V_DIM))
    do = load_tile(dOut, q_head, row, BLOCK_Q, V_WIDTH, V_DIM)
    shifts = Lse + at if Stats is None else Stats + first_row(Bounds, sizes, q_head, 2) + rows
    shift = tl.load(shifts, inside, other=float("-inf"))
    delta = tl.sum(do.to(tl.float32) * o.to(tl.float32), 1)
    if dLse is not None:
        delta -= tl.load(dLse + at, inside, other=0.0)
    if Delta is not None:
        tl.store(Delta + at, delta, inside)
    block = first_block(Bounds, sizes, batch, q_head, BLOCK_Q) + row // BLOCK_Q
    addresses = LseDelta + block * FIELDS * BLOCK_Q + tl.arange(0, BLOCK_Q)
    if Stats is not None:
        l = nonzero(tl.load(shifts + seqlen_q, inside, other=0.0))
        # Triton's `/` may be wrong by two units in the last place, which would show in float32.
        tl.store(addresses + 2 * BLOCK_Q, tl.div_rn(1.0, l) if FIELDS > 3 else 1 / l)
    # A row that saw no key gets the shift +inf, which makes all its weights 0.
    tl.store(addresses, tl.where(shift == float("-inf"), float("inf"), shift))
    tl.store(addresses + BLOCK_Q, delta)
    if SumdQ is not None:
        store_tile(SumdQ, q_head, row, tl.zeros((BLOCK_Q, WIDTH), tl.float32), HEAD_DIM)


@triton.jit(do_not_specialize=["seqlen_q"])
def v2_pack_lse_delta(
    Stats: tl.tensor, Delta: tl.tensor, LseDelta: tl.tensor, seqlen_q: tl.tensor, BLOCK_Q: tl.constexpr
) -> None:
    """Writes one block of an `LseDelta` with three fields, for a batch whose delta is already known."""
    block = tl.program_id(0).to(tl.int64)
    blocks = tl.cdiv(seqlen_q, BLOCK_Q)
    first = block // blocks * seqlen_q
    rows = block % blocks * BLOCK_Q + tl.arange(0, BLOCK_Q)
    inside = rows < seqlen_q
    m = tl.load(Stats + 2 * first + rows, inside, other=float("-inf"))
    l = tl.load(Stats + 2 * first + seqlen_q + rows, inside, other=0.0)
    addresses = LseDelta + block * 3 * BLOCK_Q + tl.arange(0, BLOCK_Q)
    tl.store(addresses, tl.where(m == float("-inf"), float("inf"), m))
    tl.store(addresses + BLOCK_Q, tl.load(Delta + first + rows, inside, other=0.0))
    tl.store(addresses + 2 * BLOCK_Q, 1 / nonzero(l))


class LseAndDelta(NamedTuple):
    """The fields of `LseDelta` for a tile's queries. Each is 2-D, and broadcasts over the keys."""

    shift: Any
    delta: Any
    inverse_l: Any
    correction: Any


@triton.jit
def load_lse_delta_block(addresses: tl.tensor, FIELDS: tl.constexpr, BLOCK_Q: tl.constexpr) -> LseAndDelta:
    """Loads a whole block for a transposed tile, given the addresses of its shifts."""
    shift = tl.load(addresses)[None, :]
    delta = tl.load(addresses + BLOCK_Q)[None, :]
    inverse_l = tl.load(addresses + 2 * BLOCK_Q)[None, :] if FIELDS > 2 else 1.0
    correction = tl.load(addresses + 3 * BLOCK_Q)[None, :] if FIELDS > 3 else 0.0
    return LseAndDelta(shift, delta, inverse_l, correction)


@triton.jit
def load_lse_delta_rows(
    LseDelta: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    seqlen_q: tl.tensor,
    FIELDS: tl.constexpr,
    LSE_BLOCK: tl.constexpr,  # the BLOCK_Q of v2_preprocess
) -> LseAndDelta:
    """Loads any rows of the head whose blocks begin at `first`."""
    addresses = LseDelta + (first + rows // LSE_BLOCK) * FIELDS * LSE_BLOCK + rows % LSE_BLOCK
    shift = tl.load(addresses, rows < seqlen_q, other=float("inf"))[:, None]
    delta = tl.load(addresses + LSE_BLOCK, rows < seqlen_q, other=0.0)[:, None]
    inverse_l = tl.load(addresses + 2 * LSE_BLOCK, rows < seqlen_q, other=0.0)[:, None] if FIELDS > 2 else 1.0
    correction = tl.load(addresses + 3 * LSE_BLOCK, rows < seqlen_q, other=0.0)[:, None] if FIELDS > 3 else 0.0
    return LseAndDelta(shift, delta, inverse_l, correction)


@triton.jit
def recompute_p(s: tl.tensor, lse_and_delta: LseAndDelta, score_mod: ScoreMod, FIELDS: tl.constexpr) -> tl.tensor:
    """P from a tile of scores, by m and l if they were saved, and otherwise by the LSE."""
    if FIELDS > 2:
        p = exp_shifted(s, lse_and_delta.shift, score_mod.exp_scale) * lse_and_delta.inverse_l
    else:
        # A fused multiply-subtract would leave a remainder that overflows at huge logits. So a scaled score is rounded
        # before the LSE is subtracted, as the LSE itself was.
        p = tl.exp2(((s if score_mod.PRESCALED else tl.fma(s, score_mod.scale, 0.0)) - lse_and_delta.shift) * LOG2_E)
    return p


@triton.jit
def minus_delta(dp: tl.tensor, lse_and_delta: LseAndDelta, FIELDS: tl.constexpr) -> tl.tensor:
    """dP - delta. The correction is subtracted separately, because adding it to delta would round it away."""
    return dp - lse_and_delta.delta - lse_and_delta.correction if FIELDS > 3 else dp - lse_and_delta.delta
