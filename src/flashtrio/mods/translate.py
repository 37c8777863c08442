"""From the tape of a mod's torch calls to its program.

A tape is the text of a tuple of calls, followed by the mod's result. A call is (name, arguments, keywords), and the
first calls are the mod's own arguments. record.py says how an argument is written.
"""

import ast
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .program import ARGUMENTS, FLOAT_FUNCTIONS, Builder, Capture, Gradient, Kind, Operand, Program, Value, derivative

MOST_FACTORS = 16  # A power up to this one is a product.


class Slice(NamedTuple):
    """A captured tensor with its first axes indexed."""

    capture: Capture
    indices: tuple[Value, ...] = ()


def kind_of(dtype: str) -> Kind:
    """Every float is computed in float32, or in float64 if the attention is."""
    if dtype == "bool":
        return "bool"
    return "float" if "float" in dtype else "long" if dtype == "int64" else "int"


def _bitwise(op: str, a: Value, b: Value, least: Kind = "bool") -> Value:
    if "float" in (a.kind, b.kind):
        raise ValueError("it takes no floats")
    return a.builder.apply(op, a, b, least=least)


def _add(a: Value, b: Value, alpha: Operand | None = None) -> Value:
    return a | b if a.kind == b.kind == "bool" else a + (b if alpha is None else _mul(b, a.builder.value(alpha)))


def _mul(a: Value, b: Value) -> Value:
    """A product of two positions can exceed 32 bits."""
    return a & b if a.kind == b.kind == "bool" else a.builder.apply("mul", a, b, least="long")


def _floor_divide(a: Value, b: Value) -> Value:
    if "float" in (a.kind, b.kind):
        return (a / b).function("floor")
    # Kernels also evaluate pairs beyond the last token, which must not divide by zero.
    return a.builder.apply("floordiv", a, b if b.node.op == "integer" else b.equals(0).where(1, b), least="int")


def _trunc(x: Value) -> Value:
    return (x < 0).where(-(-x).function("floor"), x.function("floor")) if x.kind == "float" else x


