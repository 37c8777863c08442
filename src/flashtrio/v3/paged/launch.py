"""Compiling and launching cuda/paged.cu or cuda/latent.cu, and after either cuda/combine_splits.cu."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch import allocator, current_stream
from ...cuda_common.addressing import divisor, strided
from ...jit import driver
from ...jit.compiler import Program
from ...jit.structs import address, packer, pointer_setter
from ...layout import has_aligned_rows, tma_strides
from ...params import E4M3, AttentionParams, Cache, Reader, output_dtype
from .. import arguments
from ..arguments import TensorMaps
from ..codegen import SHARED, program
from ..config import LATENT_DIMS, NO_FEATURES, Features, widths
from ..geometry import Layout, score_features
from . import config
from .config import BOX_KEYS, Tiles, tiles_for
from .records import FOLDER, TABLES, by_head, pages_of, sequences_of

THREADS = 384  # The producer and two consumers.
SPLIT_BYTES = 40  # `Split` in cuda/paged_call.cuh. There are evenly many, so what follows them is aligned.
MAPS_BYTES = 256  # The two tensor maps lead the kernel's arguments.
pack_plan, pack_results, pack_call = (packer(name, *SHARED, FOLDER) for name in ("PlanParams", "Results", "PagedCall"))
pack_combine = packer("Arguments", *SHARED, FOLDER, main="combine_splits.cu")
RESULTS = {name: f"results.{name}" for name in ("out", "lse", "sinks", "splits", "partial_o", "stats")}
call_with_addresses = pointer_setter(
    "PagedCall", *SHARED, FOLDER, **RESULTS, **TABLES, counter="plan.counter", depths="depths", slopes="slopes",
    **{name: f"{name}.base" for name in ("q", "k", "v", "qv", "q_descale", "k_descale", "v_descale", "tree_mask")},
)  # fmt: skip
combine_with_addresses = pointer_setter(
    "Arguments", *SHARED, FOLDER, main="combine_splits.cu", **RESULTS, cu_seqlens_q="cu_seqlens_q"
)


class Variant(NamedTuple):
    q_dtype: torch.dtype
    head_dim: int
    value_dim: int
    cache_is_e4m3: bool
    tiles: Tiles
    features: Features = NO_FEATURES
    tree: bool = False

    @property
    def shared_bytes(self) -> int:
        return self.tiles.shared_bytes(self.head_dim, self.value_dim, self.cache_is_e4m3)


def paged_program(variant: Variant, main: str | None = None) -> Program:
    q_dtype, head_dim, value_dim, cache_is_e4m3, tiles, features, tree = variant
    constants = tiles._asdict() | {
        "head_dim": head_dim, "value_dim": value_dim, "shared_bytes": variant.shared_bytes, "consumers": 2,
        "half_dim": value_dim // 2 if (head_dim, value_dim) == LATENT_DIMS else 0,
        "lazy_max": True, "tree": tree, "cache_is_e4m3": cache_is_e4m3, "q_is_e4m3": q_dtype == E4M3,
        "out_is_bfloat16": output_dtype(q_dtype) == torch.bfloat16,
    }  # fmt: skip
    operands = torch.float16 if cache_is_e4m3 else q_dtype
    main = main or ("latent.cu" if (head_dim, value_dim) == LATENT_DIMS else "paged.cu")
    return program(main, FOLDER, operands, operands, constants, features)


def helper_program(main: str, dtype: torch.dtype) -> Program:
    """For a kernel that reads nothing of a variant but the dtype. Its headers need the rest."""
    return paged_program(Variant(dtype, 64, 64, False, tiles_for(64, 64, False)), main)


def combine_program(dtype: torch.dtype) -> Program:
    return helper_program("combine_splits.cu", dtype)


@functools.cache
def _kernel(variant: Variant, device: int) -> driver.Kernel:
    return driver.Kernel(paged_program(variant), "v3_paged", THREADS, variant.shared_bytes)


@functools.cache
def _combine_kernel(dtype: torch.dtype, threads: int, device: int) -> driver.Kernel:
    return driver.Kernel(combine_program(dtype), "v3_combine_splits", threads, 0)


class Division(NamedTuple):
    """What the host knows of how the work will be divided. It follows from the shapes alone."""

    grid: int
    slots: int  # for the splits' partial results
    slot_rows: int
    has_long: bool
    plan: bytes


def _division(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache, tiles: Tiles) -> Division:
    (_, seqlen_q, heads, _), kv_heads, capacity = q.shape, k.shape[2], cache.capacity(k)
    is_packed, group, grain = cache.cu_seqlens_q is not None, heads // kv_heads, tiles.block_k // 4
    sms = arguments.processors(q.get_device())
    short_tiles = -(-group * (1 if is_packed else seqlen_q) // tiles.block_q)
    overhead = tiles.overhead_keys // grain
    longest_line = cache.batch(q) * kv_heads * short_tiles * (capacity // grain + 1 + overhead)
    has_short = short_tiles <= config.MOST_SHORT_TILES and longest_line < 2**31 and not params.deterministic
    has_long = is_packed or not has_short
    long_slots = 2 * sms * (has_long and not params.deterministic)
    gang = config.gang_size(kv_heads, short_tiles, v.shape[3] * v.element_size(), sms)
    units, guesses = kv_heads * short_tiles // gang, not has_long and cache.starts is None and params.window is None
    grain_bytes = gang * grain * (k.shape[3] + v.shape[3]) * k.element_size()
    reach = min(capacity if params.window is None else sum(params.window) + 1, cache.chunk or capacity)
    plan = pack_plan(
        counter=0, gang_size=divisor(gang), short_tiles=divisor(short_tiles), has_short=has_short, gangs=sms // gang,
        units=units, long_slots=long_slots, reach=min(reach, capacity), overhead=overhead,
        least_run=config.LEAST_RUN_KEYS // grain + overhead, evict_first_line=config.EVICT_FIRST_BYTES // grain_bytes,
        guessed_run=-(-cache.batch(q) * units // (sms // gang)) * guesses, deterministic=params.deterministic,
    )  # fmt: skip
    return Division(sms, 2 * sms * has_short + long_slots, min(seqlen_q * group, tiles.block_q), has_long, plan)


def _tensor_maps(k: Tensor, v: Tensor, cache: Cache) -> tuple[TensorMaps, TensorMaps] | None:
    """None if the kernel has to gather all rows itself."""
    has_one_page = cache.page_table is None or cache.page_table.shape[1] == 1
    if k.dtype == E4M3 or k.shape[1] < BOX_KEYS or not (has_one_page or k.shape[1] % BOX_KEYS == 0):
        return None
    k_strides, v_strides = tma_strides(k), tma_strides(v)
    if k_strides is None or v_strides is None:
        return None
    k_layout, v_layout = Layout(k.shape, tuple(k_strides), 2), Layout(v.shape, tuple(v_strides), 2)
    return TensorMaps(k_layout, BOX_KEYS), TensorMaps(v_layout, BOX_KEYS)


def reader_for(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache) -> Reader:
    """For calls that differ from this one only in values and addresses. The caches' rows must be aligned."""
    if all(x is None or has_aligned_rows(x) for x in (q, cache.qv)):
        return _prepare(q, k, v, params, cache)

    def aligned(q: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        copy = functools.partial(torch.clone, memory_format=torch.contiguous_format)
        return copy(q), cache if cache.qv is None else cache._replace(qv=copy(cache.qv))

    def read_copies(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache) -> tuple[Tensor, Tensor]:
        q, cache = aligned(q, cache)
        return read(q, k, v, params, cache)

    q, cache = aligned(q, cache)
    read = _prepare(q, k, v, params, cache)
    return read_copies


def _prepare(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache) -> Reader:
    (q_batch, seqlen_q, heads, head_dim), (kv_heads, value_dim) = q.shape, v.shape[2:]
    device, dtype, is_e4m3 = q.get_device(), output_dtype(q.dtype), k.dtype == E4M3
    width, value_width = LATENT_DIMS if cache.qv is not None else widths(head_dim, value_dim)
    dims = width, value_width or width
    tiles, slopes, tree = tiles_for(*dims, is_e4m3), params.alibi_slopes, cache.tree_mask
    if tree is not None or score_features(params) != NO_FEATURES:
        tiles = tiles.with_room_for_features()
    kernel = _kernel(Variant(q.dtype, *dims, is_e4m3, tiles, score_features(params), tree is not None), device)
    division, maps = _division(q, k, v, params, cache, tiles), _tensor_maps(k, v, cache)
    threads = config.combine_threads(division.slot_rows * value_dim)
    combine = _combine_kernel(dtype, threads, device) if division.slots or cache.cu_seqlens_q is not None else None

    window = cache.window(q, k, params)
    results = pack_results(
        **dict.fromkeys(RESULTS, 0), group=divisor(heads // kv_heads), kv_heads=kv_heads, seqlen_q=seqlen_q,
        channels=value_dim, slot_rows=division.slot_rows, unit=params.score_factor,
    )  # fmt: skip
    layouts_and_options = pack_call(
        k_map=b"", v_map=b"", sequences=sequences_of(q, k, cache, window), plan=division.plan, pages=pages_of(k, cache),
        has_maps=maps is not None,
        k_bytes=head_dim * k.element_size(), v_bytes=value_dim * v.element_size(), q_bytes=head_dim * q.element_size(),
        k=strided(k), v=strided(v), q=strided(q), qv=b"" if cache.qv is None else strided(cache.qv), results=results,
        q_descale=by_head(cache.q_descale), k_descale=by_head(cache.k_descale), v_descale=by_head(cache.v_descale),
        tree_mask=b"" if tree is None else strided(tree), depths=0, slopes=0,
        slope_stride=0 if slopes is None or len(slopes) == 1 else heads,
        scale_over_cap=params.scale / params.score_factor,
    )  # fmt: skip
    pack = call_with_addresses(layouts_and_options)
    pack_for_combine = combine_with_addresses(
        pack_combine(
            results=results,
            cu_seqlens_q=0,
            row_runs=divisor(value_dim // 8),
            batch=cache.batch(q),
            slots=division.slots,
            threads=threads,
        )
    )

    # The workspace holds the slots' descriptions, then their partial outputs, then their statistics.
    rows = division.slots * division.slot_rows
    before_o = division.slots * SPLIT_BYTES
    before_stats = before_o + 4 * rows * value_dim
    new_workspace = allocator(device, (before_stats + 8 * rows,), torch.uint8)
    new_out = allocator(device, (q_batch, seqlen_q, heads, value_dim), dtype)
    new_lse = allocator(device, (q_batch, heads, seqlen_q), torch.float32)

    def read(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, cache: Cache) -> tuple[Tensor, Tensor]:
        out, lse, workspace, stream = new_out(), new_lse(), new_workspace(), current_stream(device)
        counter, _own = arguments.counter_of(q, stream) if division.has_long else (0, None)
        splits, k_address, v_address = workspace.data_ptr(), k.data_ptr(), v.data_ptr()
        shared = {
            "out": out.data_ptr(), "lse": lse.data_ptr(), "sinks": address(params.sinks), "splits": splits,
            "partial_o": splits + before_o, "stats": splits + before_stats, "cu_seqlens_q": address(cache.cu_seqlens_q),
        }  # fmt: skip
        call = pack(
            **shared, counter=counter, page_table=address(cache.page_table), depths=address(cache.depths),
            slopes=address(params.alibi_slopes), seqlens=address(cache.seqlens), starts=address(cache.starts),
            cu_seqlens_new=address(cache.cu_seqlens_new), q=q.data_ptr(), k=k_address, v=v_address,
            qv=address(cache.qv), q_descale=address(cache.q_descale), k_descale=address(cache.k_descale),
            v_descale=address(cache.v_descale), tree_mask=address(cache.tree_mask),
        )  # fmt: skip
        if maps is not None:
            call = maps[0][k_address] + maps[1][v_address] + call[MAPS_BYTES:]
        kernel.launch(division.grid, call, stream)
        if combine is not None:
            combine.launch(division.slots or division.grid, pack_for_combine(**shared), stream, overlaps=True)
        return out, lse

    return read
