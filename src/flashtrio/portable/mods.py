"""Runs the programs of mods/program.py on a tile of scores, which is (batch, kv_heads, group, queries, keys)."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor

from ..mods.program import FLOAT_FUNCTIONS, INTEGER_KINDS, Program, gradient_starts
from ..mods.translate import program_of
from ..params import AttentionParams
from .dropout import Places

PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "abs", "lt", "le", "eq", "where")},
    **{name: getattr(torch, name) for name in FLOAT_FUNCTIONS},
    "floordiv": operator.floordiv, "min": torch.minimum, "max": torch.maximum, "shl": operator.lshift,
    "shr": operator.rshift, "and": operator.and_, "or": operator.or_, "xor": operator.xor,
}  # fmt: skip


def _indices(scores: Tensor, rows: range, cols: range, places: Places | None) -> dict[str, Tensor]:
    """The mods' arguments besides the score. Each broadcasts to the tile."""
    batch, kv_heads, group = scores.shape[:3]

    def counted(numbers: range) -> Tensor:
        return torch.arange(numbers.start, numbers.stop, dtype=torch.int32, device=scores.device)

    b, q_idx, kv_idx = counted(range(batch)), counted(rows)[None], counted(cols)[None]
    if places is not None:
        b, q_idx, kv_idx = (
            x.int() for x in (places.sequence, q_idx - places.padding_q[:, None], kv_idx - places.padding_k[:, None])
        )
    return {
        "b": b[:, None, None, None, None],
        "h": counted(range(kv_heads * group)).view(kv_heads, group, 1, 1),
        "q_idx": q_idx[:, None, None, :, None],
        "kv_idx": kv_idx[:, None, None, None, :],
    }


class Evaluation:
    """The values of a program's nodes, each computed when it is first needed."""

    def __init__(self, program: Program, params: AttentionParams, arguments: dict[str, Tensor], like: Tensor) -> None:
        self.program = program
        self.params = params
        self.captured = params.captured or ()
        self._arguments = arguments
        self._like = like
        self._values: dict[int, Tensor] = {}

    def __getitem__(self, wanted: int) -> Tensor:
        for at in self.program.needed_for(wanted):
            if at not in self._values:
                self._values[at] = self._computed(at)
        return self._values[wanted]

    def _computed(self, at: int) -> Tensor:
        op, kind, operands, detail = self.program.nodes[at]
        given, dtype = [self._values[each] for each in operands], INTEGER_KINDS.get(kind, self._like.dtype)
        if op in PRIMITIVES:
            return PRIMITIVES[op](*given)
        if op == "cast":
            return given[0].to(dtype)
        if op == "index":
            size = self.captured[detail[0]].shape[detail[1]]
            index = torch.where(given[0] < 0, given[0] + size, given[0])
            return index.masked_fill((index < 0) | (index >= size), size - 1).long()
        if op == "load":
            # An index with no axes would be read by the host.
            return self.captured[detail.slot][tuple(torch.atleast_1d(index) for index in given)].to(dtype)
        if op in self._arguments:
            return self._arguments[op]
        numbers = {"integer": self.params.integers, "real": self.params.reals}.get(op)
        number = detail if numbers is None else numbers[detail]
        # The number may be too large for float32, as torch.finfo(torch.float64).min is.
        overflows = kind == "float" and abs(number) > torch.finfo(dtype).max
        return self._like.new_full((), number * torch.inf if overflows else number, dtype=dtype)


class Modified(Evaluation):
    """Applies score_mod to a tile in place, and keeps what its derivatives need."""

    hidden: Tensor  # The caller sets this to where the final scores are -inf. There the derivatives may be anything.

    def __init__(self, params: AttentionParams, scores: Tensor, indices: dict[str, Tensor]) -> None:
        assert params.score_mod is not None
        given = scores.clone()
        super().__init__(program_of(params.score_mod, "score_mod"), params, {"score": given, **indices}, scores)
        scores.copy_(self[self.program.result])
        if params.bias is not None:  # A bias of -inf is a mask.
            scores.masked_fill_(given == -torch.inf, -torch.inf)

    def slope(self) -> Tensor:
        return torch.where(self.hidden, 0, self[self.program.slope])

    def curvature(self) -> Tensor:
        return torch.where(self.hidden, 0, self[self.program.curvature])

    def add_gradients(self, ds: Tensor, dtrained: Tensor) -> None:
        starts = gradient_starts(self.program, self.captured)
        for load, factor in self.program.gradients:
            _, _, indices, capture = self.program.nodes[load]
            place = ds.new_zeros((), dtype=torch.int64)
            for index, size in zip(indices, self.captured[capture.slot].shape, strict=True):
                place = place * size + self[index]
            shares = torch.where(self.hidden, 0, ds * self[factor]).sum_to_size(place.shape)
            _add_by_place(dtrained, place.flatten() + starts[capture.slot], shares.flatten())


def apply_mods(
    scores: Tensor, params: AttentionParams, rows: range, cols: range, places: Places | None
) -> Modified | None:
    """Changes and masks the scores in place."""
    indices = _indices(scores, rows, cols, places)
    modified = None if params.score_mod is None else Modified(params, scores, indices)
    if params.mask_mod is not None:
        program = program_of(params.mask_mod, "mask_mod")
        scores.masked_fill_(~Evaluation(program, params, indices, scores)[program.result], -torch.inf)
    if places is not None:  # score_mod may give NaN for the queries that pad a sequence.
        scores.masked_fill_(indices["q_idx"] < 0, -torch.inf)
    return modified


def _add_by_place(sums: Tensor, places: Tensor, shares: Tensor) -> None:
    """In place of `sums.index_add_`, which would add up to millions of shares one by one, and on a GPU in any order.

    The shares are rounded to a fixed point, 2**-60 of their total size, because sums of integers are exact.
    """
    places, order = places.sort()
    first, end = (torch.searchsorted(places, places, right=right) for right in (False, True))

    def total_by_place(numbers: Tensor) -> Tensor:
        running = torch.nn.functional.pad(numbers[order].cumsum(0), (1, 0))
        return running[end] - running[first]

    finite = shares.nan_to_num(0, 0, 0)
    unit = torch.exp2((finite.abs().sum().log2().ceil() - 60).clamp(min=-126))
    totals = total_by_place((finite / unit).round().long()) * unit
    sums[places] += totals.masked_fill(total_by_place(~shares.isfinite()) > 0, torch.nan)
