"""The CUDA programs of the ablation, for one architecture."""

import torch

from ...jit.compiler import Program
from ...jit.sources import cuda_files, variant_header
from .config import HEAD_DIMS, WarpTiles

FOLDERS = "cuda_common", "v2/ablation/cuda"


def architecture(device: torch.device) -> str:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        raise ValueError(f"the mma.sync kernels need a GPU from Ampere on, and the tensors are on {device}")
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def warps_program(tiles: WarpTiles, heads: int, head_dim: int, arch: str) -> Program:
    if head_dim not in HEAD_DIMS:
        raise ValueError(f"the mma.sync forward takes head dims {HEAD_DIMS}, not {head_dim}")
    sizes = tiles.block_q, tiles.block_k, *tiles.of_a_warp
    if tiles.warps not in (2, 4, 8) or any(size < 16 or size & (size - 1) for size in sizes):
        raise ValueError(f"there must be 2, 4 or 8 warps, whose queries and keys are powers of two from 16: {tiles}")
    if min(tiles.block_q, tiles.block_k) * head_dim < 256 * tiles.warps:
        raise ValueError(f"every thread must have 16 bytes of a block to copy: {tiles}")
    constants = tiles._asdict() | {"heads": heads, "head_dim": head_dim, "shared_bytes": tiles.shared_bytes(head_dim)}
    variant = variant_header(torch.bfloat16, constants)
    return Program("warps.cu", cuda_files(*FOLDERS) | {"variant.cuh": variant}, arch)


def peak_program(arch: str) -> Program:
    return Program("peak.cu", cuda_files(*FOLDERS), arch)
