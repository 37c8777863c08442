"""The arguments that v3's kernels share: tensor maps, the tile scheduler, the lengths, the score mod and the epilogue.

An object here works out once whatever follows from a call's shapes, and each call then adds only its addresses. Where a
method returns a tensor beside an argument, the kernel reads that tensor, so the caller must keep it until the launch.
"""

import contextlib
import functools
import math
import struct
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch import allocator, current_stream
from ..jit import driver
from ..jit.compiler import Program
from ..jit.structs import address, packer
from ..params import AttentionParams, Result
from .codegen import SHARED, program
from .config import low_bits_shape
from .geometry import Geometry, Layout, new_layout
from .launches import Launches, Remembered
from .sparse.lists import TileLists

LOG2_E = math.log2(math.e)
FAR = 2**30  # As in cuda_common/tma.cuh.
BOUNDS_THREADS = 256
TAIL_BYTES = 40 * 2**20  # How much of K and V the heads of the forward's tail may have, to stay in L2.

pack_tile_scheduler = packer("TileScheduler", *SHARED)
pack_seqlens = packer("Seqlens", *SHARED)
pack_forward_scheduler = packer("ForwardTileScheduler", *SHARED)
pack_score_mod = packer("ScoreModParams", *SHARED)
pack_low_bits = packer("LowBits", *SHARED)
pack_epilogue = packer("Epilogue", *SHARED)
pack_bounds = packer("Arguments", *SHARED, main="bounds.cu")


class TensorMaps(Remembered[bytes]):
    """The TMA maps of one layout for slabs of `rows` rows, by the tensor's address.

    The driver takes longer to encode a map than to launch a kernel, and torch's allocator hands a model the same
    addresses again and again.
    """

    def __init__(self, layout: Layout, rows: int, varlen: bool = False) -> None:
        (batch, seqlen, heads, channels), strides, size = layout
        words, (batch_bytes, row_bytes, head_bytes) = channels * size // 2, (size * stride for stride in strides)
        self.sizes: tuple[int, ...] = (words, seqlen, heads, batch)
        self.byte_strides: tuple[int, ...] = (row_bytes, head_bytes, batch_bytes)
        self.box: tuple[int, ...] = (64 if size == 2 else min(words, 64), rows, 1, 1)
        if varlen:
            # cuda_common/tma.cuh explains the five axes. The last has to go backwards, and a stride cannot be negative.
            # But addresses wrap at 2**64, which divides FAR * 2**35.
            self.sizes = (words, FAR, heads, seqlen + 1, FAR + 1)
            self.byte_strides = (row_bytes, head_bytes, row_bytes, -row_bytes % 2**35)
            self.box = (*self.box, 1)

    def __missing__(self, address: int) -> bytes:
        return self.keep(address, driver.tensor_map(address, self.sizes, self.byte_strides, self.box))


def driver_refuses_varlen_maps() -> bool:
    """A varlen map's axes overlap, which the driver need not accept. A failure of the plain map has another cause."""
    accepted = []
    for varlen in (False, True):
        with contextlib.suppress(RuntimeError):
            TensorMaps(new_layout((1, 128, 2, 64)), 64, varlen)[2**40]
            accepted.append(varlen)
    return accepted == [False]


def _has_free_scores(params: AttentionParams) -> bool:
    """AttentionParams.changes_scores_freely, within the few files that a repeated call passes through."""
    return params.bias is not None or params.score_mod is not None


def launches_key(params: AttentionParams, stream: int, *tensors: Tensor | None) -> Hashable | None:
    """All that can differ between two runs of a prepared pass, which reads and writes `tensors` and those in `params`.

    It is None if the pass makes further tensors as it packs its arguments, or may capture them.
    """
    if not (params.bias is params.block_mask is params.score_mod is params.mask_mod is params.alibi_slopes is None):
        return None
    if torch.cuda.is_current_stream_capturing():
        return None
    key: list[Hashable] = [0 if x is None else x.data_ptr() for x in (*tensors, params.seed, params.sinks)]
    if (mask := params.mask) is not None:
        key += mask.data_ptr(), mask.shape, mask.stride()
    if (varlen := params.varlen) is not None:
        key += varlen.cu_seqlens_q.data_ptr(), varlen.cu_seqlens_k.data_ptr()
    return stream, params.scale, params.softcap, params.dropout_p, *key


def score_unit(params: AttentionParams) -> float:
    """The factor that takes a kernel's scores to natural units."""
    return 1.0 if _has_free_scores(params) else params.softcap or params.scale


def score_mod_arguments(params: AttentionParams) -> bytes:
    slopes, varlen, unit = params.alibi_slopes, params.varlen, score_unit(params)
    if slopes is params.sinks is params.seed is params.softcap is params.score_mod is params.mask_mod is None:
        return b""  # The packer fills it up with zeros.
    return pack_score_mod(
        alibi_slopes=address(slopes),
        sinks=address(params.sinks),
        seed=address(params.seed),
        slope_stride=slopes.shape[1] if slopes is not None and len(slopes) > 1 else 0,
        last_batch=0 if varlen is None else max(len(varlen.cu_seqlens_q) - 2, 0),
        scale_over_cap=params.scale / (params.softcap or params.scale),
        inverse_unit=1 / unit,
        drop_below=params.drop_below,
    )


