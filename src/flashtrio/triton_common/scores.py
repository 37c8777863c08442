"""From a tile of products q . k to its scores: scale, softcap, ALiBi, bias, the caller's score_mod, and masks.

Each is compiled only if it is used. If there are only masks, the products stay unscaled and the scale goes into the
softmax's exponent, which saves an operation. Otherwise the scores are prescaled. They are never converted to base 2,
because a bias that holds its dtype's lowest number would overflow.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..params import LEADING, AttentionParams
from .broadcast import Broadcast, broadcast_strides, by_key_or_pair, head_of, load_pairs
from .grid import KEYS, QUERIES, Sizes, head_at
from .mask import visible_keys, visible_pairs
from .mods import Arguments, Mods
from .tanh import exact_tanh, quick_tanh
from .target import interpreted

EXTRA = tl.constexpr(LEADING)  # Each end of `Bounds` has this many sequences that are not the caller's.
FLAGS = tl.constexpr(False), tl.constexpr(True)  # Indexed by a bool, so that no launch builds a constexpr.


class Softcap(NamedTuple):
    cap: Any
    inner: Any  # scale / cap
    QUICK: Any  # whether the approximate tanh will do


class ScoreMod(NamedTuple):
    """All that changes or masks a score. Like FlexAttention's score_mod, it masks by giving -inf.

    A per-pair bias is a separate kernel argument, `Bias`, because a TMA descriptor cannot be inside a tuple. The
    caller's own score_mod and mask_mod are another, `mods`.
    """

    scale: Any
    exp_scale: Any  # what the softmax multiplies a score by: 1 if PRESCALED, and otherwise the scale
    softcap: Any
    slopes: Any
    key_bias: Any
    key_mask: Any
    pair_mask: Any
    PRESCALED: Any
    CAUSAL: Any
    WINDOW: Any
    SHARED_BIAS: Any  # whether all sequences read the same per-pair bias


def is_prescaled(params: AttentionParams) -> bool:
    """Whether the scale is applied to the scores. Otherwise it is left to the softmax's exponent."""
    return params.changes_scores_freely or any(
        x is not None for x in (params.softcap, params.alibi_slopes, params.sinks, params.return_max)
    )


class Factors(NamedTuple):
    """For a CUDA kernel: a score is gain * q . k, or cap * tanh of that if the cap is not 0."""

    gain: float
    cap: float
    exp_scale: float


def factors_of(params: AttentionParams) -> Factors:
    exp_scale = 1.0 if is_prescaled(params) else params.scale
    return Factors(gain=params.scale / (params.softcap or exp_scale), cap=params.softcap or 0, exp_scale=exp_scale)


def score_mod_of(params: AttentionParams, dtype: torch.dtype) -> tuple[ScoreMod, Broadcast | None]:
    """The kernel arguments `score_mod` and `Bias`."""
    key_bias, bias = by_key_or_pair(params.bias)
    key_mask, pair_mask = by_key_or_pair(params.mask)
    prescaled = is_prescaled(params)
    softcap = slopes = None
    if params.softcap is not None:
        quick = dtype != torch.float32 and not interpreted()
        softcap = Softcap(params.softcap, params.scale / params.softcap, FLAGS[quick])
    if params.alibi_slopes is not None:
        slopes = Broadcast(params.alibi_slopes, *broadcast_strides(params.alibi_slopes))
    score_mod = ScoreMod(
        scale=params.scale,
        exp_scale=1.0 if prescaled else params.scale,
        softcap=softcap,
        slopes=slopes,
        key_bias=key_bias,
        key_mask=key_mask,
        pair_mask=pair_mask,
        PRESCALED=FLAGS[prescaled],
        CAUSAL=FLAGS[params.causal],
        WINDOW=FLAGS[params.window is not None],
        SHARED_BIAS=FLAGS[bias is not None and bias.batch == 0],
    )
    return score_mod, bias


class SeqlenInfo(NamedTuple):
    """Where one head of one sequence lies and how long it is, with what else its scores depend on."""

    q: Any  # the Head of the queries
    kv: Any  # the Head of the keys and values
    batch: Any  # the sequence's index, as the caller counts
    slope: Any  # ALiBi's
    left: Any  # the window's sides
    right: Any


