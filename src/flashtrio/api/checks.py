"""The checks of a call's arguments. They raise before anything is launched, and none waits for the device."""

import math
import operator
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from .._torch import has_tangent, in_forward_mode
from ..mods.record import ONLY_FLOAT32, Recorder
from ..params import (
    MOST_AXES,
    MOST_CAPTURED,
    MOST_NUMBERS,
    AttentionParams,
    BlockLists,
    MaskMod,
    ScoreMod,
    Varlen,
    Window,
)
from ..sparse import BlockMask

HALVES = (torch.float16, torch.bfloat16)
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
SCALE_RANGE = (1e-30, 1e30)  # kernels hold the scale in float32
MAX_SEQLEN = 2**30  # kernels count tokens in 32 bits
# Blocks of 16 tokens, over all heads. A launch has at most 2**31 - 1 programs, and some take four to a block.
MAX_BLOCKS = 2**28


def checked_params(
    q: Tensor,
    k: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    block_mask: BlockMask | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    varlen: Varlen | None = None,
    return_max: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
) -> AttentionParams:
    """Checks each option, and brings it into the form that AttentionParams describes. q and k have been checked."""
    check_flag("causal", causal)
    check_flag("deterministic", deterministic)
    check_flag("return_max", return_max)
    check_scale(scale)
    check_number("dropout_p", dropout_p)
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {dropout_p}")
    scale = operator.index(q.shape[3]) ** -0.5 if scale is None else float(scale)
    params = AttentionParams(
        scale=scale,
        causal=bool(causal),
        deterministic=bool(deterministic) or torch.are_deterministic_algorithms_enabled(),
        window=None if window is None else _checked_window(window),
        softcap=None if softcap is None else _checked_softcap(softcap, scale),
        alibi_slopes=None if alibi_slopes is None else _checked_slopes(alibi_slopes, q, varlen),
        sinks=None if sinks is None else _checked_sinks(sinks, q),
        mask=None if mask is None else checked_mask("mask", mask, q, k),
        bias=None if bias is None else _checked_bias(bias, q, k),
        block_mask=None if block_mask is None else _checked_block_mask(block_mask, q, k),
        dropout_p=float(dropout_p) if dropout_p else None,
        varlen=varlen,
        return_max=True if return_max else None,
    )
    return params if score_mod is None and mask_mod is None else _with_mods(params, q, k, score_mod, mask_mod)


def _with_mods(
    params: AttentionParams, q: Tensor, k: Tensor, score_mod: ScoreMod | None, mask_mod: MaskMod | None
) -> AttentionParams:
    """Records the two functions, and checks what they capture."""
    wide = lse_dtype(q.dtype)
    recorder = Recorder(q.device, wide)
    tapes = recorder.tapes_of(score_mod=score_mod, mask_mod=mask_mod)
    if len(recorder.tensors) > MOST_CAPTURED:
        raise ValueError(f"the mods may capture {MOST_CAPTURED} tensors, got {len(recorder.tensors)}. Stack some")
    if len(recorder.integers) > MOST_NUMBERS or len(recorder.reals) > MOST_NUMBERS:
        raise ValueError(f"the mods may use {MOST_NUMBERS} Python ints, and as many floats. Index a tensor of them")
    if wide != torch.float64 and any(x.dtype == torch.float64 for x in recorder.tensors):
        raise ValueError(f"a mod captures a float64 tensor, but {ONLY_FLOAT32}")
    batch = q.shape[0] if params.varlen is None else params.varlen.cu_seqlens_q.shape[0] - 1
    for name, size in recorder.spans:
        count, things = (batch, "sequences") if name == "b" else (q.shape[2], "query heads")
        if 1 < size < count:
            raise ValueError(f"a mod indexes an axis of size {size} by `{name}`, but there are {count} {things}")
    captured = [_checked_capture(x, q, k) for x in recorder.tensors]
    trained = [x.flatten().to(wide) for x, trains in zip(captured, recorder.trained, strict=True) if trains]
    if sum(x.numel() for x in trained) > MAX_SEQLEN:
        raise ValueError(f"the tensors that score_mod trains may have {MAX_SEQLEN} elements together")
    return params._replace(
        score_mod=tapes.get("score_mod"), mask_mod=tapes.get("mask_mod"),
        trained=torch.cat(trained) if trained else None,
        captured=tuple(x.detach() for x in captured) or None, integers=recorder.integers or None,
        reals=recorder.reals or None,
    )  # fmt: skip


