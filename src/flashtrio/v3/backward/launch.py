"""Launching the backward's three kernels: prepare, the main one, and finish."""

import functools
import math
import struct

import torch
from torch import Tensor

from ...jit import driver
from ...params import Gradients, Result, Scoring
from ..arguments import Order, Sequences, current_stream, processors
from ..config import Features, address, features_of, packed_changes, unit_of
from ..forward.config import widths
from ..maps import addressable, mapped
from .config import NARROW_LIMIT, Tiles, backward_tiles
from .source import Variant, backward_program, side_program

# The structs of cuda/workspace.cuh and the three called Arguments, padded to a tensor map's alignment of 64 bytes.
WORKSPACE = struct.Struct("<QQQQII")
PREPARE = struct.Struct("<40s 32s QI4x QQQQQ QQQ f4x")
MAIN = struct.Struct("<128s128s128s128s128s128s 40s 32s 32s 48s ii fff20x")
FINISH = struct.Struct("<128s 40s 32s f52x")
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
    (batch, seqlen_q, heads, head_dim), value_dim, device = q.shape, v.shape[3], q.get_device()
    (width, value_width), features = widths(head_dim, value_dim), features_of(scoring, sinks=False)
    tiles = tiles or backward_tiles(width, features)
    variant = Variant(q.dtype, width, scoring.causal, scoring.deterministic, tiles, features, value_width)
    sequences, stream, side = Sequences(q, k, scoring), current_stream(device), (q.dtype, width, tiles, features)
    query_blocks = sequences.ranks(seqlen_q, tiles.block_q)
    count, pieces = batch * heads * query_blocks, tiles.pieces(width)

    terms = q.new_empty((count, tiles.terms_bytes), dtype=torch.uint8)
    plain_terms = q.new_empty((count, 2, tiles.block_q), dtype=torch.float32)
    sums = q.new_empty((count, tiles.block_q, width), dtype=torch.float32)
    turns = q.new_empty((count, pieces), dtype=torch.int32)
    workspace = WORKSPACE.pack(*(x.data_ptr() for x in (terms, plain_terms, sums, turns)), heads, query_blocks)

    (dout, strides), out = addressable(dout), addressable(result.out.contiguous())[0]
    delta = None if scoring.sinks is None else torch.empty_like(result.lse)
    addresses, runs = map(address, (out, dout, result.lse, dlse, delta)), (stride // 8 for stride in strides)
    low_bits = (0, 0) if result.low_bits is None else (result.low_bits.data_ptr(), result.low_bits.shape[2])
    arguments = PREPARE.pack(workspace, sequences.packed, *low_bits, *addresses, *runs, 1 / unit_of(scoring))
    _side_kernel("prepare", *side, value_dim, device).launch(count, arguments, stream)

    dk, dv = _run_main(variant, dout, q, k, v, workspace, sequences, scoring)

    del terms, plain_terms, turns  # before dQ is allocated, which is the peak
    dq = q.new_empty(q.shape)
    dq_map = mapped(dq, tiles.piece_rows(width), features.packed)[1]
    arguments = FINISH.pack(dq_map, workspace, sequences.packed, scoring.scale)
    _side_kernel("finish", *side, value_dim, device).launch(count * pieces, arguments, stream)
    return Gradients(dq, dk, dv, None, delta)


def _run_main(
    variant: Variant, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, workspace: bytes, sequences: Sequences,
    scoring: Scoring,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (batch, seqlen_k, kv_heads, _), tiles, device = k.shape, variant.tiles, k.get_device()
    key_blocks, group, packed = (
        sequences.ranks(seqlen_k, tiles.block_k),
        q.shape[2] // kv_heads,
        variant.features.packed,
    )
    jobs = (1 if variant.deterministic else batch) * kv_heads * key_blocks  # equal bits whatever the batch
    parts = 1 if packed and variant.deterministic else _parts(group, -(-JOBS_WANTED * processors(device) // jobs))
    dk, dv = (x.new_empty((batch, seqlen_k, kv_heads * parts, x.shape[3])) for x in (k, v))

    stored_rows = 16 if variant.head_dim <= NARROW_LIMIT else tiles.block_k
    rows = 2 * [tiles.block_q] + 2 * [tiles.block_k] + 2 * [stored_rows]
    alive = list(map(mapped, (q, dout, k, v, dk, dv), rows, 6 * [packed]))
    order, unit = Order(k, batch, kv_heads * parts, key_blocks, variant.causal, draws_first=True), unit_of(scoring)
    maps = (tensor_map for _, tensor_map in alive)
    structs = workspace, order.packed, sequences.packed, packed_changes(scoring)
    arguments = MAIN.pack(*maps, *structs, group // parts, parts, scoring.scale, unit, unit * math.log2(math.e))
    _kernel(variant, device).launch(order.blocks, arguments, order.stream)
    if parts > 1:
        dk, dv = (x.unflatten(2, (kv_heads, parts)).sum(3) for x in (dk, dv))
    return dk, dv


def _parts(group: int, wanted: int) -> int:
    """A job sums dK and dV over a whole group of query heads. With too few jobs for the SMs, groups are cut up."""
    return next((parts for parts in range(wanted, group) if group % parts == 0), group)


@functools.cache
def _kernel(variant: Variant, device: int) -> driver.Kernel:
    return driver.Kernel(backward_program(variant), "v3_backward", 384, variant.shared_bytes)


@functools.cache
def _side_kernel(
    name: str, dtype: torch.dtype, head_dim: int, tiles: Tiles, features: Features, channels: int, device: int
) -> driver.Kernel:
    threads, shared_bytes = (PREPARE_THREADS, 0) if name == "prepare" else (128, 128 * tiles.piece_rows(head_dim))
    program = side_program(name, dtype, head_dim, tiles, features, channels)
    return driver.Kernel(program, f"v3_{name}", threads, shared_bytes)
