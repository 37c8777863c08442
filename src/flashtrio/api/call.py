"""From a checked call to its result, for batches and packed sequences alike."""

import torch
from torch import Tensor

from ..sequences import Sequences
from . import ops, transforms
from .choice import choose, name_of, remembered_choice
from .eager import is_plain
from .options import Options
from .platform import torch_is_deterministic
from .problem import MAX_SEQLEN, Problem, lse_dtype
from .request import Request


def attend(
    q: Tensor, k: Tensor, v: Tensor, request: Request, problem: Problem, sequences: Sequences | None = None
) -> tuple[Tensor, Tensor]:
    """The output and the LSE."""
    causal, scale, window, softcap, slopes, sinks, dropout_p, deterministic, _, version, mask, bias, blocks = request
    key_lists, query_lists, block_size = (None, None, 0) if blocks is None else blocks._lists
    cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k = (None, None, 0, 0) if sequences is None else sequences
    plain = is_plain(q, k, v, bias, sinks, slopes, mask, key_lists, cu_seqlens_q, cu_seqlens_k)
    kernel = remembered_choice(problem, version) if plain else name_of(choose(problem, version)[0])

    scale = problem.head_dim**-0.5 if scale is None else float(scale)
    if scale <= 0:  # kernels take a positive scale, so its sign moves into q, which is exact
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    left, right = (None, None) if window is None else map(_length, window)
    if sequences is not None:
        max_seqlen_q, max_seqlen_k = _length(max_seqlen_q) or 0, _length(max_seqlen_k) or 0
    options = Options(
        None if bias is None else _with_axes(bias, 4),
        None if sinks is None else sinks.to(lse_dtype(q.dtype)),
        None if slopes is None else _with_axes(slopes, 2).to(lse_dtype(q.dtype)),
        None if mask is None else _with_axes(mask, 4),
        torch.randint(2**63 - 1, (1,), device=q.device) if dropout_p else None,
        key_lists, query_lists, cu_seqlens_q, cu_seqlens_k, block_size, max_seqlen_q, max_seqlen_k,
        left, 0 if causal else right, scale, None if softcap is None else float(softcap), float(dropout_p),
        deterministic or torch_is_deterministic(), kernel,
    )  # fmt: skip

    if plain:
        out, lse, _ = ops.plain_forward(q, k, v, options)
    else:
        out, lse, _ = (transforms.Forward.apply if transforms.differentiating() else ops.forward)(q, k, v, *options)
    if dropout_p:
        # The backward subtracts dO . O from each dO . v. Where one key has all the weight the two must cancel, so the
        # O that it reads has to be v itself, and not v times the gain, rounded.
        out = out * (1 / (1 - float(dropout_p)))
    return out, lse


def _with_axes(x: Tensor, count: int) -> Tensor:
    return x[(None,) * (count - x.ndim)]


def _length(tokens: int | None) -> int | None:
    """As an op takes it. int() would fix a symbolic size."""
    if tokens is None:
        return None
    return min(tokens if isinstance(tokens, (int, torch.SymInt)) else int(tokens), MAX_SEQLEN)
