"""What every kernel is told, beside Q, K and V, and what it hands back."""

from typing import NamedTuple

import torch
from torch import Tensor

from .low_bits import low_bits_of
from .sequences import Sequences


class BlockLists(NamedTuple):
    """A block mask, as loops walk it.

    Each tensor is contiguous int16 (batch or 1, heads or 1, lines, 2, width), with a line for each block of one axis.
    In a line, [0, i] counts the listed blocks of the other axis before block i, and [1, n] is the nth listed block.
    """

    keys: Tensor  # a line for each block of queries
    queries: Tensor  # a line for each block of keys
    size: int  # tokens in a block


class Scoring(NamedTuple):
    """How the products of queries and keys become attention weights. Query i stands at p = i + seqlen_k - seqlen_q."""

    scale: float  # above zero, so that kernels may mask and take the row maximum before scaling
    causal: bool = False
    mask: Tensor | None = None  # bool, four axes, broadcasts to (batch, heads, seqlen_q, seqlen_k)
    dropout_p: float = 0.0  # kernels only drop weights: the gain 1 / (1 - p) is applied to their output
    seed: Tensor | None = None  # one int64 on the device; None without dropout
    deterministic: bool = False  # whether every sum must be taken in an order that is the same from run to run
    blocks: BlockLists | None = None
    # (left, right), at most (seqlen_k, seqlen_q). It holds the whole rule, and `causal` is then True whatever `right`.
    window: tuple[int, int] | None = None
    softcap: float | None = None
    slopes: Tensor | None = None  # ALiBi's: contiguous (batch or 1, heads), in the LSE's dtype
    bias: Tensor | None = None  # a float dtype, with the axes of a mask
    bias_gradient: bool = False  # whether the backward computes it. Never for a bias whose last axis has size 1
    sinks: Tensor | None = None  # contiguous (heads,), in the LSE's dtype. The LSE and the stats include them
    sequences: Sequences | None = None  # tensors then have a batch of 1, and there is no mask, bias or block mask
    saves_low_bits: bool = False  # whether the forward keeps them for a backward. Only for 16-bit inputs

    @property
    def block_size(self) -> int | None:
        return None if self.blocks is None else self.blocks.size

    @property
    def drop_below(self) -> int:
        """A weight is dropped when its 31 random bits are below this number."""
        return min(round(self.dropout_p * 2**31), 2**31 - 1)


class Result(NamedTuple):
    """What a forward pass returns and its backward pass reads. All are contiguous."""

    out: Tensor  # (batch, seqlen_q, heads, value_dim)
    lse: Tensor  # (batch, heads, seqlen_q)
    stats: Tensor  # (batch, heads, 2, seqlen_q): each row's maximum and sum, in its version's units. Or empty
    low_bits: Tensor | None = None  # int8, as low_bits.py defines them. In the output's shape, except from v3

    def rounded_to(self, dtype: torch.dtype, saves_low_bits: bool) -> "Result":
        """From a result whose output is still wide."""
        low_bits = low_bits_of(self.out, dtype) if saves_low_bits else None
        return Result(self.out.to(dtype), self.lse, self.stats, low_bits)


class Gradients(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None = None  # contiguous, in the bias's shape and dtype, if `bias_gradient`
    delta: Tensor | None = None  # rowsum(dO * O) - dLSE, in the LSE's shape and dtype, if there are sinks
