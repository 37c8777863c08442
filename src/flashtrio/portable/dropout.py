"""Which weights dropout keeps: the definition that the Triton kernels follow bit for bit.

One Philox4x32-10 draw, with counter (key group, query, head, batch) and the seed as its key, gives eight
16-bit numbers. Key 32a + 8w + 2t + h takes half h of word w of group 4a + t: those are the eight keys that one
thread holds in a tensor core's accumulator. The choice depends on no tile size, so a backward pass can replay it.
"""

import torch
from torch import Tensor

from ..scoring import Scoring

WORD = 0xFFFFFFFF


def philox(key: Tensor, c0: Tensor, c1: Tensor, c2: Tensor, c3: Tensor) -> list[Tensor]:
    """Philox4x32-10 (Salmon et al., 2011) on 32-bit words held in int64."""
    k0, k1 = key & WORD, key >> 32 & WORD
    for _ in range(10):
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57  # these may wrap into the sign bit, which the masks remove
        c0, c1, c2, c3 = (b >> 32 ^ c1 ^ k0) & WORD, b & WORD, (a >> 32 ^ c3 ^ k1) & WORD, a & WORD
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return [c0, c1, c2, c3]


def kept(scoring: Scoring, batch: int, heads: int, rows: range, cols: range) -> Tensor:
    """Boolean (batch, heads, rows, cols). `cols` starts at a multiple of 32."""
    seed = scoring.seed
    assert seed is not None and cols.start % 32 == 0
    spans = (0, batch), (0, heads), (rows.start, rows.stop), (cols.start // 8, -(-cols.stop // 32) * 4)
    b, h, row, group = torch.meshgrid([torch.arange(*span, device=seed.device) for span in spans], indexing="ij")
    words = torch.stack([w.unflatten(-1, (-1, 4)) for w in philox(seed, group, row, h, b)], dim=-2)
    draws = torch.stack([words & 0xFFFF, words >> 16], dim=-1).flatten(3)
    return draws[..., : len(cols)] >= scoring.drop_below