class _RefuseTangent(torch.autograd.Function):
    """The identity. Unlike `has_tangent`, it also finds a tangent from beyond the innermost torch.func transform."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, name: str) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.name = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None

    @staticmethod
    def jvp(ctx: Any, *_: Tensor | None) -> Tensor:
        raise ValueError(f"{ctx.name} carries a forward-mode tangent, which this call cannot propagate")


def _checked_capture(x: Tensor, q: Tensor, k: Tensor) -> Tensor:
    name = "a tensor that score_mod or mask_mod captures"
    check_tensor(name, x)
    check_dtype(name, x.dtype, (torch.bool, *INTEGERS, *DTYPES))
    refuse_tangent(name, x)
    if x.ndim > MOST_AXES or (x.numel() == 0 and q.numel() > 0 and k.numel() > 0):
        raise ValueError(f"{name} must have some elements and at most {MOST_AXES} axes, got shape {tuple(x.shape)}")
    if x.ndim == 0 and x.is_cpu:  # torch takes this as a number on any device.
        return x.to(q.device, non_blocking=True)
    check_device(name, x, q)
    return x


def _checked_window(window: Window) -> Window | None:
    """Returns None if neither side sets a limit."""
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right), such as (w - 1, 0) for the last w keys, got {window!r}")
    for side in window:
        if side is None:
            continue
        if isinstance(side, bool) or not isinstance(side, (int, Integral, torch.SymInt)):
            raise TypeError(f"window must hold Python ints or None, got {type(side).__name__}")
        if side < 0:
            raise ValueError(f"window's sides must be at least 0, or None for no limit, got {window}")
    left, right = (None if side is None else as_length(side) for side in window)
    return None if left is None and right is None else (left, right)


def _checked_softcap(softcap: float, scale: float) -> float:
    check_number("softcap", softcap)
    low, high = SCALE_RANGE
    if not low <= softcap <= high:
        raise ValueError(f"softcap must be between {low} and {high}, or None for no cap, got {softcap}")
    if scale != 0 and not low <= abs(scale) / softcap <= high:
        raise ValueError(f"scale / softcap must be between {low} and {high} in size, got {scale} / {softcap}")
    return float(softcap)


def check_floats(name: str, x: Tensor, q: Tensor, dtypes: tuple[torch.dtype, ...] = DTYPES) -> None:
    check_tensor(name, x)
    check_dtype(name, x.dtype, dtypes)
    check_device(name, x, q)


def _checked_slopes(slopes: Tensor, q: Tensor, varlen: Varlen | None) -> Tensor:
    check_floats("alibi_slopes", slopes, q)
    refuse_tangent("alibi_slopes", slopes)
    batch = q.shape[0] if varlen is None else varlen.cu_seqlens_q.shape[0] - 1
    heads = q.shape[2]
    if slopes.ndim not in (1, 2) or slopes.shape[-1] != heads or not broadcasts((1, *slopes.shape)[-2], batch):
        raise ValueError(
            f"alibi_slopes must have shape (heads,) or (batch, heads) = {batch, heads}, got {tuple(slopes.shape)}"
        )
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes requires a gradient, and gets none. Detach it, or pass the penalties as a bias")
    return (slopes if slopes.ndim == 2 else slopes[None]).to(lse_dtype(q.dtype))


def _checked_sinks(sinks: Tensor, q: Tensor) -> Tensor:
    check_floats("sinks", sinks, q)
    if sinks.shape != (q.shape[2],):
        raise ValueError(f"sinks must have shape (heads,) = ({q.shape[2]},), got {tuple(sinks.shape)}")
    return sinks.to(lse_dtype(q.dtype))


def checked_mask(name: str, mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    check_tensor(name, mask)
    if mask.dtype != torch.bool:
        advice = ". Numbers to add to the scores are passed as bias" if mask.is_floating_point() else ""
        raise TypeError(f"{name} must be torch.bool, True where a query attends, got {mask.dtype}{advice}")
    check_device(name, mask, q)
    return _with_four_axes(name, mask, q, k)


def _checked_bias(bias: Tensor, q: Tensor, k: Tensor) -> Tensor:
    check_floats("bias", bias, q, DTYPES if q.dtype == torch.float64 else DTYPES[:-1])
    return _with_four_axes("bias", bias, q, k)


def _with_four_axes(name: str, x: Tensor, q: Tensor, k: Tensor) -> Tensor:
    full = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    if x.ndim > 4 or any(not broadcasts(size, want) for size, want in zip(x.shape[::-1], full[::-1], strict=False)):
        raise ValueError(
            f"{name} must broadcast to (batch, heads, seqlen_q, seqlen_k) = {full}, got {tuple(x.shape)}. "
            f"A padding {name} of shape (batch, seqlen_k) is passed as {name}[:, None, None, :]"
        )
    return x[(None,) * (4 - x.ndim)]


def _checked_block_mask(block_mask: BlockMask, q: Tensor, k: Tensor) -> BlockLists:
    if not isinstance(block_mask, BlockMask):
        got = f"{type(block_mask).__module__}.{type(block_mask).__name__}"
        raise TypeError(
            f"block_mask must be a flashtrio.BlockMask, which a boolean tensor can build, got {got}. "
            "flashtrio.compat.flex_attention takes torch's BlockMask"
        )
    keys, queries, size = block_mask._lists
    if keys.device != q.device:
        raise ValueError(f"block_mask must be on q's device, {q.device}, got {keys.device}. Move it once, with .to()")
    shape = (keys.shape[0], keys.shape[1], keys.shape[2], queries.shape[2])
    full = (q.shape[0], q.shape[2], (q.shape[1] + size - 1) // size, (k.shape[1] + size - 1) // size)
    if shape[2:] != full[2:] or not broadcasts(shape[0], full[0]) or not broadcasts(shape[1], full[1]):
        raise ValueError(
            f"block_mask must have (batch or 1, heads or 1, query blocks, key blocks) = {full} for {q.shape[1]} "
            f"queries and {k.shape[1]} keys in blocks of {size}, got {shape}"
        )
    return block_mask._lists


def as_length(tokens: int) -> int:
    """A number of tokens as an op takes it. int() would fix a symbolic size."""
    if isinstance(tokens, torch.SymInt):
        return torch.sym_min(tokens, MAX_SEQLEN)
    return min(tokens if isinstance(tokens, int) else int(tokens), MAX_SEQLEN)


def lse_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def broadcasts(size: int, full: int) -> bool:
    """Not `size in (1, full)`, which Dynamo takes to be False for a fixed size and a symbol."""
    return size == 1 or size == full


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, (bool, torch.SymBool)):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def check_scale(scale: float | None) -> None:
    if scale is not None:
        check_number("scale", scale)
        size = abs(scale if isinstance(scale, int) else float(scale))
        if size != 0 and not SCALE_RANGE[0] <= size <= SCALE_RANGE[1]:
            raise ValueError(f"scale must be 0 or between {SCALE_RANGE[0]} and {SCALE_RANGE[1]} in size, got {scale}")


def check_number(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")


def check_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
    if x.is_nested or x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if x.is_nested else x.layout} one")


def check_dtype(name: str, dtype: torch.dtype, accepted: tuple[torch.dtype, ...]) -> None:
    if dtype not in accepted:
        raise TypeError(f"{name} must be {_one_of(accepted)}, got {dtype}{_advice(dtype, accepted)}")


def check_device(name: str, x: Tensor, q: Tensor) -> None:
    if x.device != q.device:
        raise ValueError(f"{name} must be on q's device, {q.device}, got {x.device}")


def refuse_tangent(name: str, x: Tensor | None) -> None:
    if x is None or not in_forward_mode():
        return
    if not torch.compiler.is_compiling():
        _RefuseTangent.apply(x, name)
    elif has_tangent(x):
        raise ValueError(f"{name} carries a forward-mode tangent, which this call cannot propagate")


def check_inputs(q: Tensor, k: Tensor, v: Tensor, dtypes: tuple[torch.dtype, ...] = DTYPES) -> None:
    """For a call that does not go through `ops.attend`, which has forward mode and checks the limits itself."""
    check_shapes(q, k, v, dtypes)
    check_limits(q, k, None)
    for name, x in zip("qkv", (q, k, v), strict=True):
        refuse_tangent(name, x)


def check_shapes(
    q: Tensor, k: Tensor, v: Tensor, dtypes: tuple[torch.dtype, ...] = DTYPES, varlen: bool = False,
    paged: bool = False, names: tuple[str, str] = ("k", "v"), kv_dtype: torch.dtype | None = None,
) -> None:  # fmt: skip
    """`varlen` tensors have been given a batch of 1, which errors leave out. A `paged` k's first axis is no batch.

    k and v may have `kv_dtype` in the place of q's.
    """
    k_name, v_name = names
    batch, _, heads, head_dim = _checked_shape("q", q, q, dtypes)
    k_batch, seqlen_k, kv_heads, k_dim = _checked_shape(k_name, k, q, dtypes, kv_dtype)
    v_batch, seqlen_v, v_heads, _ = _checked_shape(v_name, v, q, dtypes, kv_dtype)
    if k_batch != batch and not paged:
        raise ValueError(f"{k_name} must have q's batch size, {batch}, got {k_batch}")
    if k_dim != head_dim:
        raise ValueError(f"{k_name} must have q's head dim, {head_dim}, got {k_dim}")
    if v_batch != k_batch or seqlen_v != seqlen_k or v_heads != kv_heads:
        axes, want, got = "tokens" if varlen else "batch, seqlen", k.shape[varlen:3], v.shape[varlen:3]
        raise ValueError(f"{v_name} must have {k_name}'s ({axes}, heads), {tuple(want)}, got {tuple(got)}")
    if kv_heads == 0:
        raise ValueError(f"{k_name} must have at least one head, got shape {tuple(k.shape[varlen:])}")
    if heads % kv_heads:
        raise ValueError(
            f"{k_name}'s number of heads must divide q's {heads}, got {kv_heads}. "
            f"The layout is ({'tokens' if varlen else 'batch, seqlen'}, heads, head_dim)"
        )


def check_limits(q: Tensor, k: Tensor, varlen: Varlen | None, k_name: str = "k") -> None:
    """The bounds on sizes. While a graph is traced they would constrain its symbols, so its op checks them instead."""
    batch, seqlen_q, heads, _ = q.shape
    for side, name, seqlen in (("q", "q", seqlen_q), ("k", k_name, k.shape[1])):
        if seqlen > MAX_SEQLEN:
            raise ValueError(f"{name} may have at most {MAX_SEQLEN} tokens in a sequence, got {seqlen}")
        _check_size("batch * heads * ceil(seqlen / 16)", batch * heads * ((seqlen + 15) // 16))
        if varlen is not None:
            _check_size("heads * (tokens // 16 + batch + 4)", heads * varlen.slots(seqlen, 16))
            if (longest := varlen.max_seqlen_q if side == "q" else varlen.max_seqlen_k) < 0:
                raise ValueError(f"max_seqlen_{side} must be at least 0, got {longest}")


def _check_size(formula: str, blocks: int) -> None:
    if blocks > MAX_BLOCKS:
        raise ValueError(f"q and k are too large for one call: {formula} may be at most {MAX_BLOCKS}, got {blocks}")


def _checked_shape(
    name: str, x: Tensor, q: Tensor, dtypes: tuple[torch.dtype, ...], also: torch.dtype | None = None
) -> torch.Size:
    check_tensor(name, x)
    shape, dtype = x.shape, x.dtype
    if len(shape) != 4:
        raise ValueError(f"{name} must have shape (batch, seqlen, heads, head_dim), got {tuple(shape)}")
    if x is q:  # These checks run on every call, so k and v are only compared with q.
        check_dtype(name, dtype, dtypes)
    elif dtype != q.dtype and dtype != also:
        check_dtype(name, dtype, dtypes)
        raise TypeError(f"{name} must have q's dtype, {q.dtype}, got {dtype}")
    else:
        check_device(name, x, q)
    if shape[3] == 0:
        raise ValueError(f"{name} must have a head dim of at least 1, got 0")
    return shape


def _one_of(dtypes: tuple[torch.dtype, ...]) -> str:
    *others, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
    return f"{', '.join(others)} or {last}" if others else last


def _advice(dtype: torch.dtype, accepted: tuple[torch.dtype, ...]) -> str:
    if dtype == torch.float8_e4m3fn:
        return ". attention_fp8((q, k, v)) takes e4m3 tensors"
    if dtype in DTYPES and torch.float8_e4m3fn in accepted:
        return ". quantize_fp8(q, k, v) rounds 16-bit tensors"
    return ""
