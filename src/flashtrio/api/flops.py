"""The ops' FLOPs, for torch's FlopCounterMode. As for SDPA, masked scores count, and only matmuls do."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._torch import add_flop_formulas, are_ordinary, argument_names, constant_while_tracing

# For each op, how many matmuls run over the head dim of K, and how many over that of V. The backward recomputes S.
MATMULS = {"forward": (1, 1), "backward": (3, 2), "tangent": (3, 2)}


def _flops(name: str, *arguments: Any, out_val: object = None) -> int:
    named = dict(zip(argument_names(getattr(torch.ops.flashtrio, name).default), arguments, strict=False))
    (batch, seqlen_q, heads, head_dim), (_, seqlen_k, _, value_dim) = named["q"].shape, named["v"].shape
    scores = batch * seqlen_q * seqlen_k
    if (bounds_q := named["varlen_cu_seqlens_q"]) is not None:
        scores = _scores_in(bounds_q, named["varlen_cu_seqlens_k"], seqlen_q * named["varlen_max_seqlen_k"])
    over_k, over_v = MATMULS[name]
    return 2 * heads * scores * (over_k * head_dim + over_v * value_dim)


def _scores_in(bounds_q: Tensor, bounds_k: Tensor, at_most: int) -> int:
    """Fake and meta tensors have no lengths to read."""
    if not are_ordinary(bounds_q, bounds_k):
        return at_most
    return sum(a * b for a, b in zip(bounds_q.diff().tolist(), bounds_k.diff().tolist(), strict=True))


@constant_while_tracing
def register() -> None:
    add_flop_formulas({getattr(torch.ops.flashtrio, name): partial(_flops, name) for name in MATMULS})
