"""This models one head's forward pass: the tiles visited, the bytes moved, the room on chip and the roofline.

The walk is that of v1/forward.py and v2/forward.py with 16-bit inputs, done for all tiles at once.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashtrio.sparse import SMALLEST_BLOCK, BlockMask
from flashtrio.v1.io_model import FLOAT, HALF, standard_bytes

from .peak import DATA_SHEET

KB = 1024
PATTERN_BLOCK = 128  # BlockMask's default
V2_CACHED = "v2 with L2"  # This is the same kernel, if L2 serves every read of K and V but the first.


class Card(NamedTuple):
    tflops: float  # dense, 16-bit
    terabytes: float  # of HBM, each second

    @property
    def ridge(self) -> float:
        """Return the FLOPs for each byte at which HBM stops being the limit."""
        return self.tflops / self.terabytes

    def roof(self, intensity: float) -> float:
        return min(self.tflops, self.terabytes * intensity)


# The figures are from NVIDIA's data sheets, for the SXM cards with 80 GB.
CARDS = {"A100": Card(DATA_SHEET["A100"], 2.039), "H100": Card(DATA_SHEET["H100"], 3.35)}


class Mask(NamedTuple):
    causal: bool = False
    pattern: Callable[..., BlockMask] | None = None


def _local_and_global(seqlen: int, *, block_size: int) -> BlockMask:
    return BlockMask.local(seqlen, block_size=block_size) | BlockMask.global_blocks(seqlen, block_size=block_size)


MASKS = {
    "none": Mask(),
    "causal": Mask(causal=True),
    "local": Mask(pattern=BlockMask.local),
    "global": Mask(pattern=BlockMask.global_blocks),
    "local + global": Mask(pattern=_local_and_global),
    "butterfly": Mask(pattern=BlockMask.butterfly),
    "causal butterfly": Mask(causal=True, pattern=BlockMask.butterfly),
}


def paper_blocks(sram_kb: int, head_dim: int) -> tuple[int, int]:
    """Return (Br, Bc) by Algorithm 1: Bc = M / 4d and Br = min(Bc, d), rounded down to sizes that the kernels take.

    M counts float32 numbers, the widest on chip, so these tiles fit unless the smallest ones do not.
    """
    keys = max(sram_kb * KB // FLOAT // (4 * head_dim), SMALLEST_BLOCK)
    block_k = 1 << (keys.bit_length() - 1)
    return min(block_k, head_dim), block_k


@dataclass(frozen=True)
class Setting:
    seqlen: int = 1024
    head_dim: int = 64
    block_q: int = 128
    block_k: int = 128
    sram_kb: int = 256
    by_rule: bool = False  # If set, the first paper's rule takes the place of block_q and block_k.
    mask: str = "none"
    card: str = "H100"

    def __post_init__(self) -> None:
        for name in ("seqlen", "head_dim", "block_q", "block_k"):
            size = getattr(self, name)
            if not isinstance(size, int) or size < SMALLEST_BLOCK or size.bit_count() != 1:
                raise ValueError(f"{name} must be a power of two from {SMALLEST_BLOCK}, got {size!r}")
        if not isinstance(self.sram_kb, int) or self.sram_kb < 1:
            raise ValueError(f"sram_kb must be a positive integer, got {self.sram_kb!r}")
        for name, known in (("mask", MASKS), ("card", CARDS)):
            if getattr(self, name) not in known:
                raise ValueError(f"{name} must be one of {list(known)}, got {getattr(self, name)!r}")

    @property
    def tile(self) -> tuple[int, int]:
        """Return the tile's (queries, keys). No tile is longer than the sequence."""
        block_q, block_k = paper_blocks(self.sram_kb, self.head_dim) if self.by_rule else (self.block_q, self.block_k)
        return min(block_q, self.seqlen), min(block_k, self.seqlen)

    @property
    def pattern_block(self) -> int:
        """A tile lies inside one block of a pattern, so long tiles make the pattern coarser."""
        return max(PATTERN_BLOCK, *self.tile)

    @property
    def on_chip(self) -> dict[str, int]:
        """Return the bytes that one step holds.

        v1 and v2 hold the same things, but keep different ones between steps.
        """
        block_q, block_k = self.tile
        return {
            "Q": block_q * self.head_dim * HALF,
            "K, V": 2 * block_k * self.head_dim * HALF,
            "running O, m, l": block_q * (self.head_dim + 2) * FLOAT,
            "S, P": block_q * block_k * FLOAT,  # P overwrites S
        }

    @property
    def fits(self) -> bool:
        return sum(self.on_chip.values()) <= self.sram_kb * KB


