"""The tiles for few queries, and into how many parts their keys are split. Importing it needs no Triton."""

from typing import NamedTuple

import torch

from ...tiles.table import Tiles, tile_width

FEW_QUERIES = 16  # up to this many, `attention` comes here too
MOST_PARTS, FEWEST_KEYS = 128, 256  # of a sequence, and in a part
PROGRAMS_FOR_AN_SM = 2


class Plan(NamedTuple):
    tiles: Tiles
    parts: int


def plan_for(head_dim: int, dtype: torch.dtype, hopper: bool, rows: int, heads: int, keys: int, processors: int) -> Plan:
    """For `heads` heads of K over the batch, each with `rows` queries of all its query heads and at most `keys` keys."""
    row_bytes = tile_width(head_dim) * dtype.itemsize
    if dtype == torch.float32:  # its products run on the ordinary cores, with their operands in registers
        tiles = Tiles(block_q=16, block_k=16, warps=8, stages=1)
    else:
        block_q = 16 if rows <= 16 or row_bytes > 512 else 64
        tiles = Tiles(block_q, block_k=min(64, 2**14 // row_bytes), warps=4, stages=3 if hopper else 2)
    programs = heads * -(-rows // tiles.block_q)
    return Plan(tiles, max(min(PROGRAMS_FOR_AN_SM * processors // programs, keys // FEWEST_KEYS, MOST_PARTS), 1))
