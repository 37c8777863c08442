"""What the quantiser writes and the forward reads. Importing it needs no CUDA."""

import functools
import hashlib
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ...params import Varlen
from .config import SCALE_ROWS, padded_head_dim

PIECE = 8  # channels that a thread of a quantiser loads at once


class Blocks(NamedTuple):
    """Contiguous blocks of SCALE_ROWS tokens, with zeros for missing tokens and channels. e4m3 is held as uint8.

    In the INT8 mode, k holds integers and q has no blocks. For varlen sequences the blocks are `Varlen`'s slots, but q
    and k lie at their tokens' own places.
    """

    q: Tensor  # (batch, heads, blocks, SCALE_ROWS, padded head dim)
    k: Tensor  # (batch, kv_heads, blocks, SCALE_ROWS, padded head dim)
    v: Tensor  # (batch, kv_heads, blocks, padded head dim, SCALE_ROWS), its keys in the order of cuda/operands.cuh
    q_scales: Tensor  # float32 (batch, heads, blocks)
    k_scales: Tensor
    v_scales: Tensor


def block_count(x: Tensor, varlen: Varlen | None) -> int:
    return (x.shape[1] + SCALE_ROWS - 1) // SCALE_ROWS if varlen is None else varlen.slots(x.shape[1], SCALE_ROWS)


def empty_blocks(q: Tensor, k: Tensor, varlen: Varlen | None = None, int8: bool = False) -> Blocks:
    width = padded_head_dim(q.shape[3])
    q_grid = q.shape[0], q.shape[2], 0 if int8 else block_count(q, varlen)
    k_grid = k.shape[0], k.shape[2], block_count(k, varlen)
    shapes = (*q_grid, SCALE_ROWS, width), (*k_grid, SCALE_ROWS, width), (*k_grid, width, SCALE_ROWS)
    data = [q.new_empty(shape, dtype=torch.uint8) for shape in shapes]
    return Blocks(*data, *(q.new_empty(shape[:3], dtype=torch.float32) for shape in shapes))


def signs(seed: int) -> bytes:
    """The rotation negates channel c if bit c % 8 of byte c // 8 is set."""
    return hashlib.sha256(str(seed).encode()).digest()


def rotation_signs(width: int, seed: int, like: Tensor) -> Tensor:
    """The rotation as a matrix of 1 and -1. A row of Q or K is multiplied by it, and by width ** -0.5."""
    captures = like.is_cuda and torch.cuda.is_current_stream_capturing()  # A graph's memory is not for keeping.
    return (_rotation_signs.__wrapped__ if captures else _rotation_signs)(width, seed, like.dtype, like.device)


@functools.cache
def _rotation_signs(width: int, seed: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """It is computed on the device, since a copy from the host would wait."""
    channels, words = torch.arange(width, device=device), struct.unpack("<8I", signs(seed))
    negated = torch.cat([(channels[:32] * 0 + word) >> channels[:32] for word in words[: width // 32]])[:, None]
    shared_bits = (channels[:, None] & channels)[..., None] >> channels[:8] & 1
    return (1 - 2 * ((negated + shared_bits.sum(2)) % 2)).to(dtype)


def with_channels(x: Tensor, channels: int) -> Tensor:
    """`x`, or a copy that is filled up with channels of zeros."""
    return x if x.shape[3] == channels else torch.nn.functional.pad(x, (0, channels - x.shape[3]))


def in_whole_pieces(x: Tensor) -> Tensor:
    return with_channels(x, -(-x.shape[3] // PIECE) * PIECE)
