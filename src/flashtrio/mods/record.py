"""Running a mod once, on stand-ins for its arguments, to see which torch calls it makes and what it captures.

This happens in every call, since the function may by then capture other tensors and numbers. It is a torch function
mode and no torch.fx tracer, because that is several times faster, and torch.compile can trace through it.

Python numbers are passed to the kernel at run time, so that a new value compiles nothing. Only bools, the integer 0
and small exponents are constants. On the tape, an argument is

    ("value", n)                                the result of call n
    ("tensor", slot, dtype, ndim, trained)      a captured tensor
    ("integer", n, kind), ("real", n, kind)     entry n of the call's `integers`, never 0, or of its `reals`
    ("constant", number)                        any other number, as text, since a cache takes False and 0 for equal
    ("sequence", *arguments), ("other", x)      a tuple or list, and None or the text of anything else
"""

import functools
import operator
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch import constant_while_tracing, dynamo_comptime, expect_builtin_abs, without_dynamo
from ..params import MOST_AXES
from .program import ARGUMENTS, INTEGER_KINDS
from .translate import MOST_FACTORS, is_in_place, kind_of_last, program_of

MARK = (0,) * MOST_AXES  # The stand-in for the result of call n has the shape (*MARK, n), which no other tensor has.
POWERS = ("pow", "pow_", "__pow__", "__ipow__")
METADATA = ("__get__", "is_floating_point", "__repr__", "__format__", "__hash__")
SHAPES = {"shape": torch.Size(), "size": torch.Size(), "ndim": 0, "dim": 0}  # To a mod, a value has no axes.
# torch returns the tensor itself from these, unless they change its dtype.
CONVERSIONS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "int", "long", "bool")
MAY_SHARE = (*CONVERSIONS, "contiguous", "positive", "__pos__")
PYTHON_TYPES = ((bool, torch.bool), (int, torch.int64), (float, torch.float64))  # torch takes these as dtypes.
DTYPES = INTEGER_KINDS | {str(dtype): dtype for dtype in (torch.uint8, torch.int8, torch.int16)}
ONLY_FLOAT32 = "a mod computes in float32 unless q is float64. Use float32, or int64 where that is too coarse"
LONG_FROM = 2**30  # The sum of a smaller integer and a position has 32 bits.


