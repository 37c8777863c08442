"""Compiling and launching the backward: the preprocess, the main kernel, and the postprocess if any sums are left."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch import allocator, current_stream, launch_on
from ...jit import driver
from ...jit.compiler import Program
from ...jit.structs import packer
from ...layout import tma_strides
from ...params import AttentionParams, Backward, Gradients, Result
from .. import arguments
from ..arguments import LOG2_E, TensorMaps, launches_key, score_mod_arguments, score_unit
from ..codegen import SHARED
from ..config import WIDE_LIMIT, Features, widths
from ..extras import NOTHING_PACKED, extras_arguments
from ..geometry import Geometry, Layout, addressable, addressable_inputs, features_of, new_layout
from ..launches import Launches, Remembered
from ..sparse.lists import TileLists, Tiling
from . import schedule
from .config import NARROW_128, NARROW_LIMIT, backward_tiles
from .key_tiles import KeyTiles
from .sliced import SlicedLaunch
from .workspace import FOLDER, Filled, Format, Shares, Workspace, side_kernel

SPARSEST = 1 / 4  # The late preprocess keeps ahead of a sparse mask with this share of the work of a causal one.

pack_ring = packer("Ring", *SHARED, FOLDER)
pack_main = packer("Arguments", *SHARED, FOLDER)
pack_postprocess = packer("Arguments", *SHARED, FOLDER, main="postprocess.cu")


class Variant(NamedTuple):
    form: Format
    deterministic: bool = False
    recycles: bool = False  # The sums of dQ may lie in the ring of cuda/dq_ring.cuh.
    value_dim: int | None = None  # if it is not the head dim

    @property
    def shared_bytes(self) -> int:
        tiles = self.form.tiles
        bias_bytes = 2 * tiles.block_q * tiles.block_k * tiles.q_stages * self.form.features.extras.tiled_bias
        return tiles.shared_bytes(self.form.head_dim, self.value_dim) + bias_bytes


def backward(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result, params: AttentionParams
) -> Gradients:
    (q, k, v, geometry), (dout, dout_layout) = addressable_inputs(q, k, v, params), addressable(dout)
    result = result._replace(out=addressable(result.out.contiguous())[0])
    return _prepared(geometry, dout_layout, q.dtype, params)(dout, dlse, q, k, v, result, params)


def backward_for(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, params: AttentionParams
) -> Backward | None:
    """`backward` for calls that differ from this one only in their tensors' values and 16-byte aligned addresses.

    It is None if the tensors have to be copied.
    """
    if any(tma_strides(x) is None for x in (dout, q, k, v)) or not all(x is None or x.is_contiguous() for x in result):
        return None
    return _prepared(addressable_inputs(q, k, v, params)[3], addressable(dout)[1], q.dtype, params)


def _prepared(geometry: Geometry, dout: Layout, dtype: torch.dtype, params: AttentionParams) -> Backward:
    features = features_of(params, geometry, dtype, is_forward=False)
    return prepare(geometry, dout, dtype, features, params.deterministic).run


class Launch:
    """The kernels up to head dim 256, with all of their arguments that follow from a call's shapes."""

    def __init__(
        self, geometry: Geometry, dout: Layout, dtype: torch.dtype, features: Features, deterministic: bool
    ) -> None:
        (_, seqlen_q, _, head_dim), (_, seqlen_k, _, value_dim) = geometry.q.shape, geometry.v.shape
        (width, value_width), self.device, varlen = widths(head_dim, value_dim), geometry.device, features.varlen
        # This is finishes_alone() in cuda/workspace.cuh. For varlen sequences the kernels ask it of each.
        one_tile = seqlen_k <= NARROW_128.block_k and (not geometry.causal or seqlen_q <= seqlen_k)
        one_tile = one_tile and not features.extras.sparse
        length = None if varlen else seqlen_q
        tiles = backward_tiles(width, features, length, one_tile, geometry.causal, deterministic)
        form = Format(dtype, width, tiles, features, geometry.causal, width <= NARROW_LIMIT and (varlen or one_tile))
        stored_rows = 16 if width <= NARROW_LIMIT else tiles.block_k
        self.keys = keys = KeyTiles(geometry, form, stored_rows, deterministic)

        # Which sums of dQ there are, and which of them the postprocess has to finish.
        group, m_blocks, work = keys.heads_per_split, keys.m_blocks, _work(geometry, form, keys)
        has_sums, ring = varlen or not form.may_finish, None
        if recycles := has_sums and not features.extras.tiled_bias and schedule.may_recycle(varlen, deterministic):
            ring = schedule.ring_for(work, pairs=group * m_blocks * -(-tiles.pieces(width) // 2))
        size, lag, tail = (ring.size, ring.lag, ring.tail) if ring else (0, 0, keys.groups * has_sums)
        self.stores_dq, heads_left = form.may_finish or ring is not None, (tail + lag) * group
        self.postprocess_blocks = heads_left * m_blocks * tiles.pieces(width)
        if has_sums:
            self.postprocess = side_kernel("postprocess", form.for_side_kernels(), None, self.device)
        self.pack_postprocess = functools.partial(pack_postprocess, heads_left=heads_left)

        # The late preprocess is no use if the work is unknown, or if so few keys leave the main kernel waiting for HBM.
        # A deterministic kernel would read its semaphores before they are prepared.
        late_groups, self.late_sms = 0, 0
        if not (varlen or one_tile or features.window or deterministic):
            least = work._replace(steps=work.steps * SPARSEST) if features.extras.sparse else work
            late_groups, self.late_sms = schedule.late_share(least, group * m_blocks * tiles.block_q * max(width, 64))
        if late_groups:
            self.late_preprocess = side_kernel("late_preprocess", form.for_side_kernels(), value_dim, self.device)
        shares = Shares((tail + size) * group * m_blocks, tail * group * m_blocks, group, late_groups * group)
        self.workspace = Workspace(geometry, dout, form, shares)

        self.lists = None
        if features.extras.sparse:
            tiling = Tiling(tiles.block_q, tiles.block_k, True, width <= NARROW_LIMIT, deterministic)
            self.lists = TileLists(geometry, features, tiling)
        form = form._replace(features=features.for_main_kernel())
        self.extras = functools.partial(
            extras_arguments, form.features.extras, block_q=tiles.block_q, grid=keys.scheduler.grid
        )
        self.main = _kernel(Variant(form, deterministic, recycles, value_width), self.device)
        self.pack_main = functools.partial(
            pack_main, heads_per_split=keys.heads_per_split, num_splits=keys.splits, late_groups=late_groups,
            ring=pack_ring(**(ring or schedule.no_ring(keys.groups))._asdict()),
        )  # fmt: skip
        self.new_dq = allocator(self.device, geometry.q.shape, dtype)
        self.q_maps = TensorMaps(geometry.q, tiles.block_q, varlen)
        self.dout_maps = TensorMaps(dout, tiles.block_q, varlen)
        self.k_maps = TensorMaps(geometry.k, tiles.block_k, varlen)
        self.v_maps = TensorMaps(geometry.v, tiles.block_k, varlen)
        self.dq_maps = TensorMaps(new_layout(geometry.q.shape), 16, varlen)
        self.remembered = Remembered[tuple[Launches, Filled]]()

    def run(
        self, dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result,
        params: AttentionParams,
    ) -> Gradients:  # fmt: skip
        keys, stream, extras = self.keys, current_stream(self.device), NOTHING_PACKED
        buffers, dq = self.workspace.allocate(result.lse, params), self.new_dq() if self.stores_dq else None
        of_keys, words = keys.allocate(), () if self.lists is None else self.lists.allocate()
        key = launches_key(params, stream, dout, dlse, q, k, v, *result, *buffers, dq, *of_keys, *words)
        if (known := self.remembered.get(key)) is None:
            launches, unit, extras = Launches(), score_unit(params), self.extras(params)
            filled = self.workspace.fill(dout, dlse, result, params, buffers, launches)
            lists = b"" if self.lists is None else self.lists.arguments(params, filled.seqlens, words, launches)
            scheduler, _counter = keys.arguments(k, filled.seqlens, stream, lists)
            main = self.pack_main(
                q=self.q_maps[q.data_ptr()], dout=self.dout_maps[dout.data_ptr()], k=self.k_maps[k.data_ptr()],
                v=self.v_maps[v.data_ptr()], dq=b"" if dq is None else self.dq_maps[dq.data_ptr()],
                dk=keys.dk_maps[of_keys[0].data_ptr()], dv=keys.dv_maps[of_keys[1].data_ptr()],
                workspace=filled.workspace, scheduler=scheduler, score_mod=score_mod_arguments(params),
                scale=params.scale, unit=unit, unit_log2=unit * LOG2_E,
            )  # fmt: skip
            if self.late_sms:  # No other kernel may come between these two.
                launches.add(self.late_preprocess, self.late_sms, filled.preprocess)
            launches.add(self.main, keys.scheduler.grid, main + extras.argument, self.late_sms > 0)
            keys.sum_terms(of_keys, launches)
            known = self.remembered.keep(key, (launches, filled))
        launches, filled = known
        launches.run(stream)

        dk, dv = of_keys[-2:]
        finish = functools.partial(self._finish_dq, dq, filled, params.scale, stream, buffers.dq_accum, buffers.bounds)
        dtrained = None if extras.gradients is None else extras.gradients.sum(0)
        # Allocating dQ would be the peak of memory, so it waits until all that the postprocess does not read is freed.
        deferred_dq = functools.partial(launch_on, dk, finish) if dq is None else finish()
        return Gradients(deferred_dq, dk, dv, None, buffers.delta, dtrained)

    def _finish_dq(self, dq: Tensor | None, filled: Filled, scale: float, stream: int, *_read: Tensor | None) -> Tensor:
        """The postprocess finds the tensors `_read` by their addresses, so they have to live until it is launched."""
        dq = self.new_dq() if dq is None else dq
        if self.postprocess_blocks:
            postprocess = self.pack_postprocess(
                dq=self.dq_maps[dq.data_ptr()], workspace=filled.workspace, seqlens=filled.seqlens, scale=scale
            )
            self.postprocess.launch(self.postprocess_blocks, postprocess, stream)
        return dq


@functools.lru_cache(maxsize=256)
def prepare(
    geometry: Geometry, dout: Layout, dtype: torch.dtype, features: Features, deterministic: bool
) -> Launch | SlicedLaunch:
    if max(geometry.k.shape[3], geometry.v.shape[3]) > WIDE_LIMIT:
        return SlicedLaunch(geometry, dout, dtype, features, deterministic)
    return Launch(geometry, dout, dtype, features, deterministic)


def _work(geometry: Geometry, form: Format, keys: KeyTiles) -> schedule.Work:
    seqlen_k, tiles = geometry.k.shape[1], form.tiles
    span = sum(geometry.window) + tiles.block_k if geometry.window else seqlen_k
    uneven = geometry.causal or form.features.extras.sparse  # No list is longer than the longest of a causal mask.
    triangle = uneven and span >= seqlen_k
    blocks = (keys.blocks_per_part + 1) / 2 if triangle else keys.blocks_per_part
    if span < seqlen_k:
        blocks = min(blocks, span / tiles.block_q)
    steps = blocks * keys.heads_per_split * tiles.block_q * tiles.block_k * max(form.head_dim, 64) / schedule.STEP_WORK
    tail = keys.scheduler.tail_heads if uneven else 0
    return schedule.Work(keys.groups, keys.per_head, steps, triangle, tail, arguments.processors(geometry.device))


@functools.cache
def _kernel(variant: Variant, device: int) -> driver.Kernel:
    return driver.Kernel(backward_program(variant), "v3_backward", 384, variant.shared_bytes)


def backward_program(variant: Variant) -> Program:
    form, deterministic, recycles, value_dim = variant
    constants = {"deterministic": deterministic, "recycles": recycles, "value_dim": value_dim or form.head_dim}
    constants |= {**form.tiles._asdict(), "shared_bytes": variant.shared_bytes}
    return form.program("narrow.cu" if form.head_dim <= NARROW_LIMIT else "wide.cu", constants, form.features)
