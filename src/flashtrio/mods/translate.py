"""From the tape of a mod's torch calls to its program.

A tape is the text of a tuple of calls, followed by the mod's result. A call is (name, arguments, keywords), and the
first calls are the mod's own arguments. record.py says how an argument is written.

Each rule gives what torch gives, with two exceptions. All floats have the precision of the scores. Integers of 32
bits are multiplied and shifted left in 64, since positions have 32 bits here and may have 64 in torch.
"""

import ast
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .program import ARGUMENTS, FLOAT_FUNCTIONS, Builder, Capture, Gradient, Kind, Operand, Program, Value, derivative

MOST_FACTORS = 16  # A power up to this one is a product.
NARROW = {"torch.uint8": (0, 2**8), "torch.int8": (-(2**7), 2**8), "torch.int16": (-(2**15), 2**16)}  # least, count
WIDE = "any other dtype"
TENSORS = ("value", "tensor")
KEEP_DTYPE = ("__getitem__", "new_", "masked_fill")
OPERANDS = ("condition", "input", "other", "exponent")  # Given by keyword, these follow the others in this order.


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


def _shift(op: str, a: Value, b: Value) -> Value:
    """Beyond a number's width all bits leave it, which hardware does not promise."""
    a = a.to("long") if a.kind != "float" and (op == "shl" or b.kind == "long") else a
    last = 63 if a.kind == "long" else 31
    is_within = (b >= 0) & (b <= last)
    shifted = _bitwise(op, a, is_within.where(b, last), "int")
    return is_within.where(shifted, 0) if op == "shl" else shifted


def _add(a: Value, b: Value, alpha: Value | None = None) -> Value:
    if a.kind == b.kind == "bool":
        return a | (b if alpha is None else b & alpha.to("bool"))
    return a + (b if alpha is None else _mul(b, alpha))


def _subtract(a: Value, b: Value, alpha: Value | None = None) -> Value:
    return a - (b if alpha is None else _mul(b, alpha))


def _mul(a: Value, b: Value) -> Value:
    """A product of two positions can exceed 32 bits."""
    return a & b if a.kind == b.kind == "bool" else a.builder.apply("mul", a, b, least="long")


def _trunc(x: Value) -> Value:
    return (x < 0).where(-(-x).function("floor"), x.function("floor")) if x.kind == "float" else x


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """The quotient rounded down, and a remainder with the sign of b."""
    if "float" in (a.kind, b.kind):
        quotient, rest = _divmod_towards_zero(a, b)
        is_opposed = (b < 0).where(rest > 0, rest < 0)
        return is_opposed.where(quotient - 1, quotient), is_opposed.where(rest + b, rest)
    if b.node.op == "constant" and not b.node.detail:
        raise ValueError("it divides an integer by zero")
    # Kernels also evaluate pairs beyond the last token, which must not divide by zero.
    quotient = a.builder.apply("floordiv", a, b if b.node.op == "integer" else b.equals(0).where(1, b), least="int")
    return quotient, a - quotient * b


def _divmod_towards_zero(a: Value, b: Value) -> tuple[Value, Value]:
    """The quotient cut towards zero, and a remainder with the sign of a."""
    is_positive = (a < 0).equals(b < 0)
    if "float" not in (a.kind, b.kind):
        size, rest = _divmod(abs(a), b if b.node.op == "constant" and b.node.detail >= 0 else abs(b))
        return is_positive.where(size, -size), (a < 0).where(-rest, rest)
    # A rounded quotient can be off by one, as that of 1 and 0.1 is, and the remainder shows it. Veltkamp's splitting of
    # b makes the products exact for quotients up to 4096.
    quotient, scaled = _trunc(a / b), b * 4097.0
    high = scaled - (scaled - b)
    rest = a - quotient * high - quotient * (b - high)
    outwards = is_positive.where(1.0, -1.0)
    step = (a < 0).where(rest > 0, rest < 0).where(-outwards, (abs(rest) >= abs(b)).where(outwards, 0.0))
    return quotient + step, rest - step * b


