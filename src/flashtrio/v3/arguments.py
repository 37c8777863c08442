"""The arguments that v3's kernels share: tensor maps, the tile scheduler, the lengths, the score mod and the epilogue.

An object here may own device memory that a kernel reads, so it must live until the launch.
"""

import contextlib
import functools
import struct

import torch
from torch import Tensor

from .._torch import current_stream
from ..jit import driver
from ..jit.compiler import Program
from ..jit.structs import address, packer
from ..layout import tma_strides, tma_strides_at
from ..params import AttentionParams
from .codegen import SHARED, program
from .config import LOW_BITS_GROUP, Features

FAR = 2**30  # As in cuda_common/tma.cuh.
BOUNDS_THREADS = 256

pack_tile_scheduler = packer("TileScheduler", *SHARED)
pack_seqlens = packer("Seqlens", *SHARED)
pack_forward_scheduler = packer("ForwardTileScheduler", *SHARED)
pack_score_mod = packer("ScoreModParams", *SHARED)
pack_low_bits = packer("LowBits", *SHARED)
pack_epilogue = packer("Epilogue", *SHARED)
pack_bounds = packer("Arguments", *SHARED, main="bounds.cu")


def features_of(params: AttentionParams, is_forward: bool) -> Features:
    return Features(
        varlen=params.varlen is not None,
        window=params.window is not None,
        softcap=params.softcap is not None,
        alibi=params.alibi_slopes is not None,
        dropout=params.dropout_p is not None,
        sinks=params.sinks is not None and is_forward,
        row_max=params.return_max is not None and is_forward,
    )


def score_unit(params: AttentionParams) -> float:
    """The factor that takes a kernel's scores to natural units."""
    return params.softcap or params.scale


def score_mod_arguments(params: AttentionParams) -> bytes:
    slopes, varlen, unit = params.alibi_slopes, params.varlen, score_unit(params)
    if slopes is None and params.sinks is None and params.seed is None and params.softcap is None:
        return b""  # The packer fills it up with zeros.
    return pack_score_mod(
        alibi_slopes=address(slopes),
        sinks=address(params.sinks),
        seed=address(params.seed),
        slope_stride=slopes.shape[1] if slopes is not None and len(slopes) > 1 else 0,
        last_batch=0 if varlen is None else max(len(varlen.cu_seqlens_q) - 2, 0),
        scale_over_cap=params.scale / unit,
        inverse_unit=1 / unit,
        drop_below=params.drop_below,
    )


def low_bits_arguments(low_bits: Tensor | None) -> bytes:
    return b"" if low_bits is None else pack_low_bits(data=low_bits.data_ptr(), groups=low_bits.shape[2])


@functools.cache
def processors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


