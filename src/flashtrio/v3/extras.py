"""The arguments for a call's extras: its mask tensor, block mask, bias and mods. cuda/extras.cuh reads them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..jit import driver
from ..jit.structs import address, packer
from ..params import AttentionParams
from .codegen import SHARED
from .config import Extras
from .mods import captured_argument, captures_argument

GRADIENT_ELEMENTS = 2**20  # A small gradient has a copy for each thread block, up to this size in all.

pack_extras = packer("Extras", *SHARED)


class Packed(NamedTuple):
    argument: bytes = b""
    gradients: Tensor | None = None  # (copies, elements), for the kernel to add to
    bias: Tensor | None = None  # It may be a copy, which has to outlive the launch.


NOTHING_PACKED = Packed()


def extras_arguments(extras: Extras, params: AttentionParams, block_q: int, grid: int) -> Packed:
    """For a kernel that has these extras. The argument follows the kernel's others."""
    if not (extras.evaluates_masks or extras.free_scores):
        return NOTHING_PACKED
    bias, bias_tiles, gradients, lists = params.bias, b"", None, params.block_mask
    if bias is not None and extras.tiled_bias:
        bias = _for_tma(bias)
        (batch, heads, seqlen_q, seqlen_k), strides = bias.shape, [2 * stride for stride in bias.stride()]
        # An axis of size 1 may have any stride, but TMA would refuse most.
        byte_strides = tuple(strides[axis] if bias.shape[axis] > 1 else 16 for axis in (2, 1, 0))
        sizes = seqlen_k, seqlen_q, heads, batch
        bias_tiles = driver.tensor_map(bias.data_ptr(), sizes, byte_strides, (64, block_q, 1, 1))
    if params.trained is not None and extras.trains:
        size = params.trained.numel()
        gradients = params.trained.new_zeros(max(min(GRADIENT_ELEMENTS // size, grid), 1), size)
    argument = pack_extras(
        bias_tiles=bias_tiles, bias=captured_argument(bias, True), mask=captured_argument(params.mask, True),
        block_counts=b"" if lists is None else captured_argument(lists.keys[:, :, :, 0], True),
        block_shift=0 if lists is None else lists.size.bit_length() - 1, gain=params.score_factor,
        captures=captures_argument(params), gradients=address(gradients),
        copies=1 if gradients is None else len(gradients), gradient_size=0 if gradients is None else gradients.shape[1],
    )  # fmt: skip
    return Packed(argument, gradients, bias)


def _for_tma(bias: Tensor) -> Tensor:
    """The bias without what the caller has expanded, and copied if its rows do not start at multiples of 16 bytes."""
    bias = bias[tuple(slice(1) if stride == 0 else slice(None) for stride in bias.stride()[:2])]
    strides = [stride for size, stride in zip(bias.shape[:3], bias.stride(), strict=False) if size > 1]
    if bias.stride(3) == 1 and bias.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in strides):
        return bias
    keys = bias.shape[3]
    return torch.empty(*bias.shape[:3], keys + -keys % 8, dtype=bias.dtype, device=bias.device)[..., :keys].copy_(bias)