class Walk(NamedTuple):
    """Both arrays are (blocks of queries, blocks of keys). v1 goes down the columns, and v2 along the rows."""

    visited: NDArray[np.bool_]
    cut: NDArray[np.bool_]  # These tiles are computed whole, although the mask hides a part of them.


def walk(setting: Setting) -> Walk:
    block_q, block_k = setting.tile
    mask = MASKS[setting.mask]
    size = setting.pattern_block
    rows, cols = (np.arange(0, setting.seqlen, block, dtype=np.int32) for block in setting.tile)
    visited = np.ones((len(rows), len(cols)), bool)
    if mask.pattern:
        blocks = mask.pattern(setting.seqlen, block_size=size).blocks.numpy()
        visited = blocks.repeat(size // block_k, 1).repeat(size // block_q, 0)
    if not mask.causal:
        return Walk(visited, np.zeros(visited.shape, bool))
    visited &= cols < rows[:, None] + block_q
    return Walk(visited, visited & (cols + block_k - 1 > rows[:, None]))


class Cost(NamedTuple):
    flops: int  # The two matmuls are counted, on hidden scores too where those are computed.
    parts: dict[str, int]  # HBM bytes

    @property
    def moved(self) -> int:
        return sum(self.parts.values())

    @property
    def intensity(self) -> float:
        return self.flops / self.moved

    def microseconds(self, card: Card) -> float:
        """Return the time at the roofline's limit, assuming enough heads to fill the card."""
        return self.flops / card.roof(self.intensity) / 1e6


@functools.lru_cache(maxsize=256)
def costs(setting: Setting) -> dict[str, Cost]:
    seqlen = setting.seqlen
    head_dim = setting.head_dim
    block_q, block_k = setting.tile
    visited = walk(setting).visited
    tile = setting.on_chip
    matrix = seqlen * head_dim * HALF
    steps, rows, cols = (int(np.count_nonzero(x)) for x in (visited, visited.any(1), visited.any(0)))
    flops = 4 * steps * block_q * block_k * head_dim

    thin = {"Q": matrix, "K, V": 2 * matrix, "output": matrix}
    standard = standard_bytes(seqlen, head_dim, backward=False, mask=setting.mask != "none", dropout=False)
    writes = 2 if MASKS[setting.mask].pattern else 1  # A sparse v1 clears its results first.
    v1 = {
        "Q": steps * tile["Q"],
        "K, V": cols * tile["K, V"],
        "output": writes * (matrix + 3 * seqlen * FLOAT),  # O, LSE, m and l
        # They are written out and read back between two steps of a row.
        "running O, m, l": 2 * (steps - rows) * tile["running O, m, l"],
    }
    v2 = {"Q": matrix, "K, V": steps * tile["K, V"], "output": matrix + seqlen * FLOAT}  # O and LSE
    return {
        "standard": Cost(4 * seqlen**2 * head_dim, thin | {"S, P": standard - sum(thin.values())}),
        "v1": Cost(flops, v1),
        "v2": Cost(flops, v2),
        V2_CACHED: Cost(flops, v2 | {"K, V": v1["K, V"]}),
    }
