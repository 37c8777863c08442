"""Recognises a mask_mod that is only a causal mask or a window, for which the kernels have faster ways."""

from collections.abc import Sequence
from typing import NamedTuple

from ..params import Window
from .program import Program


class Affine(NamedTuple):
    """of_query * q_idx + of_key * kv_idx + constant."""

    of_query: int
    of_key: int
    constant: int

    def plus(self, other: "Affine", sign: int) -> "Affine":
        return Affine(*(mine + sign * theirs for mine, theirs in zip(self, other, strict=True)))


LARGEST = 2**30  # Larger numbers could wrap round in a kernel's 32 bits, which no window would do.


def window_of(program: Program, integers: Sequence[int]) -> Window | None:
    """(left, right) if the mask is q_idx - left <= kv_idx <= q_idx + right, with neither side negative."""
    slacks = _slacks(program, program.result, integers)
    if slacks is None or any(x.of_query != -x.of_key or abs(x.of_query) != 1 or x.constant < 0 for x in slacks):
        return None
    left, right = (min((x.constant for x in slacks if x.of_key == sign), default=None) for sign in (1, -1))
    return left, right


def _slacks(program: Program, at: int, integers: Sequence[int]) -> list[Affine] | None:
    """Expressions that are all at least zero exactly where a boolean node holds."""
    op, _, operands, detail = program.nodes[at]
    if op == "constant" and detail is True:
        return []
    if op == "and":
        first, second = (_slacks(program, each, integers) for each in operands)
        return None if first is None or second is None else first + second
    if op not in ("lt", "le"):
        return None
    lesser, greater = operands
    is_size = program.nodes[lesser].op == "abs"
    low, high = (
        _affine(program, x, integers) for x in (program.nodes[lesser].operands[0] if is_size else lesser, greater)
    )
    if low is None or high is None:
        return None
    high = high._replace(constant=high.constant - (op == "lt"))
    return [high.plus(low, -1), high.plus(low, 1)] if is_size else [high.plus(low, -1)]


def _affine(program: Program, at: int, integers: Sequence[int]) -> Affine | None:
    op, kind, operands, detail = program.nodes[at]
    found = None
    if op in ("q_idx", "kv_idx"):
        found = Affine(int(op == "q_idx"), int(op == "kv_idx"), 0)
    elif op in ("constant", "integer") and kind in ("int", "long"):
        found = Affine(0, 0, detail if op == "constant" else integers[detail])
    elif op == "cast" and kind == "long":
        found = _affine(program, operands[0], integers)
    elif op in ("add", "sub") and kind != "float":
        first, second = (_affine(program, each, integers) for each in operands)
        found = None if first is None or second is None else first.plus(second, 1 if op == "add" else -1)
    return found if found is not None and abs(found.constant) < LARGEST else None
