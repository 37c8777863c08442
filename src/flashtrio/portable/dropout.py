"""Which weights dropout keeps. This is the definition that the Triton and CUDA kernels follow bit for bit.

The weights of a head are cut into squares of 16 queries by 16 keys, and Philox gives each square a random start.
Square (2a + x, 2c + y) takes word 2x + y of the draw whose counter is (c, a, head, batch) and whose key is the seed.
The start is made odd, and the weight at (i, j) of the square takes start * DROPOUT_MULTIPLIER ** (16i + j), modulo
2**32. So each square runs a multiplicative congruential generator for 256 steps, which costs one multiplication for
each weight in any layout. No tile size enters, so a backward pass can replay the choice.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..params import DROPOUT_MULTIPLIER, AttentionParams

WORD = 0xFFFFFFFF


class Places(NamedTuple):
    """Where the sequences of a padded varlen chunk came from. Each field is int64 (batch,)."""

    sequence: Tensor  # its index among the caller's
    padding_q: Tensor  # tokens put in front of it
    padding_k: Tensor


def philox(key: Tensor, c0: Tensor, c1: Tensor, c2: Tensor, c3: Tensor) -> list[Tensor]:
    """Philox4x32-7 (Salmon et al., 2011) on 32-bit words held in int64. Seven rounds pass BigCrush."""
    k0, k1 = key & WORD, key >> 32 & WORD
    for _ in range(7):
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57  # these may wrap into the sign bit, which the masks remove
        c0, c1, c2, c3 = (b >> 32 ^ c1 ^ k0) & WORD, b & WORD, (a >> 32 ^ c3 ^ k1) & WORD, a & WORD
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return [c0, c1, c2, c3]


def kept(
    params: AttentionParams, batch: int, heads: int, rows: range, cols: range, places: Places | None = None
) -> Tensor:
    """Boolean (batch, heads, rows, cols)."""
    assert params.seed is not None
    arange = partial(torch.arange, device=params.seed.device)
    sequence, padding_q, padding_k = places or (arange(batch), arange(1), arange(1))
    # Each is (batch, tokens) or (1, tokens). The padding in front of a sequence gets negative places, and any choice.
    queries = arange(rows.start, rows.stop) - padding_q[:, None]
    keys = arange(cols.start, cols.stop) - padding_k[:, None]

    # Draw once for each pair of squares that the tile may touch, and hand each square's start to its weights.
    first_q, first_k = queries[:, :1] >> 5, keys[:, :1] >> 5
    row_pairs, col_pairs = first_q + arange((len(rows) + 62) // 32), first_k + arange((len(cols) + 62) // 32)
    counter = col_pairs[:, None, None, :], row_pairs[:, None, :, None], arange(heads)[:, None, None]
    words = philox(params.seed, *torch.broadcast_tensors(*counter, sequence[:, None, None, None]))
    starts = torch.stack(words, -1).unflatten(-1, (2, 2)).transpose(3, 4).flatten(4).flatten(2, 3) | 1
    starts = starts.take_along_dim(((queries >> 4) - 2 * first_q)[:, None, :, None], 2)
    starts = starts.take_along_dim(((keys >> 4) - 2 * first_k)[:, None, None, :], 3)

    steps = _power(DROPOUT_MULTIPLIER**16, queries)[:, None, :, None] * _power(DROPOUT_MULTIPLIER, keys)[:, None, None]
    return (starts * steps & WORD) >> 1 >= params.drop_below  # The products wrap, which leaves their low bits right.


def _power(base: int, exponents: Tensor) -> Tensor:
    """`base` to the power of each exponent's lowest four bits. Only the low 32 bits of the result count."""
    result = torch.ones_like(exponents)
    for bit in (1, 2, 4, 8):
        result = torch.where(exponents & bit != 0, result * (base**bit & WORD), result)
    return result
