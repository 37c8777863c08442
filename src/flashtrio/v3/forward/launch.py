"""Compiling and launching cuda/forward.cu, or above head dim 256 cuda/sliced.cu."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ...jit import driver
from ...jit.compiler import Program
from ...jit.structs import packer
from ...layout import tma_strides
from ...params import LEADING, AttentionParams, Forward, Result
from .. import arguments
from ..arguments import LOG2_E, ForwardLaunch, QueryTiling, TensorMaps, first_row_of, score_mod_arguments, score_unit
from ..codegen import SHARED, constants_of, program
from ..config import NO_EXTRAS, NO_FEATURES, Features, widths
from ..extras import NOTHING_PACKED, extras_arguments
from ..geometry import Geometry, addressable_inputs, features_of
from ..sliced import SlicedConfig
from ..sparse.lists import TileLists, Tiling
from .combine import FOLDER, combine
from .config import TileConfig, forward_tiles, key_splits

Tiles = TileConfig | SlicedConfig
pack_arguments = packer("Arguments", *SHARED, FOLDER)


def forward(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, tiles: Tiles | None = None) -> Result:
    q, k, v, geometry = addressable_inputs(q, k, v, params)
    return _prepared(geometry, q.dtype, params, tiles)(q, k, v, params)


def forward_for(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Forward | None:
    """`forward` for calls that differ from this one only in their tensors' values and 16-byte aligned addresses.

    It is None if the tensors have to be copied.
    """
    if any(tma_strides(x) is None for x in (q, k, v)):
        return None
    return _prepared(addressable_inputs(q, k, v, params)[3], q.dtype, params, None)


def _prepared(geometry: Geometry, dtype: torch.dtype, params: AttentionParams, tiles: Tiles | None) -> Forward:
    features = features_of(params, geometry, dtype, is_forward=True)
    return prepare(geometry, dtype, features, params.saves_low_bits, params.deterministic, tiles)


@functools.lru_cache(maxsize=256)
def prepare(
    geometry: Geometry, dtype: torch.dtype, features: Features, saves_low_bits: bool, deterministic: bool,
    tiles: Tiles | None,
) -> Forward:  # fmt: skip
    """Chooses and loads the kernel, and returns the function that launches it."""
    (_, seqlen_k, _, head_dim), value_dim = geometry.k.shape, geometry.v.shape[3]
    width, value_width = widths(head_dim, value_dim)
    sequences = max(geometry.varlen_rows - 2 * LEADING, 1)
    # With `deterministic`, a varlen sequence's bits must not depend on the lengths of the others.
    seqlen_q = None if features.varlen and deterministic else geometry.q.shape[1] // sequences
    choose = functools.partial(forward_tiles, width, geometry.causal, seqlen_k // sequences, features, value_dim)
    if tiles is None:
        tiles = choose(seqlen_q)
        if _tiling(geometry, tiles, features, deterministic).splits > 1:
            tiles = choose(1)  # Only the tiles for few queries are split, which saves compiling a variant.
    tiling = _tiling(geometry, tiles, features, deterministic)
    splits = tiling.splits
    variant = Variant(dtype, width, geometry.causal, tiles, features.for_main_kernel(), value_width, saves_low_bits)
    if splits > 1:
        variant = variant._replace(saves_low_bits=True, split_kv=True)
    lists = TileLists(geometry, features, Tiling(tiles.block_q, tiles.block_k)) if tiling.sparse else None
    launch = ForwardLaunch(_kernel(variant, geometry.device), geometry, value_dim, dtype, tiling, lists)
    q_maps = TensorMaps(geometry.q, 64, features.varlen)
    k_maps = TensorMaps(geometry.k, tiles.block_k, features.varlen)
    v_maps = TensorMaps(geometry.v, tiles.block_k, features.varlen)
    v_row_maps = TensorMaps(geometry.v, 1, features.varlen)
    has_extras = features.extras != NO_EXTRAS

    def run(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Result:
        kept = []  # A copy of the bias has to outlive the launch.

        def pack(epilogue: bytes, scheduler: bytes) -> bytes:
            unit, extras = score_unit(params), NOTHING_PACKED
            if has_extras:
                kept.append(extras := extras_arguments(variant.features.extras, params, tiles.block_q, 0))
            return pack_arguments(
                q=q_maps[q.data_ptr()], k=k_maps[k.data_ptr()], v=v_maps[v.data_ptr()], v_row=v_row_maps[v.data_ptr()],
                epilogue=epilogue, scheduler=scheduler, score_mod=score_mod_arguments(params), unit=unit,
                unit_log2=unit * LOG2_E, v_channels=value_dim,
            ) + extras.argument  # fmt: skip

        if splits == 1:
            return launch.run(q, params, pack, (q, k, v))
        parts = launch.run(q, params._replace(saves_low_bits=True, return_max=True), pack, (q, k, v))
        return combine(parts, splits, score_unit(params), saves_low_bits)

    return run


def _tiling(geometry: Geometry, tiles: Tiles, features: Features, deterministic: bool) -> QueryTiling:
    (batch, seqlen_q, heads, _), seqlen_k, block_q = geometry.q.shape, geometry.k.shape[1], tiles.block_q
    residents = tiles.residents if isinstance(tiles, TileConfig) else 1
    # Tiles as wide as a block of keys stay on the diagonal.
    tiling = QueryTiling(block_q, residents, first_row_of(geometry, block_q) if block_q > tiles.block_k == 128 else 0)
    if features.extras != NO_EXTRAS:
        return tiling._replace(sparse=features.extras.sparse)
    # The number of splits depends on the batch, and so would a sequence's bits.
    if deterministic or features.varlen or features.window or features.sinks or features.row_max:
        return tiling
    slots = arguments.processors(geometry.device) * residents
    splits = key_splits(batch * heads * -(-seqlen_q // block_q), slots, seqlen_q, seqlen_k)
    keys_per_split = -(-seqlen_k // (splits * tiles.block_k)) * tiles.block_k
    return tiling._replace(splits=-(-seqlen_k // keys_per_split), keys_per_split=keys_per_split)


class Variant(NamedTuple):
    dtype: torch.dtype
    head_dim: int
    causal: bool
    tiles: Tiles
    features: Features = NO_FEATURES
    value_dim: int | None = None  # if it is not head_dim
    saves_low_bits: bool = False
    split_kv: bool = False

    @property
    def _bias_bytes(self) -> int:
        tiles = self.tiles
        if not (self.features.extras.tiled_bias and isinstance(tiles, TileConfig)):
            return 0
        return 2 * tiles.block_q * tiles.block_k * tiles.kv_stages

    @property
    def shared_bytes(self) -> int:
        return self.tiles.shared_bytes(self.head_dim, self.value_dim) + self._bias_bytes


def forward_program(variant: Variant) -> Program:
    dtype, head_dim, causal, tiles, features, value_dim, saves_low_bits, split_kv = variant
    sizes = {"head_dim": head_dim, "value_dim": value_dim or head_dim, "shared_bytes": variant.shared_bytes}
    constants = constants_of(tiles, causal=causal, saves_low_bits=saves_low_bits, split_kv=split_kv, **sizes)
    main = "forward.cu" if isinstance(tiles, TileConfig) else "sliced.cu"
    plain = program(main, FOLDER, dtype, dtype, constants, features)
    if constants.get("short_keys") != 64 or split_kv:
        return plain
    # A choice between two matmuls for S often makes ptxas serialise them all, which costs a third of the speed. In this
    # variant it usually does not, but that cannot be told from the compiler's version.
    return program(main, FOLDER, dtype, dtype, constants | {"short_qk": True}, features)._replace(if_serialised=plain)


@functools.cache
def _kernel(variant: Variant, device: int) -> driver.Kernel:
    return driver.Kernel(forward_program(variant), "v3_forward", variant.tiles.threads, variant.shared_bytes)
