"""The online softmax once more, over whole parts, and its derivative. Numbers of rows are (batch, heads, seqlen_q)."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..api.checks import lse_dtype


class Merged(NamedTuple):
    """m and l stay apart, because subtracting the merged LSE would leave its rounding in every part's weight."""

    out: Tensor
    lse: Tensor
    m: Tensor  # the largest of the parts' LSEs, or the lowest finite number
    l: Tensor  # the sum of exp(their LSEs - m), and at least 1

    def of_rows(self, rows: slice) -> "Merged":
        return Merged(self.out[:, rows], self.lse[..., rows], self.m[..., rows], self.l[..., rows])

    def gradients_of_part(
        self, dout: Tensor, dlse: Tensor | None, out: Tensor | float, lse: Tensor
    ) -> tuple[Tensor, Tensor]:
        """From the gradients of the merged output and LSE: the part's weight, which scales dO, and its dLSE."""
        weight = (lse - self.m).exp_().div_(self.l)
        pull = ((out - self.out) * dout).sum(3).mT
        return _by_row(weight), weight * (pull if dlse is None else pull + dlse)


class RunningMerge:
    """Unlike `merge_attention` it keeps no part, so its memory does not grow with the ring."""

    def __init__(self, q: Tensor, value_dim: int, sinks: Tensor | None) -> None:
        (batch, seqlen_q, heads, _), dtype = q.shape, lse_dtype(q.dtype)
        self.total = q.new_zeros((batch, seqlen_q, heads, value_dim), dtype=dtype)
        self.m = self.total.new_full((batch, heads, seqlen_q), torch.finfo(dtype).min)
        self.l = torch.zeros_like(self.m)
        if sinks is not None:  # a first part, whose output is zero
            self._weigh(slice(None), sinks[:, None])

    def add(self, rows: slice, out: Tensor, lse: Tensor) -> None:
        shrink, weight = self._weigh(rows, lse)
        self.total[:, rows].mul_(_by_row(shrink)).addcmul_(out, _by_row(weight))

    def finish(self) -> Merged:
        lse, l = self.m + self.l.log(), self.l.clamp(min=1)  # only a row that has seen no key has less
        return Merged(self.total.div_(_by_row(l)), lse, self.m, l)

    def _weigh(self, rows: slice, lse: Tensor) -> tuple[Tensor, Tensor]:
        m = self.m[..., rows]
        m_new = torch.maximum(m, lse)
        shrink, weight = (m - m_new).exp_(), (lse - m_new).exp_()
        m.copy_(m_new)
        self.l[..., rows].mul_(shrink).add_(weight)
        return shrink, weight


def _by_row(x: Tensor) -> Tensor:
    return x.mT[..., None]
