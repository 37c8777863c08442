"""What follows q, k and v in a call of the passes. It is flat, because a registered op takes no records."""

from typing import NamedTuple

from torch import Tensor

from ..params import BlockLists, Scoring
from ..sequences import Sequences


class Options(NamedTuple):
    """The fields mean what they do in `Scoring`. Tensors come first, and of those the differentiable ones."""

    bias: Tensor | None = None
    sinks: Tensor | None = None
    slopes: Tensor | None = None
    mask: Tensor | None = None
    seed: Tensor | None = None
    key_lists: Tensor | None = None
    query_lists: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    block_size: int = 0
    max_seqlen_q: int = 0
    max_seqlen_k: int = 0
    left: int | None = None
    right: int | None = None  # 0 under the causal rule
    scale: float = 1.0
    softcap: float | None = None
    dropout_p: float = 0.0
    deterministic: bool = False
    kernel: str = "portable"  # names a subpackage
    may_decode: bool = False  # whether few queries go to the decoding kernel instead
    saves_low_bits: bool = False

    def scoring(self, seqlen_q: int, seqlen_k: int) -> Scoring:
        blocks = sequences = window = None
        left, right = self.left, self.right
        if self.key_lists is not None and self.query_lists is not None:
            blocks = BlockLists(self.key_lists.contiguous(), self.query_lists.contiguous(), self.block_size)
        if self.cu_seqlens_q is not None and self.cu_seqlens_k is not None:
            cu_seqlens = self.cu_seqlens_q.contiguous(), self.cu_seqlens_k.contiguous()
            sequences = Sequences(*cu_seqlens, self.max_seqlen_q, self.max_seqlen_k)
        else:  # a side that hides nothing costs nothing. Among packed sequences, that would depend on the neighbours
            left = None if left is None or left >= seqlen_k - 1 else left
            right = None if right and right >= seqlen_q - 1 else right
        if left is not None or right:
            window = _at_most(left, seqlen_k), _at_most(right, seqlen_q)
        slopes, sinks = _contiguous(self.slopes), _contiguous(self.sinks)
        if slopes is not None and not len(slopes):  # for no sequences. The tokens outside them may still look one up
            slopes = None
        return Scoring(
            self.scale, right == 0 or window is not None, self.mask, self.dropout_p, self.seed, self.deterministic,
            blocks, window, self.softcap, slopes, self.bias, False, sinks, sequences, self.saves_low_bits,
        )  # fmt: skip


def _at_most(side: int | None, limit: int) -> int:
    return limit if side is None else min(side, limit)


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


_TYPES: dict[object, str] = {Tensor | None: "Tensor?", int: "SymInt", int | None: "SymInt?", bool: "bool"}
_TYPES |= {float: "float", float | None: "float?", str: "str"}
SCHEMA = ", ".join(f"{_TYPES[kind]} {name}" for name, kind in Options.__annotations__.items())
TENSORS = SCHEMA.count("Tensor?")
