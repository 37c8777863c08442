"""The backward's three programs: the files in cuda/, on top of the forward's headers."""

from typing import NamedTuple

import torch

from ...jit.compiler import Program
from ..source import constants_of, matmuls, program
from .table import NARROW_LIMIT, Tiles


class Variant(NamedTuple):
    dtype: torch.dtype
    head_dim: int
    causal: bool
    deterministic: bool
    tiles: Tiles


def backward_program(variant: Variant) -> Program:
    dtype, head_dim, causal, deterministic, tiles = variant
    constants = constants_of(tiles, causal=causal, deterministic=deterministic) | _layout(head_dim, tiles)
    constants["shared_bytes"] = tiles.shared_bytes(head_dim)
    return _program("narrow.cu" if head_dim <= NARROW_LIMIT else "wide.cu", dtype, constants)


def side_program(name: str, dtype: torch.dtype, head_dim: int, tiles: Tiles) -> Program:
    """`name` is "prepare" or "finish"."""
    return _program(f"{name}.cu", dtype, _layout(head_dim, tiles))


def _program(main: str, dtype: torch.dtype, constants: dict[str, int]) -> Program:
    """The terms are bfloat16 whatever the dtype."""
    base = program(main, __package__, dtype, dtype, constants)
    header = f"namespace bfloat16 {{{matmuls(constants['block_q'], torch.bfloat16)}}}\n"
    return base._replace(files={**base.files, "wgmma_bfloat16.cuh": header})


def _layout(head_dim: int, tiles: Tiles) -> dict[str, int]:
    pieces = {"pieces": tiles.pieces(head_dim), "piece_rows": tiles.piece_rows(head_dim)}
    return {"head_dim": head_dim, "block_q": tiles.block_q, **pieces}
