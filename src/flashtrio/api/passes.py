"""Running one version's forward or backward on real tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import launcher, on_device_of
from ..caching import Cache
from ..decode.config import FEW_QUERIES
from ..low_bits import with_low_bits
from ..params import BlockLists, Gradients, Result, Scoring
from ..v3 import low_bits as v3_low_bits
from . import platform, row_gradients
from .options import Options
from .varlen_checks import check_values


class Passes(NamedTuple):
    forward: str  # the modules that hold them
    backward: str
    saves_stats: bool = False  # always. v2 does in float32, and with a bias
    triton: bool = False


PASSES = {
    "v3": Passes("v3.forward.launch", "v3.backward.launch"),
    "v2": Passes("v2.forward", "v2.backward", triton=True),
    "v1": Passes("v1.forward", "v1.backward", saves_stats=True, triton=True),
    "portable": Passes("portable.attention", "portable.attention", saves_stats=True),
}


def forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Result:
    kernel, scoring = options.kernel, options.scoring(q.shape[1], k.shape[1])
    if scoring.sequences is not None and q.is_cpu:
        check_values(scoring.sequences, q.shape[1], k.shape[1])
    if q.numel() == 0 or k.numel() == 0:
        out, lse, stats, low_bits = empty_result(q, k, v, options)
        lse = lse.fill_(-torch.inf) if scoring.sinks is None else lse.copy_(scoring.sinks[:, None])
        return Result(out.zero_(), lse, stats.zero_(), None if low_bits is None else low_bits.zero_())
    if options.may_decode and q.shape[1] <= FEW_QUERIES:
        out, lse = decode(q, k, v, scoring)
        return Result(out, lse, lse.new_empty(0))
    run = launcher(PASSES[kernel].forward, "forward")
    if needs_float32(kernel, q):
        result = on_device_of(q, run, q.float(), k.float(), v.float(), scoring._replace(saves_low_bits=False))
        return result.rounded_to(q.dtype, scoring.saves_low_bits)
    if _needs_single_sequences(kernel, scoring):
        return Result(*on_device_of(q, _by_sequence, run, (q, k, v), scoring))
    return on_device_of(q, run, q, k, v, scoring)


def decode(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, cache: Cache | None = None) -> tuple[Tensor, Tensor]:
    cuda = platform.is_hopper(q.device) and platform.nvrtc_fault() is None
    return on_device_of(q, launcher("decode.forward", "forward"), q, k, v, scoring, cache, cuda)


def backward(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result, of_bias: bool, options: Options
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of q, k, v, the bias if `of_bias`, and the sinks if there are any."""
    scoring, bias, (out, lse, stats, low_bits) = options.scoring(q.shape[1], k.shape[1]), options.bias, result
    if torch.are_deterministic_algorithms_enabled():
        scoring = scoring._replace(deterministic=True)
    if of_bias and bias is not None and bias.shape[3] != 1:
        scoring = scoring._replace(bias_gradient=True)
    if dlse is not None:  # arithmetic on an LSE of -inf sends back NaN, which must not reach the keys
        dlse = dlse.masked_fill(lse == -torch.inf, 0).contiguous()
    result = Result(out, lse.contiguous(), stats.contiguous(), None if low_bits is None else low_bits.contiguous())
    dq, dk, dv, dbias, delta = _gradients(dout, dlse, q, k, v, result, scoring, options.kernel)

    dsinks = None
    if options.sinks is not None and delta is not None:  # m and l hold digits that the LSE has lost
        m, l = (stats[:, :, 0], stats[:, :, 1].clamp(min=1)) if stats.numel() and k.numel() else (lse, 1.0)
        dsinks = row_gradients.of_sinks(options.sinks, m, l, delta)
    if of_bias and bias is not None and dbias is None:
        dbias = row_gradients.of_bias(bias, lse, dlse, dsinks)
    return dq, dk, dv, dbias, None if dsinks is None else row_gradients.total(dsinks)