def _divide(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return _divmod(a, b)[0]
    if rounding_mode != "trunc":
        raise ValueError(f"rounding_mode must be None, 'trunc' or 'floor', got {rounding_mode!r}")
    return _trunc(a / b) if "float" in (a.kind, b.kind) else _divmod_towards_zero(a, b)[0]


def _round(x: Value) -> Value:
    """To the nearest whole number, and at a tie to the even one."""
    low = x.function("floor")
    is_odd = (low * 0.5).function("floor") < low * 0.5
    return ((x - low > 0.5) | ((x - low).equals(0.5) & is_odd)).where(low + 1, low) if x.kind == "float" else x


def _extreme(op: str, a: Value, b: Value) -> Value:
    """For floats, NaN spreads and a tie shares the gradient, as in torch."""
    if a.kind == b.kind == "bool":
        return a & b if op == "min" else a | b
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
    kind: Kind = "float" if "float" in (x.kind, exponent.kind) else "long"
    x = x.to(kind)
    if known == 0.5:
        return x.function("sqrt")
    if known in range(-MOST_FACTORS if kind == "float" else 0, MOST_FACTORS + 1):
        product = functools.reduce(_mul, [x] * abs(int(known)) or [x.builder.value(1).to(kind)])
        return product if known >= 0 else 1 / product
    if kind == "float":
        return _float_power(x, exponent)
    if known < 0:
        raise ValueError("an integer has no negative power. Convert it to a float")
    return _integer_power(x, exponent)


def _float_power(x: Value, exponent: Value) -> Value:
    size = (exponent * abs(x).function("log2")).function("exp2")
    is_even, is_whole = ((exponent * part).function("floor").equals(exponent * part) for part in (0.5, 1.0))
    power = ((x >= 0) | is_even).where(size, is_whole.where(-size, math.nan))
    # At zero the logarithm is infinite, so the value and its derivatives are spelled out.
    at_zero = exponent.equals(1).where(x, exponent.equals(2).where(x * x, (exponent < 0).where(math.inf, 0.0)))
    power = x.equals(0).where(at_zero, power)
    return (exponent.equals(0) & ~power.equals(1)).where(1.0, power)


def _integer_power(x: Value, exponent: Value) -> Value:
    """By repeated squaring, which is exact. Beyond six bits of the exponent, only the powers of 1 and -1 are left."""
    power, square = x.builder.value(1), x
    for bit in range(6):
        power = (exponent & (1 << bit)).where(_mul(power, square), power)
        square = _mul(square, square)
    return (((exponent >= 0) & (exponent < 64)) | abs(x).equals(1)).where(power, 0)


def _softplus(x: Value, beta: Operand = 1.0, threshold: Operand = 20.0) -> Value:
    return (x * beta > threshold).where(x, ((x * beta).function("exp") + 1).function("log") / beta)


def _log_add_exp(a: Value, b: Value) -> Value:
    high, low = (a < b).where(b, a), (a < b).where(a, b)
    return (abs(high) < math.inf).where(high + _softplus(low - high), high)


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).function("tanh") + 1)
    return x * 0.5 * ((x * math.sqrt(0.5)).function("erf") + 1)


def _is_device(x: Any) -> bool:
    return isinstance(x, str) and x.partition(":")[0].isalpha()


def _converted(x: Value, *others: Any, dtype: Any = None, **_: Any) -> Value:
    """`x.to(...)`, whose other arguments are a dtype or a value that has one, perhaps after a device."""
    dtype = next((each for each in (dtype, *others[:2]) if each is not None and not _is_device(each)), None)
    if dtype is None:
        return x
    if isinstance(dtype, Value):
        return x.to(dtype.kind)
    if dtype in NARROW:
        least, count = NARROW[dtype]
        return ((x.to("long") - least) & (count - 1)).to("int") + least
    if dtype.removeprefix("torch.") not in ("bool", "int32", "int64", "float16", "bfloat16", "float32", "float64"):
        raise ValueError(f"no kernel converts to {dtype}")
    return x.to(kind_of(dtype.removeprefix("torch.")))


def _like(like: Value, x: Value) -> Value:
    """Positions have 32 bits here, and may have 64 in torch, so an integer that needs those keeps them."""
    return x if (like.kind, x.kind) == ("int", "long") else x.to(like.kind)


def _filled(like: Value, size: Any, fill_value: Operand, dtype: str | None = None, **_: Any) -> Value:
    if size != []:
        raise ValueError("its size must be (), since a mod computes one number")
    number = like.builder.value(fill_value)
    return _like(like, number) if dtype is None else _converted(number, dtype)


