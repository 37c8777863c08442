"""The primitives of mods/program.py that are more than one of Triton's operators. mods.py generates the calls.

Every value is 2-D, and has size 1 along an axis of the tile that it does not depend on.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from .dropout import INTERPRETED
from .tanh import exact_tanh, quick_tanh

MARK = tl.constexpr(2**62)
# This stands for an unused field. Triton 3.6 cannot compare a tuple with None if that tuple holds a None.
ABSENT = tl.constexpr(0)


def word_of(number: int) -> int:
    """The low 61 bits of a number, as a kernel argument inside a tuple.

    There Triton compiles a new variant for 1, for a multiple of 16, and for more than 32 bits. A word is always odd,
    and always has 63 bits.
    """
    return 2**62 + number % 2**61 * 2 + 1


@triton.jit
def from_word(word: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.full((1, 1), ((word - MARK) >> 1).to(dtype), dtype)


@triton.jit
def from_words(words: tl.tuple) -> tl.tensor:
    """An int64 from the words of its low and its high half."""
    return from_word(words[0], tl.uint32).to(tl.int64) | (from_word(words[1], tl.int64) << 32)


class Captured(NamedTuple):
    """A tensor that a mod captures. The numbers are words."""

    base: Any
    offset: Any  # from `base` to the first element
    sizes: Any
    strides: Any
    start: Any  # of its gradient in `dTrained`, if it is to get one
    WIDE: Any  # whether an offset may need more than 32 bits


def captured_of(x: Tensor, start: int | None) -> Captured:
    sizes = tuple(word_of(min(size, 2**31 - 1)) for size in x.shape)
    strides = tuple(word_of(stride) for stride in x.stride())
    wide = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) >= 2**31
    offset = 0
    if x.data_ptr() % 16:  # Triton would compile a new variant for this address, so it gets the storage's.
        offset = int(x.storage_offset())
        x = x.as_strided((), (), 0)
    if x.dtype == torch.bool:
        x = x.view(torch.uint8)
    first = ABSENT if start is None else word_of(start)
    return Captured(x, word_of(offset), sizes or ABSENT, strides or ABSENT, first, tl.constexpr(wide))


@triton.jit
def index(x: Captured, AXIS: tl.constexpr, given: tl.tensor) -> tl.tensor:
    """An index that lies inside the axis. Without its sign, one that is still negative is too large."""
    size = from_word(x.sizes[AXIS], tl.int32)
    unsigned: tl.constexpr = tl.uint64 if given.dtype == tl.int64 else tl.uint32
    wrapped = tl.where(given < 0, given + size, given)
    return tl.minimum(wrapped.to(unsigned), (size - 1).to(unsigned)).to(tl.int32)


@triton.jit
def offset_along(x: Captured, AXIS: tl.constexpr, at: tl.tensor) -> tl.tensor:
    return at * from_word(x.strides[AXIS], tl.int64 if x.WIDE else tl.int32)


@triton.jit
def load(x: Captured, offsets: tl.tensor) -> tl.tensor:
    """The elements at these offsets.

    `tl.load` would pass each through shared memory, to pipeline it or to change its layout, and a mod may have any
    number of loads. PTX is elementwise to Triton, so each thread loads what its own scores need.
    """
    addresses = x.base + from_word(x.offset, tl.int64) + offsets
    dtype: tl.constexpr = x.base.dtype.element_ty
    if INTERPRETED:
        values = tl.load(addresses)
    elif dtype.primitive_bitwidth == 8:
        values = _int32_from("ld.global.nc.u8 $0, [$1];", addresses).to(tl.int8)
    elif dtype.primitive_bitwidth == 16:
        values = _int32_from("ld.global.nc.u16 $0, [$1];", addresses).to(tl.int16)
    elif dtype.primitive_bitwidth == 32:
        values = _int32_from("ld.global.nc.u32 $0, [$1];", addresses)
    else:
        values = tl.inline_asm_elementwise(
            "ld.global.nc.u64 $0, [$1];", "=l,l", [addresses.to(tl.int64)], tl.int64, is_pure=True, pack=1
        )
    return values.to(dtype, bitcast=True)


@triton.jit
def _int32_from(PTX: tl.constexpr, addresses: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(PTX, "=r,l", [addresses.to(tl.int64)], tl.int32, is_pure=True, pack=1)


@triton.jit
def add_by_place(dTrained: tl.tensor, x: Captured, places: tl.tensor, shares: tl.tensor) -> None:
    """Adds a tile of shares atomically to the gradient of x, at these places in x's flattened shape."""
    places += from_word(x.start, tl.int32)
    if places.shape[0] == 1:
        shares = tl.sum(shares, 0, keep_dims=True)
    if places.shape[1] == 1:
        shares = tl.sum(shares, 1, keep_dims=True)
    if places.shape[0] == 1 or places.shape[1] == 1:
        tl.atomic_add(dTrained + places, shares, shares != 0, sem="relaxed")
    else:
        # Atomic adds to one address wait for each other. Under a clamped table of relative positions, most pairs have
        # the tile's lowest or highest place, and most tiles have no other. So those two are summed on chip.
        lowest = tl.min(tl.min(places, 1), 0)
        highest = tl.max(tl.max(places, 1), 0)
        _add_sum(dTrained + lowest, tl.where(places == lowest, shares, 0.0))
        if highest > lowest:
            _add_sum(dTrained + highest, tl.where(places == highest, shares, 0.0))
            between = (places > lowest) & (places < highest)
            tl.atomic_add(dTrained + places, shares, between & (shares != 0), sem="relaxed")


@triton.jit
def _add_sum(address: tl.tensor, shares: tl.tensor) -> None:
    tl.atomic_add(address, tl.sum(tl.sum(shares, 1), 0), sem="relaxed")


@triton.jit
def floordiv(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's `//` rounds towards zero, and Python's rounds down."""
    quotient = a // b
    return tl.where((quotient * b != a) & ((a ^ b) < 0), quotient - 1, quotient)


@triton.jit
def shl(x: tl.tensor, by: tl.tensor) -> tl.tensor:
    """As in torch, a shift that is negative or too long moves every bit out."""
    return tl.where((by >= 0) & (by < x.dtype.primitive_bitwidth), x << by, 0)


@triton.jit
def shr(x: tl.tensor, by: tl.tensor) -> tl.tensor:
    return x >> tl.where((by >= 0) & (by < x.dtype.primitive_bitwidth), by, x.dtype.primitive_bitwidth - 1)


@triton.jit
def div(a: tl.tensor, b: tl.tensor, QUICK: tl.constexpr) -> tl.tensor:
    a, b = tl.broadcast(a, b)
    return a / b if QUICK else tl.div_rn(a, b)


@triton.jit
def exp(x: tl.tensor, QUICK: tl.constexpr) -> tl.tensor:
    """On a GPU, the error of `tl.exp` grows with x."""
    return tl.exp(x) if QUICK or INTERPRETED else libdevice.exp(x)


@triton.jit
def sigmoid(x: tl.tensor, QUICK: tl.constexpr) -> tl.tensor:
    return div(tl.full((1, 1), 1.0, tl.float32), 1 + exp(-x, QUICK), QUICK)


@triton.jit
def tanh(x: tl.tensor, QUICK: tl.constexpr) -> tl.tensor:
    return quick_tanh(x) if QUICK else exact_tanh(x)
