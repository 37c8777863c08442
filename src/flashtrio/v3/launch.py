"""What the forward kernels share on the host: tensor maps, and the structs Output and Schedule."""

import functools
import struct

import torch
from torch import Tensor

from ..jit import driver
from ..layout import tma_strides

OUTPUT = struct.Struct("<128sQQ48x")  # padded to a tensor map's alignment of 64 bytes
SCHEDULE = struct.Struct("<QiiiiII")
BUNDLE_WAVES = 2  # a causal bundle holds this many jobs for each SM: enough to even out the end, and they fit in L2


@functools.cache
def processors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def addressable(x: Tensor) -> tuple[Tensor, list[int]]:
    """`x`, or a copy if TMA cannot address it, and its (batch, seqlen, heads) strides."""
    strides = tma_strides(x)
    return addressable(x.clone(memory_format=torch.contiguous_format)) if strides is None else (x, strides)


def mapped(x: Tensor, rows: int) -> tuple[Tensor, bytes]:
    """`x` or its copy, which must live until the launch, and its map for slabs of `rows` rows."""
    x, strides = addressable(x)
    batch, seqlen, heads, channels = x.shape
    size = x.element_size()
    words, byte_strides = channels * size // 2, (size * strides[1], size * strides[2], size * strides[0])
    return x, driver.tensor_map(x.data_ptr(), (words, seqlen, heads, batch), byte_strides, (min(words, 64), rows, 1, 1))


class Launch:
    """The results of one forward call, and the part of its arguments that says where they go and in what order."""

    def __init__(self, q: Tensor, k: Tensor, dtype: torch.dtype, causal: bool, block_q: int) -> None:
        batch, seqlen_q, heads, _ = q.shape
        _, seqlen_k, kv_heads, _ = k.shape
        device = q.device.index
        self.out = q.new_empty(q.shape, dtype=dtype)
        self.lse = q.new_empty((batch, heads, seqlen_q), dtype=torch.float32)

        # A captured graph may be replayed on any stream, so it gets a ticket counter of its own.
        self.stream = torch.cuda.current_stream(device).cuda_stream
        self._counter = q.new_zeros(1, dtype=torch.int32) if torch.cuda.is_current_stream_capturing() else None
        tickets = driver.stream_counter(device, self.stream) if self._counter is None else self._counter.data_ptr()
        query_blocks = -(-seqlen_q // block_q)
        jobs = batch * heads * query_blocks
        bundle = -(-BUNDLE_WAVES * processors(device) // query_blocks) if causal else 1

        self.blocks = min(jobs, processors(device))
        self.output = OUTPUT.pack(mapped(self.out, 16)[1], self.out.data_ptr(), self.lse.data_ptr())
        self.schedule = SCHEDULE.pack(tickets, seqlen_q, seqlen_k, heads, heads // kv_heads, jobs, bundle)
