"""Dispatch: which kernel supports a call, and running its forward or backward on real tensors."""

import functools
import importlib
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import in_forward_mode, launch_on, on_device_of
from ..decode.config import FEW_QUERIES
from ..low_bits import with_low_bits
from ..mods.band import window_of
from ..mods.translate import program_of
from ..params import (
    AttentionParams,
    Backward,
    BlockLists,
    DeferredDq,
    Forward,
    Gradients,
    Result,
    Varlen,
    Version,
    finished,
)
from ..v3 import config as v3_config
from . import platform, report, row_gradients
from .checks import DTYPES, HALVES, MAX_SEQLEN, lse_dtype
from .varlen_checks import check_values

# Every other field of AttentionParams is a feature, so a new field is refused by each kernel until that lists it.
SELECTED = ("kernel", "may_decode", "saves_low_bits", "applies_gain")
OF_MODS = ("trained", "captured", "integers", "reals")
NOT_FEATURES = ("scale", "causal", "deterministic", "seed", "bias_gradient", *OF_MODS, *SELECTED)
# A call over a KV cache has one of these features. Its record is params.Cache, all of which each kernel takes.
KV_CACHE = "KV cache"
LATENT_CACHE = "latent cache"  # MLA's, in 16 bits: a qv of 512 channels beside a q of 64.
ODD_CACHE = "KV cache with an unusual qv, or whose rows are not aligned runs of 16 bytes"
CACHES = {KV_CACHE, LATENT_CACHE, ODD_CACHE}


def features_in(record: Any) -> tuple[str, ...]:
    return tuple(name for name in record._fields if name not in NOT_FEATURES)


FEATURES = features_in(AttentionParams)


class Kernel(NamedTuple):
    version: Version
    forward: str  # The modules that hold the two passes.
    backward: str
    supports: set[str]
    dtypes: tuple[torch.dtype, ...]
    head_dims: range
    any_value_dim: bool = True  # V's head dim may differ from K's.
    saves_stats: bool = False  # The backward always reads each row's maximum and sum, and not its LSE.
    applies_gain: bool = False  # It applies dropout's gain itself, which saves a trip of O and one of dO through HBM.
    prepares: bool = False  # Its modules have `forward_for` and `backward_for`, which prepare a repeated call.
    widest: Mapping[str, int] = {}  # The features that it has only up to some head dim.


# The fastest comes first.
KERNELS = {
    "v3": Kernel(
        3, "v3.forward.launch", "v3.backward.launch",
        supports={"window", "softcap", "alibi_slopes", "sinks", "dropout_p", "varlen", "mask", "bias", "block_mask",
                  "score_mod", "mask_mod", "return_max"},
        dtypes=HALVES, head_dims=v3_config.ACCEPTED, prepares=True,
        widest=v3_config.WIDEST | {KV_CACHE: v3_config.WIDE_LIMIT},
    ),
    "v2": Kernel(
        2, "v2.forward", "v2.backward",
        supports={"window", "softcap", "alibi_slopes", "sinks", "dropout_p", "varlen", "mask", "bias", "block_mask",
                  "score_mod", "mask_mod", "return_max"},
        dtypes=(*HALVES, torch.float32), head_dims=range(1, 513),
    ),
    "v1": Kernel(
        1, "v1.forward", "v1.backward",
        supports={"dropout_p", "mask", "block_mask"},
        dtypes=HALVES, head_dims=range(1, 257), any_value_dim=False, saves_stats=True, applies_gain=True,
    ),
    "portable": Kernel(
        "portable", "portable.attention", "portable.attention",
        supports={"window", "softcap", "alibi_slopes", "sinks", "dropout_p", "varlen", "mask", "bias", "block_mask",
                  "score_mod", "mask_mod", "return_max"},
        dtypes=DTYPES, head_dims=range(1, MAX_SEQLEN), saves_stats=True,
    ),
}  # fmt: skip
IN_TRITON = ("v1", "v2")
SLOW_INTERPRETER = "Triton's interpreter is on, and is slower than eager PyTorch"
TANGENT_SUPPORTS = KERNELS["v2"].supports - {"bias", "score_mod"}
FP8_SUPPORTS = {"window", "softcap", "sinks", "varlen"}
DECODE_SUPPORTS = {"window", "softcap", "alibi_slopes", "sinks", "mask"}
# What each version takes over a KV cache, where it has kernels of their own.
CACHE_SUPPORTS = {
    "v3": DECODE_SUPPORTS - {"mask"} | CACHES - {ODD_CACHE},
    "v2": DECODE_SUPPORTS | CACHES,
    "portable": DECODE_SUPPORTS - {"mask"} | CACHES,
}


