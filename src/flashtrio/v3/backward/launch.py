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
pack_preprocess = packer("Arguments", *SHARED, FOLDER, main="prepare.cu")
pack_main = packer("Arguments", *SHARED, FOLDER)
pack_postprocess = packer("Arguments", *SHARED, FOLDER, main="finish.cu")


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
    query_blocks = seqlens.blocks(seqlen_q, tiles.block_q)
    count, pieces = batch * heads * query_blocks, tiles.pieces(width)

    terms = q.new_empty((count, tiles.terms_bytes), dtype=torch.uint8)
    plain_terms = q.new_empty((count, 2, tiles.block_q), dtype=torch.float32)
    sums = q.new_empty((count, tiles.block_q, width), dtype=torch.float32)
    turns = q.new_empty((count, pieces), dtype=torch.int32)
    workspace = pack_workspace(
        terms=terms.data_ptr(), plain_terms=plain_terms.data_ptr(), sums=sums.data_ptr(), turns=turns.data_ptr(),
        heads=heads, query_blocks=query_blocks,
    )  # fmt: skip

    dout, (batch_stride, row_stride, head_stride) = addressable(dout)
    out = addressable(result.out.contiguous())[0]
    delta = None if params.sinks is None else torch.empty_like(result.lse)
    preprocess = pack_preprocess(
        workspace=workspace, sequences=seqlens.arguments, low_bits=low_bits_arguments(result.low_bits),
        out=out.data_ptr(), dout=dout.data_ptr(), lse=result.lse.data_ptr(), dlse=address(dlse), deltas=address(delta),
        batch_stride=batch_stride // 8, row_stride=row_stride // 8, head_stride=head_stride // 8,
        inverse_unit=1 / score_unit(params),
    )  # fmt: skip
    _side_kernel("prepare", *side, value_dim, device).launch(count, preprocess, stream)

    dk, dv = _run_main(variant, dout, q, k, v, workspace, seqlens, params)

    del terms, plain_terms, turns  # Allocating dQ is the peak of memory.
    dq = q.new_empty(q.shape)
    dq_map = mapped(dq, tiles.piece_rows(width), features.varlen)[1]
    postprocess = pack_postprocess(dq=dq_map, workspace=workspace, sequences=seqlens.arguments, scale=params.scale)
    _side_kernel("finish", *side, value_dim, device).launch(count * pieces, postprocess, stream)
    return Gradients(dq, dk, dv, None, delta)


def _run_main(
    variant: Variant, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, workspace: bytes, seqlens: Seqlens,
    params: AttentionParams,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (batch, seqlen_k, kv_heads, _), tiles, device = k.shape, variant.tiles, k.get_device()
    key_blocks, group, varlen = seqlens.blocks(seqlen_k, tiles.block_k), q.shape[2] // kv_heads, variant.features.varlen
    # A deterministic call must split in the same way whatever the batch size.
    work_tiles = (1 if variant.deterministic else batch) * kv_heads * key_blocks
    wanted = -(-WORK_TILES_WANTED * arguments.processors(device) // work_tiles)
    splits = 1 if varlen and variant.deterministic else _group_splits(group, wanted)
    dk, dv = (x.new_empty((batch, seqlen_k, kv_heads * splits, x.shape[3])) for x in (k, v))

    stored_rows = 16 if variant.head_dim <= NARROW_LIMIT else tiles.block_k
    (q, q_map), (dout, dout_map) = mapped(q, tiles.block_q, varlen), mapped(dout, tiles.block_q, varlen)
    (k, k_map), (v, v_map) = mapped(k, tiles.block_k, varlen), mapped(v, tiles.block_k, varlen)
    scheduler = TileScheduler(k, batch, kv_heads * splits, key_blocks, variant.causal, draws_first=True)
    unit = score_unit(params)
    main = pack_main(
        q=q_map, dout=dout_map, k=k_map, v=v_map,
        dk=mapped(dk, stored_rows, varlen)[1], dv=mapped(dv, stored_rows, varlen)[1],
        workspace=workspace, order=scheduler.arguments, sequences=seqlens.arguments,
        changes=score_mod_arguments(params), members=group // splits, parts=splits,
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
    threads, shared_bytes = (PREPROCESS_THREADS, 0) if name == "prepare" else (128, 128 * tiles.piece_rows(head_dim))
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
    """`name` is "prepare" or "finish". `channels` is the output's true head dim."""
    constants = _layout(head_dim, tiles, features) | {"out_channels": channels or head_dim}
    if name == "finish":  # it reads neither, so fewer of it need compiling
        constants |= {"reads_terms": False, "out_channels": head_dim}
    return _program(f"{name}.cu", dtype, constants, Features(varlen=features.varlen))


def _program(main: str, dtype: torch.dtype, constants: dict[str, int], features: Features) -> Program:
    """The terms are bfloat16 whatever the dtype."""
    base = program(main, FOLDER, dtype, dtype, constants, features)
    header = f"namespace bfloat16 {{{matmuls(constants['block_q'], torch.bfloat16)}}}\n"
    return base._replace(files={**base.files, "wgmma_bfloat16.cuh": header})


def _layout(head_dim: int, tiles: TileConfig, features: Features) -> dict[str, int]:
    pieces = {"pieces": tiles.pieces(head_dim), "piece_rows": tiles.piece_rows(head_dim)}
    reads_terms = features.p_factors > 0 and head_dim <= NARROW_LIMIT
    return {"head_dim": head_dim, "block_q": tiles.block_q, "reads_terms": reads_terms, **pieces}