class Recorder(TorchFunctionMode):
    """It records one mod after another, and collects what they capture."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is the scores'."""
        super().__init__()
        self.device = device
        self.dtype = dtype
        self.tensors: list[Tensor] = []
        self.trained: list[bool] = []
        self.integers: list[int] = []
        self.reals: list[float] = []
        self.spans: list[tuple[str, int]] = []  # Each axis that `b` or `h` itself indexes, as that name and its size.
        self._calls: list[Any] = []
        self._stand_ins: list[Tensor] = []
        self._latest: dict[int, int] = {}  # For a value that was changed in place, the call that changed it last.
        self._origins: list[int] = []  # In torch, values with the same origin may be one tensor.
        self._doubtful: set[int] = set()  # Another value of their origin has been changed in place.
        self._slices: list[tuple[Tensor, Tensor]] = []  # What the mod got for each `x[h]`, and its stand-in.
        self._name = ""
        self._trains = False

    def tapes_of(self, **mods: Callable[..., Any] | None) -> dict[str, str]:
        """The keywords are score_mod and mask_mod. This raises if a tape cannot be translated.

        Dynamo must trace all of a recording or none. After a graph break within a loop it runs the whole function
        eagerly, and it is then kept from compiling the pieces.
        """
        tapes = {}
        for name, function in mods.items():
            if function is None:
                continue
            if not callable(function):
                raise TypeError(f"{name} must be a function, got {type(function).__name__}")
            if torch.compiler.is_dynamo_compiling():
                _note_dynamo()
                tapes[name] = self._tape_of(function, name)
            else:
                tapes[name] = RECORD_EAGERLY[0](self, function, name)
        return tapes

    def _tape_of(self, function: Callable[..., Any], name: str) -> str:
        self._calls, self._stand_ins, self._latest = [], [], {}
        self._origins, self._doubtful, self._slices = [], set(), []
        self._name = name
        self._trains = name == "score_mod" and torch.is_grad_enabled()
        # [excerpt: recording a mod]
        names = ARGUMENTS if name == "score_mod" else ARGUMENTS[1:]
        arguments = [self._call(each) for each in names]
        with self:
            result = function(*arguments)
        # [end: recording a mod]
        returned = self._written(result)
        return _or_raise(*_tried_tape((*self._calls, returned), name))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name == "__get__" and function in (Tensor.shape.__get__, Tensor.ndim.__get__):  # type: ignore[attr-defined]
            name = "shape" if function == Tensor.shape.__get__ else "ndim"  # type: ignore[attr-defined]
        source = args[0] if args else None
        if name not in SHAPES and name not in METADATA and name != "__len__":
            args = tuple([self._behind(x) for x in args])
        if name in METADATA or not (_has_stand_in(args) or _has_stand_in(tuple(kwargs.values()))):
            return function(*args, **kwargs)
        if name in SHAPES and len(args) + len(kwargs) == 1:
            return SHAPES[name]
        if name == "where" and function is not torch.where:
            name = "Tensor.where"
        if name == "to" and len(args) > 1 and type(args[1]) is int:  # That is the index of a device.
            args = args[0], "cuda", *args[2:]
        if name == "__getitem__" and not _is_stand_in(args[0]):
            arguments: tuple[Any, ...] = self._captured(args[0]), self._written(args[1])
        else:
            arguments = tuple([self._written(x, name in POWERS and at == 1) for at, x in enumerate(args)])
        keywords = tuple([(key, self._written(x, key == "exponent")) for key, x in kwargs.items()])
        result = self._call(name, arguments, keywords)
        if self._trains and not torch.is_grad_enabled() and result.is_floating_point():
            raise ValueError(f"score_mod calls `{name}` with gradients turned off, but no kernel can stop a gradient")
        if name == "__getitem__":
            return self._indexed(source, args[1] if isinstance(args[1], (tuple, list)) else [args[1]], result)
        if self.dtype != torch.float64 and _asks_for_float64(name, (*args[1:], *kwargs.values())):
            raise ValueError(f"{self._name} calls `{name}` for float64, but {ONLY_FLOAT32}")
        if name in MAY_SHARE and _is_stand_in(args[0]) and result.dtype == args[0].dtype:
            self._origins[-1] = self._origins[args[0].shape[-1]]
        return self._overwritten(name, args[0], result) if is_in_place(name) or kwargs.get("inplace") else result

    def _indexed(self, source: Any, indices: Sequence[Any], stand_in: Tensor) -> Tensor:
        for axis, index in enumerate(indices):
            name = self._calls[self._value(index)[1]][0] if _is_stand_in(index) else None
            if name in ("b", "h"):
                self.spans.append((name, source.shape[axis]))
        if len(indices) == source.ndim:
            return stand_in
        # A tensor with axes left to index must have its true shape, which Dynamo reads without asking the mode.
        self._slices.append((torch.empty(source.shape[len(indices) :], dtype=source.dtype, device="meta"), stand_in))
        return self._slices[-1][0]

    def _behind(self, x: Any) -> Any:
        for seen, stand_in in self._slices:
            if isinstance(x, Tensor) and x is seen:
                return stand_in
        return x

    def _overwritten(self, name: str, target: Tensor, result: Tensor) -> Tensor:
        if not _is_stand_in(target):
            raise ValueError(f"{self._name} calls `{name}` on a captured tensor, which it may not change in place")
        at = target.shape[-1]
        if self._stand_ins[at] is not target:
            dynamo_comptime()(_break_for_abs)
        self._latest[at] = result.shape[-1]
        self._doubtful |= {other for other, x in enumerate(self._origins) if x == self._origins[at] and other != at}
        return target

    def _call(self, name: str, arguments: Any = (), keywords: Any = ()) -> Tensor:
        self._calls.append((name, arguments, keywords))
        kind = _or_raise(*_tried_kind(tuple(self._calls), self._name))
        dtype = DTYPES.get(kind, self.dtype)
        self._origins.append(len(self._origins))
        self._stand_ins.append(torch.empty((*MARK, len(self._stand_ins)), dtype=dtype, device=self.device))
        return self._stand_ins[-1]

    def _written(self, x: Any, is_exponent: bool = False) -> tuple[Any, ...]:
        x = self._behind(x)
        if isinstance(x, Tensor):
            return self._value(x) if _is_stand_in(x) else self._operand(x)
        if isinstance(x, torch.Size) and x[:-1] == MARK:  # Dynamo reads a stand-in's shape without asking the mode.
            return ("sequence",)
        if isinstance(x, (tuple, list)):
            return ("sequence", *[self._written(each) for each in x])
        if isinstance(x, bool):
            return "constant", str(x)
        if isinstance(x, (int, Integral, torch.SymInt)):
            return self._integer(x if isinstance(x, (int, torch.SymInt)) else int(x), is_exponent)
        if isinstance(x, (float, Real, torch.SymFloat)):
            if is_exponent and abs(float(x)) <= MOST_FACTORS and (x == 0.5 or x == int(float(x))):
                return "constant", str(float(x))
            self.reals.append(float(x))
            return "real", len(self.reals) - 1, "float"
        for python_type, dtype in PYTHON_TYPES:
            x = dtype if x is python_type else x
        if isinstance(x, (str, torch.dtype, torch.device)):
            return "other", str(x)
        return "other", None if x is None else "an object"

    def _integer(self, x: Any, is_exponent: bool) -> tuple[Any, ...]:
        if x == 0 or (is_exponent and -MOST_FACTORS <= x <= MOST_FACTORS):
            return "constant", str(operator.index(x))
        is_small = -LONG_FROM < x < LONG_FROM
        if not is_small and not -(2**63) <= x < 2**63:
            raise ValueError(f"{self._name} uses the integer {x}, which does not fit in 64 bits")
        self.integers.append(x)
        return "integer", len(self.integers) - 1, "int" if is_small else "long"

    def _value(self, x: Tensor) -> tuple[str, int]:
        at = x.shape[-1]
        # Dynamo may apply Python's `abs` without asking the mode.
        if at >= len(self._stand_ins) or self._stand_ins[at] is not x:
            expect_builtin_abs(x)
            if at in self._latest:  # Nothing tells whether `abs` came before that change or after it.
                dynamo_comptime()(_break_for_abs)
            self._call("abs", (self._value(self._stand_ins[at]),))
            return "value", len(self._calls) - 1
        if at in self._doubtful:
            raise ValueError(
                f"{self._name} changes a value in place, and then reads one that may be the same tensor, as `x` and "
                "`x.float()` may. Write `x = x + y` in place of `x += y`"
            )
        return "value", self._latest.get(at, at)

    def _operand(self, x: Tensor) -> tuple[Any, ...]:
        """A captured tensor that is not being indexed. If it has one element, it stands for that."""
        if x.ndim == 0 or x.numel() != 1:
            return self._captured(x)
        self._call("__getitem__", (self._captured(x), self._written([0] * x.ndim)))
        return "value", len(self._calls) - 1

    def _captured(self, x: Tensor) -> tuple[Any, ...]:
        trained = self._trains and _requires_grad(x)
        slots = [at for at, known in enumerate(self.tensors) if known is x and self.trained[at] == trained]
        if not slots:
            slots = [len(self.tensors)]
            self.tensors.append(x)
            self.trained.append(trained)
        return "tensor", slots[0], str(x.dtype).removeprefix("torch."), x.ndim, trained


