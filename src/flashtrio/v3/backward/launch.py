"""Compiling and launching the backward's three kernels: the preprocess, the main kernel and the postprocess."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch import current_stream
from ...jit import driver
from ...jit.compiler import Program
from ...jit.structs import address, packer
from ...params import AttentionParams, Gradients, Result
from .. import arguments
from ..arguments import (
    Geometry,
    Layout,
    Seqlens,
    TensorMaps,
    TileScheduler,
    addressable,
    addressable_inputs,
    features_of,
    low_bits_arguments,
    new_layout,
    score_mod_arguments,
    score_unit,
)
from ..codegen import SHARED, constants_of, matmuls, program
from ..config import NO_FEATURES, Features, widths
from .config import NARROW_LIMIT, TileConfig, backward_tiles

FOLDER = "v3/backward/cuda"
PREPROCESS_THREADS = 256
WORK_TILES_WANTED = 3  # For each SM.

pack_workspace = packer("Workspace", *SHARED, FOLDER)
pack_scheduler = packer("BackwardTileScheduler", *SHARED)
pack_preprocess = packer("Arguments", *SHARED, FOLDER, main="preprocess.cu")
pack_main = packer("Arguments", *SHARED, FOLDER)
pack_postprocess = packer("Arguments", *SHARED, FOLDER, main="postprocess.cu")


class Variant(NamedTuple):
    dtype: torch.dtype
    head_dim: int
    causal: bool
    deterministic: bool
    tiles: TileConfig
    features: Features = NO_FEATURES
    value_dim: int | None = None  # if it is not head_dim

    @property
    def shared_bytes(self) -> int:
        return self.tiles.shared_bytes(self.head_dim, self.value_dim)


def backward(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Result,
    params: AttentionParams,
    tiles: TileConfig | None = None,
) -> Gradients:
    q, k, v, geometry = addressable_inputs(q, k, v, params)
    dout, dout_layout = addressable(dout)
    launch = prepare(geometry, dout_layout, q.dtype, features_of(params, is_forward=False), params.deterministic, tiles)
    return launch.run(dout, dlse, q, k, v, result, params)


class Launch:
    """The three kernels, with all of their arguments that follow from a call's shapes."""

    def __init__(
        self, geometry: Geometry, dout: Layout, dtype: torch.dtype, features: Features, deterministic: bool,
        tiles: TileConfig | None,
    ) -> None:  # fmt: skip
        (batch, seqlen_q, self.heads, head_dim), (_, seqlen_k, kv_heads, value_dim) = geometry.q.shape, geometry.v.shape
        (self.width, value_width), self.device, varlen = widths(head_dim, value_dim), geometry.device, features.varlen
        self.tiles = tiles = tiles or backward_tiles(self.width, features)
        variant = Variant(dtype, self.width, geometry.causal, deterministic, tiles, features, value_width)
        side = dtype, self.width, tiles, features, value_dim, self.device
        self.preprocess = _side_kernel("preprocess", *side)
        self.main = _kernel(variant, self.device)
        self.postprocess = _side_kernel("postprocess", *side)

        self.seqlens, self.pieces, self.dout_strides = Seqlens(geometry), tiles.pieces(self.width), dout.strides
        self.m_blocks = self.seqlens.blocks(seqlen_q, tiles.block_q)
        self.all_m_blocks = batch * self.heads * self.m_blocks
        n_blocks, group = self.seqlens.blocks(seqlen_k, tiles.block_k), self.heads // kv_heads
        # A deterministic call must split in the same way whatever the batch size.
        work_tiles = (1 if deterministic else batch) * kv_heads * n_blocks
        wanted = -(-WORK_TILES_WANTED * arguments.processors(self.device) // work_tiles)
        self.splits = 1 if varlen and deterministic else _group_splits(group, wanted)
        self.heads_per_split = group // self.splits
        self.scheduler = TileScheduler(geometry, kv_heads * self.splits, n_blocks, first_from_counter=True)

        self.dq_shape = geometry.q.shape
        self.dk_shape = (batch, seqlen_k, kv_heads * self.splits, head_dim)
        self.dv_shape = (batch, seqlen_k, kv_heads * self.splits, value_dim)
        stored_rows = 16 if self.width <= NARROW_LIMIT else tiles.block_k
        self.q_maps = TensorMaps(geometry.q, tiles.block_q, varlen)
        self.dout_maps = TensorMaps(dout, tiles.block_q, varlen)
        self.k_maps = TensorMaps(geometry.k, tiles.block_k, varlen)
        self.v_maps = TensorMaps(geometry.v, tiles.block_k, varlen)
        self.dq_maps = TensorMaps(new_layout(self.dq_shape), tiles.piece_rows(self.width), varlen)
        self.dk_maps = TensorMaps(new_layout(self.dk_shape), stored_rows, varlen)
        self.dv_maps = TensorMaps(new_layout(self.dv_shape), stored_rows, varlen)

    def run(
        self, dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result,
        params: AttentionParams,
    ) -> Gradients:  # fmt: skip
        tiles, count, stream, unit = self.tiles, self.all_m_blocks, current_stream(self.device), score_unit(params)
        seqlens, _bounds = self.seqlens.arguments(params, stream)
        lse_delta_operand = q.new_empty(count, tiles.lse_delta_bytes, dtype=torch.uint8)
        lse_delta_float32 = q.new_empty(count, 2, tiles.block_q, dtype=torch.float32)
        dq_accum = q.new_empty(count, tiles.block_q, self.width, dtype=torch.float32)
        dq_semaphores = q.new_empty(count, self.pieces, dtype=torch.int32)
        workspace = pack_workspace(
            lse_delta_operand=lse_delta_operand.data_ptr(), lse_delta_float32=lse_delta_float32.data_ptr(),
            dq_accum=dq_accum.data_ptr(), dq_semaphores=dq_semaphores.data_ptr(), num_heads=self.heads,
            num_m_blocks=self.m_blocks,
        )  # fmt: skip

        out = addressable(result.out.contiguous())[0]
        delta = None if params.sinks is None else torch.empty_like(result.lse)
        batch_stride, row_stride, head_stride = self.dout_strides
        preprocess = pack_preprocess(
            workspace=workspace, seqlens=seqlens, low_bits=low_bits_arguments(result.low_bits), out=out.data_ptr(),
            dout=dout.data_ptr(), lse=result.lse.data_ptr(), dlse=address(dlse), deltas=address(delta),
            batch_stride=batch_stride // 8, row_stride=row_stride // 8, head_stride=head_stride // 8,
            inverse_unit=1 / unit,
        )  # fmt: skip
        self.preprocess.launch(count, preprocess, stream)

        dk, dv = k.new_empty(*self.dk_shape), v.new_empty(*self.dv_shape)
        work_tiles, _counter = self.scheduler.arguments(k, stream)
        main = pack_main(
            q=self.q_maps[q.data_ptr()], dout=self.dout_maps[dout.data_ptr()], k=self.k_maps[k.data_ptr()],
            v=self.v_maps[v.data_ptr()], dk=self.dk_maps[dk.data_ptr()], dv=self.dv_maps[dv.data_ptr()],
            workspace=workspace, scheduler=pack_scheduler(tiles=work_tiles, seqlens=seqlens),
            score_mod=score_mod_arguments(params), heads_per_split=self.heads_per_split, num_splits=self.splits,
            scale=params.scale, unit=unit, unit_log2=unit * math.log2(math.e),
        )  # fmt: skip
        self.main.launch(self.scheduler.grid, main, stream)
        if self.splits > 1:
            dk, dv = (x.unflatten(2, (-1, self.splits)).sum(3) for x in (dk, dv))

        del lse_delta_operand, lse_delta_float32, dq_semaphores  # Allocating dQ is the peak of memory.
        dq = q.new_empty(*self.dq_shape)
        dq_map = self.dq_maps[dq.data_ptr()]
        postprocess = pack_postprocess(dq=dq_map, workspace=workspace, seqlens=seqlens, scale=params.scale)
        self.postprocess.launch(count * self.pieces, postprocess, stream)
        return Gradients(dq, dk, dv, None, delta)


prepare = functools.lru_cache(maxsize=256)(Launch)


def _group_splits(group: int, wanted: int) -> int:
    """A work tile sums dK and dV over a GQA group of query heads. With too few tiles for the SMs, groups are split."""
    return next((splits for splits in range(wanted, group) if group % splits == 0), group)


@functools.cache
def _kernel(variant: Variant, device: int) -> driver.Kernel:
    return driver.Kernel(backward_program(variant), "v3_backward", 384, variant.shared_bytes)


@functools.cache
def _side_kernel(
    name: str, dtype: torch.dtype, head_dim: int, tiles: TileConfig, features: Features, channels: int, device: int
) -> driver.Kernel:
    is_preprocess = name == "preprocess"
    threads, shared_bytes = (PREPROCESS_THREADS, 0) if is_preprocess else (128, 128 * tiles.piece_rows(head_dim))
    program = side_program(name, dtype, head_dim, tiles, features, channels)
    return driver.Kernel(program, f"v3_{name}", threads, shared_bytes)


def backward_program(variant: Variant) -> Program:
    dtype, head_dim, causal, deterministic, tiles, features, value_dim = variant
    constants = constants_of(tiles, causal=causal, deterministic=deterministic, value_dim=value_dim or head_dim)
    constants |= _layout(head_dim, tiles, features) | {"shared_bytes": variant.shared_bytes}
    return _program("narrow.cu" if head_dim <= NARROW_LIMIT else "wide.cu", dtype, constants, features)


def side_program(
    name: str,
    dtype: torch.dtype,
    head_dim: int,
    tiles: TileConfig,
    features: Features = NO_FEATURES,
    channels: int | None = None,
) -> Program:
    """`name` is "preprocess" or "postprocess". `channels` is the output's true head dim."""
    constants = _layout(head_dim, tiles, features) | {"out_channels": channels or head_dim}
    if name == "postprocess":  # It reads neither constant, so fixing them saves compiling variants.
        constants |= {"threads_subtract": False, "out_channels": head_dim}
    return _program(f"{name}.cu", dtype, constants, Features(varlen=features.varlen))


def _program(main: str, dtype: torch.dtype, constants: dict[str, int], features: Features) -> Program:
    """Adds the matmuls that subtract the LSE and delta, which are in bfloat16 whatever the dtype."""
    base = program(main, FOLDER, dtype, dtype, constants, features)
    header = f"namespace bfloat16 {{{matmuls(constants['block_q'], torch.bfloat16)}}}\n"
    return base._replace(files={**base.files, "wgmma_bfloat16.cuh": header})


def _layout(head_dim: int, tiles: TileConfig, features: Features) -> dict[str, int]:
    pieces = {"pieces": tiles.pieces(head_dim), "piece_rows": tiles.piece_rows(head_dim)}
    threads_subtract = features.p_factors > 0 and head_dim <= NARROW_LIMIT
    return {"head_dim": head_dim, "block_q": tiles.block_q, "threads_subtract": threads_subtract, **pieces}