def backward_from_lse(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    """dQ, dK and dV for a caller that has kept only the output and the LSE, as flash-attn's own backward takes them.

    Both may have been merged over more keys than `k`. The result is then these keys' share of the gradients.
    """
    lse = lse.masked_fill(lse == torch.inf, -torch.inf)  # flash-attn 2's mark for a row that sees no key
    if not saves_stats(q, options):
        return backward(dout, None, q, k, v, Result(out.contiguous(), lse, lse.new_empty(0)), False, options)[:3]

    # Such a kernel needs its own row maxima and sums, so it gets the gradients that a merge would send to these keys.
    own = forward(q, k, v, options._replace(saves_low_bits=False, may_decode=False))
    weight = (own.lse - lse).exp_().masked_fill_(own.lse == -torch.inf, 0)
    dlse = weight * ((own.out.to(lse.dtype) - out) * dout).sum(3).mT
    return backward((dout * weight.mT[..., None]).to(q.dtype), dlse, q, k, v, own, False, options)[:3]


def _gradients(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result, scoring: Scoring, kernel: str
) -> Gradients:
    bias = scoring.bias if scoring.bias_gradient else None
    if q.numel() == 0 or k.numel() == 0:
        dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
        dbias = None if bias is None else bias.new_zeros(bias.shape)
        return Gradients(dq, dk, dv, dbias, torch.zeros_like(result.lse) if dlse is None else -dlse)
    if needs_float32(kernel, q):  # O stays as it is, which tells v2 that float32's last digits are not wanted
        widened = dout.float(), dlse, q.float(), k.float(), v.float(), result
        dq, dk, dv, dbias, delta = _gradients(*widened, scoring, kernel)
        return Gradients(dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype), dbias, delta)
    run, inputs = launcher(PASSES[kernel].backward, "backward"), (dout, dlse, q, k, v, result)
    if not _needs_single_sequences(kernel, scoring):
        return on_device_of(q, run, *inputs, scoring)
    if bias is not None and len(bias) == 1:  # all sequences add to its gradient, which the whole batch gives at once
        whole = on_device_of(q, run, *inputs, scoring)
        return _gradients(*inputs, scoring._replace(bias_gradient=False), kernel)._replace(dbias=whole.dbias)
    return Gradients(*on_device_of(q, _by_sequence, run, inputs, scoring))


def empty_result(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Result:
    (batch, seqlen_q, heads, _), kernel = q.shape, options.kernel
    lse = q.new_empty((batch, heads, seqlen_q), dtype=torch.promote_types(q.dtype, torch.float32))
    stats = lse.new_empty((batch, heads, 2, seqlen_q) if saves_stats(q, options) else (0,))
    out = q.new_empty((batch, seqlen_q, heads, v.shape[3]))
    if not options.saves_low_bits:
        return Result(out, lse, stats)
    shape = v3_low_bits.shape_for(out) if kernel == "v3" else out.shape
    return Result(out, lse, stats, q.new_empty(shape, dtype=torch.int8))


def unrounded_output(result: Result, kernel: str) -> Tensor:
    """The output in float32, if its low bits were saved."""
    if result.low_bits is None:
        return result.out
    low_bits = v3_low_bits.in_order(result.low_bits, result.out) if kernel == "v3" else result.low_bits
    return with_low_bits(result.out, low_bits)


def saves_stats(q: Tensor, options: Options) -> bool:
    """Whether the backward reads each row's maximum and sum, rather than its LSE."""
    in_float32 = q.dtype == torch.float32 or needs_float32(options.kernel, q)
    return PASSES[options.kernel].saves_stats or in_float32 or options.bias is not None


def needs_float32(kernel: str, q: Tensor) -> bool:
    """Triton's interpreter multiplies bfloat16 wrongly."""
    return PASSES[kernel].triton and q.dtype == torch.bfloat16 and platform.interpreting()


def _needs_single_sequences(kernel: str, scoring: Scoring) -> bool:
    """`portable`'s tiles, and the order of torch's own sums, follow the batch size.

    Dropout is drawn by place in the batch, so with it the batch stays whole. `portable` parts packed sequences itself.
    """
    return scoring.deterministic and kernel == "portable" and scoring.seed is None and scoring.sequences is None


def _by_sequence(run: Callable[..., Any], inputs: tuple[Any, ...], scoring: Scoring) -> list[Any]:
    """What `run` returns, from one call for each sequence."""

    def part(x: Any, index: int) -> Any:
        if isinstance(x, Result):
            return Result(*(part(field, index) for field in x))
        return None if x is None else x[index : index + 1].clone()  # BLAS also picks its kernel by alignment

    def own(x: Any, index: int) -> Any:
        if isinstance(x, BlockLists):
            return BlockLists(own(x.keys, index), own(x.queries, index), x.size)
        return x if x is None or len(x) == 1 else x[index : index + 1]

    results = []
    for index in range(len(inputs[0])):
        changes = {name: own(getattr(scoring, name), index) for name in ("mask", "bias", "slopes", "blocks")}
        results.append(run(*(part(x, index) for x in inputs), scoring._replace(**changes)))
    return [None if each[0] is None else torch.cat(each) for each in zip(*results, strict=True)]
