"""Launching cuda/forward.cu."""

import functools
import math
import struct

from torch import Tensor

from ..jit import driver
from ..scoring import Result, Scoring
from .launch import Launch, mapped
from .source import Variant, forward_program
from .table import Tiles, forward_tiles

# struct Arguments: three tensor maps, Output, Schedule and two scales. Padded to the maps' alignment of 64 bytes.
ARGUMENTS = struct.Struct("<128s128s128s 192s 48s ff8x")


def forward(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, tiles: Tiles | None = None) -> Result:
    head_dim, scale = q.shape[3], scoring.scale
    tiles = tiles or forward_tiles(head_dim, scoring.causal, k.shape[1])
    kernel = _kernel(Variant(q.dtype, head_dim, scoring.causal, tiles), q.get_device())
    launch = Launch(q, k, q.dtype, scoring.causal, tiles.block_q)
    (q, q_map), (k, k_map), (v, v_map) = mapped(q, 64), mapped(k, tiles.block_k), mapped(v, tiles.block_k)
    arguments = ARGUMENTS.pack(q_map, k_map, v_map, launch.output, launch.schedule, scale, scale * math.log2(math.e))
    kernel.launch(launch.order.blocks, arguments, launch.order.stream)
    return Result(launch.out, launch.lse, launch.lse.new_empty(0))


@functools.cache
def _kernel(variant: Variant, device: int) -> driver.Kernel:
    threads, shared_bytes = variant.tiles.threads, variant.tiles.shared_bytes(variant.head_dim)
    return driver.Kernel(forward_program(variant), "v3_forward", threads, shared_bytes)
