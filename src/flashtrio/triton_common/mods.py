"""A call's score_mod and mask_mod as Triton functions, which are generated from their programs.

A kernel gets the functions and what they capture in its last argument, `mods`, which a call without mods leaves out.
The functions depend on the tapes alone, so new tensors and numbers compile nothing.
"""

import functools
import hashlib
import linecache
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..mods.program import ARGUMENTS, Node, Program, gradient_starts
from ..mods.translate import program_of
from ..params import AttentionParams
from . import primitives
from .primitives import ABSENT, captured_of, word_of
from .target import interpreted

DTYPES = {"bool": "tl.int1", "int": "tl.int32", "long": "tl.int64", "float": "tl.float32"}
LARGEST_FLOAT = torch.finfo(torch.float32).max
# `quick` says whether an approximation will do. Triton's logarithms, sine, cosine and erf are those of libdevice.
EXPRESSIONS = {
    "add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}",
    "and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", "min": "tl.minimum({}, {})", "max": "tl.maximum({}, {})",
    "where": "tl.where({}, {}, {})", "sqrt": "tl.sqrt_rn({})", "div": "div({}, {}, {quick})",
    **{op: f"tl.{op}({{}})" for op in ("abs", "exp2", "log", "log2", "sin", "cos", "erf", "floor")},
    **{op: f"{op}({{}}, {{}})" for op in ("floordiv", "shl", "shr")},
    **{op: f"{op}({{}}, {{quick}})" for op in ("exp", "sigmoid", "tanh")},
}  # fmt: skip


class Mods(NamedTuple):
    """Each function takes this record and `Arguments`. One that the call has no use for changes nothing."""

    SCORE: Any
    SLOPE: Any  # the derivative of SCORE in the score
    ADD_GRADIENTS: Any  # It also takes dS and which pairs are hidden, and adds to `dTrained`.
    MASK: Any
    captured: Any  # a `primitives.Captured` for each slot
    integers: Any  # a word for each, or two for a long
    reals: Any
    dTrained: Any
    MASKED: Any  # whether there is a mask_mod
    QUICK: Any  # whether approximate functions will do for what depends on the score


class Arguments(NamedTuple):
    """What the mods are given for one tile. Each is 2-D, and broadcasts to the tile."""

    score: Any
    b: Any
    h: Any
    q_idx: Any
    kv_idx: Any


def mod_options(params: AttentionParams, dtype: torch.dtype, dtrained: Tensor | None = None) -> dict[str, Any]:
    """The keywords that a launch gains from the call's mods. Only a launch that is given `dtrained` adds to it."""
    if params.score_mod is None and params.mask_mod is None:
        return {}
    captured = params.captured or ()
    score, slope, add_gradients = _same_score, _slope_of_one, _no_gradients
    starts: dict[int, int] = {}
    if params.score_mod is not None:
        score, slope, add_gradients = _score_functions(params.score_mod)
        if dtrained is not None:
            starts = gradient_starts(program_of(params.score_mod, "score_mod"), captured)
    longs = _long_integers(params.score_mod, "score_mod") | _long_integers(params.mask_mod, "mask_mod")
    mods = Mods(
        SCORE=score,
        SLOPE=slope,
        ADD_GRADIENTS=_no_gradients if dtrained is None else add_gradients,
        MASK=_all_shown if params.mask_mod is None else _mask_function(params.mask_mod),
        captured=tuple(captured_of(x, starts.get(slot)) for slot, x in enumerate(captured)) or ABSENT,
        integers=tuple(_words_of(number, at in longs) for at, number in enumerate(params.integers or ())) or ABSENT,
        reals=tuple(_within_float32(number) for number in params.reals or ()) or ABSENT,
        dTrained=ABSENT if dtrained is None else dtrained,
        MASKED=tl.constexpr(params.mask_mod is not None),
        QUICK=tl.constexpr(dtype != torch.float32 and not interpreted()),
    )
    # The backward must round as the forward did, so the compiler may not choose which products to fuse with a sum.
    return {"mods": mods, "enable_fp_fusion": False}


@functools.lru_cache(maxsize=256)
def _long_integers(tape: str | None, name: str) -> frozenset[int]:
    """The entries of the call's `integers` that a mod reads as longs."""
    nodes = () if tape is None else program_of(tape, name).nodes
    return frozenset(node.detail for node in nodes if node.op == "integer" and node.kind == "long")


def _words_of(number: int, is_long: bool) -> int | tuple[int, int]:
    return (word_of(number), word_of(number >> 32)) if is_long else word_of(number)


def _within_float32(number: float) -> float:
    return number * math.inf if abs(number) > LARGEST_FLOAT else number


@functools.lru_cache(maxsize=256)
def _score_functions(tape: str) -> tuple[Any, Any, Any]:
    program = program_of(tape, "score_mod")
    add_gradients = _gradient_function(program) if program.gradients else _no_gradients
    return _function_for(program, program.result), _function_for(program, program.slope), add_gradients


@functools.lru_cache(maxsize=256)
def _mask_function(tape: str) -> Any:
    program = program_of(tape, "mask_mod")
    return _function_for(program, program.result)


