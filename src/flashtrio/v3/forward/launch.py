"""Launching cuda/forward.cu."""

import functools
import math
import struct

from torch import Tensor

from ...jit import driver
from ...params import Result, Scoring
from ..arguments import Launch
from ..codegen import Variant, forward_program
from ..config import features_of, packed_changes, unit_of
from ..maps import mapped
from .config import Tiles, forward_tiles, widths

# struct Arguments: three tensor maps, Output, Schedule, Changes and the unit of scores, twice.
ARGUMENTS = struct.Struct("<128s128s128s 192s 72s 48s ff")


def forward(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, tiles: Tiles | None = None) -> Result:
    value_dim, features, unit = v.shape[3], features_of(scoring, sinks=True), unit_of(scoring)
    width, value_width = widths(q.shape[3], value_dim)
    tiles = tiles or forward_tiles(width, scoring.causal, k.shape[1], features, value_dim)
    variant = Variant(q.dtype, width, scoring.causal, tiles, features, value_width, scoring.saves_low_bits)
    kernel = _kernel(variant, q.get_device())
    launch, packed = Launch(q, k, value_dim, q.dtype, scoring, tiles.block_q), features.packed
    q, q_map = mapped(q, 64, packed)
    (k, k_map), (v, v_map) = mapped(k, tiles.block_k, packed), mapped(v, tiles.block_k, packed)
    structs = launch.output, launch.schedule, packed_changes(scoring)
    arguments = ARGUMENTS.pack(q_map, k_map, v_map, *structs, unit, unit * math.log2(math.e))
    kernel.launch(launch.order.blocks, arguments, launch.order.stream)
    return Result(launch.out, launch.lse, launch.lse.new_empty(0), launch.low_bits)


@functools.cache
def _kernel(variant: Variant, device: int) -> driver.Kernel:
    return driver.Kernel(forward_program(variant), "v3_forward", variant.tiles.threads, variant.shared_bytes)