class TileScheduler:
    """Hands out the work tiles of one launch, which are `blocks` blocks of tokens in each head.

    A thread block increments a counter in global memory to get its next work tile. With `first_from_counter` it also
    gets its first one that way. `x` is any tensor on the device.
    """

    def __init__(self, x: Tensor, batch: int, heads: int, blocks: int, causal: bool, first_from_counter: bool) -> None:
        device, work_tiles = x.get_device(), batch * heads * blocks
        self.stream = current_stream(device)
        self.grid = min(work_tiles, processors(device))
        # A captured graph may be replayed on any stream, so it gets a counter of its own.
        self._counter = x.new_zeros(1, dtype=torch.int32) if torch.cuda.is_current_stream_capturing() else None
        self.arguments = pack_tile_scheduler(
            counter=driver.stream_counter(device, self.stream) if self._counter is None else self._counter.data_ptr(),
            num_tiles=work_tiles,
            num_blocks=blocks,
            num_heads=heads,
            # The tail evens out the end of a causal kernel. It has a work tile for every SM, and two heads more.
            # A longer one would not fit in L2.
            tail_heads=min(processors(device) // blocks + 2, batch * heads) if causal else 1,
            last_count=work_tiles - 1 + first_from_counter * self.grid,
        )


class Seqlens:
    """The lengths and the window. For varlen sequences this launches the kernel that writes their bounds."""

    def __init__(self, q: Tensor, k: Tensor, params: AttentionParams) -> None:
        self._varlen, self._bounds, rows = params.varlen, None, 0
        if (varlen := params.varlen) is not None:
            rows, device = varlen.rows, q.get_device()
            self._bounds = varlen.cu_seqlens_q.new_empty((2, rows + 1))
            arguments = pack_bounds(
                cu_seqlens=struct.pack("<2Q", varlen.cu_seqlens_q.data_ptr(), varlen.cu_seqlens_k.data_ptr()),
                bounds=self._bounds.data_ptr(),
                tokens=struct.pack("<2i", q.shape[1], k.shape[1]),
                num_sequences=rows,
            )
            _bounds_kernel(device).launch(2, arguments, current_stream(device))
        left, right = params.window or (0, 0)
        bounds = 0 if self._bounds is None else self._bounds.data_ptr()
        self.arguments = pack_seqlens(
            seqlen_q=q.shape[1], seqlen_k=k.shape[1], window_left=left, window_right=right, bounds=bounds,
            num_sequences=rows,
        )  # fmt: skip

    def blocks(self, tokens: int, block: int) -> int:
        """How many blocks a head has."""
        return -(-tokens // block) if self._varlen is None else self._varlen.slots(tokens, block)


def bounds_program() -> Program:
    """The kernel uses neither a dtype nor a head dim, but its headers need both."""
    return program("bounds.cu", "v3/cuda", torch.float16, torch.float16, {"head_dim": 64})


@functools.cache
def _bounds_kernel(device: int) -> driver.Kernel:
    return driver.Kernel(bounds_program(), "v3_bounds", BOUNDS_THREADS, 4 * BOUNDS_THREADS)


class ForwardLaunch:
    """The results of one forward call, and the arguments that say where they go and in what order they are computed."""

    def __init__(
        self, q: Tensor, k: Tensor, value_dim: int, dtype: torch.dtype, params: AttentionParams, block_q: int
    ) -> None:
        batch, seqlen_q, heads, _ = q.shape
        self.out = q.new_empty((batch, seqlen_q, heads, value_dim), dtype=dtype)
        self.lse = q.new_empty((batch, heads, seqlen_q), dtype=torch.float32)
        self.stats = self.lse.new_empty((batch, heads, 2, seqlen_q) if params.return_max else 0)
        self.low_bits = None
        if params.saves_low_bits:  # config.low_bits_shape explains the layout.
            groups = -(-value_dim // LOW_BITS_GROUP)
            self.low_bits = q.new_empty((batch, heads, groups, seqlen_q, LOW_BITS_GROUP), dtype=torch.int8)
        self._seqlens = seqlens = Seqlens(q, k, params)
        blocks = seqlens.blocks(seqlen_q, block_q)
        self.scheduler = TileScheduler(q, batch, heads, blocks, params.causal, first_from_counter=False)
        self.epilogue = pack_epilogue(
            map=mapped(self.out, 16, params.varlen is not None)[1],
            out=self.out.data_ptr(),
            lse=self.lse.data_ptr(),
            low_bits=low_bits_arguments(self.low_bits),
            stats=self.stats.data_ptr(),
        )
        self.scheduler_arguments = pack_forward_scheduler(
            tiles=self.scheduler.arguments, seqlens=seqlens.arguments, gqa_group=heads // k.shape[2]
        )


def addressable(x: Tensor) -> tuple[Tensor, list[int]]:
    """`x`, or a copy if TMA cannot address it, and its (batch, seqlen, heads) strides."""
    strides = tma_strides(x)
    return addressable(x.clone(memory_format=torch.contiguous_format)) if strides is None else (x, strides)


def mapped(x: Tensor, rows: int, varlen: bool = False) -> tuple[Tensor, bytes]:
    """`x` or its copy, which must live until the launch, and its map for slabs of `rows` rows."""
    found = _tensor_map(x.data_ptr(), x.shape, x.stride(), x.element_size(), rows, varlen)
    return mapped(x.clone(memory_format=torch.contiguous_format), rows, varlen) if found is None else (x, found)


def driver_refuses_varlen_maps() -> bool:
    """A varlen map's axes overlap, which the driver need not accept. A failure of the plain map has another cause."""
    accepted = []
    for varlen in (False, True):
        with contextlib.suppress(RuntimeError):
            _tensor_map.__wrapped__(2**40, (1, 128, 2, 64), (16384, 128, 64, 1), 2, 64, varlen)
            accepted.append(varlen)
    return accepted == [False]


_strides = functools.lru_cache(maxsize=1024)(tma_strides_at)


@functools.lru_cache(maxsize=1024)  # torch's allocator hands a model the same addresses again and again.
def _tensor_map(
    address: int, shape: tuple[int, ...], all_strides: tuple[int, ...], size: int, rows: int, varlen: bool
) -> bytes | None:
    strides = _strides(address % 16, shape, all_strides, size)
    if strides is None:
        return None
    batch, seqlen, heads, channels = shape
    words, (batch_bytes, row_bytes, head_bytes) = channels * size // 2, (size * stride for stride in strides)
    box = (64 if size == 2 else min(words, 64), rows, 1, 1)
    if not varlen:
        return driver.tensor_map(address, (words, seqlen, heads, batch), (row_bytes, head_bytes, batch_bytes), box)
    # cuda_common/tma.cuh explains the five axes. The last has to go backwards, and a stride cannot be negative. But
    # addresses wrap at 2**64, which divides FAR * 2**35.
    back = -row_bytes % 2**35
    sizes, byte_strides = (words, FAR, heads, seqlen + 1, FAR + 1), (row_bytes, head_bytes, row_bytes, back)
    return driver.tensor_map(address, sizes, byte_strides, (*box, 1))
