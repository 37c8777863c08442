"""Launching cuda/forward.cu."""

import functools
import math
import struct

import torch
from torch import Tensor

from ..jit.cache import cached_cubin
from ..jit.driver import Kernel, stream_counter, tensor_map
from ..layout import tma_strides
from ..scoring import Result, Scoring
from .source import Variant, forward_program
from .table import Tiles, forward_tiles

# struct Arguments: three tensor maps; Output; Schedule; two scales. Padded to the maps' alignment of 64 bytes.
ARGUMENTS = struct.Struct("<128s128s128s 128sQQ48x QiiiiII ff24x")
BUNDLE_WAVES = 2  # a causal bundle holds this many jobs for each SM: enough to even out the end, and they fit in L2


def forward(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, tiles: Tiles | None = None) -> Result:
    batch, seqlen_q, heads, head_dim = q.shape
    _, seqlen_k, kv_heads, _ = k.shape
    tiles = tiles or forward_tiles(head_dim, scoring.causal, seqlen_k)
    device = q.device.index
    kernel, processors = _load(Variant(q.dtype, head_dim, scoring.causal, tiles), device)
    out = q.new_empty(q.shape)
    lse = q.new_empty((batch, heads, seqlen_q), dtype=torch.float32)
    (q, q_map), (k, k_map), (v, v_map) = _mapped(q, 64), _mapped(k, tiles.block_k), _mapped(v, tiles.block_k)

    # A captured graph may be replayed on any stream, so it gets a ticket counter of its own.
    stream = torch.cuda.current_stream(device).cuda_stream
    counter = q.new_zeros(1, dtype=torch.int32) if torch.cuda.is_current_stream_capturing() else None
    tickets = stream_counter(device, stream) if counter is None else counter.data_ptr()
    query_blocks = -(-seqlen_q // tiles.block_q)
    jobs = batch * heads * query_blocks
    bundle = -(-BUNDLE_WAVES * processors // query_blocks) if scoring.causal else 1

    arguments = ARGUMENTS.pack(
        q_map, k_map, v_map,
        _mapped(out, 16)[1], out.data_ptr(), lse.data_ptr(),
        tickets, seqlen_q, seqlen_k, heads, heads // kv_heads, jobs, bundle,
        scoring.scale, scoring.scale * math.log2(math.e),
    )  # fmt: skip
    kernel.launch(min(jobs, processors), arguments, stream)
    return Result(out, lse, lse.new_empty(0))


@functools.cache
def _load(variant: Variant, device: int) -> tuple[Kernel, int]:
    """The kernel, and the device's number of SMs."""
    threads, shared_bytes = 128 * (1 + variant.tiles.consumers), variant.tiles.shared_bytes(variant.head_dim)
    kernel = Kernel(cached_cubin(forward_program(variant)), "v3_forward", threads, shared_bytes)
    return kernel, torch.cuda.get_device_properties(device).multi_processor_count


def _mapped(x: Tensor, rows: int) -> tuple[Tensor, bytes]:
    """`x`, or a copy if TMA cannot address it, and its map for slabs of `rows` rows."""
    strides = tma_strides(x)
    if strides is None:
        return _mapped(x.clone(memory_format=torch.contiguous_format), rows)
    batch, seqlen, heads, head_dim = x.shape
    byte_strides = (2 * strides[1], 2 * strides[2], 2 * strides[0])
    return x, tensor_map(x.data_ptr(), (head_dim, seqlen, heads, batch), byte_strides, (64, rows, 1, 1))