def low_bits_arguments(low_bits: Tensor | None) -> bytes:
    return b"" if low_bits is None else pack_low_bits(data=low_bits.data_ptr(), groups=low_bits.shape[2])


@functools.cache
def processors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def counter_of(x: Tensor, stream: int) -> tuple[int, Tensor | None]:
    """A zeroed counter's address, on x's device. A captured graph may be replayed on any stream, so it has its own."""
    if torch.cuda.is_current_stream_capturing():
        counter = x.new_zeros(1, dtype=torch.int32)
        return counter.data_ptr(), counter
    return driver.stream_counter(x.get_device(), stream), None


class TileScheduler:
    """Hands out the work tiles of a launch, which are `blocks` blocks of tokens in each head.

    A thread block increments a counter in global memory to get its next work tile. With `first_from_counter` it also
    gets its first one that way. Each SM holds `residents` thread blocks.
    """

    def __init__(
        self, geometry: Geometry, heads: int, blocks: int, spare_heads: int, first_from_counter: bool,
        residents: int = 1, sparse: bool = False,
    ) -> None:  # fmt: skip
        self.device, all_heads = geometry.device, geometry.q.shape[0] * heads
        work_tiles, sms = all_heads * blocks, processors(self.device) * residents
        self.grid = min(work_tiles, sms)
        # The tail evens out the end of an uneven kernel. It has a work tile for every SM, and `spare_heads` more.
        # A launch too short to even anything out is all tail.
        tail_heads = all_heads if work_tiles <= 2.5 * sms else min(sms // blocks + spare_heads, all_heads)
        self.tail_heads = tail_heads if geometry.causal or sparse else 1
        self._pack = functools.partial(
            pack_tile_scheduler,
            num_tiles=work_tiles,
            num_blocks=blocks,
            num_heads=heads,
            tail_heads=self.tail_heads,
            last_count=work_tiles - 1 + first_from_counter * self.grid,
        )

    def arguments(self, x: Tensor, stream: int) -> tuple[bytes, Tensor | None]:
        """`x` is any tensor on the device."""
        address, counter = counter_of(x, stream)
        return self._pack(counter=address), counter


class Seqlens:
    """The lengths and the window."""

    def __init__(self, geometry: Geometry) -> None:
        self.device, self.rows = geometry.device, geometry.varlen_rows
        (left, right), seqlen_q, seqlen_k = geometry.window or (0, 0), geometry.q.shape[1], geometry.k.shape[1]
        self._tokens = struct.pack("<2i", seqlen_q, seqlen_k)
        self._pack = functools.partial(
            pack_seqlens, seqlen_q=seqlen_q, seqlen_k=seqlen_k, window_left=left, window_right=right,
            num_sequences=self.rows,
        )  # fmt: skip
        self._dense = self._pack(bounds=0)
        self._new_bounds = allocator(self.device, (2, self.rows + 1), torch.int32)

    def blocks(self, tokens: int, block: int) -> int:
        """How many blocks a head has. For varlen sequences these are the slots that params.Varlen describes."""
        return tokens // block + self.rows if self.rows else -(-tokens // block)

    def allocate(self) -> Tensor | None:
        """The table of bounds, which only varlen sequences have."""
        return self._new_bounds() if self.rows else None

    def arguments(self, params: AttentionParams, bounds: Tensor | None, launches: Launches) -> bytes:
        """It adds the launch that fills the table."""
        if (varlen := params.varlen) is None or bounds is None:
            return self._dense
        arguments = pack_bounds(
            cu_seqlens=struct.pack("<2Q", varlen.cu_seqlens_q.data_ptr(), varlen.cu_seqlens_k.data_ptr()),
            bounds=bounds.data_ptr(),
            tokens=self._tokens,
            num_sequences=self.rows,
        )
        launches.add(_bounds_kernel(self.device), 2, arguments)
        return self._pack(bounds=bounds.data_ptr())


def bounds_program() -> Program:
    """The kernel uses neither a dtype nor a head dim, but its headers need both."""
    return program("bounds.cu", "v3/cuda", torch.float16, torch.float16, {"head_dim": 64})


@functools.cache
def _bounds_kernel(device: int) -> driver.Kernel:
    return driver.Kernel(bounds_program(), "v3_bounds", BOUNDS_THREADS, 4 * BOUNDS_THREADS)


class QueryTiling(NamedTuple):
    """How a kernel cuts a call into work tiles of queries."""

    block_q: int
    residents: int = 1
    first_row: int = 0  # ForwardTileScheduler in cuda/tile_scheduler.cuh explains this and the next two.
    splits: int = 1
    keys_per_split: int = 0
    sparse: bool = False


def first_row_of(geometry: Geometry, block_q: int) -> int:
    """Under the causal mask the last tile is the longest, so it is the first that should have idle consumers."""
    realigns = geometry.causal and not (geometry.varlen_rows or geometry.window)
    return -(-geometry.q.shape[1] % block_q // 64 * 64) if realigns else 0


class QueryScheduler:
    """Hands out work tiles of queries."""

    def __init__(self, geometry: Geometry, seqlens: Seqlens, tiling: QueryTiling) -> None:
        heads, blocks = geometry.q.shape[2] * tiling.splits, seqlens.blocks(geometry.q.shape[1], tiling.block_q)
        (_, seqlen_k, kv_heads, head_dim), _, itemsize = geometry.k
        fitting = TAIL_BYTES // (2 * seqlen_k * head_dim * itemsize)  # heads of K and V
        spare_heads = max(min(fitting - 1, 8), 2) * (heads // kv_heads)
        self._tiles = TileScheduler(
            geometry,
            heads,
            blocks,
            spare_heads,
            first_from_counter=False,
            residents=tiling.residents,
            sparse=tiling.sparse,
        )
        self.grid = self._tiles.grid
        self._pack = functools.partial(
            pack_forward_scheduler, gqa_group=heads // geometry.k.shape[2], first_row=tiling.first_row,
            num_splits=tiling.splits, keys_per_split=tiling.keys_per_split,
        )  # fmt: skip

    def arguments(self, x: Tensor, seqlens: bytes, stream: int, lists: bytes = b"") -> tuple[bytes, Tensor | None]:
        tiles, counter = self._tiles.arguments(x, stream)
        return self._pack(tiles=tiles, seqlens=seqlens, lists=lists), counter


class ForwardLaunch:
    """What the 16-bit and the FP8 forward share: the results, where they go, and in what order they are computed."""

    def __init__(
        self, kernel: driver.Kernel, geometry: Geometry, value_dim: int, dtype: torch.dtype, tiling: QueryTiling,
        lists: TileLists | None = None,
    ) -> None:  # fmt: skip
        batch, seqlen_q, heads, _ = geometry.q.shape
        self.kernel, self.device, heads = kernel, geometry.device, heads * tiling.splits
        out_shape = batch, seqlen_q, heads, value_dim
        self.new_out = allocator(self.device, out_shape, dtype)
        self.new_lse = allocator(self.device, (batch, heads, seqlen_q), torch.float32)
        self.new_stats = allocator(self.device, (batch, heads, 2, seqlen_q), torch.float32)
        self.no_stats = allocator(self.device, (0,), torch.float32)
        self.new_low_bits = allocator(self.device, low_bits_shape(out_shape), torch.int8)
        self.out_maps = TensorMaps(new_layout(out_shape), 16, geometry.varlen_rows > 0)
        self.seqlens = Seqlens(geometry)
        self.scheduler = QueryScheduler(geometry, self.seqlens, tiling)
        self.lists = lists
        self.remembered = Remembered[Launches]()

    def run(
        self, q: Tensor, params: AttentionParams, pack: Callable[[bytes, bytes], bytes],
        inputs: tuple[Tensor, ...] | None = None, overlapped: Launches | None = None,
    ) -> Result:  # fmt: skip
        """`pack` makes the kernel's arguments from those of the epilogue and those of the scheduler.

        If `inputs` holds the tensors whose addresses `pack` adds, the launches are remembered.
        The kernel may start while the last of the `overlapped` launches still runs.
        """
        out, lse = self.new_out(), self.new_lse()
        stats = self.new_stats() if params.return_max or _has_free_scores(params) else self.no_stats()
        low_bits = self.new_low_bits() if params.saves_low_bits else None
        bounds, words = self.seqlens.allocate(), () if self.lists is None else self.lists.allocate()
        stream = current_stream(self.device)
        key = inputs and launches_key(params, stream, *inputs, out, lse, stats, low_bits, bounds, *words)
        if (launches := self.remembered.get(key)) is None:
            launches = Launches()
            epilogue = pack_epilogue(
                map=self.out_maps[out.data_ptr()], out=out.data_ptr(), lse=lse.data_ptr(),
                low_bits=low_bits_arguments(low_bits), stats=stats.data_ptr(),
            )  # fmt: skip
            seqlens = self.seqlens.arguments(params, bounds, launches)
            lists = b"" if self.lists is None else self.lists.arguments(params, seqlens, words, launches)
            scheduler, _counter = self.scheduler.arguments(q, seqlens, stream, lists)
            launches += overlapped or ()
            launches.add(self.kernel, self.scheduler.grid, pack(epilogue, scheduler), bool(overlapped))
            self.remembered.keep(key, launches)
        launches.run(stream)
        return Result(out, lse, stats, low_bits)
