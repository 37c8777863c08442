"""The two passes, for a batch or for packed sequences."""

from torch import Tensor

from ..scoring import Gradients, Result, Scoring
from . import batched, packed


def forward(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Result:
    if scoring.sequences is None:
        return batched.forward(q, k, v, scoring)
    return packed.forward(q, k, v, scoring)


def backward(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result, scoring: Scoring
) -> Gradients:
    if scoring.sequences is None:
        return batched.backward(dout, dlse, q, k, v, result.out, result.stats, scoring)
    return packed.backward(dout, dlse, q, k, v, result, scoring)
