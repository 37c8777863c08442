"""The backward's three programs: the files in cuda/, on top of the forward's headers."""

from typing import NamedTuple

import torch

from ...jit.compiler import Program
from ..codegen import constants_of, matmuls, program
from ..config import PLAIN, Features
from .config import NARROW_LIMIT, Tiles


class Variant(NamedTuple):
    dtype: torch.dtype
    head_dim: int
    causal: bool
    deterministic: bool
    tiles: Tiles
    features: Features = PLAIN
    value_dim: int | None = None  # if it is not head_dim

    @property
    def shared_bytes(self) -> int:
        return self.tiles.shared_bytes(self.head_dim, self.value_dim)


def backward_program(variant: Variant) -> Program:
    dtype, head_dim, causal, deterministic, tiles, features, value_dim = variant
    constants = constants_of(tiles, causal=causal, deterministic=deterministic, value_dim=value_dim or head_dim)
    constants |= _layout(head_dim, tiles, features) | {"shared_bytes": variant.shared_bytes}
    return _program("narrow.cu" if head_dim <= NARROW_LIMIT else "wide.cu", dtype, constants, features)


def side_program(
    name: str, dtype: torch.dtype, head_dim: int, tiles: Tiles, features: Features = PLAIN, channels: int | None = None
) -> Program:
    """`name` is "prepare" or "finish". `channels` is the output's true head dim."""
    constants = _layout(head_dim, tiles, features) | {"out_channels": channels or head_dim}
    if name == "finish":  # it reads neither, so fewer of it need compiling
        constants |= {"reads_terms": False, "out_channels": head_dim}
    return _program(f"{name}.cu", dtype, constants, Features(packed=features.packed))


def _program(main: str, dtype: torch.dtype, constants: dict[str, int], features: Features) -> Program:
    """The terms are bfloat16 whatever the dtype."""
    base = program(main, "v3/backward/cuda", dtype, dtype, constants, features)
    header = f"namespace bfloat16 {{{matmuls(constants['block_q'], torch.bfloat16)}}}\n"
    return base._replace(files={**base.files, "wgmma_bfloat16.cuh": header})


def _layout(head_dim: int, tiles: Tiles, features: Features) -> dict[str, int]:
    pieces = {"pieces": tiles.pieces(head_dim), "piece_rows": tiles.piece_rows(head_dim)}
    reads_terms = features.reweighs and head_dim <= NARROW_LIMIT
    return {"head_dim": head_dim, "block_q": tiles.block_q, "reads_terms": reads_terms, **pieces}
