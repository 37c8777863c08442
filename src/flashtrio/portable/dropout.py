"""Which weights dropout keeps: the definition that the Triton kernels follow bit for bit.

Query 16a + 8x + b and key 16c + 8y + d take word 2x + y of the Philox draw whose counter is
(8c + d, 8a + b, head, batch) and whose key is the seed. One thread holds those four weights in a tensor core's
accumulator, whichever way round the tile lies. No tile size enters, so a backward pass can replay the choice.
"""

import torch
from torch import Tensor

from ..scoring import Scoring

WORD = 0xFFFFFFFF


def philox(key: Tensor, c0: Tensor, c1: Tensor, c2: Tensor, c3: Tensor) -> list[Tensor]:
    """Philox4x32-7 (Salmon et al., 2011) on 32-bit words held in int64. Seven rounds pass BigCrush."""
    k0, k1 = key & WORD, key >> 32 & WORD
    for _ in range(7):
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57  # these may wrap into the sign bit, which the masks remove
        c0, c1, c2, c3 = (b >> 32 ^ c1 ^ k0) & WORD, b & WORD, (a >> 32 ^ c3 ^ k1) & WORD, a & WORD
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return [c0, c1, c2, c3]


def kept(scoring: Scoring, batch: int, heads: int, rows: range, cols: range) -> Tensor:
    """Boolean (batch, heads, rows, cols). Both ranges start at a multiple of 16."""
    seed = scoring.seed
    assert seed is not None and rows.start % 16 == cols.start % 16 == 0
    spans = [(0, batch), (0, heads), *((span.start // 2, -(-span.stop // 16) * 8) for span in (rows, cols))]
    b, h, row_pair, col_pair = torch.meshgrid([torch.arange(*s, device=seed.device) for s in spans], indexing="ij")
    keep = torch.stack([word >> 1 >= scoring.drop_below for word in philox(seed, col_pair, row_pair, h, b)], dim=-1)
    keep = keep.view(batch * heads, b.shape[2] // 8, 8, b.shape[3] // 8, 8, 2, 2).permute(0, 1, 5, 2, 3, 6, 4)
    return keep.reshape(batch, heads, 2 * b.shape[2], 2 * b.shape[3])[..., : len(rows), : len(cols)]
