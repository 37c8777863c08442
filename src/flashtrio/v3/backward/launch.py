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
    Seqlens,
    TileScheduler,
    addressable,
    features_of,
    low_bits_arguments,
    mapped,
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
    (batch, seqlen_q, heads, head_dim), value_dim, device = q.shape, v.shape[3], q.get_device()
    (width, value_width), features = widths(head_dim, value_dim), features_of(params, is_forward=False)
    tiles = tiles or backward_tiles(width, features)
    variant = Variant(q.dtype, width, params.causal, params.deterministic, tiles, features, value_width)
    seqlens, stream, side = Seqlens(q, k, params), current_stream(device), (q.dtype, width, tiles, features)
    m_blocks = seqlens.blocks(seqlen_q, tiles.block_q)
    count, pieces = batch * heads * m_blocks, tiles.pieces(width)

    lse_delta_operand = q.new_empty((count, tiles.lse_delta_bytes), dtype=torch.uint8)
    lse_delta_float32 = q.new_empty((count, 2, tiles.block_q), dtype=torch.float32)
    dq_accum = q.new_empty((count, tiles.block_q, width), dtype=torch.float32)
    dq_semaphores = q.new_empty((count, pieces), dtype=torch.int32)
    workspace = pack_workspace(
        lse_delta_operand=lse_delta_operand.data_ptr(), lse_delta_float32=lse_delta_float32.data_ptr(),
        dq_accum=dq_accum.data_ptr(), dq_semaphores=dq_semaphores.data_ptr(), num_heads=heads, num_m_blocks=m_blocks,
    )  # fmt: skip

    dout, (batch_stride, row_stride, head_stride) = addressable(dout)
    out = addressable(result.out.contiguous())[0]
    delta = None if params.sinks is None else torch.empty_like(result.lse)
    preprocess = pack_preprocess(
        workspace=workspace, seqlens=seqlens.arguments, low_bits=low_bits_arguments(result.low_bits),
        out=out.data_ptr(), dout=dout.data_ptr(), lse=result.lse.data_ptr(), dlse=address(dlse), deltas=address(delta),
        batch_stride=batch_stride // 8, row_stride=row_stride // 8, head_stride=head_stride // 8,
        inverse_unit=1 / score_unit(params),
    )  # fmt: skip
    _side_kernel("preprocess", *side, value_dim, device).launch(count, preprocess, stream)

    dk, dv = _run_main(variant, dout, q, k, v, workspace, seqlens, params)

    del lse_delta_operand, lse_delta_float32, dq_semaphores  # Allocating dQ is the peak of memory.
    dq = q.new_empty(q.shape)
    dq_map = mapped(dq, tiles.piece_rows(width), features.varlen)[1]
    postprocess = pack_postprocess(dq=dq_map, workspace=workspace, seqlens=seqlens.arguments, scale=params.scale)
    _side_kernel("postprocess", *side, value_dim, device).launch(count * pieces, postprocess, stream)
    return Gradients(dq, dk, dv, None, delta)


def _run_main(
    variant: Variant, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, workspace: bytes, seqlens: Seqlens,
    params: AttentionParams,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (batch, seqlen_k, kv_heads, _), tiles, device = k.shape, variant.tiles, k.get_device()
    n_blocks, group, varlen = seqlens.blocks(seqlen_k, tiles.block_k), q.shape[2] // kv_heads, variant.features.varlen
    # A deterministic call must split in the same way whatever the batch size.
    work_tiles = (1 if variant.deterministic else batch) * kv_heads * n_blocks
    wanted = -(-WORK_TILES_WANTED * arguments.processors(device) // work_tiles)
    splits = 1 if varlen and variant.deterministic else _group_splits(group, wanted)
    dk, dv = (x.new_empty((batch, seqlen_k, kv_heads * splits, x.shape[3])) for x in (k, v))

    stored_rows = 16 if variant.head_dim <= NARROW_LIMIT else tiles.block_k
    (q, q_map), (dout, dout_map) = mapped(q, tiles.block_q, varlen), mapped(dout, tiles.block_q, varlen)
    (k, k_map), (v, v_map) = mapped(k, tiles.block_k, varlen), mapped(v, tiles.block_k, varlen)
    scheduler = TileScheduler(k, batch, kv_heads * splits, n_blocks, variant.causal, first_from_counter=True)
    unit = score_unit(params)
    main = pack_main(
        q=q_map, dout=dout_map, k=k_map, v=v_map,
        dk=mapped(dk, stored_rows, varlen)[1], dv=mapped(dv, stored_rows, varlen)[1],
        workspace=workspace, scheduler=pack_scheduler(tiles=scheduler.arguments, seqlens=seqlens.arguments),
        score_mod=score_mod_arguments(params), heads_per_split=group // splits, num_splits=splits,
        scale=params.scale, unit=unit, unit_log2=unit * math.log2(math.e),
    )  # fmt: skip
    _kernel(variant, device).launch(scheduler.grid, main, scheduler.stream)
    if splits > 1:
        dk, dv = (x.unflatten(2, (kv_heads, splits)).sum(3) for x in (dk, dv))
    return dk, dv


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