def _indexed(x: Slice, given: Any) -> Slice | Value:
    if not isinstance(x, Slice):
        raise ValueError("only a captured tensor can be indexed, and only by as many numbers as it has axes")
    capture, indices = x.capture, list(x.indices)
    for index in given if isinstance(given, list) else [given]:
        if isinstance(index, Value) and index.kind in ("float", "bool"):
            raise ValueError(f"an index is a {index.kind}, and a captured tensor takes one integer for each axis")
        if not isinstance(index, Value) or len(indices) == capture.ndim:
            raise ValueError(f"a captured tensor of {capture.ndim} axes takes one integer for each, and no slices")
        indices.append(index.builder.add("index", "int", [index.at], (capture.slot, len(indices))))
    if len(indices) < capture.ndim:
        return Slice(capture, tuple(indices))
    return indices[0].builder.add("load", kind_of(capture.dtype), [index.at for index in indices], capture)


# By torch's names, without the underscores of operators and of in-place methods.
RULES_BY_NAMES: dict[str, Callable[..., Any]] = {
    "add": _add,
    "sub subtract": _subtract,
    "rsub": lambda a, b, alpha=None: _subtract(b, a, alpha),
    "mul multiply": _mul,
    "div truediv divide true_divide": _divide,
    "floordiv floor_divide": lambda a, b: _divmod(a, b)[0],
    "mod remainder": lambda a, b: _divmod(a, b)[1],
    "fmod": lambda a, b: _divmod_towards_zero(a, b)[1],
    "pow": _power,
    "neg negative": lambda x: x * -1.0 if x.kind == "float" else -x,
    "pos positive clone contiguous": lambda x, memory_format=None: x,
    "abs absolute": abs,
    "sign sgn": lambda x: ((x > 0).to("int") - (x < 0)).to(x.kind),
    "square": lambda x: _power(x, x.builder.value(2)),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.function("sqrt"),
    "log10": lambda x: x.function("log") / math.log(10),
    "log1p": lambda x: (x + 1).function("log"),
    "expm1": lambda x: x.function("exp") - 1,
    **{name: functools.partial(Value.function, name=name) for name in FLOAT_FUNCTIONS if name != "floor"},
    "special_expit": lambda x: x.function("sigmoid"),
    "tan": lambda x: x.function("sin") / x.function("cos"),
    "logaddexp": _log_add_exp,
    "lerp": lambda x, end, weight: x + (end - x) * weight,
    "isnan": lambda x: ~x.equals(x),
    "isinf": lambda x: abs(x).equals(math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
    "floor": lambda x: x.function("floor") if x.kind == "float" else x,
    "ceil": lambda x: -(-x).function("floor") if x.kind == "float" else x,
    "trunc": _trunc,
    "frac": lambda x: x - _trunc(x),
    "round": _round,
    "min minimum": functools.partial(_extreme, "min"),
    "max maximum": functools.partial(_extreme, "max"),
    "clamp clip clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "relu": lambda x, inplace=False: (x <= 0).where(0, x),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: (x > 0).where(x, x * negative_slope),
    "gelu": _gelu,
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
    "lshift bitwise_left_shift": functools.partial(_shift, "shl"),
    "rshift bitwise_right_shift": functools.partial(_shift, "shr"),
    "where": Value.where,
    "Tensor.where": lambda x, condition, other: condition.where(x, other),
    "masked_fill": lambda x, mask, value: mask.where(_like(x, value), x),
    "to type_as": _converted,
    "type": lambda x, dtype, non_blocking=False: _converted(x, dtype),
    "float double half bfloat16": lambda x: x.to("float"),
    "int": lambda x: x.to("int"),
    "long": lambda x: x.to("long"),
    "bool": lambda x: x.to("bool"),
    "zeros_like": lambda x, **options: _filled(x, [], 0, **options),
    "ones_like": lambda x, **options: _filled(x, [], 1, **options),
    "full_like": lambda x, fill_value, **options: _filled(x, [], fill_value, **options),
    "new_zeros": lambda x, size, **options: _filled(x, size, 0, **options),
    "new_ones": lambda x, size, **options: _filled(x, size, 1, **options),
    "new_full": _filled,
    "new_tensor": lambda x, data, **options: _filled(x, [], data, **options),
    "getitem": _indexed,
}
RULES = {name: rule for names, rule in RULES_BY_NAMES.items() for name in names.split()}
BRANCHES = "a Python `if`, `and`, `or`, `min` or `max` cannot depend on them. Use torch.where, & and |"
NUMBERS = "they have no single value as a Python number. Use torch's functions in place of math's"
ADVICE = dict.fromkeys(("__float__", "__int__", "item", "tolist"), NUMBERS) | {
    "__bool__": BRANCHES,
    "__index__": "they cannot index a list or an array. Make that a tensor",
    "embedding": "no kernel has that operation. Index the module's weight, as in `embedding.weight[i, h]`",
}
OPERATORS = "add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
IN_PLACE = tuple(f"__i{name}__" for name in OPERATORS)


def is_in_place(name: str) -> bool:
    return name in IN_PLACE or (name[-1] == "_" and name[-2] != "_")


def _in_place(target: Value, result: Value) -> Value:
    if (result.kind == "float" and target.kind != "float") or (result.kind != "bool" and target.kind == "bool"):
        raise ValueError(f"its result, of kind {result.kind}, does not fit in place of one of kind {target.kind}")
    return _like(target, result)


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
        self.dtypes: list[str] = []  # For a value of under 32 bits, its dtype in torch.
        self.trained: set[int] = set()
        for function, arguments, keywords in calls:
            if function in ARGUMENTS:
                self.values.append(self.builder.add(function, "float" if function == "score" else "int"))
                self.dtypes.append(WIDE)
                continue
            try:
                value = self._called(function, arguments, dict(keywords))
            except (ValueError, TypeError, AttributeError) as error:
                reason = error if isinstance(error, ValueError) else "no kernel has that operation with such arguments"
                raise ValueError(f"{name} calls `{function}` on its arguments, but {reason}") from None
            dtype = self._dtype_after(function, [*arguments, *[x for _, x in keywords]])
            if isinstance(value, Value) and value.kind in ("bool", "float"):
                dtype = "torch.bool" if value.kind == "bool" else WIDE
            elif isinstance(value, Value) and dtype in NARROW and function != "__getitem__":
                value = _converted(value, dtype)
            self.values.append(value)
            self.dtypes.append(dtype)

    def _dtype_after(self, function: str, arguments: Sequence[Any]) -> str:
        """Follow torch's promotion far enough to tell whether an integer result wraps around in under 32 bits."""
        named = [x[1] for x in arguments if x[0] == "other" and str(x[1]).startswith("torch.")]
        given = [self.dtypes[x[1]] if x[0] == "value" else f"torch.{x[2]}" for x in arguments if x[0] in TENSORS]
        if named or function in ("to", "type_as"):
            return (named or given)[-1]
        if is_in_place(function) or function.endswith("_like") or function.startswith(KEEP_DTYPE):
            return given[0]
        dtypes = set(given) - {"torch.bool"}
        if function in ("int", "long") or not dtypes or not dtypes <= NARROW.keys():
            return WIDE
        return dtypes.pop() if len(dtypes) == 1 else "torch.int16"

    def _called(self, function: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Value | Slice:
        rule = _rule_for(function)
        arguments = [*arguments, *[keywords.pop(keyword) for keyword in OPERANDS if keyword in keywords]]
        given = [self.read(x, may_slice=rule is _indexed and not at) for at, x in enumerate(arguments)]
        result = rule(*given, **{keyword: self.read(x) for keyword, x in keywords.items()})
        if not isinstance(result, (Value, Slice)):
            raise TypeError(function)
        return _in_place(given[0], result) if is_in_place(function) and isinstance(result, Value) else result

    def read(self, argument: Any, may_slice: bool = False) -> Any:
        form, *details = argument
        if form == "sequence":
            return [self.read(each) for each in details]
        if form == "other":
            return details[0]
        if form == "constant":
            return self.builder.value(ast.literal_eval(details[0]))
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
def kind_of_last(calls: tuple[Any, ...], name: str) -> str:
    """For an integer of under 32 bits, this is its dtype."""
    translation = Translation(calls, name)
    if translation.dtypes[-1] in NARROW:
        return translation.dtypes[-1]
    last = translation.values[-1]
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
        got = {Slice: "a tensor with axes left to index", list: "several"}.get(type(result), result)
        raise ValueError(f"{name} must return one number for a query and a key, got {got}")
    builder = result.builder
    if name == "mask_mod":
        if result.kind != "bool":
            raise ValueError("mask_mod must return a boolean, True where a query attends, got a number")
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
