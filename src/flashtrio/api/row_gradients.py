"""Two gradients that need only numbers of each row, (batch, heads, seqlen_q), and so no kernel."""

import torch
from torch import Tensor


# [excerpt: sink gradient]
def of_sinks(sinks: Tensor, m: Tensor, l: Tensor | float, delta: Tensor) -> Tensor:
    """Each row's share. A sink is a key whose value is zero, so dS = P (dP - delta) leaves -P delta."""
    # The LSE may stand for m, with l = 1. Rounding may leave it below a huge sink, by enough to overflow.
    weights = (sinks[:, None] - m.masked_fill(m == -torch.inf, 0)).clamp_(max=0).exp_().div_(l)
    return weights.mul_(delta).neg_()


def total(rows: Tensor) -> Tensor:
    """For each head. The shares have both signs, so a float32 sum would lose digits. Apple's GPUs have no other."""
    return rows.sum((0, 2), dtype=rows.dtype if rows.is_mps else torch.float64).to(rows.dtype)


def of_bias(bias: Tensor, lse: Tensor, dlse: Tensor | None, dsinks: Tensor | None) -> Tensor:
    """For a bias that is the same for all keys. Added to a row's sink too, it would change only the LSE."""
    rows = torch.zeros_like(lse) if dlse is None else dlse
    rows = rows if dsinks is None else rows - dsinks
    return rows[..., None].sum_to_size(bias.shape).to(bias.dtype, memory_format=torch.contiguous_format, copy=True)
