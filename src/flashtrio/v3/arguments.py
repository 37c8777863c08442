"""What the kernels share on the host: the structs Order, Sequences, Output and Schedule."""

import functools
import struct

import torch
from torch import Tensor

from ..jit import driver
from ..params import Scoring
from . import low_bits
from .codegen import bounds_program
from .config import address
from .maps import mapped

ORDER = struct.Struct("<QIIIII4x")
OUTPUT = struct.Struct("<128sQQ QI36x")  # padded to a tensor map's alignment of 64 bytes
SEQUENCES = struct.Struct("<ii ii Qi4x")
SCHEDULE = struct.Struct("<32s32si4x")
BOUNDS = struct.Struct("<QQQ iii4x")  # the Arguments of cuda/bounds.cu
BOUNDS_THREADS = 256


@functools.cache
def processors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def current_stream(device: int) -> int:
    """As torch's compiled code finds it. torch.cuda.current_stream takes many times as long."""
    return torch._C._cuda_getCurrentRawStream(device)


class Order:
    """The jobs of one launch: `ranks` blocks of tokens in each head. `x` is any tensor on the device.

    A thread block draws a ticket after each job, and with `draws_first` also for its first.
    """

    def __init__(self, x: Tensor, batch: int, heads: int, ranks: int, causal: bool, draws_first: bool) -> None:
        device, jobs = x.get_device(), batch * heads * ranks
        self.stream = current_stream(device)
        self.blocks = min(jobs, processors(device))
        # A captured graph may be replayed on any stream, so it gets a ticket counter of its own.
        self._counter = x.new_zeros(1, dtype=torch.int32) if torch.cuda.is_current_stream_capturing() else None
        tickets = driver.stream_counter(device, self.stream) if self._counter is None else self._counter.data_ptr()
        # Enough causal jobs for every SM and two heads more even out the end. More would not fit in L2.
        bundle = min(processors(device) // ranks + 2, batch * heads) if causal else 1
        self.packed = ORDER.pack(tickets, jobs, ranks, heads, bundle, jobs - 1 + draws_first * self.blocks)


class Sequences:
    """The lengths and the window. For packed sequences it launches the kernel that writes their bounds."""

    def __init__(self, q: Tensor, k: Tensor, scoring: Scoring) -> None:
        self._given, lengths, address, rows = scoring.sequences, (q.shape[1], k.shape[1]), 0, 0
        if (given := self._given) is not None:
            self._bounds, device = given.cu_seqlens_q.new_empty((2, given.rows + 1)), q.get_device()
            address, rows = self._bounds.data_ptr(), given.rows
            cu_seqlens = given.cu_seqlens_q.data_ptr(), given.cu_seqlens_k.data_ptr()
            _bounds_kernel(device).launch(2, BOUNDS.pack(*cu_seqlens, address, *lengths, rows), current_stream(device))
        self.packed = SEQUENCES.pack(*lengths, *(scoring.window or (0, 0)), address, rows)

    def ranks(self, tokens: int, block: int) -> int:
        """How many blocks a head has."""
        return -(-tokens // block) if self._given is None else self._given.slots(tokens, block)


@functools.cache
def _bounds_kernel(device: int) -> driver.Kernel:
    return driver.Kernel(bounds_program(), "v3_bounds", BOUNDS_THREADS, 4 * BOUNDS_THREADS)


class Launch:
    """The results of one forward call, and the part of its arguments that says where they go and in what order."""

    def __init__(
        self, q: Tensor, k: Tensor, value_dim: int, dtype: torch.dtype, scoring: Scoring, block_q: int
    ) -> None:
        batch, seqlen_q, heads, _ = q.shape
        self.out = q.new_empty((batch, seqlen_q, heads, value_dim), dtype=dtype)
        self.lse = q.new_empty((batch, heads, seqlen_q), dtype=torch.float32)
        self.low_bits, groups = None, 0
        if scoring.saves_low_bits:
            self.low_bits = q.new_empty(low_bits.shape_for(self.out), dtype=torch.int8)
            groups = self.low_bits.shape[2]
        self._sequences = Sequences(q, k, scoring)
        ranks = self._sequences.ranks(seqlen_q, block_q)
        self.order = Order(q, batch, heads, ranks, scoring.causal, draws_first=False)
        out_map = mapped(self.out, 16, scoring.sequences is not None)[1]
        self.output = OUTPUT.pack(out_map, self.out.data_ptr(), self.lse.data_ptr(), address(self.low_bits), groups)
        self.schedule = SCHEDULE.pack(self.order.packed, self._sequences.packed, heads // k.shape[2])