def _divide(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    size = _floor_divide(abs(a), abs(b))
    return (a < 0).equals(b < 0).where(size, -size)


def _round(x: Value) -> Value:
    """To the nearest whole number, and at a tie to the even one."""
    low = x.function("floor")
    is_odd = (low * 0.5).function("floor") < low * 0.5
    return ((x - low > 0.5) | ((x - low).equals(0.5) & is_odd)).where(low + 1, low) if x.kind == "float" else x


def _extreme(op: str, a: Value, b: Value) -> Value:
    """For floats, NaN spreads and a tie shares the gradient, as in torch."""
    if "float" not in (a.kind, b.kind):
        return a.builder.apply(op, a, b, least="int")
    low, high = (a, b) if op == "min" else (b, a)
    return (a < b).where(low, (b < a).where(high, a * 0.5 + b * 0.5))


def _clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    if min is not None:
        x = (x < min).where(min, x) if "float" in (x.kind, min.kind) else _extreme("max", x, min)
    if max is not None:
        x = (x > max).where(max, x) if "float" in (x.kind, max.kind) else _extreme("min", x, max)
    return x


def _power(x: Value, exponent: Value) -> Value:
    known = exponent.node.detail if exponent.node.op == "constant" else math.nan
    if known in range(-MOST_FACTORS, MOST_FACTORS + 1):
        base = x.to("float") if exponent.kind == "float" else x
        product = functools.reduce(_mul, [base] * abs(int(known)), x.builder.value(1).to(base.kind))
        return product if known >= 0 else 1 / product
    size = exponent.equals(0).where(1.0, (exponent * abs(x).function("log2")).function("exp2"))
    size = (x.equals(0) & (exponent > 0)).where(0.0, size)  # Its derivative would be 0 times infinity.
    is_even, is_whole = ((exponent * part).function("floor").equals(exponent * part) for part in (0.5, 1.0))
    power = ((x >= 0) | is_even).where(size, is_whole.where(-size, math.nan))
    return power if "float" in (x.kind, exponent.kind) else _round(power).to("long")


def _softplus(x: Value, beta: Operand = 1.0, threshold: Operand = 20.0) -> Value:
    return (x * beta > threshold).where(x, ((x * beta).function("exp") + 1).function("log") / beta)


def _converted(x: Value, *others: Any, dtype: Any = None, **_: Any) -> Value:
    """`x.to(...)`, whose other arguments may name a dtype, a tensor that has one, or a device."""
    for other in (dtype, *others):
        if isinstance(other, Value) and other.node.op != "constant":
            return x.to(other.kind)
        if isinstance(other, str) and other.startswith("torch."):
            return x.to(kind_of(other.removeprefix("torch.")))
    return x


def _filled(like: Value, fill_value: Operand, dtype: str | None = None, **_: Any) -> Value:
    return _converted(like.builder.value(fill_value), dtype or like)


def _indexed(x: Slice, given: Any) -> Slice | Value:
    if not isinstance(x, Slice):
        raise ValueError("only a captured tensor can be indexed, and only by as many numbers as it has axes")
    capture, indices = x.capture, list(x.indices)
    for index in given if isinstance(given, list) else [given]:
        if not isinstance(index, Value) or index.kind not in ("int", "long") or len(indices) == capture.ndim:
            raise ValueError(f"a captured tensor of {capture.ndim} axes takes one integer for each, and no slices")
        indices.append(index.builder.add("index", "int", [index.at], (capture.slot, len(indices))))
    if len(indices) < capture.ndim:
        return Slice(capture, tuple(indices))
    return indices[0].builder.add("load", kind_of(capture.dtype), [index.at for index in indices], capture)


# By torch's names, without the underscores of operators and of in-place methods.
RULES: dict[str, Callable[..., Any]] = {
    name: rule
    for names, rule in {
        "add": _add,
        "sub subtract": lambda a, b, alpha=None: a - (b if alpha is None else _mul(b, alpha)),
        "mul multiply": _mul,
        "div truediv divide true_divide": _divide,
        "floordiv floor_divide": _floor_divide,
        "mod remainder": lambda a, b: a - _floor_divide(a, b) * b,
        "fmod": lambda a, b: a - _divide(a, b, "trunc") * b,
        "pow": _power,
        "neg negative": lambda x: -x,
        "pos positive clone contiguous": lambda x: x,
        "abs absolute": abs,
        "sign sgn": lambda x: ((x > 0).to("int") - (x < 0)).to(x.kind),
        "square": lambda x: _mul(x, x),
        "reciprocal": lambda x: 1 / x,
        "rsqrt": lambda x: 1 / x.function("sqrt"),
        "log10": lambda x: x.function("log") / math.log(10),
        "log1p": lambda x: (x + 1).function("log"),
        "expm1": lambda x: x.function("exp") - 1,
        **{name: functools.partial(Value.function, name=name) for name in FLOAT_FUNCTIONS if name != "floor"},
        "floor": lambda x: x.function("floor") if x.kind == "float" else x,
        "ceil": lambda x: -(-x).function("floor") if x.kind == "float" else x,
        "trunc": _trunc,
        "round": _round,
        "min minimum": functools.partial(_extreme, "min"),
        "max maximum": functools.partial(_extreme, "max"),
        "clamp clip clamp_min": _clamp,
        "clamp_max": lambda x, max: _clamp(x, None, max),
        "relu": lambda x, inplace=False: (x <= 0).where(0, x),
        "softplus": _softplus,
        "log_sigmoid logsigmoid": lambda x: -_softplus(-x),
        "silu": lambda x, inplace=False: x * x.function("sigmoid"),
        "lt less": lambda a, b: a < b,
        "le less_equal": lambda a, b: a <= b,
        "gt greater": lambda a, b: a > b,
        "ge greater_equal": lambda a, b: a >= b,
        "eq": Value.equals,
        "ne not_equal": lambda a, b: ~a.equals(b),
        **{f"{op} bitwise_{op}": functools.partial(_bitwise, op) for op in ("and", "or", "xor")},
        "invert bitwise_not": lambda x: _bitwise("xor", x, x.builder.value(True if x.kind == "bool" else -1)),
        "logical_and": lambda a, b: a.to("bool") & b.to("bool"),
        "logical_or": lambda a, b: a.to("bool") | b.to("bool"),
        "logical_xor": lambda a, b: ~a.to("bool").equals(b.to("bool")),
        "logical_not": lambda x: ~x.to("bool"),
        "lshift bitwise_left_shift": lambda a, b: _bitwise("shl", a, b, "long"),
        "rshift bitwise_right_shift": lambda a, b: _bitwise("shr", a, b, "int"),
        "where": lambda condition, input, other: condition.where(input, other),
        "select": lambda input, condition, other: condition.where(input, other),  # `input.where(condition, other)`
        "masked_fill": lambda x, mask, value: mask.where(value.to(x.kind), x),
        "to type type_as": _converted,
        "float double half bfloat16": lambda x: x.to("float"),
        "int": lambda x: x.to("int"),
        "long": lambda x: x.to("long"),
        "bool": lambda x: x.to("bool"),
        "zeros_like new_zeros": lambda x, size=(), **options: _filled(x, 0, **options),
        "ones_like new_ones": lambda x, size=(), **options: _filled(x, 1, **options),
        "full_like new_tensor": _filled,
        "new_full": lambda x, size, *rest, **options: _filled(x, *rest, **options),
        "getitem": _indexed,
    }.items()
    for name in names.split()
}
BRANCHES = "a Python `if`, `and`, `or`, `min` or `max` cannot depend on them. Use torch.where, & and |"
NUMBERS = "they have no single value as a Python number. Use torch's functions in place of math's"
ADVICE = {"__bool__": BRANCHES, **dict.fromkeys(("__float__", "__int__", "__index__", "item", "tolist"), NUMBERS)}


def _rule_for(name: str) -> Callable[..., Any]:
    """Also for the reflected and the in-place form of an operator, such as __rsub__ and __iand__."""
    bare = name.strip("_")
    if name not in ADVICE:
        if bare in RULES:
            return RULES[bare]
        if name.startswith(("__r", "__i")) and (rule := RULES.get(bare[1:])):
            return rule if name[2] == "i" else lambda a, b: rule(b, a)
    raise ValueError(ADVICE.get(name, "no kernel has that operation"))


class Translation:
    """The values of a tape's calls. It raises ValueError for one that cannot be translated."""

    def __init__(self, calls: Sequence[Any], name: str) -> None:
        self.builder = Builder()
        self.values: list[Value | Slice] = []
        self.trained: set[int] = set()
        for function, arguments, keywords in calls:
            if function in ARGUMENTS:
                self.values.append(self.builder.add(function, "float" if function == "score" else "int"))
                continue
            try:
                rule = _rule_for(function)
                given = [self.read(x, may_slice=rule is _indexed and not at) for at, x in enumerate(arguments)]
                self.values.append(rule(*given, **{keyword: self.read(x) for keyword, x in keywords}))
            except (ValueError, TypeError, AttributeError) as error:
                reason = error if isinstance(error, ValueError) else "no kernel has that operation with such arguments"
                raise ValueError(f"{name} calls `{function}` on its arguments, but {reason}") from None

    def read(self, argument: Any, may_slice: bool = False) -> Any:
        form, *details = argument
        if form == "sequence":
            return [self.read(each) for each in details]
        if form == "other":
            return details[0]
        if form == "constant":
            return self.builder.value(float(details[0]) if isinstance(details[0], str) else details[0])
        if form in ("integer", "real"):
            return self.builder.add(form, details[1], (), details[0])
        x = self.values[details[0]] if form == "value" else Slice(Capture(*details))
        if not isinstance(x, Slice):
            return x
        if x.capture.trained:
            self.trained.add(x.capture.slot)
        if not x.capture.ndim:
            return self.builder.add("load", kind_of(x.capture.dtype), (), x.capture)
        if not may_slice:
            raise ValueError(f"a captured tensor of {x.capture.ndim} axes must first be indexed along each of them")
        return x


@functools.lru_cache(maxsize=4096)
def kind_of_last(calls: tuple[Any, ...], name: str) -> Kind:
    last = Translation(calls, name).values[-1]
    return last.kind if isinstance(last, Value) else kind_of(last.capture.dtype)


@functools.lru_cache(maxsize=256)
def program_of(tape: str, name: str) -> Program:
    """`name` is "score_mod" or "mask_mod". This raises ValueError if the result has the wrong kind."""
    *calls, returned = ast.literal_eval(tape)
    translation = Translation(calls, name)
    program = _finished(translation.read(returned, may_slice=True), name)
    return program._replace(trained=tuple(sorted(translation.trained)))


def _finished(result: Any, name: str) -> Program:
    if not isinstance(result, Value):
        got = (
            "a tensor with axes left to index"
            if isinstance(result, Slice)
            else "several"
            if isinstance(result, list)
            else result
        )
        raise ValueError(f"{name} must return one number for a query and a key, got {got}")
    builder = result.builder
    if name == "mask_mod":
        if result.kind != "bool":
            raise ValueError(f"mask_mod must return a boolean, True where a query attends, got a {result.kind}")
        return Program(tuple(builder.nodes), result.at)
    if result.kind == "bool":
        raise ValueError("score_mod must return a score, got a boolean. A function that hides keys is a mask_mod")
    result, score = result.to("float"), Value(builder, 0)
    used = Program(tuple(builder.nodes), result.at).needed_for(result.at)
    trained = [at for at in used if builder.nodes[at].op == "load" and builder.nodes[at].detail.trained]
    gradients = tuple(Gradient(at, derivative(result, Value(builder, at)).at) for at in trained)
    slope = derivative(result, score)
    curvature = derivative(slope, score)
    return Program(tuple(builder.nodes), result.at, slope.at, curvature.at, gradients)
