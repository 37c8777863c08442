"""Launching the two kernels that make a call's lists of tiles, which cuda/tile_lists.cuh defines.

Nothing comes back to the host. Both passes make their own lists, since their tiles differ.
"""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch import allocator
from ...jit import driver
from ...jit.compiler import Program
from ...jit.structs import packer
from ...params import AttentionParams
from ..codegen import SHARED, program
from ..config import Features
from ..extras import extras_arguments
from ..geometry import Geometry
from ..launches import Launches

FOLDER = "v3/sparse/cuda"
THREADS = {"classify": 512, "list": 1024}
SHARED_BYTES = 3072
# A thread block of classify.cu takes as many tiles as leave it this many thread blocks, and at most one for each warp.
CLASSIFY_BLOCKS, MOST_TILES = 512, 16

pack_lists = packer("TileLists", *SHARED)
pack_plan = packer("Arguments", FOLDER, *SHARED)


class Tiling(NamedTuple):
    """How the main kernel walks the scores."""

    block_q: int
    block_k: int
    by_keys: bool = False  # A work tile is a block of keys.
    transposed: bool = False  # The rows of its scores are keys.
    deterministic: bool = False  # The work tiles add to dQ in turns.


class TileLists:
    def __init__(self, geometry: Geometry, features: Features, tiling: Tiling) -> None:
        (batch, seqlen_q, heads, _), seqlen_k, extras = geometry.q.shape, geometry.k.shape[1], features.extras
        batch, heads = batch if extras.by_batch else 1, heads if extras.by_head else 1
        m_blocks, n_blocks = -(-seqlen_q // tiling.block_q), -(-seqlen_k // tiling.block_k)
        lines, blocks = (n_blocks, m_blocks) if tiling.by_keys else (m_blocks, n_blocks)
        self._planes = planes = batch * heads
        self._tiles = tiles = planes * lines * blocks
        self._grid = -(-tiles // min(-(-tiles // CLASSIFY_BLOCKS), MOST_TILES))
        self._grid = min(self._grid | 1, tiles)  # An even stride would give a thread block one column of tiles.
        seen_words = n_blocks * tiling.block_k // 32 + 1
        rows = tiling.block_k if tiling.transposed else tiling.block_q
        # The arrays lie one after another in a single tensor of words, those with the widest elements first.
        sizes = {
            "heads": 4 * planes * lines, "bits": 4 * rows * tiles * extras.stored_bits, "entries": tiles,
            "turns": tiles * tiling.deterministic, "states": tiles, "counts": planes * lines,
        }  # fmt: skip
        self._starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
        self._new_words = allocator(geometry.device, (sum(sizes.values()),), torch.int32)
        self._new_seen = allocator(geometry.device, (planes, seen_words), torch.int32)
        self._pack = functools.partial(
            pack_lists, lines=lines, blocks=blocks, seen_words=seen_words, batch_stride=heads * extras.by_batch,
            head_stride=int(extras.by_head),
        )  # fmt: skip
        self._heads, self._masks = heads, extras.masks_alone()
        masks = Features(window=features.window, extras=self._masks)
        self._classify = _kernel(
            "classify", tiling._replace(deterministic=False), geometry.causal, masks, geometry.device
        )
        self._list = _kernel("list", tiling, False, Features(), geometry.device)

    def allocate(self) -> tuple[Tensor, ...]:
        return self._new_words(), self._new_seen().zero_()

    def arguments(
        self, params: AttentionParams, seqlens: bytes, allocated: tuple[Tensor, ...], launches: Launches
    ) -> bytes:
        """The main kernel's argument. It adds the launches that fill what was allocated."""
        words, seen = allocated
        at = {name: words.data_ptr() + 4 * start for name, start in self._starts.items()}
        states, counts = at.pop("states"), at.pop("counts")
        lists = self._pack(seen=seen.data_ptr(), **at)
        plan = pack_plan(
            lists=lists, seqlens=seqlens, states=states, counts=counts, heads=self._heads, tiles=self._tiles
        )
        launches.add(self._classify, self._grid, plan + extras_arguments(self._masks, params, 0, 0).argument)
        launches.add(self._list, self._planes, plan)
        return lists


def sparse_program(name: str, tiling: Tiling, causal: bool, features: Features) -> Program:
    """The kernels use neither a dtype nor a head dim, but their headers need both."""
    constants = {**tiling._asdict(), "head_dim": 64, "causal": causal}
    return program(f"{name}.cu", FOLDER, torch.float16, torch.float16, constants, features)


@functools.cache
def _kernel(name: str, tiling: Tiling, causal: bool, features: Features, device: int) -> driver.Kernel:
    return driver.Kernel(sparse_program(name, tiling, causal, features), f"v3_{name}", THREADS[name], SHARED_BYTES)
