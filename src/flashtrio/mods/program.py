"""A mod as a list of nodes, each of which computes one number for one pair of a query and a key.

The primitives are few, so that each kernel has little to implement. The operands of one have the same kind, apart from
the condition of `where`.

    score, b, h, q_idx, kv_idx        the mod's arguments
    constant                          the number `detail`
    integer, real                     entry `detail` of the call's `integers` or `reals`
    index                             its operand as an index into axis detail[1] of captured tensor detail[0]
    load                              the element of captured tensor `detail` at these indices
    cast                              to the node's kind. A float is cut towards zero, and a bool is "not zero"
    add, sub, mul, abs, lt, le, eq    for any number
    floordiv, min, max, shl, shr      for integers. A divisor is never zero
    and, or, xor                      for integers and bools
    where                             its second operand if the first holds, and otherwise its third
    div, and those of FLOAT_FUNCTIONS for floats

A negative index counts from the end, as in torch. Any other index outside the tensor reads the axis's last element.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Kind = Literal["bool", "int", "long", "float"]  # An int has 32 bits, and a long 64.
KINDS: tuple[Kind, ...] = ("bool", "int", "long", "float")  # Operands of two kinds are cast to the later one.
INTEGER_KINDS = {"bool": torch.bool, "int": torch.int32, "long": torch.int64}
ARGUMENTS = ("score", "b", "h", "q_idx", "kv_idx")
FLOAT_FUNCTIONS = ("exp", "exp2", "log", "log2", "sqrt", "tanh", "sigmoid", "sin", "cos", "erf", "floor")


class Node(NamedTuple):
    op: str
    kind: Kind
    operands: tuple[int, ...] = ()  # the indices of earlier nodes
    detail: Any = None


class Capture(NamedTuple):
    """What a program knows of a captured tensor. Its sizes and strides are read at run time."""

    slot: int  # in the call's `captured`
    dtype: str
    ndim: int
    trained: bool  # It gets a gradient.


class Gradient(NamedTuple):
    """A load from a trained tensor, and the derivative of the result in what was loaded. Both are nodes."""

    load: int
    factor: int


class Program(NamedTuple):
    nodes: tuple[Node, ...]
    result: int
    # A mask function has none of these derivatives.
    slope: int = -1  # of the result, in the score
    curvature: int = -1  # of the slope, in the score
    gradients: tuple[Gradient, ...] = ()
    trained: tuple[int, ...] = ()  # the slots of the trained tensors, in order, even of those that it never loads

    def needed_for(self, *wanted: int) -> list[int]:
        """The nodes that these depend on, themselves included, in order."""
        needed = set(wanted)
        for at in reversed(range(len(self.nodes))):
            if at in needed:
                needed.update(self.nodes[at].operands)
        return sorted(needed)

    def reads(self, argument: str, node: int | None = None) -> bool:
        """Whether a node, by default the result, depends on one of ARGUMENTS."""
        return any(self.nodes[at].op == argument for at in self.needed_for(self.result if node is None else node))


def gradient_starts(program: Program, captured: Sequence[Tensor]) -> dict[int, int]:
    """Where the gradient of each trained tensor begins in that of the call's `trained`, by the tensor's slot."""
    sizes = [captured[slot].numel() for slot in program.trained]
    return dict(zip(program.trained, itertools.accumulate(sizes, initial=0), strict=False))


class Builder:
    """Collects nodes. A node that is asked for twice is made once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._known: dict[str, int] = {}

    def add(self, op: str, kind: Kind, operands: Iterable[int] = (), detail: Any = None) -> "Value":
        node = Node(op, kind, tuple(operands), detail)
        at = self._known.setdefault(repr(node), len(self.nodes))
        if at == len(self.nodes):
            self.nodes.append(node)
        return Value(self, at)

    def value(self, x: "Operand") -> "Value":
        if isinstance(x, Value):
            return x
        if not isinstance(x, (int, float)):
            raise TypeError(f"an operand must be a number, got {x}")
        return self.add("constant", "bool" if isinstance(x, bool) else "int" if isinstance(x, int) else "float", (), x)

    def apply(self, op: str, *given: "Operand", least: Kind = "bool", gives: Kind | None = None) -> "Value":
        """A primitive on operands that are cast to one kind, which is at least `least`."""
        values = [self.value(x) for x in given]
        kind = max((least, *(x.kind for x in values)), key=KINDS.index)
        return self.add(op, gives or kind, [x.to(kind).at for x in values])