RECORD_EAGERLY = [Recorder._tape_of]


@constant_while_tracing
def _note_dynamo() -> None:
    """Until Dynamo has been seen, `without_dynamo` would import it for nothing."""
    RECORD_EAGERLY[0] = without_dynamo(Recorder._tape_of)


def _break_for_abs(context: Any) -> None:
    context.graph_break("a mod changes the argument or the result of Python's `abs` in place. Use torch.abs")


def _requires_grad(x: Tensor) -> bool:
    """A tensor that torch.func has wrapped does not say whether the one inside it wants a gradient."""
    if x.requires_grad:
        return True
    if torch.compiler.is_dynamo_compiling():
        dynamo_comptime()(_break_for_hidden_gradient)
        return False
    inner = torch.func.debug_unwrap(x, recurse=False)
    return inner is not x and _requires_grad(inner)


def _break_for_hidden_gradient(context: Any) -> None:
    """Dynamo cannot unwrap a tensor, so it must leave such a call to run eagerly."""
    if _requires_grad(context.get_local("x").as_proxy().node.meta["example_value"]):
        context.graph_break("score_mod captures a tensor that is trained from outside a torch.func transform")


def _asks_for_float64(name: str, others: Sequence[Any]) -> bool:
    return name == "double" or any([x is float or x is torch.float64 for x in others])


def _is_stand_in(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim == len(MARK) + 1 and x.shape[0] == 0


def _has_stand_in(arguments: Sequence[Any]) -> bool:
    return any(_has_stand_in(x) if isinstance(x, (tuple, list)) else _is_stand_in(x) for x in arguments)


# Dynamo would not pass on an exception from these two, so they return their fault beside their answer.


@constant_while_tracing
def _tried_kind(calls: tuple[Any, ...], name: str) -> tuple[str, str]:
    try:
        return kind_of_last(calls, name), ""
    except ValueError as error:
        return "", str(error)


@constant_while_tracing
def _tried_tape(entries: tuple[Any, ...], name: str) -> tuple[str, str]:
    try:
        return _checked_tape(entries, name), ""
    except ValueError as error:
        return "", str(error)


@functools.lru_cache(maxsize=256)
def _checked_tape(entries: tuple[Any, ...], name: str) -> str:
    tape = repr(entries)
    program_of(tape, name)
    return tape


def _or_raise(answer: str, fault: str) -> str:
    if fault:
        raise ValueError(fault)
    return answer
