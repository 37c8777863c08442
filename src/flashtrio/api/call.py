"""From a checked call to its result, for batches and packed sequences alike."""

import operator

import torch
from torch import Tensor

from .._torch import is_plain
from ..sequences import Sequences
from . import ops, transforms
from .checks import MAX_SEQLEN, Problem, lse_dtype
from .dispatch import HALVES, choose, name_of, remembered_choice
from .options import Options
from .platform import triton_can_build
from .request import Request, Version
from .seed import draw_seed

DECODED = ("window", "softcap", "alibi_slopes", "sinks", "mask")


def attend(
    q: Tensor, k: Tensor, v: Tensor, request: Request, problem: Problem, sequences: Sequences | None = None
) -> tuple[Tensor, Tensor]:
    """The output and the LSE."""
    lists = None if request.block_mask is None else request.block_mask._lists.keys
    bounds = () if sequences is None else sequences[:2]
    plain = is_plain(q, k, v, request.bias, request.sinks, request.alibi_slopes, request.mask, lists, *bounds)
    kernel = kernel_for(problem, request.version, plain)
    q, options = options_of(q, request, kernel, sequences, may_decode(q, k, v, request, problem, kernel))
    if q.dtype in HALVES and needs_gradient(q, k, v, request):
        options = options._replace(saves_low_bits=True)
    if plain:
        out, lse, *_ = ops.plain_forward(q, k, v, options)
    else:
        out, lse, *_ = (transforms.Forward.apply if transforms.differentiating() else ops.forward)(q, k, v, *options)
    if request.dropout_p:
        # The backward subtracts dO . O from each dO . v. Where one key has all the weight the two must cancel, so the
        # O that it reads has to be v itself, and not v times the gain, rounded.
        out = out * (1 / (1 - float(request.dropout_p)))
    return out, lse


def needs_gradient(q: Tensor, k: Tensor, v: Tensor, request: Request) -> bool:
    inputs = q, k, v, request.bias, request.sinks
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)


def kernel_for(problem: Problem, version: Version | None, plain: bool) -> str:
    return remembered_choice(problem, version) if plain else name_of(choose(problem, version)[0])


def may_decode(q: Tensor, k: Tensor, v: Tensor, request: Request, problem: Problem, kernel: str) -> bool:
    """Whether the decoding kernel can stand in. The pass counts the queries, so that no graph fixes their number."""
    if request.version is not None or kernel not in ("v2", "v3") or problem.dtype not in HALVES:
        return False
    if needs_gradient(q, k, v, request):
        return False  # each backward rounds its scores as its own forward does
    if request.mask is not None and any(size != 1 for size in request.mask.shape[-3:-1]):
        return False
    in_order = request.deterministic or torch.are_deterministic_algorithms_enabled()
    return not in_order and all(feature in DECODED for feature in problem.features) and triton_can_build()


def options_of(
    q: Tensor, request: Request, kernel: str, sequences: Sequences | None = None, decodes: bool = False
) -> tuple[Tensor, Options]:
    """q and the options, as the passes take them."""
    causal, scale, window, softcap, slopes, sinks, dropout_p, deterministic, _, _, mask, bias, blocks = request
    key_lists, query_lists, block_size = (None, None, 0) if blocks is None else blocks._lists
    cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k = (None, None, 0, 0) if sequences is None else sequences
    scale = operator.index(q.shape[3]) ** -0.5 if scale is None else float(scale)
    if scale <= 0:  # kernels take a positive scale, so its sign moves into q, which is exact
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    left, right = (None, None) if window is None else map(as_length, window)
    if sequences is not None:
        max_seqlen_q, max_seqlen_k = as_length(max_seqlen_q) or 0, as_length(max_seqlen_k) or 0
    return q, Options(
        None if bias is None else _with_axes(bias, 4),
        None if sinks is None else sinks.to(lse_dtype(q.dtype)),
        None if slopes is None else _with_axes(slopes, 2).to(lse_dtype(q.dtype)),
        None if mask is None else _with_axes(mask, 4),
        draw_seed(q.device) if dropout_p else None,
        key_lists, query_lists, cu_seqlens_q, cu_seqlens_k, block_size, max_seqlen_q, max_seqlen_k,
        left, 0 if causal else right, scale, None if softcap is None else float(softcap), float(dropout_p),
        deterministic or torch.are_deterministic_algorithms_enabled(), kernel, decodes,
    )  # fmt: skip


def _with_axes(x: Tensor, count: int) -> Tensor:
    return x[(None,) * (count - x.ndim)]


def as_length(tokens: int | None) -> int | None:
    """As an op takes it. int() would fix a symbolic size."""
    if tokens is None:
        return None
    return min(tokens if isinstance(tokens, (int, torch.SymInt)) else int(tokens), MAX_SEQLEN)