class Value:
    """A node with Python's operators, for writing formulas."""

    def __init__(self, builder: Builder, at: int) -> None:
        self.builder = builder
        self.at = at
        self.node = builder.nodes[at]
        self.kind = self.node.kind

    def to(self, kind: Kind) -> "Value":
        if kind == self.kind:
            return self
        if self.node.op == "constant" and self.kind != "float":
            convert = {"bool": bool, "int": int, "long": int, "float": float}[kind]
            return self.builder.add("constant", kind, (), convert(self.node.detail))
        return self.builder.add("cast", kind, [self.at])

    def function(self, name: str) -> "Value":
        """One of FLOAT_FUNCTIONS."""
        return self.builder.apply(name, self, least="float")

    def where(self, chosen: "Operand", otherwise: "Operand") -> "Value":
        """`self` is the condition."""
        first, second = self.builder.value(chosen), self.builder.value(otherwise)
        kind = max(first.kind, second.kind, key=KINDS.index)
        return self.builder.add("where", kind, [self.to("bool").at, first.to(kind).at, second.to(kind).at])

    def equals(self, other: "Operand") -> "Value":
        return self.builder.apply("eq", self, other, least="int", gives="bool")

    def __lt__(self, other: "Operand") -> "Value":
        return self.builder.apply("lt", self, other, least="int", gives="bool")

    def __le__(self, other: "Operand") -> "Value":
        return self.builder.apply("le", self, other, least="int", gives="bool")

    def __gt__(self, other: "Operand") -> "Value":
        return self.builder.value(other) < self

    def __ge__(self, other: "Operand") -> "Value":
        return self.builder.value(other) <= self

    def __add__(self, other: "Operand") -> "Value":
        return self.builder.apply("add", self, other, least="int")

    def __sub__(self, other: "Operand") -> "Value":
        return self.builder.apply("sub", self, other, least="int")

    def __rsub__(self, other: "Operand") -> "Value":
        return self.builder.value(other) - self

    def __mul__(self, other: "Operand") -> "Value":
        if self.node == ONE:  # Derivatives are full of these.
            return self.builder.value(other).to("float")
        return self.builder.apply("mul", self, other, least="int")

    def __truediv__(self, other: "Operand") -> "Value":
        return self.builder.apply("div", self, other, least="float")

    def __rtruediv__(self, other: "Operand") -> "Value":
        return self.builder.value(other) / self

    def __neg__(self) -> "Value":
        return 0 - self

    def __abs__(self) -> "Value":
        return self.builder.apply("abs", self, least="int")

    def __and__(self, other: "Operand") -> "Value":
        return self.builder.apply("and", self, other)

    def __or__(self, other: "Operand") -> "Value":
        return self.builder.apply("or", self, other)

    def __invert__(self) -> "Value":
        return self.builder.apply("xor", self, True if self.kind == "bool" else -1)


Operand = Value | bool | int | float
ONE = Node("constant", "float", (), 1.0)
# The derivative of y = f(x).
SLOPES: dict[str, Callable[[Value, Value], Value]] = {
    "abs": lambda x, y: (x > 0).to("float") - (x < 0),
    "exp": lambda x, y: y,
    "exp2": lambda x, y: y * math.log(2),
    "log": lambda x, y: 1 / x,
    "log2": lambda x, y: 1 / math.log(2) / x,
    "tanh": lambda x, y: 1 - y * y,
    "sigmoid": lambda x, y: y * (1 - y),
    "sin": lambda x, y: x.function("cos"),
    "cos": lambda x, y: -x.function("sin"),
    "erf": lambda x, y: (-x * x).function("exp") * (2 / math.sqrt(math.pi)),
}


def derivative(result: Value, variable: Value) -> Value:
    """By forward mode, in which `where` never multiplies by the derivative of the branch that it has left out."""
    builder = result.builder
    tangents = {variable.at: builder.value(1.0)}  # A node that is missing here has the tangent zero.
    for at in range(variable.at + 1, result.at + 1):
        node = builder.nodes[at]
        moving = [tangents.get(operand) for operand in node.operands]
        if node.kind == "float" and node.op != "floor" and any(moving):
            tangents[at] = _tangent(Value(builder, at), [Value(builder, operand) for operand in node.operands], moving)
    return tangents.get(result.at) or builder.value(0.0)


def _tangent(y: Value, operands: list[Value], tangents: list[Value | None]) -> Value:
    op = y.node.op
    if op == "where":
        return operands[0].where(tangents[1] or 0.0, tangents[2] or 0.0)
    if op == "sqrt" and (tangent := tangents[0]):  # In sqrt(relu(x)), an infinite slope meets a tangent of zero.
        return (tangent.equals(0) & y.equals(0)).where(0.0, tangent * (0.5 / y))
    if op in SLOPES:
        factors: Any = [SLOPES[op](operands[0], y)]
    else:
        a, b = operands
        factors = {"add": [1.0, 1.0], "sub": [1.0, -1.0], "mul": [b, a]}.get(op) or [1 / b, -y / b]
    first, *rest = (tangent * factor for tangent, factor in zip(tangents, factors, strict=True) if tangent)
    return sum(rest, first)
