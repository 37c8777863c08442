"""All that decides which of v3's kernels runs a call, and how: the tensors' layouts, the mask and the features."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..layout import tma_strides_at
from ..params import AttentionParams
from .config import Features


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


def features_of(params: AttentionParams, is_forward: bool) -> Features:
    return Features(
        varlen=params.varlen is not None,
        window=params.window is not None,
        softcap=params.softcap is not None,
        alibi=params.alibi_slopes is not None,
        dropout=params.dropout_p is not None,
        sinks=params.sinks is not None and is_forward,
        row_max=params.return_max is not None and is_forward,
    )
