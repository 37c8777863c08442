"""Launching the backward's three kernels: prepare, the main one, and finish."""

import functools
import math
import struct

import torch
from torch import Tensor

from ...jit import driver
from ...scoring import Gradients, Result, Scoring
from ..launch import Order, addressable, current_stream, mapped, processors
from .source import Variant, backward_program, side_program
from .table import NARROW_LIMIT, Tiles, backward_tiles

# The structs of cuda/workspace.cuh and the three called Arguments, padded to a tensor map's alignment of 64 bytes.
WORKSPACE = struct.Struct("<QQQQII")
PREPARE = struct.Struct("<40s QQQQ QQQ if")
MAIN = struct.Struct("<128s128s128s128s128s128s 40s 32s iiii ff32x")
FINISH = struct.Struct("<128s 40s f20x")
PREPARE_THREADS = 256
JOBS_WANTED = 3  # for each SM


def backward(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Result,
    scoring: Scoring,
    tiles: Tiles | None = None,
) -> Gradients:
    batch, seqlen_q, heads, head_dim = q.shape
    tiles = tiles or backward_tiles(head_dim)
    variant, device = Variant(q.dtype, head_dim, scoring.causal, scoring.deterministic, tiles), q.get_device()
    query_blocks, stream = -(-seqlen_q // tiles.block_q), current_stream(device)
    count, pieces = batch * heads * query_blocks, tiles.pieces(head_dim)

    terms = q.new_empty((count, tiles.terms_bytes), dtype=torch.uint8)
    plain_terms = q.new_empty((count, tiles.block_q, 2), dtype=torch.float32)
    sums = q.new_empty((count, tiles.block_q, head_dim), dtype=torch.float32)
    turns = q.new_empty((count, pieces), dtype=torch.int32)
    workspace = WORKSPACE.pack(*(x.data_ptr() for x in (terms, plain_terms, sums, turns)), heads, query_blocks)

    (dout, strides), out = addressable(dout), addressable(result.out.contiguous())[0]
    addresses = out.data_ptr(), dout.data_ptr(), result.lse.data_ptr(), 0 if dlse is None else dlse.data_ptr()
    arguments = PREPARE.pack(workspace, *addresses, *(stride // 8 for stride in strides), seqlen_q, 1 / scoring.scale)
    _side_kernel("prepare", q.dtype, head_dim, tiles, device).launch(count, arguments, stream)

    dk, dv = _run_main(variant, dout, q, k, v, workspace, scoring.scale)

    del terms, plain_terms, turns  # before dQ is allocated, which is the peak
    dq = q.new_empty(q.shape)
    arguments = FINISH.pack(mapped(dq, tiles.piece_rows(head_dim))[1], workspace, scoring.scale)
    _side_kernel("finish", q.dtype, head_dim, tiles, device).launch(count * pieces, arguments, stream)
    return Gradients(dq, dk, dv)


def _run_main(
    variant: Variant, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, workspace: bytes, scale: float
) -> tuple[Tensor, Tensor]:
    (batch, seqlen_k, kv_heads, head_dim), tiles, device = k.shape, variant.tiles, k.get_device()
    key_blocks, group = -(-seqlen_k // tiles.block_k), q.shape[2] // kv_heads
    jobs = (1 if variant.deterministic else batch) * kv_heads * key_blocks  # equal bits whatever the batch
    parts = _parts(group, -(-JOBS_WANTED * processors(device) // jobs))
    dk, dv = (k.new_empty((batch, seqlen_k, kv_heads * parts, head_dim)) for _ in range(2))

    stored_rows = 16 if head_dim <= NARROW_LIMIT else tiles.block_k
    rows = 2 * [tiles.block_q] + 2 * [tiles.block_k] + 2 * [stored_rows]
    alive = list(map(mapped, (q, dout, k, v, dk, dv), rows))
    order = Order(k, batch, kv_heads * parts, key_blocks, variant.causal, draws_first=True)
    sizes = q.shape[1], seqlen_k, group // parts, parts
    maps = (tensor_map for _, tensor_map in alive)
    arguments = MAIN.pack(*maps, workspace, order.packed, *sizes, scale, scale * math.log2(math.e))
    _kernel(variant, device).launch(order.blocks, arguments, order.stream)
    if parts > 1:
        dk, dv = (x.unflatten(2, (kv_heads, parts)).sum(3) for x in (dk, dv))
    return dk, dv


def _parts(group: int, wanted: int) -> int:
    """A job sums dK and dV over a whole group of query heads. With too few jobs for the SMs, groups are cut up."""
    return next((parts for parts in range(wanted, group) if group % parts == 0), group)


@functools.cache
def _kernel(variant: Variant, device: int) -> driver.Kernel:
    return driver.Kernel(backward_program(variant), "v3_backward", 384, variant.tiles.shared_bytes(variant.head_dim))


@functools.cache
def _side_kernel(name: str, dtype: torch.dtype, head_dim: int, tiles: Tiles, device: int) -> driver.Kernel:
    threads, shared_bytes = (PREPARE_THREADS, 0) if name == "prepare" else (128, 128 * tiles.piece_rows(head_dim))
    return driver.Kernel(side_program(name, dtype, head_dim, tiles), f"v3_{name}", threads, shared_bytes)
