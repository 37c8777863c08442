"""Dropout's mask for one tile, drawn on chip. portable/dropout.py defines which random bits go to which weight."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..params import DROPOUT_MULTIPLIER, AttentionParams
from .target import interpreted


class Dropout(NamedTuple):
    seed: Any  # a pointer to it, until `with_seed_loaded`
    # 2 * drop_below + 1 as an int32. It is odd because Triton would compile a new variant for a multiple of 16.
    limit: Any


def dropout_of(params: AttentionParams) -> Dropout | None:
    if params.seed is None:
        return None
    limit = 2 * params.drop_below + 1
    return Dropout(params.seed, limit if limit < 2**31 else limit - 2**32)


@triton.jit
def with_seed_loaded(dropout: Dropout) -> Dropout:
    return Dropout(tl.load(dropout.seed), dropout.limit)


def _philox_in_ptx() -> str:
    """Philox4x32-7. Operands 0 to 3 are the result, 4 to 7 the counter, and 8 and 9 the key."""
    lines = [".reg .b64 a, b", ".reg .b32 c0, c1, c2, c3, a_low, a_high, b_low, b_high, k0, k1"]
    lines += [f"mov.b32 c{word}, ${4 + word}" for word in range(4)]
    for turn in range(7):
        lines += [
            f"add.u32 k0, $8, {turn * 0x9E3779B9 % 2**32}",
            f"add.u32 k1, $9, {turn * 0xBB67AE85 % 2**32}",
            "mul.wide.u32 a, c0, 0xD2511F53",
            "mul.wide.u32 b, c2, 0xCD9E8D57",
            "mov.b64 {a_low, a_high}, a",
            "mov.b64 {b_low, b_high}, b",
            "lop3.b32 c0, b_high, c1, k0, 0x96",  # 0x96 is the exclusive or of all three.
            "lop3.b32 c2, a_high, c3, k1, 0x96",
            "mov.b32 c1, b_low",
            "mov.b32 c3, a_low",
        ]
    lines += [f"mov.b32 ${word}, c{word}" for word in range(4)]
    return "{" + "; ".join(lines) + ";}"


PHILOX = tl.constexpr(_philox_in_ptx())
SELECT = tl.constexpr("{.reg .pred kept; setp.ge.u32 kept, $2, $3; selp.f32 $0, $1, 0f00000000, kept;}")
STEP, ROW_STEP = tl.constexpr(DROPOUT_MULTIPLIER), tl.constexpr(DROPOUT_MULTIPLIER**16 % 2**32)
INTERPRETED = tl.constexpr(interpreted())


@triton.jit
def philox(
    seed: tl.tensor, c0: tl.tensor, c1: tl.tensor, c2: tl.tensor, c3: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`tl.philox` takes two instructions for each product, and the PTX takes one. The interpreter runs no PTX."""
    if INTERPRETED:
        words = tl.philox(seed, c0, c1, c2, c3, 7)
    else:
        operands = [c0, c1, c2, c3, seed.to(tl.uint32), (seed >> 32).to(tl.uint32)]
        words = tl.inline_asm_elementwise(
            PHILOX, "=r,=r,=r,=r,r,r,r,r,r,r", operands, (tl.uint32, tl.uint32, tl.uint32, tl.uint32), True, 1
        )
    return words


@triton.jit
def power(BASE: tl.constexpr, exponents: tl.tensor) -> tl.tensor:
    """BASE to the power of each exponent's lowest four bits, modulo 2**32."""
    result = tl.full(exponents.shape, 1, tl.uint32)
    for bit in tl.static_range(4):
        result *= tl.where((exponents & 1 << bit) != 0, tl.full((), BASE ** (1 << bit) % 2**32, tl.uint32), 1)
    return result


@triton.jit
def tokens_from(first: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """A block starts at a multiple of its size. Saying so lets the compiler see which weights share a draw."""
    return tl.cast(first, tl.uint32) // BLOCK * BLOCK + tl.arange(0, BLOCK).to(tl.uint32)


@triton.jit
def drop(
    x: tl.tensor, dropout: Dropout, batch: tl.tensor, head: tl.tensor, row: tl.tensor, col: tl.tensor
) -> tl.tensor:
    """The float32 tile x, which starts at query `row` and key `col`, with zeros for the dropped weights.

    This is written for each weight. The compiler merges the calls of Philox that have the same counter.
    """
    rows, cols = tokens_from(row, x.shape[0])[:, None], tokens_from(col, x.shape[1])[None, :]
    c0, c1 = tl.broadcast(cols // 32, rows // 32)
    w0, w1, w2, w3 = philox(dropout.seed, c0, c1, tl.cast(head, tl.uint32), tl.cast(batch, tl.uint32))
    lower, right = (rows & 16) != 0, (cols & 16) != 0
    starts = tl.where(right, tl.where(lower, w3, w1), tl.where(lower, w2, w0)) | 1
    words = starts * power(ROW_STEP, rows) * power(STEP, cols)
    limit = tl.cast(dropout.limit - 1, tl.uint32)
    if INTERPRETED:
        kept = tl.where(words >= limit, x, 0.0)
    else:  # The compiler would move `tl.where` behind the rounding to 16 bits, and then unpack and repack each pair.
        kept = tl.inline_asm_elementwise(SELECT, "=f,f,r,r", [x, words, limit], tl.float32, True, 1)
    return kept
