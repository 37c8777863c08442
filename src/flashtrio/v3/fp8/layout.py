"""What the quantiser writes and the forward reads. Importing it needs no CUDA."""

import hashlib
from typing import NamedTuple

import torch
from torch import Tensor

from .config import SCALE_ROWS, padded_head_dim


class Blocks(NamedTuple):
    """Contiguous blocks of SCALE_ROWS tokens, with zeros for missing tokens and channels. e4m3 is held as uint8."""

    q: Tensor  # (batch, heads, blocks, SCALE_ROWS, padded head dim)
    k: Tensor  # (batch, kv_heads, blocks, SCALE_ROWS, padded head dim)
    v: Tensor  # (batch, kv_heads, blocks, padded head dim, SCALE_ROWS), its keys in the order of cuda/operands.cuh
    q_scales: Tensor  # float32 (batch, heads, blocks)
    k_scales: Tensor
    v_scales: Tensor


def empty_blocks(q: Tensor, k: Tensor) -> Blocks:
    width = padded_head_dim(q.shape[3])
    q_grid, k_grid = ((x.shape[0], x.shape[2], (x.shape[1] + SCALE_ROWS - 1) // SCALE_ROWS) for x in (q, k))
    shapes = (*q_grid, SCALE_ROWS, width), (*k_grid, SCALE_ROWS, width), (*k_grid, width, SCALE_ROWS)
    data = [q.new_empty(shape, dtype=torch.uint8) for shape in shapes]
    return Blocks(*data, *(q.new_empty(shape[:3], dtype=torch.float32) for shape in shapes))


def signs(seed: int) -> bytes:
    """The rotation negates channel c if bit c % 8 of byte c // 8 is set."""
    return hashlib.sha256(str(seed).encode()).digest()


def with_channels(x: Tensor, channels: int) -> Tensor:
    """`x`, or a copy that is filled up with channels of zeros."""
    return x if x.shape[3] == channels else torch.nn.functional.pad(x, (0, channels - x.shape[3]))
