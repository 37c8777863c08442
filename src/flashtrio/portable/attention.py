"""The two passes, for a batch or for packed sequences."""

from torch import Tensor

from ..low_bits import with_low_bits
from ..params import Gradients, Result, Scoring
from . import batched, varlen


def forward(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Result:
    run = batched.forward if scoring.sequences is None else varlen.forward
    return run(q, k, v, scoring).rounded_to(q.dtype, scoring.saves_low_bits)


def backward(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result, scoring: Scoring
) -> Gradients:
    if result.low_bits is not None:
        result = result._replace(out=with_low_bits(result.out, result.low_bits))
    if scoring.sequences is None:
        return batched.backward(dout, dlse, q, k, v, result.out, result.stats, scoring)
    return varlen.backward(dout, dlse, q, k, v, result, scoring)
