"""The program for one variant of a v3 kernel: its source, the shared headers, and three generated headers."""

from collections.abc import Mapping
from typing import Any

import torch

from ..cuda_common.wgmma import wgmma_wrappers
from ..jit.compiler import Program
from ..jit.sources import PTX_TYPES, cuda_files, variant_header
from . import mods
from .config import NO_FEATURES, Features

SHARED = ("cuda_common", "v3/cuda")  # The folders whose headers every v3 kernel may include.
SLICED_MATMULS = {384: 192, 512: 128}  # MATMUL_DIM in cuda/sliced.cuh, by head dim.


def constants_of(tiles: Any, **others: int) -> dict[str, int]:
    return {**tiles._asdict(), "block_q": tiles.block_q, **others}


def program(
    main: str,
    folder: str,
    operands: torch.dtype,
    output: torch.dtype,
    constants: Mapping[str, int],
    features: Features = NO_FEATURES,
) -> Program:
    """`main` lies in `folder`. The tensor cores multiply `operands`, and `output` is a 16-bit dtype."""
    defaults = {"value_dim": constants["head_dim"], "causal": False, "split_kv": False}
    defaults |= {"lazy_max": False, "speculative_max": False, "short_keys": 0, "short_qk": False}
    switches = features._asdict()
    extras = switches.pop("extras")
    values = {**defaults, **extras.constants(), **constants, **switches, "input_bytes": operands.itemsize}
    names = ("head_dim", "value_dim", "block_k", "block_q", "piece_rows", "short_keys", "half_dim", "summed_dim")
    widths = {values[name] for name in names if values.get(name)}
    widths = {SLICED_MATMULS.get(width, width) for width in widths}
    generated = {
        "variant.cuh": variant_header(output, values),
        "mods.cuh": mods.header(extras.score_mod, extras.mask_mod, extras.bias),
        "wgmma_shapes.cuh": "".join(matmuls(width, operands) for width in sorted(widths)),
    }
    return Program(main, cuda_files(*SHARED, folder) | generated, "sm_90a")


def matmuls(width: int, dtype: torch.dtype) -> str:
    return wgmma_wrappers(width, PTX_TYPES[dtype], dtype.itemsize)
