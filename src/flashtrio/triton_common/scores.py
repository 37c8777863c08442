"""From a tile of products q . k to its scores: scale, softcap, ALiBi, bias and masks, each compiled only if used.

Where nothing but masks applies, the products stay unscaled and the softmax scales them, which saves an operation.
Otherwise scores are in natural units. Converting a bias to any other would overflow at its dtype's lowest number.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..params import LEADING, AttentionParams
from .broadcast import Broadcast, broadcast_strides, by_key_or_pair, head_of, load_pairs
from .grid import KEYS, QUERIES, Sizes, head_at
from .tanh import exact_tanh, quick_tanh
from .target import interpreted
from .visibility import visible_keys, visible_pairs

EXTRA = tl.constexpr(LEADING)  # sequences at each end of the table of bounds that are not the caller's
FLAGS = tl.constexpr(False), tl.constexpr(True)


class Softcap(NamedTuple):
    cap: Any
    inner: Any  # scale / cap
    QUICK: Any


class Rules(NamedTuple):
    """A call's params. A bias over pairs goes beside it as `Bias`, since a TMA descriptor cannot be in a tuple."""

    scale: Any
    unit: Any  # what turns a score into natural units
    softcap: Any
    slopes: Any
    key_bias: Any
    key_mask: Any
    pair_mask: Any
    NATURAL: Any
    CAUSAL: Any
    WINDOW: Any
    SHARED_BIAS: Any  # whether all sequences read the same bias over pairs


def is_natural(params: AttentionParams) -> bool:
    """Whether scores are scaled at once. Otherwise the scale is left to the exponent."""
    return not (params.softcap is None and params.alibi_slopes is None and params.bias is None and params.sinks is None)


class Factors(NamedTuple):
    """A score is gain * q . k, or cap * tanh of that if the cap is not 0. `unit` takes it to natural units."""

    gain: float
    cap: float
    unit: float


def factors_of(params: AttentionParams) -> Factors:
    unit = 1.0 if is_natural(params) else params.scale
    return Factors(gain=params.scale / (params.softcap or unit), cap=params.softcap or 0, unit=unit)


def rules_of(params: AttentionParams, dtype: torch.dtype) -> tuple[Rules, Broadcast | None]:
    """The rules, and the bias over pairs."""
    scale, cap, slopes, (key_bias, bias) = (
        params.scale,
        params.softcap,
        params.alibi_slopes,
        by_key_or_pair(params.bias),
    )
    natural = is_natural(params)
    return Rules(
        scale, 1.0 if natural else scale,
        None if cap is None else Softcap(cap, scale / cap, FLAGS[dtype != torch.float32 and not interpreted()]),
        None if slopes is None else Broadcast(slopes, *broadcast_strides(slopes)),
        key_bias, *by_key_or_pair(params.mask), FLAGS[natural], FLAGS[params.causal],
        FLAGS[params.window is not None], FLAGS[bias is not None and bias.batch == 0],
    ), bias  # fmt: skip


class Scene(NamedTuple):
    """One head's queries, the keys that they face, and their part of the rules."""

    q: Any
    kv: Any
    batch: Any  # as the caller counts sequences
    slope: Any
    left: Any
    right: Any


