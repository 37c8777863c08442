"""Which weights dropout keeps. This is the definition that the Triton and CUDA kernels follow bit for bit.

Query 16a + 8x + b and key 16c + 8y + d take word 2x + y of the Philox draw whose counter is
(8c + d, 8a + b, head, batch) and whose key is the seed. One thread holds those four weights in a tensor core's
accumulator, even if the tile is transposed. No tile size enters, so a backward pass can replay the choice.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..params import AttentionParams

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
    """Boolean (batch, heads, rows, cols). Both ranges start at a multiple of 16."""
    assert params.seed is not None and rows.start % 16 == cols.start % 16 == 0
    arange = partial(torch.arange, device=params.seed.device)
    if places is None:
        row_pairs, col_pairs = (arange(span.start // 2, -(-span.stop // 16) * 8) for span in (rows, cols))
        return _draw(params, arange(batch), arange(heads), row_pairs, col_pairs)[..., : len(rows), : len(cols)]

    # Padding shifts each sequence by its own amount. So this draws whole squares of 16 around the tile, and picks from
    # them.
    pairs, picks = [], []
    for span, padding in ((rows, places.padding_q), (cols, places.padding_k)):
        start = span.start - padding[:, None]
        pairs.append(start // 16 * 8 + arange((len(span) + 30) // 16 * 8))
        picks.append(start % 16 + arange(len(span)))
    keep = _draw(params, places.sequence, arange(heads), *pairs)
    return keep.take_along_dim(picks[0][:, None, :, None], 2).take_along_dim(picks[1][:, None, None, :], 3)


def _draw(params: AttentionParams, batch: Tensor, heads: Tensor, row_pairs: Tensor, col_pairs: Tensor) -> Tensor:
    """Draws whole squares of 16 x 16 weights. The pairs may have a row for each entry of the batch."""
    assert params.seed is not None
    counter = col_pairs[..., None, None, :], row_pairs[..., None, :, None], heads[:, None, None]
    words = philox(params.seed, *torch.broadcast_tensors(*counter, batch[:, None, None, None]))
    keep = torch.stack([word >> 1 >= params.drop_below for word in words], dim=-1)
    _, _, height, width, _ = keep.shape
    keep = keep.view(len(batch) * len(heads), height // 8, 8, width // 8, 8, 2, 2).permute(0, 1, 5, 2, 3, 6, 4)
    return keep.reshape(len(batch), len(heads), 2 * height, 2 * width)
