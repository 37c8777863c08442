"""The tiles for few queries, and into how many parts their keys are split. Importing it needs no Triton."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..triton_common.config import TileConfig, tile_width

FEW_QUERIES = 16  # up to this many, `attention` comes here too
MOST_PARTS, FEWEST_KEYS = 128, 256  # of a sequence, and in a part
FEW_PARTS = 16  # up to this many are merged by a single warp

# For Hopper, up to 16 rows and 256 bytes of a key. About 64 KB in flight on each SM keeps HBM busy, and more slows it.
ALONE = TileConfig(block_q=16, block_k=64, warps=4, stages=3)  # for a program that has an SM to itself
SHARING = TileConfig(block_q=16, block_k=32, warps=2, stages=3)
SMALL_PAGES = TileConfig(block_q=16, block_k=128, warps=4, stages=2)  # each key then has a page to look up
# Float32 products run on the ordinary cores, with their operands in registers.
FLOAT32 = TileConfig(block_q=16, block_k=16, warps=8, stages=1)

STREAM_KEYS, STREAM_HEAD_DIMS = 16, (64, 128)  # in a block of cuda/stream.cu, and what it takes
# Keys that L2 evicts first leave other kernels' writes there, which spares their trip to HBM. In a call that reads
# much more than this, those writes leave anyway, one by one, and cost more.
PASSING_BYTES = 200 * 2**20


class Stream(NamedTuple):
    rows: int
    warps: int
    stages: int


class Job(NamedTuple):
    """What either kernel is told of its results and of the keys that a query sees."""

    out: Tensor  # with several parts, each one's O in float32, not normalised
    lse: Tensor  # and its m and l
    parts: int
    unit: float  # of m
    window: tuple[int, int]


class Work(NamedTuple):
    head_dim: int  # the larger of K's and V's
    dtype: torch.dtype
    heads: int  # of K, over the whole batch
    rows: int  # for each of those: the queries of all its query heads
    keys: int  # the most that a row can see
    page_size: int | None  # None if a sequence has one page


class Plan(NamedTuple):
    tiles: TileConfig
    parts: int


def plan_for(work: Work, hopper: bool, processors: int) -> Plan:
    """With 0 processors nothing is split, and the tiles do not follow the batch size."""
    row_bytes = tile_width(work.head_dim) * work.dtype.itemsize
    block_q = 16 if work.rows <= 16 or row_bytes > 512 or work.dtype == torch.float32 else 64
    programs = work.heads * -(-work.rows // block_q)
    # Two programs on an SM hide each other's waits. One nearly does, and needs no merge, unless it looks up pages.
    enough = work.page_size is None and programs >= 0.9 * processors
    parts = 1 if enough else max(min(2 * processors // programs, work.keys // FEWEST_KEYS, MOST_PARTS), 1)

    if work.dtype == torch.float32:
        return Plan(FLOAT32, parts)
    if not hopper or block_q > 16 or row_bytes > 256:
        return Plan(TileConfig(block_q, block_k=min(64, 2**14 // row_bytes), warps=4, stages=3 if hopper else 2), parts)
    if work.page_size is not None and work.page_size % SHARING.block_k:
        return Plan(SMALL_PAGES, parts)
    return Plan(SHARING if programs * parts > 1.75 * processors > 0 else ALONE, parts)


def stream_for(work: Work, processors: int) -> tuple[Stream, int] | None:
    """The CUDA kernel's sizes and the number of parts, if it takes this work."""
    whole_blocks = work.page_size is None or work.page_size % STREAM_KEYS == 0
    if work.dtype.itemsize != 2 or work.head_dim not in STREAM_HEAD_DIMS or work.rows > 16 or not whole_blocks:
        return None
    parts = processors // work.heads
    if 1 < parts <= FEW_PARTS // 2:  # two blocks on an SM even out sequences of unlike lengths
        parts = 2 * processors // work.heads
    parts = max(min(parts, work.keys // FEWEST_KEYS, MOST_PARTS), 1)
    blocks, rows = work.heads * parts, 8 if work.rows <= 8 else 16
    if blocks > 2 * processors:  # they then queue for the SMs. HBM is quickest with few sequences read at once
        return Stream(rows, warps=8, stages=2), parts
    too_little_in_flight = blocks * work.head_dim < 0.7 * 128 * processors
    return Stream(rows, warps=4, stages=3 if too_little_in_flight else 2), parts
