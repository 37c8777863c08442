"""Dropout's mask for one tile, drawn on chip. portable/dropout.py defines which random bits go to which weight."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..params import AttentionParams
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
def dropout_factor(
    dropout: Dropout,
    batch: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Returns 0 for each dropped weight of the tile at (row, col), and 1 for each kept one."""
    row_pairs = row // 2 + tl.arange(0, BLOCK_Q // 2)[:, None]
    col_pairs = col // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
    row_pairs, col_pairs = tl.broadcast(row_pairs.to(tl.uint32), col_pairs.to(tl.uint32))
    w0, w1, w2, w3 = philox(dropout.seed, col_pairs, row_pairs, tl.cast(head, tl.uint32), tl.cast(batch, tl.uint32))
    words = tl.join(tl.join(w0, w2), tl.join(w1, w3)).reshape(BLOCK_Q // 16, 8, BLOCK_K // 16, 8, 2, 2)
    words = words.permute(0, 4, 1, 2, 5, 3).reshape(BLOCK_Q, BLOCK_K)
    return tl.where(words >= tl.cast(dropout.limit - 1, tl.uint32), 1.0, 0.0)
