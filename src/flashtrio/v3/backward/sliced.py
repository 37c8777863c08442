"""Compiling and launching cuda/sliced.cu, the backward above head dim 256, once for each gradient."""

import functools

import torch
from torch import Tensor

from ..._torch import allocator, current_stream
from ...jit import driver
from ...jit.compiler import Program
from ...jit.structs import packer
from ...params import AttentionParams, Gradients, Result
from ..arguments import QueryScheduler, QueryTiling, TensorMaps, score_mod_arguments, score_unit
from ..codegen import SHARED
from ..config import Features, widths
from ..geometry import Geometry, Layout, new_layout
from ..launches import Launches
from ..sliced import ONE_FIXED, THREADS, TOKENS, SlicedConfig, two_fixed
from .config import SLICED
from .key_tiles import KeyTiles
from .workspace import FOLDER, Format, Shares, Workspace

DQ, DK, DV = TARGETS = range(3)

pack_key_scheduler = packer("KeyScheduler", *SHARED, FOLDER, main="sliced.cu")
pack_arguments = packer("Arguments", *SHARED, FOLDER, main="sliced.cu")


class SlicedLaunch:
    def __init__(
        self, geometry: Geometry, dout: Layout, dtype: torch.dtype, features: Features, deterministic: bool
    ) -> None:
        self.device, varlen = geometry.device, features.varlen
        form = Format(dtype, widths(geometry.q.shape[3], geometry.v.shape[3])[0], SLICED, features, geometry.causal)
        self.kernels = [_kernel(form, target, self.device) for target in TARGETS]
        self.workspace = Workspace(geometry, dout, form, Shares())
        self.by_queries = QueryScheduler(geometry, self.workspace.seqlens, QueryTiling(TOKENS))
        self.by_keys = KeyTiles(geometry, form, 16, deterministic)
        self.input_maps = [TensorMaps(x, TOKENS, varlen) for x in (geometry.q, dout, geometry.k, geometry.v)]
        self.dq_maps = TensorMaps(new_layout(geometry.q.shape), 16, varlen)
        self.new_dq = allocator(self.device, geometry.q.shape, dtype)

    def run(
        self, dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result,
        params: AttentionParams,
    ) -> Gradients:  # fmt: skip
        keys, stream, launches = self.by_keys, current_stream(self.device), Launches()
        buffers, of_keys = self.workspace.allocate(result.lse, params), keys.allocate()
        prepared = self.workspace.fill(dout, dlse, result, params, buffers, launches)
        by_queries, _query_counter = self.by_queries.arguments(q, prepared.seqlens, stream)
        key_tiles, _key_counter = keys.arguments(q, prepared.seqlens, stream)
        maps = [each[x.data_ptr()] for each, x in zip(self.input_maps, (q, dout, k, v), strict=True)]
        pack = functools.partial(
            pack_arguments, q=maps[0], dout=maps[1], k=maps[2], v=maps[3], workspace=prepared.workspace,
            by_queries=by_queries, score_mod=score_mod_arguments(params), scale=params.scale, unit=score_unit(params),
            by_keys=pack_key_scheduler(tiles=key_tiles, heads_per_split=keys.heads_per_split, num_splits=keys.splits),
        )  # fmt: skip
        launches.add(self.kernels[DV], keys.scheduler.grid, pack(target=keys.dv_maps[of_keys[1].data_ptr()]))
        launches.add(self.kernels[DK], keys.scheduler.grid, pack(target=keys.dk_maps[of_keys[0].data_ptr()]))
        keys.sum_terms(of_keys, launches)
        launches.run(stream)

        dk, dv = of_keys = of_keys[-2:]  # This frees the terms before dQ is allocated.
        dq = self.new_dq()
        self.kernels[DQ].launch(self.by_queries.grid, pack(target=self.dq_maps[dq.data_ptr()]), stream)
        return Gradients(dq, dk, dv, None, buffers.delta)


def config_of(target: int, head_dim: int) -> SlicedConfig:
    return ONE_FIXED if target == DV else two_fixed(head_dim)


def sliced_program(form: Format, target: int) -> Program:
    config = config_of(target, form.head_dim)
    constants = {**config._asdict(), "target": target, "shared_bytes": config.shared_bytes(form.head_dim)}
    return form.program("sliced.cu", constants, form.features)


@functools.cache
def _kernel(form: Format, target: int, device: int) -> driver.Kernel:
    shared_bytes = config_of(target, form.head_dim).shared_bytes(form.head_dim)
    return driver.Kernel(sliced_program(form, target), "v3_backward", THREADS, shared_bytes)