@triton.jit
def seqlen_info(score_mod: ScoreMod, Bounds: tl.tensor, sizes: Sizes, batch: tl.tensor, head: tl.tensor) -> SeqlenInfo:
    q = head_at(Bounds, sizes, QUERIES, batch, head)
    kv = head_at(Bounds, sizes, KEYS, batch, head // sizes.group)
    exists = True
    slope = 0.0
    if Bounds is not None:
        batch -= EXTRA
        exists = (batch >= 0) & (batch < sizes.count - 2 * EXTRA)
    if score_mod.slopes is not None:
        slope = tl.load(head_of(score_mod.slopes, batch, head), exists, other=0.0)
    return SeqlenInfo(q, kv, batch, slope, sizes.left, sizes.right)


class Keys(NamedTuple):
    """What all queries share of a block of keys. The tensors are 2-D, and are columns if the tile is transposed."""

    first: Any
    cols: Any
    visible: Any
    bias: Any


@triton.jit
def keys_at(
    score_mod: ScoreMod, info: SeqlenInfo, col: tl.tensor, BLOCK_K: tl.constexpr, AXIS: tl.constexpr = 1
) -> Keys:
    """Loads the per-key mask and bias for the keys from `col` on. AXIS is the tile's axis of keys."""
    cols = col + tl.expand_dims(tl.arange(0, BLOCK_K), 1 - AXIS)
    bias = 0.0
    if score_mod.key_bias is not None:
        addresses = head_of(score_mod.key_bias, info.batch, info.q.index) + cols.to(tl.int64) * score_mod.key_bias.col
        bias = tl.load(addresses, cols < info.kv.seqlen, other=0.0).to(tl.float32)
    return Keys(col, cols, visible_keys(score_mod.key_mask, info.batch, info.q.index, cols, info.kv.seqlen), bias)


@triton.jit
def apply_score_mod(
    s: tl.tensor,
    score_mod: ScoreMod,
    Bias: Broadcast,
    mods: Mods,
    info: SeqlenInfo,
    row: tl.tensor,
    keys: Keys,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, Arguments]:
    """The scores for the products `s`, the softcap's derivative, and what the mods were given.

    Only an EDGE tile is masked by position.
    """
    AXIS: tl.constexpr = 1 if keys.cols.shape[0] == 1 else 0  # of the keys
    BLOCK_Q: tl.constexpr = s.shape[1 - AXIS]
    BLOCK_K: tl.constexpr = s.shape[AXIS]
    seqlen_q = info.q.seqlen
    seqlen_k = info.kv.seqlen
    derivative = 1.0
    rows = row + tl.expand_dims(tl.arange(0, BLOCK_Q), AXIS)

    if score_mod.PRESCALED:
        gain = score_mod.scale
        addend = keys.bias
        if score_mod.softcap is not None:
            s = s * score_mod.softcap.inner
            gain = score_mod.softcap.cap
            s = quick_tanh(s) if score_mod.softcap.QUICK else exact_tanh(s)
            derivative = 1 - s * s
        if Bias is not None:
            tile = load_pairs(Bias, info.q, row, keys.first, seqlen_k, EDGE, BLOCK_Q, BLOCK_K)
            addend = (tile if AXIS == 1 else tile.T).to(tl.float32)
        if score_mod.slopes is not None:
            # Positions are counted from the tile's first key, so that the near ones are exact in float32.
            positions = (rows + (seqlen_k - seqlen_q - keys.first)).to(tl.float32)
            distances = tl.abs(positions - tl.expand_dims(tl.arange(0, BLOCK_K), 1 - AXIS).to(tl.float32))
            addend = _fma(distances, -info.slope, addend)
        s = _fma(s, gain, addend)

    b = tl.full((1, 1), info.batch, tl.int32)
    given = Arguments(s, b, tl.full((1, 1), info.q.index, tl.int32), rows, keys.cols)
    if mods is not None:
        shown = rows < seqlen_q  # Past the last query, a mod may give NaN, or show a key that no real query sees.
        if Bias is not None or score_mod.key_bias is not None:  # A bias of -inf is a mask.
            shown = shown & (addend != float("-inf"))
        s = tl.broadcast_to(mods.SCORE(mods, given), s.shape)
        s = tl.where(shown & mods.MASK(mods, given), s, float("-inf"))

    if EDGE or score_mod.key_mask is not None or score_mod.pair_mask is not None:
        CAUSAL: tl.constexpr = EDGE and score_mod.CAUSAL and not score_mod.WINDOW
        seen = visible_pairs(score_mod.pair_mask, info.batch, info.q.index, rows, keys.cols, seqlen_q, seqlen_k, CAUSAL)
        if EDGE and score_mod.WINDOW:
            positions = rows + (seqlen_k - seqlen_q)
            seen = seen & (keys.cols >= positions - info.left) & (keys.cols - info.right <= positions)
        s = tl.where(keys.visible & seen, s, float("-inf"))
    if mods is not None and score_mod.softcap is not None:  # A hidden key may be NaN.
        derivative = tl.where(s == float("-inf"), 0.0, derivative)
    return s, derivative, given


@triton.jit
def scale_scores(s: tl.tensor, score_mod: ScoreMod) -> tl.tensor:
    """Applies only the scale and the softcap, for a kernel that has no backward and so may round as it likes."""
    if score_mod.softcap is not None:
        s *= score_mod.softcap.inner
        s = (quick_tanh(s) if score_mod.softcap.QUICK else exact_tanh(s)) * score_mod.softcap.cap
    elif score_mod.PRESCALED:
        s *= score_mod.scale
    return s


@triton.jit
def _fma(tile: tl.tensor, factor: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """An explicit fused multiply-add. The backward must round as the forward did, so the compiler gets no choice."""
    addend = tl.broadcast_to(tl.cast(addend, tl.float32), tile.shape)
    return tl.fma(tile, tl.full(tile.shape, factor, tl.float32), addend)