def _function_for(program: Program, node: int) -> Any:
    return _jitted("mods, given", (*_assignments(program, [node]), f"return x{node}"))


def _gradient_function(program: Program) -> Any:
    wanted, lines = [], []
    for load, factor in program.gradients:
        _, _, indices, capture = program.nodes[load]
        tensor = f"mods.captured[{capture.slot}]"
        place = "tl.zeros((1, 1), tl.int32)"
        for axis, at in enumerate(indices):
            place = f"({place}) * from_word({tensor}.sizes[{axis}], tl.int32) + x{at}"
        wanted += [factor, *indices]
        lines.append(f"add_by_place(mods.dTrained, {tensor}, {place}, tl.where(hidden, 0.0, ds * x{factor}))")
    return _jitted("mods, given, ds, hidden", (*_assignments(program, wanted), *lines))


def _assignments(program: Program, wanted: Sequence[int]) -> list[str]:
    """The lines that compute these nodes. Node n is called xn.

    What does not depend on the score is always precise, because it may be rounded to an index, as T5's buckets are.
    """
    lines = []
    from_score: set[int] = set()
    for at in program.needed_for(*wanted):
        node = program.nodes[at]
        if node.op == "score" or from_score.intersection(node.operands):
            from_score.add(at)
        lines.append(f"x{at} = {_expression(node, 'mods.QUICK' if at in from_score else 'False')}")
    return lines


def _expression(node: Node, quick: str) -> str:
    op, kind, operands, detail = node
    names, dtype = [f"x{at}" for at in operands], DTYPES[kind]
    if op in EXPRESSIONS:
        return EXPRESSIONS[op].format(*names, quick=quick)
    if op in ARGUMENTS:
        return f"given.{op}"
    if op == "constant":
        number = f"float('{_within_float32(detail)}')" if kind == "float" else detail
        return f"tl.full((1, 1), {number}, {dtype})"
    if op == "real":
        return f"tl.full((1, 1), mods.reals[{detail}], {dtype})"
    if op == "integer":
        word = f"mods.integers[{detail}]"
        return f"from_words({word})" if kind == "long" else f"from_word({word}, {dtype})"
    if op == "index":
        return f"index(mods.captured[{detail[0]}], {detail[1]}, {names[0]})"
    if op == "load":
        tensor = f"mods.captured[{detail.slot}]"
        offsets = " + ".join(f"offset_along({tensor}, {axis}, {name})" for axis, name in enumerate(names))
        names = [f"load({tensor}, {offsets or 0})"]
    else:
        assert op == "cast", op
    return f"{names[0]} != 0" if kind == "bool" else f"{names[0]}.to({dtype})"


@functools.lru_cache(maxsize=1024)
def _jitted(parameters: str, lines: tuple[str, ...]) -> Any:
    """Triton tells functions apart by their names, and reads their source through `linecache`."""
    body = "".join(f"    {line}\n" for line in lines)
    name = f"mod_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source, file = f"def {name}({parameters}):\n{body}", f"<flashtrio {name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope = dict(vars(primitives))
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])


@triton.jit
def _same_score(mods: Mods, given: Arguments) -> tl.tensor:
    return given.score


@triton.jit
def _slope_of_one(mods: Mods, given: Arguments) -> tl.tensor:
    return tl.full((1, 1), 1.0, tl.float32)


@triton.jit
def _no_gradients(mods: Mods, given: Arguments, ds: tl.tensor, hidden: tl.tensor) -> None:
    pass


@triton.jit
def _all_shown(mods: Mods, given: Arguments) -> tl.tensor:
    return tl.full((1, 1), True, tl.int1)


@triton.jit
def back_through(mods: Mods, given: Arguments, s: tl.tensor, ds: tl.tensor) -> tl.tensor:
    """From the gradient of the final scores s to that of the scores which the mods were given.

    At a hidden pair, dP and the derivatives may be NaN.
    """
    hidden = s == float("-inf")
    mods.ADD_GRADIENTS(mods, given, ds, hidden)
    return tl.where(hidden, 0.0, ds * mods.SLOPE(mods, given))


@triton.jit
def without_unseen(mods: Mods, v: tl.tensor, s: tl.tensor) -> tl.tensor:
    """Under a mask_mod, zeroes the values that none of a tile's queries sees. A weight of 0 would not keep out NaN."""
    if mods.MASKED:
        seen = tl.max((s != float("-inf")).to(tl.int32), 0) != 0
        v = tl.where(seen[:, None], v, 0.0)
    return v


@triton.jit
def finite_part(mods: Mods, k: tl.tensor) -> tl.tensor:
    """Under a mask_mod, K without NaN and infinities, for dQ. A query that sees such a key has NaN in dS anyway."""
    if mods.MASKED:
        k = tl.where(tl.abs(k) < float("inf"), k, 0.0)
    return k


@triton.jit
def nan_unless_finite(k: tl.tensor) -> tl.tensor:
    """A column with 0 for each finite key and NaN for the others. It restores the scores of `finite_part`."""
    is_finite = tl.min((tl.abs(k) < float("inf")).to(tl.int32), 1, keep_dims=True) != 0
    return tl.where(is_finite, 0.0, float("nan"))
