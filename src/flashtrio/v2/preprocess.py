"""The numbers of each query from which the backward recomputes its weights, and the kernel that writes them.

They are a shift and delta = rowsum(dO * O) - dLSE. The shift is the LSE, unless the forward saved m and l. Then it is
the row's largest score m, and a third term is the factor 1 / l. In float32, residue.py adds a fourth.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..triton_common.grid import QUERIES, Sizes, first_block, first_row, head_at, own_block
from ..triton_common.low_bits import with_low_bits
from ..triton_common.memory import Strided, load_tile, store_tile
from ..triton_common.scores import Rules
from ..triton_common.softmax import LOG2_E, nonzero, weigh


@triton.jit(do_not_specialize=["count", "heads", "seqlen_q"])
def v2_prepare(
    Out: Strided,
    LowBits: Strided,
    dOut: Strided,
    SumdQ: Strided,
    Lse: tl.tensor,
    Stats: tl.tensor,
    dLse: tl.tensor,
    Delta: tl.tensor,
    RowTerms: tl.tensor,
    Bounds: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    seqlen_q: tl.tensor,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    V_DIM: tl.constexpr,
    V_WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK_Q: tl.constexpr,
) -> None:
    """Zero dQ, and write each query block's terms side by side, padded."""
    sizes = Sizes(count, heads, 1, seqlen_q, 0, 0, 0)
    row, batch, head = own_block(Bounds, sizes, QUERIES, BLOCK_Q, False)
    if Bounds is not None and row < 0:
        return
    q_head, rows = head_at(Bounds, sizes, QUERIES, batch, head), row + tl.arange(0, BLOCK_Q)
    inside, at = rows < q_head.seqlen, first_row(Bounds, sizes, q_head, 1) + rows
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
    terms = RowTerms + block * TERMS * BLOCK_Q + tl.arange(0, BLOCK_Q)
    if Stats is not None:
        l = nonzero(tl.load(shifts + seqlen_q, inside, other=0.0))
        tl.store(terms + 2 * BLOCK_Q, tl.div_rn(1.0, l) if TERMS > 3 else 1 / l)  # `/` may be off by two last places
    tl.store(terms, tl.where(shift == float("-inf"), float("inf"), shift))  # +inf makes all of a row's weights 0
    tl.store(terms + BLOCK_Q, delta)
    if SumdQ is not None:
        store_tile(SumdQ, q_head, row, tl.zeros((BLOCK_Q, WIDTH), tl.float32), HEAD_DIM)


class Terms(NamedTuple):
    """Each is 2-D, as the tiles lie."""

    shift: Any
    delta: Any
    factor: Any
    residue: Any


@triton.jit
def terms_of_block(terms: tl.tensor, TERMS: tl.constexpr, BLOCK_Q: tl.constexpr) -> Terms:
    """From the addresses of one block's shifts, for a transposed tile."""
    shift, delta = tl.load(terms)[None, :], tl.load(terms + BLOCK_Q)[None, :]
    factor = tl.load(terms + 2 * BLOCK_Q)[None, :] if TERMS > 2 else 1.0
    return Terms(shift, delta, factor, tl.load(terms + 3 * BLOCK_Q)[None, :] if TERMS > 3 else 0.0)


@triton.jit
def terms_of_rows(
    RowTerms: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    seqlen_q: tl.tensor,
    TERMS: tl.constexpr,
    TERM_ROWS: tl.constexpr,  # the BLOCK_Q of v2_prepare
) -> Terms:
    """For any rows of the head whose blocks begin at `first`."""
    terms = RowTerms + (first + rows // TERM_ROWS) * TERMS * TERM_ROWS + rows % TERM_ROWS
    shift = tl.load(terms, rows < seqlen_q, other=float("inf"))[:, None]
    delta = tl.load(terms + TERM_ROWS, rows < seqlen_q, other=0.0)[:, None]
    factor = tl.load(terms + 2 * TERM_ROWS, rows < seqlen_q, other=0.0)[:, None] if TERMS > 2 else 1.0
    residue = tl.load(terms + 3 * TERM_ROWS, rows < seqlen_q, other=0.0)[:, None] if TERMS > 3 else 0.0
    return Terms(shift, delta, factor, residue)


@triton.jit
def weights(s: tl.tensor, terms: Terms, rules: Rules, TERMS: tl.constexpr) -> tl.tensor:
    if TERMS > 2:
        p = weigh(s, terms.shift, rules.unit) * terms.factor
    else:
        # A scaled score is rounded before the LSE is taken from it, as the LSE itself was. A fused multiply-subtract
        # would leave a residue that overflows at huge logits.
        p = tl.exp2(((s if rules.NATURAL else tl.fma(s, rules.scale, 0.0)) - terms.shift) * LOG2_E)
    return p


@triton.jit
def less_delta(dp: tl.tensor, terms: Terms, TERMS: tl.constexpr) -> tl.tensor:
    return dp - terms.delta - terms.residue if TERMS > 3 else dp - terms.delta
