"""How the tokens of a batch are laid end to end for attention_varlen, and how its output returns to their order."""

from typing import NamedTuple

from torch import Tensor

from ...params import Varlen, Window


class Layout(NamedTuple):
    sequences: Varlen
    key_places: Tensor | None = None  # where each key goes, unless all stay where they are
    query_places: Tensor | None = None  # likewise. Queries move only when they and the keys are reversed
    query_origins: Tensor | None = None  # the inverse of query_places

    @property
    def moves_tokens(self) -> bool:
        return self.key_places is not None

    def inputs(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From (batch, seqlen, heads, head_dim) to (1, tokens, heads, head_dim)."""
        return _in_one_row(q, self.query_places), _in_one_row(k, self.key_places), _in_one_row(v, self.key_places)

    def sides(self, causal: bool, window: Window | None) -> tuple[bool, Window | None]:
        """Among reversed tokens, the past lies to the right."""
        if self.query_places is None:
            return causal, window
        left, right = window or (None, None)
        return False, (0 if causal else right, left)

    def output(self, out: Tensor, q: Tensor) -> Tensor:
        return _moved(out, self.query_origins).view(*q.shape[:3], out.shape[-1])


def _in_one_row(x: Tensor, places: Tensor | None) -> Tensor:
    batch, seqlen, heads, head_dim = x.shape
    return _moved(x.reshape(1, batch * seqlen, heads, head_dim), places)


def _moved(x: Tensor, places: Tensor | None) -> Tensor:
    """`places` is a permutation. The backward of a scatter is a plain gather, while a gather's needs atomic sums."""
    return x if places is None else x.new_empty(x.shape).index_copy_(1, places, x)