@triton.jit
def scene_of(rules: Rules, Bounds: tl.tensor, sizes: Sizes, batch: tl.tensor, head: tl.tensor) -> Scene:
    q, kv = head_at(Bounds, sizes, QUERIES, batch, head), head_at(Bounds, sizes, KEYS, batch, head // sizes.group)
    exists, slope = True, 0.0
    if Bounds is not None:
        batch -= EXTRA
        exists = (batch >= 0) & (batch < sizes.count - 2 * EXTRA)
    if rules.slopes is not None:
        slope = tl.load(head_of(rules.slopes, batch, head), exists, other=0.0)
    return Scene(q, kv, batch, slope, sizes.left, sizes.right)


class Keys(NamedTuple):
    """What all queries share of a block of keys. The tensors are 2-D, and say which way round a tile lies."""

    first: Any
    cols: Any
    visible: Any
    bias: Any


@triton.jit
def keys_at(rules: Rules, scene: Scene, col: tl.tensor, BLOCK_K: tl.constexpr, AXIS: tl.constexpr = 1) -> Keys:
    cols, bias = col + tl.expand_dims(tl.arange(0, BLOCK_K), 1 - AXIS), 0.0
    if rules.key_bias is not None:
        addresses = head_of(rules.key_bias, scene.batch, scene.q.index) + cols.to(tl.int64) * rules.key_bias.col
        bias = tl.load(addresses, cols < scene.kv.seqlen, other=0.0).to(tl.float32)
    return Keys(col, cols, visible_keys(rules.key_mask, scene.batch, scene.q.index, cols, scene.kv.seqlen), bias)


@triton.jit
def scores(
    s: tl.tensor, rules: Rules, Bias: Broadcast, scene: Scene, row: tl.tensor, keys: Keys, EDGE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scores for the products `s`, and the softcap's derivative. EDGE: a diagonal or the end may cut the tile."""
    AXIS: tl.constexpr = 1 if keys.cols.shape[0] == 1 else 0  # of the keys
    BLOCK_Q: tl.constexpr = s.shape[1 - AXIS]
    BLOCK_K: tl.constexpr = s.shape[AXIS]
    seqlen_q, seqlen_k, derivative = scene.q.seqlen, scene.kv.seqlen, 1.0
    rows = row + tl.expand_dims(tl.arange(0, BLOCK_Q), AXIS)

    if rules.NATURAL:
        gain, addend = rules.scale, keys.bias
        if rules.softcap is not None:
            s, gain = s * rules.softcap.inner, rules.softcap.cap
            s = quick_tanh(s) if rules.softcap.QUICK else exact_tanh(s)
            derivative = 1 - s * s
        if Bias is not None:
            tile = load_pairs(Bias, scene.q, row, keys.first, seqlen_k, EDGE, BLOCK_Q, BLOCK_K)
            addend = (tile if AXIS == 1 else tile.T).to(tl.float32)
        if rules.slopes is not None:  # counted from the tile's first key, near places are exact in float32
            places = (rows + (seqlen_k - seqlen_q - keys.first)).to(tl.float32)
            distances = tl.abs(places - tl.expand_dims(tl.arange(0, BLOCK_K), 1 - AXIS).to(tl.float32))
            addend = _fma(distances, -scene.slope, addend)
        s = _fma(s, gain, addend)

    if EDGE or rules.key_mask is not None or rules.pair_mask is not None:
        CAUSAL: tl.constexpr = EDGE and rules.CAUSAL and not rules.WINDOW
        seen = visible_pairs(rules.pair_mask, scene.batch, scene.q.index, rows, keys.cols, seqlen_q, seqlen_k, CAUSAL)
        if EDGE and rules.WINDOW:
            places = rows + (seqlen_k - seqlen_q)
            seen = seen & (keys.cols >= places - scene.left) & (keys.cols - scene.right <= places)
        s = tl.where(keys.visible & seen, s, float("-inf"))
    return s, derivative


@triton.jit
def scaled(s: tl.tensor, rules: Rules) -> tl.tensor:
    """Only the scale and the softcap, for a kernel that has no backward and so may round as it likes."""
    if rules.softcap is not None:
        s *= rules.softcap.inner
        s = (quick_tanh(s) if rules.softcap.QUICK else exact_tanh(s)) * rules.softcap.cap
    elif rules.NATURAL:
        s *= rules.scale
    return s


@triton.jit
def _fma(tile: tl.tensor, factor: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """The backward must round each score as the forward did, so the compiler is left no choice of what to fuse."""
    addend = tl.broadcast_to(tl.cast(addend, tl.float32), tile.shape)
    return tl.fma(tile, tl.full(tile.shape, factor, tl.float32), addend)
