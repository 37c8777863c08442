"""The launches of cuda/warps.cu and cuda/peak.cu."""

import functools
import math

import torch
from torch import Tensor

from ..._torch import current_stream
from ...jit import driver
from ...jit.structs import packer
from . import codegen
from .config import WarpTiles, check_inputs

pack_warps = packer("Arguments", "v2/ablation/cuda", main="warps.cu")
pack_peak = packer("Arguments", "v2/ablation/cuda", main="peak.cu")
PEAK_WARPS, PEAK_A, PEAK_B = 4, (64, 16), (32, 16)  # a thread block's warps, and each warp's operands


def forward(q: Tensor, k: Tensor, v: Tensor, tiles: WarpTiles) -> Tensor:
    """Attention in bfloat16, with no mask and the usual scale. It saves no log-sum-exp."""
    check_inputs(q, k, v, tiles.block_q, tiles.block_k)
    batch, seqlen_q, heads, head_dim = q.shape
    q, k, v = map(_addressable, (q, k, v))
    out = torch.empty_like(q)
    arguments = pack_warps(
        q=q.data_ptr(), k=k.data_ptr(), v=v.data_ptr(), out=out.data_ptr(), seqlen_q=seqlen_q, seqlen_k=k.shape[1],
        scale=math.log2(math.e) / math.sqrt(head_dim),
    )  # fmt: skip
    with torch.cuda.device(q.get_device()):
        kernel = _warps_kernel(tiles, heads, head_dim, q.device)
        kernel.launch(batch * heads * seqlen_q // tiles.block_q, arguments, current_stream(q.get_device()))
    return out


def repeated_product(a: Tensor, b: Tensor, rounds: int) -> Tensor:
    """rounds * a @ b.mT in float32, by adding the product up that many times. Each warp takes one pair of matrices."""
    count = len(a)
    if not count or count % PEAK_WARPS or (a.shape, b.shape) != ((count, *PEAK_A), (count, *PEAK_B)):
        raise ValueError(f"a and b must hold {PEAK_WARPS}n matrices of {PEAK_A} and {PEAK_B}: {a.shape}, {b.shape}")
    if a.device != b.device or not 0 <= rounds < 2**32:
        raise ValueError(
            f"a and b must be on one device, and rounds must fit 32 bits: {a.device}, {b.device}, {rounds}"
        )
    a, b = map(_addressable, (a, b))
    c = a.new_empty((count, PEAK_A[0], PEAK_B[0]), dtype=torch.float32)
    arguments = pack_peak(a=a.data_ptr(), b=b.data_ptr(), c=c.data_ptr(), rounds=rounds)
    with torch.cuda.device(a.get_device()):
        _peak_kernel(a.device).launch(count // PEAK_WARPS, arguments, current_stream(a.get_device()))
    return c


def _addressable(x: Tensor) -> Tensor:
    if x.dtype != torch.bfloat16:
        raise ValueError(f"the mma.sync kernels take bfloat16, not {x.dtype}")
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


@functools.cache
def _warps_kernel(tiles: WarpTiles, heads: int, head_dim: int, device: torch.device) -> driver.Kernel:
    program = codegen.warps_program(tiles, heads, head_dim, codegen.architecture(device))
    return driver.Kernel(program, "v2_warps", 32 * tiles.warps, tiles.shared_bytes(head_dim))


@functools.cache
def _peak_kernel(device: torch.device) -> driver.Kernel:
    return driver.Kernel(codegen.peak_program(codegen.architecture(device)), "v2_mma_peak", 32 * PEAK_WARPS, 0)
