"""Running a mod once, on stand-ins for its arguments, to see which torch calls it makes and what it captures.

This happens in every call, since the function may by then capture other tensors and numbers. It is a torch function
mode and no torch.fx tracer, because that is several times faster, and torch.compile can trace through it.

Python numbers are passed to the kernel at run time, so that a new value compiles nothing. On the tape, an argument is

    ("value", n)                                the result of call n
    ("tensor", slot, dtype, ndim, trained)      a captured tensor
    ("integer", n, kind), ("real", n, kind)     entry n of the call's `integers`, never 0, or of its `reals`
    ("constant", number)                        any other number. A float is written as text, to allow for infinity
    ("sequence", *arguments), ("other", x)      a tuple or list, and None or the text of anything else
"""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch import constant_while_tracing, expect_builtin_abs
from ..params import MOST_AXES
from .program import ARGUMENTS, INTEGER_KINDS
from .translate import kind_of_last, program_of

MARK = (0,) * MOST_AXES  # The stand-in for the result of call n has the shape (*MARK, n), which no other tensor has.
POWERS = ("pow", "pow_", "__pow__", "__ipow__")
OPERATORS = "add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
IN_PLACE = tuple(f"__i{name}__" for name in OPERATORS)
METADATA = ("__get__", "dim", "size", "is_floating_point", "__repr__", "__format__", "__hash__")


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
        self._calls: list[Any] = []
        self._stand_ins: list[Tensor] = []
        self._latest: dict[int, int] = {}  # For a value that was changed in place, the call that changed it last.
        self._name = ""
        self._trains = False

    def tape_of(self, function: Callable[..., Any], name: str) -> str:
        """`name` is "score_mod" or "mask_mod". This raises if the tape cannot be translated."""
        self._calls, self._stand_ins, self._latest = [], [], {}
        self._name = name
        self._trains = name == "score_mod" and torch.is_grad_enabled()
        names = ARGUMENTS if name == "score_mod" else ARGUMENTS[1:]
        arguments = [self._call(each) for each in names]
        with self:
            result = function(*arguments)
        returned = self._written(result)
        return _or_raise(*_tried_tape((*self._calls, returned), name))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in METADATA or not _has_stand_in((*args, *kwargs.values())):
            return function(*args, **kwargs)
        if name == "where" and function is not torch.where:
            name = "select"
        # An exponent stays a constant, so that a small one can become a product.
        arguments = tuple(self._written(x, constant=name in POWERS and at == 1) for at, x in enumerate(args))
        keywords = tuple((key, self._written(x, constant=key == "exponent")) for key, x in kwargs.items())
        result = self._call(name, arguments, keywords)
        if (name in IN_PLACE or (name[-1] == "_" and name[-2] != "_")) and _is_stand_in(args[0]):
            self._latest[args[0].shape[-1]] = result.shape[-1]
            return args[0]
        return result

    def _call(self, name: str, arguments: Any = (), keywords: Any = ()) -> Tensor:
        self._calls.append((name, arguments, keywords))
        kind = _or_raise(*_tried_kind(tuple(self._calls), self._name))
        dtype = INTEGER_KINDS.get(kind, self.dtype)
        self._stand_ins.append(torch.empty((*MARK, len(self._stand_ins)), dtype=dtype, device=self.device))
        return self._stand_ins[-1]

    def _written(self, x: Any, constant: bool = False) -> tuple[Any, ...]:
        if isinstance(x, (tuple, list)):
            return ("sequence", *[self._written(each) for each in x])
        if isinstance(x, Tensor):
            return self._value(x) if _is_stand_in(x) else self._captured(x)
        if isinstance(x, bool):
            return "constant", x
        if isinstance(x, (int, Integral, torch.SymInt)):
            if constant or x == 0:
                return "constant", int(x)
            self.integers.append(x if isinstance(x, (int, torch.SymInt)) else int(x))
            return "integer", len(self.integers) - 1, "int" if -(2**31) < x < 2**31 else "long"
        if isinstance(x, (float, Real, torch.SymFloat)):
            if constant:
                return "constant", str(float(x))
            self.reals.append(float(x))
            return "real", len(self.reals) - 1, "float"
        return "other", None if x is None else str(x) if isinstance(x, (str, torch.dtype)) else "an object"

    def _value(self, x: Tensor) -> tuple[str, int]:
        at = x.shape[-1]
        if self._stand_ins[at] is not x:  # Dynamo may apply Python's `abs` without asking the mode.
            expect_builtin_abs(x)
            self._call("abs", (self._value(self._stand_ins[at]),))
            return "value", len(self._calls) - 1
        return "value", self._latest.get(at, at)

    def _captured(self, x: Tensor) -> tuple[Any, ...]:
        trained = self._trains and x.requires_grad
        slots = [at for at, known in enumerate(self.tensors) if known is x and self.trained[at] == trained]
        if not slots:
            slots = [len(self.tensors)]
            self.tensors.append(x)
            self.trained.append(trained)
        return "tensor", slots[0], str(x.dtype).removeprefix("torch."), x.ndim, trained


def _is_stand_in(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim == len(MARK) + 1 and x.shape[0] == 0


def _has_stand_in(x: Any) -> bool:
    return any(_has_stand_in(each) for each in x) if isinstance(x, (tuple, list)) else _is_stand_in(x)


# Dynamo would not pass on an exception from these two, so they return their fault beside their answer.


@constant_while_tracing
def _tried_kind(calls: tuple[Any, ...], name: str) -> tuple[str, str]:
    try:
        return kind_of_last(calls, name), ""
    except ValueError as error:
        return "", str(error)


@constant_while_tracing
def _tried_tape(entries: tuple[Any, ...], name: str) -> tuple[str, str]:
    tape = repr(entries)
    try:
        program_of(tape, name)
    except ValueError as error:
        return "", str(error)
    return tape, ""


def _or_raise(answer: str, fault: str) -> str:
    if fault:
        raise ValueError(fault)
    return answer