class Problem(NamedTuple):
    """All that the choice of kernel depends on."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    features: tuple[str, ...] = ()
    slows_v3: str | None = None  # What about those features, if anything, makes v2 the faster.


def problem_of(q: Tensor, v: Tensor, params: AttentionParams, *more_features: str) -> Problem:
    features = (*[name for name in FEATURES if getattr(params, name) is not None], *more_features)
    # torch.compile(dynamic=True) makes every size a symbol. The kernel depends on these, so operator.index fixes them.
    head_dim, value_dim = operator.index(q.shape[3]), operator.index(v.shape[3])
    return Problem(q.device, q.dtype, head_dim, value_dim, features, _slows_v3(q, params) if features else None)


def _slows_v3(q: Tensor, params: AttentionParams) -> str | None:
    if params.block_mask is not None and params.block_mask.size < v3_config.MASK_BLOCK:
        return f"its tiles are larger than blocks of {operator.index(params.block_mask.size)}"
    if (bias := params.bias) is None or (bias.shape[3] == 1 and params.score_mod is None):
        return None
    if is_per_pair(bias):
        return None if bias.dtype == q.dtype else "it is slow for a per-pair bias that is not in q's dtype"
    trains = bias.requires_grad and torch.is_grad_enabled()
    return "it is slow for the gradient of a bias that is not per pair" if trains else None


def is_per_pair(bias: Tensor) -> bool:
    return bias.shape[2] != 1 and bias.shape[3] != 1


def unsupported_reasons(name: str, problem: Problem) -> list[str]:
    kernel = KERNELS[name]
    fault = platform.triton_fault(problem.device) if name in IN_TRITON else None
    if name == "v3":
        fault = platform.hopper_fault(problem.device)
        if fault is None and "varlen" in problem.features:
            fault = platform.varlen_map_fault()
    reasons = [fault] if fault else []
    if problem.dtype not in kernel.dtypes:
        *others, last = (str(dtype).removeprefix("torch.") for dtype in kernel.dtypes)
        reasons.append(f"it takes {', '.join(others)} and {last}, not {problem.dtype}")
    first, last_dim, step = kernel.head_dims.start, kernel.head_dims.stop - 1, kernel.head_dims.step
    for size in dict.fromkeys((problem.head_dim, problem.value_dim)):
        if not first <= size <= last_dim or size % step:
            taken = f"up to {last_dim}" if step == 1 else f"from {first} to {last_dim} that are multiples of {step}"
            reasons.append(f"it takes head dims {taken}, not {size}")
    if problem.value_dim != problem.head_dim and not kernel.any_value_dim:
        reasons.append(f"it needs v's head dim to be k's, {problem.head_dim}, not {problem.value_dim}")
    over_a_cache = any(feature in CACHES for feature in problem.features)
    supports = CACHE_SUPPORTS.get(name, kernel.supports) if over_a_cache else kernel.supports
    reasons += [f"it takes no {feature}" for feature in problem.features if feature not in supports]
    width = max(problem.head_dim, problem.value_dim)
    too_wide = [feature for feature in problem.features if width > kernel.widest.get(feature, width)]
    return reasons + [f"it takes no {feature} above head dim {kernel.widest[feature]}" for feature in too_wide]


def check_version(version: object) -> None:
    if version is not None and (type(version) not in (int, str) or version not in (1, 2, 3, "portable")):
        raise ValueError(f"version must be None, 1, 2, 3 or 'portable', got {version!r}")


class Choice(NamedTuple):
    kernel: str
    may_decode: bool  # The decoding kernel supports the problem too.
    passed_over: dict[str, list[str]]  # Why each faster kernel was not chosen.


def choose(problem: Problem, version: Version | None) -> Choice:
    passed_over: dict[str, list[str]] = {}
    for name, kernel in KERNELS.items():
        if version is not None and version != kernel.version:
            continue
        reasons = unsupported_reasons(name, problem)
        if not reasons and version is None and name == "v3" and problem.slows_v3 and _runs_v2(problem):
            reasons = [problem.slows_v3]
        if not reasons and version is None and name in IN_TRITON and not platform.triton_can_build():
            reasons = [SLOW_INTERPRETER if platform.interpreting() else platform.NO_COMPILER]
        if not reasons:
            decodes = version is None and name in ("v2", "v3") and problem.dtype in HALVES
            decodes = decodes and all(feature in DECODE_SUPPORTS for feature in problem.features)
            return Choice(name, decodes and platform.triton_can_build(), passed_over)
        passed_over[name] = reasons

    able = [f"version={each.version!r}" for name, each in KERNELS.items() if not unsupported_reasons(name, problem)]
    advice = f". Use {' or '.join(able)}" if able else ""
    raise ValueError(f"version={version!r} cannot run this call: {'; '.join(reasons)}{advice}")


def _runs_v2(problem: Problem) -> bool:
    return not unsupported_reasons("v2", problem) and platform.triton_can_build()


def choose_and_report(problem: Problem, version: Version | None) -> Choice:
    choice = choose(problem, version)
    report.choice(*problem[:-1], *choice)
    return choice


cached_choice = functools.cache(choose_and_report)  # Dynamo cannot trace it, so it serves only eager calls.


def select(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, problem: Problem, version: Version | None, eager: bool
) -> AttentionParams:
    """Chooses the kernel, and fills in the fields that follow from the choice."""
    if type(version) is int:
        version = operator.index(version)  # This fixes a symbol of torch.compile.
    check_version(version)
    return with_choice(q, k, v, params, (cached_choice if eager else choose_and_report)(problem, version))


def with_choice(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, choice: Choice) -> AttentionParams:
    kernel, may_decode, _ = choice
    training = needs_gradient(q, k, v, params) or in_forward_mode()
    by_key = params.mask is None or (params.mask.shape[1] == 1 and params.mask.shape[2] == 1)
    # A backward rounds its scores as its own forward does, so training never decodes. `forward` counts the queries, so
    # that no graph fixes their number.
    may_decode = may_decode and by_key and not training and not params.deterministic
    saves_low_bits = training and q.dtype in HALVES
    # A kernel that applies the gain needs its own low bits to take it out again, and a run in float32 has none.
    applies_gain = KERNELS[kernel].applies_gain and not needs_float32(kernel, q)
    # These are the last four fields. `_replace` would take three times as long, on every call.
    given: tuple[Any, ...] = (*params[:-4], kernel, may_decode, saves_low_bits, applies_gain)
    return AttentionParams(*given)


def has_tangent_kernel(q: Tensor, v: Tensor, params: AttentionParams) -> bool:
    """Whether v2/tangent.py serves forward mode in this call. Otherwise `portable` does."""
    if params.kernel == "portable" or platform.triton_fault(q.device) or needs_float32("v2", q):
        return False
    problem = problem_of(q, v, params)
    fits = problem.dtype in HALVES and max(problem.head_dim, problem.value_dim) <= 256
    runs = platform.interpreting() or platform.triton_can_build()
    return fits and runs and set(problem.features) <= TANGENT_SUPPORTS


def needs_gradient(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> bool:
    if not torch.is_grad_enabled():
        return False
    if q.requires_grad or k.requires_grad or v.requires_grad or params.trained is not None:
        return True
    return (params.bias is not None and params.bias.requires_grad) or (
        params.sinks is not None and params.sinks.requires_grad
    )


def with_positive_scale(q: Tensor, params: AttentionParams) -> tuple[Tensor, AttentionParams]:
    """Kernels take a positive scale, so its sign moves into q, which is exact."""
    if params.scale > 0:
        return q, params
    return (-q, params._replace(scale=-params.scale)) if params.scale else (q * 0, params._replace(scale=1.0))


def fitted(params: AttentionParams, seqlen_q: int, seqlen_k: int) -> AttentionParams:
    """The params as kernels read them: small tensors are contiguous, and the window is cut to the lengths.

    This runs inside the ops, because a compiler may change strides, and must not specialise on the lengths.
    """
    changes: dict[str, Any] = {}
    if params.mask_mod is not None and params.varlen is None and seqlen_q == seqlen_k:
        params = _with_mod_as_window(params, params.mask_mod)
    if params.window is not None:
        left, right = params.window[0], 0 if params.causal else params.window[1]
        if params.varlen is None:  # With varlen, whether a side hides anything would depend on the other sequences.
            left = None if left is None or left >= seqlen_k - 1 else left
            right = None if right and right >= seqlen_q - 1 else right
        changes = {"causal": right == 0, "window": None}
        if left is not None or right:
            sides = (
                seqlen_k if left is None else min(left, seqlen_k),
                seqlen_q if right is None else min(right, seqlen_q),
            )
            changes = {"causal": True, "window": sides}
    if (lists := params.block_mask) is not None:
        changes["block_mask"] = BlockLists(lists.keys.contiguous(), lists.queries.contiguous(), lists.size)
    if (varlen := params.varlen) is not None and not (varlen[0].is_contiguous() and varlen[1].is_contiguous()):
        changes["varlen"] = Varlen(varlen.cu_seqlens_q.contiguous(), varlen.cu_seqlens_k.contiguous(), *varlen[2:])
    if (slopes := params.alibi_slopes) is not None:  # With no sequences, the tokens outside them would still read one.
        changes["alibi_slopes"] = slopes.contiguous() if len(slopes) else None
    if params.sinks is not None:
        changes["sinks"] = params.sinks.contiguous()
    return params._replace(**changes) if changes else params


def _with_mod_as_window(params: AttentionParams, mask_mod: str) -> AttentionParams:
    """With as many queries as keys, such a window means what the mod does, and leaves no key unseen."""
    if (window := window_of(program_of(mask_mod, "mask_mod"), params.integers or ())) is None:
        return params
    pairs = zip(window, params.window or (None, None), strict=True)
    left, right = (min((side for side in sides if side is not None), default=None) for sides in pairs)
    return params._replace(mask_mod=None, window=(left, right))


@functools.cache
def launcher(module: str, name: str) -> Callable[..., Any]:
    """A function of one of flashtrio's modules, imported on first use, since a CPU needs neither Triton nor CUDA."""
    return getattr(importlib.import_module(f"..{module}", __package__), name)


