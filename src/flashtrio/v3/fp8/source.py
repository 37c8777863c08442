"""The programs for the FP8 kernels: the files in cuda/, on top of the 16-bit kernel's headers."""

from typing import NamedTuple

import torch

from ...jit.compiler import Program
from ..codegen import constants_of, program
from .config import RAW_STAGES, SCALE_ROWS, Tiles, vault_bytes


class Variant(NamedTuple):
    dtype: torch.dtype  # of the output
    head_dim: int
    causal: bool
    block_scales: bool  # the inputs come from the quantiser
    tiles: Tiles

    @property
    def shared_bytes(self) -> int:
        return self.tiles.shared_bytes(self.head_dim, self.block_scales)


def forward_program(variant: Variant) -> Program:
    constants = constants_of(variant.tiles) | {
        "head_dim": variant.head_dim,
        "causal": variant.causal,
        "block_scales": variant.block_scales,
        "scale_rows": SCALE_ROWS,
        "raw_stages": RAW_STAGES,
        "out_stages": variant.head_dim // 64,
        "vault_bytes": vault_bytes(variant.head_dim),
        "shared_bytes": variant.shared_bytes,
    }
    return program("forward_fp8.cu", "v3/fp8/cuda", torch.float8_e4m3fn, variant.dtype, constants)


def quantize_program(dtype: torch.dtype, head_dim: int) -> Program:
    constants = {"head_dim": head_dim, "block_k": SCALE_ROWS, "shared_bytes": quantize_shared_bytes(head_dim)}
    return program("quantize.cu", "v3/fp8/cuda", torch.float8_e4m3fn, dtype, constants)


def quantize_shared_bytes(head_dim: int) -> int:
    return 2 * SCALE_ROWS * head_dim + 1024
