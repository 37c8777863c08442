"""Compiling and launching cuda/sliced.cu, the backward above head dim 256, once for each gradient."""

import functools

import torch
from torch import Tensor

from ..._torch import current_stream
from ...jit import driver
from ...jit.compiler import Program
from ...jit.structs import packer
from ...params import AttentionParams, Gradients, Result
from ..arguments import QueryScheduler, QueryTiling, TensorMaps, score_mod_arguments, score_unit
from ..codegen import SHARED
from ..config import Features, widths
from ..geometry import Geometry, Layout, new_layout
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
        self.device, self.dq_shape, varlen = geometry.device, geometry.q.shape, features.varlen
        form = Format(dtype, widths(geometry.q.shape[3], geometry.v.shape[3])[0], SLICED, features, geometry.causal)
        self.kernels = [_kernel(form, target, self.device) for target in TARGETS]
        self.workspace = Workspace(geometry, dout, form, Shares())
        self.by_queries = QueryScheduler(geometry, self.workspace.seqlens, QueryTiling(TOKENS))
        self.by_keys = KeyTiles(geometry, form, 16, deterministic)
        self.input_maps = [TensorMaps(x, TOKENS, varlen) for x in (geometry.q, dout, geometry.k, geometry.v)]
        self.dq_maps = TensorMaps(new_layout(self.dq_shape), 16, varlen)

    def run(
        self, dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result,
        params: AttentionParams,
    ) -> Gradients:  # fmt: skip
        keys, stream = self.by_keys, current_stream(self.device)
        prepared = self.workspace.fill(dout, dlse, result, params, stream)
        by_queries, _query_counter = self.by_queries.arguments(q, prepared.seqlens, stream)
        key_tiles, _key_counter = keys.arguments(q, prepared.seqlens, stream)
        maps = [each[x.data_ptr()] for each, x in zip(self.input_maps, (q, dout, k, v), strict=True)]
        pack = functools.partial(
            pack_arguments, q=maps[0], dout=maps[1], k=maps[2], v=maps[3], workspace=prepared.workspace,
            by_queries=by_queries, score_mod=score_mod_arguments(params), scale=params.scale, unit=score_unit(params),
            by_keys=pack_key_scheduler(tiles=key_tiles, heads_per_split=keys.heads_per_split, num_splits=keys.splits),
        )  # fmt: skip

        def gradient(target: int, grid: int, shape: tuple[int, ...], of_target: TensorMaps) -> Tensor:
            x = q.new_empty(*shape)
            self.kernels[target].launch(grid, pack(target=of_target[x.data_ptr()]), stream)
            return x

        dv = gradient(DV, keys.scheduler.grid, keys.dv_shape, keys.dv_maps)
        dk, dv = keys.summed(gradient(DK, keys.scheduler.grid, keys.dk_shape, keys.dk_maps), dv, stream)
        return Gradients(gradient(DQ, self.by_queries.grid, self.dq_shape, self.dq_maps), dk, dv, None, prepared.delta)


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