def launch_for(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Forward | None:
    """The kernel's forward, prepared for these layouts and options, if it can be prepared and would run.

    It reads only the addresses of q, k and v, so any views that begin at the same places will do.
    """
    if params.scale <= 0 or q.numel() == 0 or k.numel() == 0:
        return None
    kernel, params = KERNELS[params.kernel], fitted(params, q.shape[1], k.shape[1])
    if decodes(q, params):
        return on_device_of(q, launcher("decode.forward", "forward_for"), q, k, v, params, decodes_in_cuda(q))
    return on_device_of(q, launcher(kernel.forward, "forward_for"), q, k, v, params) if kernel.prepares else None


def backward_for(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, params: AttentionParams
) -> Backward | None:
    """The same for the backward of such a forward, which had these fitted params."""
    return on_device_of(q, launcher(KERNELS[params.kernel].backward, "backward_for"), dout, q, k, v, result, params)


def decodes(q: Tensor, params: AttentionParams) -> bool:
    return params.may_decode and q.shape[1] <= FEW_QUERIES


def decodes_in_cuda(q: Tensor) -> bool:
    return platform.is_hopper(q.device) and platform.nvrtc_fault() is None


def forward(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, launch: Forward | None = None) -> Result:
    """`launch` is what `launch_for` gave for a call with the same layouts and options."""
    params = fitted(params, q.shape[1], k.shape[1])
    if params.varlen is not None and q.is_cpu:
        check_values(params.varlen, q.shape[1], k.shape[1])
    if launch is not None:
        return launch_on(q, launch, q, k, v, params)
    if q.numel() == 0 or k.numel() == 0:
        out, lse, stats, low_bits = empty_result(q, k, v, params)
        lse = lse.fill_(-torch.inf) if params.sinks is None else lse.copy_(params.sinks[:, None])
        stats = torch.stack([lse, torch.ones_like(lse)], 2) if stats.ndim > 1 else stats
        return Result(out.zero_(), lse, stats, None if low_bits is None else low_bits.zero_())
    if decodes(q, params):
        out, lse = on_device_of(q, launcher("decode.forward", "forward"), q, k, v, params, decodes_in_cuda(q))
        return Result(out, lse, lse.new_empty(0))
    run = launcher(KERNELS[params.kernel].forward, "forward")
    if needs_float32(params.kernel, q):
        result = on_device_of(q, run, q.float(), k.float(), v.float(), params._replace(saves_low_bits=False))
        return result.rounded_to(q.dtype, params.saves_low_bits)
    return on_device_of(q, run, q, k, v, params)


def backward(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result, of_bias: bool,
    params: AttentionParams,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """The gradients of q, k and v, of the bias if `of_bias`, and of the sinks and `trained` if there are any."""
    gradients = start_backward(dout, dlse, q, k, v, result, of_bias, params)
    return finished(gradients[0]), *gradients[1:]


def start_backward(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result, of_bias: bool,
    params: AttentionParams,
) -> tuple[DeferredDq, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """The same as `backward`, but dQ may be deferred."""
    params = fitted(params, q.shape[1], k.shape[1])
    bias, (out, lse, stats, low_bits) = params.bias, result
    if torch.are_deterministic_algorithms_enabled():
        params = params._replace(deterministic=True)
    if of_bias and bias is not None and (bias.shape[3] != 1 or params.score_mod is not None):
        params = params._replace(bias_gradient=True)
    if dlse is not None:  # arithmetic on an LSE of -inf sends back NaN, which must not reach the keys
        dlse = dlse.masked_fill(lse == -torch.inf, 0).contiguous()
    result = Result(out, lse.contiguous(), stats.contiguous(), None if low_bits is None else low_bits.contiguous())
    dq, dk, dv, dbias, delta, dtrained = _gradients(dout, dlse, q, k, v, result, params)

    dsinks = None
    if params.sinks is not None and delta is not None:  # m and l hold digits that the LSE has lost
        m, l = (stats[:, :, 0], stats[:, :, 1].clamp(min=1)) if stats.numel() and k.numel() else (lse, 1.0)
        dsinks = row_gradients.of_sinks(params.sinks, m, l, delta)
    if of_bias and bias is not None and dbias is None:
        dbias = row_gradients.of_bias(bias, lse, dlse, dsinks)
    return dq, dk, dv, dbias, None if dsinks is None else row_gradients.total(dsinks), dtrained


def _gradients(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result, params: AttentionParams
) -> Gradients:
    if q.numel() == 0 or k.numel() == 0:
        dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
        dbias = params.bias.new_zeros(params.bias.shape) if params.bias is not None and params.bias_gradient else None
        dtrained = None if params.trained is None else torch.zeros_like(params.trained)
        return Gradients(dq, dk, dv, dbias, torch.zeros_like(result.lse) if dlse is None else -dlse, dtrained)
    if needs_float32(params.kernel, q):  # O stays in 16 bits, which tells v2 that float32's last digits are not wanted.
        wide = _gradients(dout.float(), dlse, q.float(), k.float(), v.float(), result, params)
        return wide._replace(dq=finished(wide.dq).to(q.dtype), dk=wide.dk.to(q.dtype), dv=wide.dv.to(q.dtype))
    run = launcher(KERNELS[params.kernel].backward, "backward")
    if params.kernel == "portable" or not params.changes_scores_freely:
        return on_device_of(q, run, dout, dlse, q, k, v, result, params)
    return on_device_of(q, _with_score_gradients, run, dout, dlse, q, k, v, result, params)


def _with_score_gradients(
    run: Callable[..., Gradients], dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result,
    params: AttentionParams,
) -> Gradients:  # fmt: skip
    """The gradient of a bias, and with `deterministic` that of `trained`, must be summed in a fixed order.

    Where the main kernel's order is not fixed, such a gradient gets a pass of its own, which computes dS again.
    """
    lacks_trained = params.trained is not None and params.deterministic
    gradients = run(dout, dlse, q, k, v, result, params._replace(trained=None) if lacks_trained else params)
    lacks_bias = params.bias_gradient and gradients.dbias is None
    if not (lacks_bias or lacks_trained):
        return gradients
    gradients = gradients._replace(dq=finished(gradients.dq))  # That frees its sums, which are twice as large.
    by_v2 = params.bias is not None and is_per_pair(params.bias) and _runs_v2(problem_of(q, v, params))
    if lacks_bias and by_v2 and not lacks_trained:
        of_bias = launcher("v2.bias_gradient", "gradient_of_bias")
        return gradients._replace(dbias=of_bias(dout, q, k, v, result.stats, gradients.delta, params))
    m, l = result.stats.unbind(2)
    is_empty = m == -torch.inf  # `portable` marks such a row by m = 0 and l = 1.
    stats = torch.stack([m.masked_fill(is_empty, 0), l.masked_fill(is_empty, 1)], 2)
    own = Result(unrounded_output(result, params.kernel), result.lse, stats)
    again = launcher(KERNELS["portable"].backward, "backward")(dout, dlse, q, k, v, own, params)
    return gradients._replace(dbias=again.dbias if lacks_bias else gradients.dbias, dtrained=again.dtrained)


def empty_result(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Result:
    (batch, seqlen_q, heads, _), kernel = q.shape, params.kernel
    lse = q.new_empty((batch, heads, seqlen_q), dtype=lse_dtype(q.dtype))
    stats = lse.new_empty((batch, heads, 2, seqlen_q) if saves_stats(q, params) else (0,))
    out = q.new_empty((batch, seqlen_q, heads, v.shape[3]))
    if not params.saves_low_bits:
        return Result(out, lse, stats)
    shape = v3_config.low_bits_shape(out.shape) if kernel == "v3" else out.shape
    return Result(out, lse, stats, q.new_empty(shape, dtype=torch.int8))


def unrounded_output(result: Result, kernel: str) -> Tensor:
    """The output in float32, if its low bits were saved."""
    if result.low_bits is None:
        return result.out
    return with_low_bits(result.out, low_bits_in_order(result.low_bits, result.out, kernel))


def low_bits_in_order(low_bits: Tensor, out: Tensor, kernel: str) -> Tensor:
    """The low bits that `kernel` saved, in the shape of its output."""
    return v3_config.low_bits_in_order(low_bits, out) if kernel == "v3" else low_bits


def saves_stats(q: Tensor, params: AttentionParams) -> bool:
    """Whether the forward saves each row's maximum and sum, for the caller or for a backward that needs them."""
    in_float32 = q.dtype == torch.float32 or needs_float32(params.kernel, q)
    return KERNELS[params.kernel].saves_stats or in_float32 or params.changes_scores_freely or bool(params.return_max)


def needs_float32(kernel: str, q: Tensor) -> bool:
    """Triton's interpreter multiplies bfloat16 wrongly."""
    return kernel in IN_TRITON and q.dtype == torch.bfloat16 and platform.interpreting()
