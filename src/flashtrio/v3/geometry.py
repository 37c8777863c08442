"""All that decides which of v3's kernels runs a call, and how: the tensors' layouts, the mask and the features."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..layout import tma_strides_at
from ..mods.translate import program_of
from ..params import AttentionParams
from .config import NO_EXTRAS, Extras, Features

MOST_LISTED_PAIRS = 2**42  # The lists count their tiles in 31 bits.
BITS_BYTES = 2**24  # The stored bits of a mask may take this much memory, or as much as Q does.


class Layout(NamedTuple):
    """How a (batch, seqlen, heads, channels) tensor that TMA can address lies in memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # Of the first three axes, in elements.
    itemsize: int


def addressable(x: Tensor) -> tuple[Tensor, Layout]:
    """`x`, or a copy if TMA cannot address it, and its layout."""
    layout = _layout(x.data_ptr() % 16, x.shape, x.stride(), x.element_size())
    return addressable(x.clone(memory_format=torch.contiguous_format)) if layout is None else (x, layout)


def new_layout(shape: tuple[int, ...]) -> Layout:
    """The layout of a 16-bit tensor that is yet to be allocated."""
    _, seqlen, heads, channels = shape
    layout = _layout(0, shape, (seqlen * heads * channels, heads * channels, channels, 1), 2)
    assert layout is not None
    return layout


@functools.lru_cache(maxsize=1024)
def _layout(address: int, shape: tuple[int, ...], all_strides: tuple[int, ...], itemsize: int) -> Layout | None:
    strides = tma_strides_at(address, shape, all_strides, itemsize)
    return None if strides is None else Layout(tuple(shape), tuple(strides), itemsize)


class Geometry(NamedTuple):
    """Which queries meet which keys, and where they lie. With a kernel's features, it decides a launch."""

    q: Layout
    k: Layout
    v: Layout
    device: int
    causal: bool
    window: tuple[int, int] | None
    varlen_rows: int  # Varlen.rows, or 0 for a dense batch.


def addressable_inputs(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams
) -> tuple[Tensor, Tensor, Tensor, Geometry]:
    (q, of_q), (k, of_k), (v, of_v) = addressable(q), addressable(k), addressable(v)
    rows = 0 if params.varlen is None else params.varlen.rows
    return q, k, v, Geometry(of_q, of_k, of_v, q.get_device(), params.causal, params.window, rows)


def score_features(params: AttentionParams) -> Features:
    """Those of cuda/score_mod.cuh that change a score."""
    return Features(softcap=params.softcap is not None, alibi=params.alibi_slopes is not None)


def features_of(params: AttentionParams, geometry: Geometry, dtype: torch.dtype, is_forward: bool) -> Features:
    return score_features(params)._replace(
        varlen=params.varlen is not None,
        window=params.window is not None,
        dropout=params.dropout_p is not None,
        sinks=params.sinks is not None and is_forward,
        row_max=params.return_max is not None and is_forward,
        extras=_extras_of(params, geometry, dtype, is_forward),
    )


def _extras_of(params: AttentionParams, geometry: Geometry, dtype: torch.dtype, is_forward: bool) -> Extras:
    mask, blocks, bias = params.mask, params.block_mask, params.bias
    if mask is None and blocks is None and bias is None and params.mask_mod is None and params.score_mod is None:
        return NO_EXTRAS
    extras = Extras(
        mask=mask is not None, block_mask=blocks is not None, mask_mod=params.mask_mod, score_mod=params.score_mod,
        bias=None if bias is None else bias.dtype, trains=params.trained is not None and not is_forward,
        tiled_bias=bias is not None and bias.dtype == dtype and _varies(bias, 2) and _varies(bias, 3),
    )  # fmt: skip
    if not extras.evaluates_masks or geometry.varlen_rows:
        return extras

    tensors = [x for x in (mask, None if blocks is None else blocks.keys) if x is not None]
    program = None if params.mask_mod is None else program_of(params.mask_mod, "mask_mod")
    by_batch, by_head = (
        any(_varies(x, axis) for x in tensors) or (program is not None and program.reads(name))
        for axis, name in enumerate(("b", "h"))
    )
    (batch, seqlen_q, heads, _), seqlen_k = geometry.q.shape, geometry.k.shape[1]
    pairs = (batch if by_batch else 1) * (heads if by_head else 1) * (seqlen_q + 127) * (seqlen_k + 127)
    if pairs > MOST_LISTED_PAIRS:
        return extras
    # Memory has to stay linear in the lengths, unless the caller's own mask is not.
    mask_bytes = 0 if mask is None else math.prod(mask.shape[axis] for axis in range(4) if _varies(mask, axis))
    fit = pairs // 8 <= max(BITS_BYTES, 2 * math.prod(geometry.q.shape), mask_bytes)
    stored_bits = fit and (mask is not None or program is not None)
    return extras._replace(by_batch=by_batch, by_head=by_head, sparse=True, stored_bits=stored_bits)


def _varies(x: Tensor, axis: int) -> bool:
    return x.shape[axis] > 1 and x.stride(axis) != 0
