"""What a score_mod or mask_mod may contain, and how calls with them behave under torch's transforms."""

import math
from functools import partial

import pytest
import torch
from support.backends import DEVICE, GPU
from support.checks import everything, inputs, leaves
from support.variants import with_mods
from torch.nn import functional
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks
from torch.utils.checkpoint import checkpoint

import flashtrio
from flashtrio.api.checks import checked_params
from flashtrio.mods import translate
from flashtrio.portable.mods import Evaluation
from flashtrio.reference import standard_attention

attend = partial(flashtrio.attention, version="portable")
FLOATS = torch.tensor([-25, -3, -2.5, -1.5, -1, -0.5, -0.1, 0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 25], dtype=torch.float64)
INTEGERS = torch.tensor([-9, -7, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 7, 8, 12, 15])
# An expression's letters name its operands. Of each pair, the first varies by query and the second by key.
GRIDS = {"xy": FLOATS, "ij": INTEGERS, "mn": INTEGERS.int(), "pq": INTEGERS > 0, "cd": INTEGERS + (INTEGERS == 0)}
NAMES = {"torch": torch, "F": functional, "math": math, "inf": math.inf}


def recorded(score_mod, dtype=torch.float64):
    q = torch.zeros(1, 1, 1, 1, dtype=dtype)
    return checked_params(q, q, score_mod=score_mod)


def assert_as_in_torch(source, floats=FLOATS, with_derivatives=True):
    """Compares the kind, the values and, wherever torch's are finite, the derivatives of some lines of Python.

    x is the score, and y a trained tensor. The last line gives the result.
    """
    *lines, last = source.split("; ")
    scope = dict(NAMES)
    exec(f"def function(x, y, i, j, m, n, p, q, c, d): {'; '.join([*lines, 'return ' + last])}", scope)
    rows, cols = torch.meshgrid(torch.arange(len(floats)), torch.arange(len(floats)), indexing="ij")
    x, y, table = leaves(floats[rows], floats[cols], floats)
    kinds = []

    def called(x, y, q_idx, kv_idx):
        others = [grid[index] for grid in list(GRIDS.values())[1:] for index in (q_idx, kv_idx)]
        result = scope["function"](x, y, *others)
        kinds.append((result.dtype == torch.bool, result.is_floating_point()))
        return result.to(floats.dtype)

    expected = called(x.clone(), y.clone(), rows, cols).expand(x.shape)
    params = recorded(lambda score, b, h, q_idx, kv_idx: called(score, table[kv_idx], q_idx, kv_idx), floats.dtype)
    program = translate.program_of(params.score_mod, "score_mod")
    values = Evaluation(program, params, {"score": x.detach(), "q_idx": rows.int(), "kv_idx": cols.int()}, x.detach())
    assert kinds[0] == kinds[1], source
    # torch takes the functions of integers in float32.
    close = partial(
        torch.testing.assert_close, rtol=2e-6, atol=1e-7, equal_nan=True, msg=lambda text: f"{source}\n{text}"
    )
    close(values[program.result].expand(x.shape), expected.detach())

    if not with_derivatives:
        return

    def derivative(of, variable):
        if not of.requires_grad:
            return torch.zeros_like(x)
        return torch.autograd.grad(of.sum(), variable, create_graph=True, materialize_grads=True)[0]

    try:
        slope = derivative(expected, x)
        pairs = [(values[program.slope], slope), (values[program.curvature], derivative(slope, x))]
        pairs.append(
            (sum((values[each.factor] for each in program.gradients), torch.zeros_like(x)), derivative(expected, y))
        )
    except RuntimeError as error:
        if "not implemented" not in str(error):
            raise
        return
    for got, wanted in pairs:
        is_defined = wanted.isfinite() & expected.isfinite()
        close(got.expand(x.shape)[is_defined].detach(), wanted[is_defined].detach())


def forms(name, operands):
    """A call as a function, as a method and in place, as far as torch has those. Each operand is one letter."""
    first, rest = operands[0], ", ".join(operands[1:])
    found = [f"torch.{name}({first}, {rest})"] if callable(getattr(torch, name, None)) else []
    if hasattr(torch.Tensor, name):
        found.append(f"{first}.{name}({rest})")
    if hasattr(torch.Tensor, name + "_") and first == "x":
        found.append(f"{first}.{name}_({rest}); {first}")
    return found


# The operands on which each function is tried.
FUNCTIONS = {
    "add mul multiply min max minimum maximum": "xy xj iy ij mj pq pj xq",
    "sub subtract rsub div divide true_divide": "xy xj iy ij mn",
    "floor_divide remainder fmod": "xy xd id md iy",
    "pow": "xy xj iy ij",
    "neg negative positive abs absolute floor ceil trunc round relu": "x i m",
    "sign sgn square clone contiguous logical_not isnan isinf isfinite": "x i p",
    "reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p tanh sigmoid sin cos tan erf": "x i",
    "frac": "x",
    "logaddexp": "xy",
    "lerp": "xyy",
    "clamp clip clamp_min clamp_max": "xj ij mj",
    "lt less le less_equal gt greater ge greater_equal eq ne not_equal": "xy xj ij pq",
    "logical_and logical_or logical_xor": "xy ij pq pj",
    "bitwise_and bitwise_or bitwise_xor": "ij mj pq pj",
    "bitwise_not": "i m p",
    "bitwise_left_shift bitwise_right_shift": "ij mn",
    "type_as": "xj xq iy ix pn",
    "zeros_like ones_like": "x i p",
}
# torch's releases disagree at a clamp's bound. Its fmod takes the derivative from a rounded quotient, and its logical
# functions in place pass on a gradient. EXPRESSIONS tries the first two away from those points.
OTHER_DERIVATIVES = ("clamp", "clip", "fmod", "logical")
OPERATORS = {
    "+ - * /": ["xy", "ij", "iy", ("x", 2), ("i", 3), ("i", 0.5), ("i", 0), ("x", -1.5)],
    "// %": ["xy", "cd", ("c", 3), ("c", -3), ("x", 2), ("x", -0.5), ("x", 0.1), ("i", 2.5)],
    "**": [
        "xy",
        "ij",
        ("x", 2),
        ("x", 0),
        ("x", 1),
        ("x", -1),
        ("x", 0.5),
        ("x", 2.0),
        ("x", 1.7),
        ("x", 17),
        ("i", 3),
    ],
    "< <= > >= == !=": ["xy", "ij", ("i", 2), ("i", 2.5), ("x", 0), ("p", True)],
    "& | ^": ["ij", "pq", ("i", 6), ("p", True), ("p", False), ("p", 3)],
    "<< >>": ["ij", ("i", 3), ("i", 0), ("i", 40), ("i", 70)],
}
MODES = None, "trunc", "floor"
EXPRESSIONS = {
    "unary operators": ["-x", "+x", "abs(x)", "abs(i)", "~i", "~p", "1 / -x"],
    "keywords": [
        "torch.add(x, y, alpha=2)", "torch.add(input=x, other=j, alpha=-0.5)", "x.sub(other=y, alpha=3)",
        "torch.rsub(x, y, alpha=2)", "torch.add(p, q, alpha=False)", "torch.maximum(other=y, input=x)",
        "torch.pow(x, exponent=3)", "x.pow(exponent=1.5)", "torch.exp(input=x)", "torch.where(p, other=y, input=x)",
        "torch.where(condition=p, input=x, other=1)", "x.where(other=y, condition=q)", "x.masked_fill(mask=q, value=2)",
        "torch.clamp(input=x, max=1.25)", "x.clone(memory_format=torch.contiguous_format)",
        *[f"torch.div({a}, rounding_mode={mode!r})" for a in ("x, y", "i, d", "i, -4") for mode in MODES],
    ],
    "choices": [
        "torch.where(p, x, y)", "torch.where(x > y, i, 0.5)", "torch.where(p, 1, 0)", "torch.where(p, True, q)",
        "torch.where(p, x, -inf)", "x.where(q, 0)", "x.masked_fill(q, -inf)", "i.masked_fill(q, 2.7)",
        "p.masked_fill(q, 2)", "x.clamp(-1.25, 2.25)", "x.clamp(2.25, -1.25)", "x.clamp(None, 0.25)", "i.clamp(-2, 3)",
        "i.clamp(min=0.5)", "x.clamp(min=y + 0.01)", "x.clamp(y - 1.01, y + 1.01)", "~torch.minimum(p, q)",
        "x.fmod(y + 0.0123)",
    ],
    "activations": [
        "F.relu(x)", "F.relu(x, inplace=True); x", "F.silu(x)", "F.softplus(x)", "F.softplus(x, 2, 3.1)",
        "F.softplus(x, beta=0.5)", "F.logsigmoid(x)", "F.leaky_relu(x)", "F.leaky_relu(x, 0.2)", "F.gelu(x)",
        "F.gelu(x, approximate='tanh')", "F.tanh(x)", "F.sigmoid(x)", "torch.special.expit(x)", "x.relu().sqrt()",
    ],
    "powers": [
        "2 ** y", "2.0 ** -i", "0.9 ** i", "3 ** i.abs()", "torch.pow(2, x)", "(-1) ** i", "p ** 2", "c ** (j * 8 % 2)",
        "(i % 3 - 1) ** (j + 64)", "x.abs() ** y", "(i.abs() + 1.0) ** y", "3 ** (i + 20) % 1000",
    ],
    "conversions": [
        *[f"{a}.{name}()" for a in "xip" for name in ("float", "double", "int", "long", "bool")], "i.half()",
        "i.bfloat16()", *[f"x.to({to})" for to in ("torch.int32", "torch.bool", "int", "bool", "dtype=torch.long")],
        *[f"(i * 4099).to(torch.{name})" for name in ("uint8", "int8", "int16")], "i.to(float)", "i.to(x.dtype)",
        "x.to(j)", "x.to(torch.zeros_like(j))", "x.to(x.device)", "x.to('cpu', torch.int64)", "x.to(device='cpu')",
        "x.to(x.device, dtype=torch.int64)", "x.to(torch.int64, True)", "x.type(torch.int64)",
        "i.to(torch.tensor(1.0))", "x.to((p & False).dtype)", "x.to((p & 0).dtype)",
    ],
    "factories": [
        "torch.full_like(x, -inf)", "torch.full_like(i, 2.7)", "torch.full_like(i, fill_value=2.5, dtype=x.dtype)",
        "torch.zeros_like(x, dtype=torch.bool)", "torch.full_like(torch.zeros_like(i), 2.5)", "x.new_zeros(())",
        "x.new_ones((), dtype=torch.bool)", "i.new_full((), 3)", "i.new_full(size=(), fill_value=3)", "x.new_tensor(2)",
        "x.new_ones(x.shape)", "x + torch.ones(x.size())", "x + torch.full(x.shape, 2.0)", "x * torch.tensor(3)",
        "x * torch.tensor([2.0])", "torch.tensor([[3]]) - i", "torch.where(torch.tensor(True), x, y)",
    ],
    "bools": ["p + True", "p + 1", "p * 2.5", "p * q + q", "1 - p.int()", "p + 0", "p + False", "p.square() + q"],
    "large integers": [
        "(i * 100_000 * j * 100_000 + 1) % 7", "(i + 2**40) % 1000", "i + (2**31 - 1) > 0", "i.int() < 2**31 - 1",
        "(1 << (i + 40)) % 1000", "m >> 31", "(i << 62) > 0",
    ],
    "narrow integers": [
        f"a = (i * 20).to(torch.{first}); b = (j * 3000).to(torch.{second}); ({source}).long()"
        for first, second in (("uint8", "uint8"), ("int8", "uint8"), ("int16", "int8"), ("int16", "int16"))
        for source in (
            "a - b", "a * b", "-a", "~b", "a + 100", "a << 3", "a + j", "a.int() * b", "a + q", "(j * 99).to(a.dtype)",
            "(j * 99).to(b)", "torch.where(p, a, b) * 7", "torch.zeros_like(a) - 1", "a.clone().add_(j)",
            "(a < b) * 300",
        )
    ],
    "in place": [
        "z = x; z += y; x", "z = x.clone(); z += y; x * z", "z = x + 1; x *= 2; x + z", "x = x.double(); x += y; x",
        "z = i.double(); z += 1; i + z", "x.add_(1).mul_(y); x", "x.masked_fill_(q, 0); x", "p |= q; p &= i < j; p",
        "x.clamp_(min=0.25); x", "i //= d; i", "m += j; m",
    ],
}  # fmt: skip


@pytest.mark.parametrize("names", FUNCTIONS, ids=lambda names: names.split()[0])
def test_functions_and_methods(names):
    for name in names.split():
        for operands in FUNCTIONS[names].split():
            for source in forms(name, operands):
                assert_as_in_torch(source, with_derivatives=not name.startswith(OTHER_DERIVATIVES))


@pytest.mark.parametrize("symbols", OPERATORS)
def test_operators_also_reflected_and_in_place(symbols):
    for symbol in symbols.split():
        for a, b in OPERATORS[symbols]:
            assert_as_in_torch(f"{a} {symbol} ({b})")
            if not isinstance(b, str) and (a, symbol) not in (("i", "//"), ("i", "%")):
                assert_as_in_torch(f"({b}) {symbol} {a}")
        if symbol not in ("<", "<=", ">", ">=", "==", "!="):
            a, b = OPERATORS[symbols][0]
            assert_as_in_torch(f"z = {a}; z {symbol}= {b}; {a}")


@pytest.mark.parametrize("group", EXPRESSIONS)
def test_expressions(group):
    for source in EXPRESSIONS[group]:
        assert_as_in_torch(source)


def test_every_rule_is_tried():
    tried = " ".join([*FUNCTIONS, *[source for group in EXPRESSIONS.values() for source in group]])
    by_other_names = "truediv floordiv mod pos and or xor invert lshift rshift getitem log_sigmoid special_expit"
    assert [name for name in translate.RULES if name.split(".")[-1] not in f"{tried} {by_other_names}"] == []


@pytest.mark.parametrize("source", ["x // y", "x % y", "x.fmod(y)", "x.round()", "(x * 1e-9) % 1", "(x * 1e-9) // 1"])
def test_float32_rounds_to_the_same_whole_numbers(source):
    floats = torch.tensor([-7, -1, -0.7, -0.3, -0.1, 0.1, 0.2, 0.3, 0.49999997, 0.6, 0.9, 1, 3, 6, 7, 49])
    assert_as_in_torch(source, floats, with_derivatives=False)


def test_infinities_and_nan():
    special = torch.tensor([-math.inf, -1, 0, 2, math.inf, math.nan], dtype=torch.float64)
    unary = "abs sign relu round trunc exp tanh sigmoid isnan isinf isfinite"
    for source in [*[f"x.{name}()" for name in unary.split()], "x.clamp(-0.5, 1)", "x ** 0", "x != y", "x >= y"]:
        assert_as_in_torch(source, special)


def test_a_trained_exponent_has_a_gradient_at_zero():
    q, k, v = small()
    compare(
        lambda power: {"score_mod": lambda s, b, h, i, j: s * (j + 1).double() ** power}, q, k, v, power=q.new_zeros(())
    )


def test_new_numbers_and_tensors_give_the_same_tape():
    def tape(number, power, table):
        return recorded(lambda s, b, h, i, j: s.abs() ** power * (number / 3) + table[(i + number) % 3]).score_mod

    assert tape(1, 1.5, torch.zeros(3)) == tape(-77, 0.3, torch.ones(16)[::2])


TABLE = torch.zeros(4, 5, device=DEVICE)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("torch.atan(s)", "`atan`.*no kernel has that operation"),
        ("s.detach()", "`detach`"),
        ("s.sum()", "`sum`"),
        ("s + torch.rand_like(s)", "`rand_like`"),
        ("torch.stack([s, s])", "`stack`"),
        ("s if i > j else 0", "`__bool__`.*torch.where"),
        ("s + max(i, j)", "`__bool__`"),
        ("s + math.exp(h)", "`__float__`.*math's"),
        ("s + [1, 2][h]", "`__index__`"),
        ("s + h.item()", "`item`"),
        ("s + (i < None)", "`(lt|__lt__)`|not supported"),
        ("s.round(decimals=1)", "`round`.*such arguments"),
        ("torch.add(s, 1, out=s)", "`add`.*such arguments"),
        ("s.div(2, rounding_mode='up')", "rounding_mode"),
        ("s & 1", "no floats"),
        ("s + i // 0", "by zero"),
        ("s + i ** -1", "negative power"),
        ("s + 2**64", "64 bits"),
        ("s.to(torch.complex64)", "converts to torch.complex64"),
        ("s.type('torch.FloatTensor')", "`type`.*converts"),
        ("s.type(torch.LongTensor)", "`type`.*converts"),
        ("s.new_zeros(3)", "`new_zeros`.*size"),
        ("s.new_tensor([1, 2])", "`new_tensor`"),
        ("s + table", "2 axes must first be indexed"),
        ("s + table[h]", "2 axes must first be indexed"),
        ("s + table[h].sum()", "`sum`.*no kernel"),
        ("s + table[h, :]", "no slices"),
        ("s + table[h, i, j]", "one integer for each"),
        ("s + table[h, s]", "one integer for each"),
        ("s + table[h, i > j]", "one integer for each"),
        ("s[0]", "only a captured tensor"),
        ("i.add_(0.5)", "`add_`.*does not fit"),
        ("torch.zeros(()).add_(s)", "`add_` on a captured tensor"),
        ("s.float().add_(1) + s", "may be the same tensor"),
        ("torch.no_grad()(torch.exp)(s)", "`exp` with gradients turned off"),
        ("s.data", "did not come from its own arguments"),
        ("i > j", "got a boolean"),
        ("(s, s)", "got several"),
        ("None", "got None"),
        ("table[h]", "axes left to index"),
        ("s + sum(torch.zeros(()) + 0 * i for _ in range(13))", "may capture 12 tensors"),
        ("sum(i * n for n in range(1, 50))", "may use 48 Python ints"),
        ("s + table[:0][h, i]", "must have some elements"),
        ("s + table.to('meta')[h, i]", "device|meta"),
        ("s + table.to(torch.complex64)[h, i]", "complex64"),
    ],
)
def test_what_cannot_be_translated_is_named(source, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attend(*small(), score_mod=eval(f"lambda s, b, h, i, j: {source}", {**NAMES, "table": TABLE}))


@pytest.mark.parametrize("time", ["seconds[{}]", "whole[{}].double()", "whole[{}].to(torch.float64)", "{}.to(float)"])
def test_float64_is_never_rounded_silently(time):
    """In float32 these times are all the same, and the mask would show the future."""
    whole = torch.arange(9, device=DEVICE) + 1_700_000_000
    names = {"torch": torch, "whole": whole, "seconds": whole.double()}
    mask_mod = eval(f"lambda b, h, i, j: {time.format('i')} >= {time.format('j')}", names)
    q, k, v = small(9, 9)
    torch.testing.assert_close(attend(q, k, v, mask_mod=mask_mod), standard_attention(q, k, v, causal=True))
    with pytest.raises(ValueError, match="but a mod computes in float32"):
        attend(q.float(), k.float(), v.float(), mask_mod=mask_mod)


def test_a_tensor_with_too_few_sequences_or_heads_is_refused():
    q, table = torch.randn(3, 5, 4, 8, device=DEVICE), torch.randn(2, 2, device=DEVICE)
    with pytest.raises(ValueError, match="size 2 by `h`, but there are 4 query heads"):
        attend(q, q, q, score_mod=lambda s, b, h, i, j: s * table[0, h])
    with pytest.raises(ValueError, match="size 2 by `b`, but there are 3 sequences"):
        attend(q, q, q, score_mod=lambda s, b, h, i, j: s * table[h // 2][b])
    shared = attend(q, q, q, score_mod=lambda s, b, h, i, j: s * table[:1][b, h // 2])
    torch.testing.assert_close(shared, attend(q, q, q, score_mod=lambda s, b, h, i, j: s * table[0, h // 2]))


@pytest.mark.parametrize("name", ["alibi_slopes", "captures"])
def test_a_tangent_from_beyond_a_gradient_is_refused(name):
    (q, k, v), slopes = small(), torch.rand(2, device=DEVICE)

    def gradient(slopes):
        options = {name: slopes} if name == "alibi_slopes" else {"score_mod": lambda s, b, h, i, j: s * slopes[h]}
        return torch.func.grad(lambda q: attend(q, k, v, **options).square().sum())(q)

    with pytest.raises(ValueError, match=f"{name} carries a forward-mode tangent"):
        torch.func.jvp(gradient, (slopes,), (torch.ones_like(slopes),))


def test_the_mods_must_be_functions_of_their_kind():
    with pytest.raises(TypeError, match="mask_mod must be a function, got Tensor"):
        attend(*small(), mask_mod=TABLE)
    with pytest.raises(ValueError, match="mask_mod must return a boolean"):
        attend(*small(), mask_mod=lambda b, h, i, j: i - j)
    with pytest.raises(ValueError, match="it takes no score_mod"):
        flashtrio.attention(*small(), score_mod=lambda s, b, h, i, j: s, version=1)


def small(seqlen_q=7, seqlen_k=9, dtype=torch.float64):
    return [x.contiguous() for x in inputs(seqlen_q, seqlen_k, 8, dtype)]


def new_table(*leading):
    return torch.randn(*leading, 2, 5, dtype=torch.float64).to(DEVICE)


def curved(table):
    def score_mod(score, b, h, q_idx, kv_idx):
        return score + torch.sin(score) * table[h, abs(q_idx - kv_idx) % 5]

    return {"score_mod": score_mod, "mask_mod": lambda b, h, q_idx, kv_idx: (q_idx + kv_idx + b) % 4 != 0}


def ours(q, k, v, table):
    return attend(q, k, v, **curved(table))


def standard(q, k, v, table):
    return standard_attention(q, k, v, **curved(table))


def compare(options_of, q, k, v, **trained):
    got, expected = (everything(with_mods(f, options_of), q, k, v, q, **trained) for f in (attend, standard_attention))
    torch.testing.assert_close(got, expected)


def with_gradients(function, *tensors):
    tensors = leaves(*tensors)
    out = function(*tensors)
    return out, torch.autograd.grad(out.square().sum(), tensors)


def assert_same_gradients(function, expected, *tensors):
    torch.testing.assert_close(with_gradients(function, *tensors), with_gradients(expected, *tensors))


@pytest.mark.parametrize(
    "mask_mod",
    [
        noop_mask,
        and_masks(lambda b, h, i, j: i >= j, lambda b, h, i, j: i - j < 3),
        or_masks(and_masks(noop_mask, lambda b, h, i, j: j == h), lambda b, h, i, j: i == j),
        lambda b, h, i, j: True,
        lambda b, h, i, j: b > 0,
        lambda b, h, i, j: i.add_(2) > j,
    ],
    ids=["noop", "and", "or", "constant", "by batch", "in place"],
)
def test_masks_that_are_combined_or_trivial(mask_mod):
    compare(lambda: {"mask_mod": mask_mod}, *small())


def test_a_score_mod_may_ignore_the_score():
    q, k, v = small()
    for score_mod in (lambda s, b, h, i, j: i - j, lambda s, b, h, i, j: 1.0):
        torch.testing.assert_close(*(f(q, k, v, score_mod=score_mod) for f in (attend, standard_attention)))


def test_a_tensor_may_serve_both_mods_and_be_read_twice():
    def options_of(table):
        return {
            "score_mod": lambda s, b, h, i, j: s * table[h, i % 5] + table[-1][-(j % 5)] + table.T[j % 5, h],
            "mask_mod": lambda b, h, i, j: table[h, j % 5] > -0.5,
        }

    compare(options_of, *small(), table=new_table())


def test_a_tensor_of_one_element_is_a_number():
    def options_of(gain):
        return {"score_mod": lambda s, b, h, i, j: s * gain + gain[0] * j}

    compare(options_of, *small(), gain=new_table()[0, :1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.uint8, torch.int16, torch.bool])
def test_captured_tensors_of_any_dtype_and_strides(dtype):
    (q, k, v), table = small(), (new_table().abs() * 3).T.contiguous().T.to(dtype)
    torch.testing.assert_close(ours(q, k, v, table), standard(q, k, v, table))
    if dtype.is_floating_point:
        assert_same_gradients(ours, lambda q, k, v, table: standard(q, k, v, table.double()), q, k, v, table)


def test_captured_bytes_wrap_around_as_in_torch():
    (q, k, v), table = small(), torch.arange(0, 256, 16, device=DEVICE).to(torch.uint8)

    def score_mod(score, b, h, i, j):
        return score + (table[i] - table[j]) / 64

    torch.testing.assert_close(attend(q, k, v, score_mod=score_mod), standard_attention(q, k, v, score_mod=score_mod))


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("length", [lambda x: x.shape[0], lambda x: x.shape[-1], lambda x: x.size(0), len])
def test_a_row_of_a_captured_tensor_has_its_true_length(length, compiles):
    (q, k, v), table = small(), new_table().detach()

    def call(attention, length):
        return attention(q, k, v, score_mod=lambda s, b, h, i, j: s + table[h][(i - j).clamp(0, length(table[h]) - 1)])

    torch.compiler.reset()
    run = torch.compile(call, backend="aot_eager", fullgraph=True) if compiles else call
    torch.testing.assert_close(run(attend, length), call(attend, lambda _: table.shape[1]))


def test_an_index_outside_a_tensor_reads_its_last_element():
    (q, k, v), table = small(), new_table()[0]
    out = attend(q, k, v, score_mod=lambda s, b, h, i, j: s + table[3 * (i - j)])
    padded = torch.cat([table[-1:].expand(25), table, table, table[-1:].expand(25)])
    torch.testing.assert_close(
        out, standard_attention(q, k, v, score_mod=lambda s, b, h, i, j: s + padded[3 * (i - j) + 30])
    )


@pytest.mark.parametrize(("seqlen_q", "seqlen_k"), [(0, 4), (4, 0)])
def test_without_tokens_a_trained_tensor_gets_zeros(seqlen_q, seqlen_k):
    _, grads = with_gradients(ours, *small(seqlen_q, seqlen_k), new_table())
    assert not grads[3].any()


def test_a_captured_tensor_that_changes_before_the_backward_is_noticed():
    table = new_table()
    out = ours(*leaves(*small()), table)
    table.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


class Layer(torch.nn.Module):
    def __init__(self, attention=attend):
        super().__init__()
        torch.manual_seed(1)
        self.attention = attention
        self.table = torch.nn.Parameter(new_table())
        self.gain = torch.nn.Parameter(new_table()[0, :1].clone())
        self.reach = torch.nn.Buffer(torch.tensor([2, 5], device=DEVICE))
        self.cap = 4.0

    def score_mod(self, score, b, h, q_idx, kv_idx):
        score += self.table[h][(q_idx - kv_idx).abs().clamp(max=4)]
        return (
            (score * self.gain / self.cap)
            .tanh()
            .where(kv_idx != 3, score**2 + score.new_ones(score.shape))
            .to(score.dtype)
        )

    def forward(self, q, k, v):
        near = and_masks(noop_mask, lambda b, h, q_idx, kv_idx: kv_idx - q_idx <= self.reach[h])
        return self.attention(q, k, v, score_mod=self.score_mod, mask_mod=near)


def trained_once(layer, run, *tensors):
    out = run(*tensors)
    return out, torch.autograd.grad(out.square().sum(), list(layer.parameters()))


@pytest.mark.parametrize("how", ["eager", "compiled", "exported", "checkpointed"])
def test_a_modules_parameters_are_trained(how):
    layer, reference, tensors = Layer(), Layer(standard_attention), small()
    run = layer
    if how == "compiled":
        torch.compiler.reset()
        run = torch.compile(layer, backend="aot_eager", fullgraph=True)
    elif how == "exported":
        layer = run = torch.export.export(layer, tuple(tensors)).module()
    elif how == "checkpointed":
        run = partial(checkpoint, layer, use_reentrant=False)
    torch.testing.assert_close(trained_once(layer, run, *tensors), trained_once(reference, reference, *tensors))


def test_reentrant_checkpointing():
    (q, k, v), table = leaves(*small()), new_table().requires_grad_()
    checkpoint(partial(ours, table=table), q, k, v, use_reentrant=True).square().sum().backward()
    torch.testing.assert_close((q.grad, k.grad, v.grad, table.grad), with_gradients(standard, q, k, v, table)[1])


def test_inductor():
    """Without a gradient the graph has nothing but the op, so on a CPU Inductor needs no C++ compiler."""
    tensors, table = small(), new_table()
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, options={"compile_threads": 1})
    torch.testing.assert_close(compiled(*tensors, table), standard(*tensors, table))
    if GPU:
        assert_same_gradients(compiled, standard, *tensors, table)


def test_one_dynamic_graph_serves_a_closure_over_the_lengths():
    def function(attention, q, k, v, table):
        offset = k.shape[1] - q.shape[1]
        options = curved(table) | {"mask_mod": lambda b, h, i, j: (i + offset >= j) & (j < k.shape[1] - 1)}
        return attention(q, k, v, **options)

    torch.compiler.reset()
    compiled = torch.compile(partial(function, attend), backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for seqlens in ((7, 11), (12, 30), (20, 13)):
            assert_same_gradients(compiled, partial(function, standard_attention), *small(*seqlens), new_table())


def test_a_compiled_function_follows_a_number_that_changes():
    def function(attention, q, k, v, gain, power, width):
        options = {"score_mod": lambda s, b, h, i, j: gain * s**power, "mask_mod": lambda b, h, i, j: i - j < width}
        return attention(q, k, v, **options)

    tensors = small()
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for numbers in ((0.5, 2, 3), (0.25, 3, 4), (0.75, 3, 5)):
        torch.testing.assert_close(
            compiled(attend, *tensors, *numbers), function(standard_attention, *tensors, *numbers)
        )


def with_a_graph_break(score, b, h, q_idx, kv_idx):
    distance = abs(q_idx - kv_idx)
    torch._dynamo.graph_break()
    return score * distance


def changed_after_abs(score, b, h, q_idx, kv_idx):
    behind = q_idx - kv_idx
    distance = abs(behind)
    behind += 3
    return score * distance + behind


def with_abs_changed(score, b, h, q_idx, kv_idx):
    behind = q_idx - kv_idx
    distance = abs(behind)
    distance += 3
    return score * distance + behind


@pytest.mark.parametrize("score_mod", [with_a_graph_break, changed_after_abs, with_abs_changed])
def test_what_dynamo_cannot_follow_is_recorded_eagerly(score_mod):
    tensors = small()
    torch.compiler.reset()
    compiled = torch.compile(lambda *tensors: attend(*tensors, score_mod=score_mod), backend="eager")
    torch.testing.assert_close(compiled(*tensors), standard_attention(*tensors, score_mod=score_mod))


def test_a_compiled_function_gives_the_same_error():
    torch.compiler.reset()
    compiled = torch.compile(lambda q: attend(q, q, q, score_mod=lambda s, b, h, i, j: s.atan()), backend="eager")
    with pytest.raises(ValueError, match="`atan`"):
        compiled(small()[0])


@pytest.mark.parametrize("axes", [(0, None, None, None), (None, None, None, 0), (0, None, None, 0)], ids=str)
def test_vmap_and_grad_in_either_order(axes):
    tensors = [
        x if axis is None else torch.stack([x, x * 0.5]) for x, axis in zip([*small(), new_table()], axes, strict=True)
    ]

    def results(function):
        def loss(*tensors):
            return function(*tensors).square().sum()

        by_entry = torch.vmap(torch.func.grad(loss, (0, 3)), axes)(*tensors)
        of_total = torch.func.grad(lambda *tensors: torch.vmap(loss, axes)(*tensors).sum(), (0, 3))(*tensors)
        return by_entry, of_total, with_gradients(torch.vmap(function, axes), *tensors)

    torch.testing.assert_close(results(ours), results(standard))


def test_compiled_vmap_trains_each_entrys_tensor():
    """Dynamo cannot see that the tensor wants a gradient, and must not drop that."""
    axes = None, None, None, 0
    torch.compiler.reset()
    compiled = torch.compile(torch.vmap(ours, axes), backend="aot_eager")
    assert_same_gradients(compiled, torch.vmap(standard, axes), *small(), new_table(3))


def test_autocast_leaves_the_captured_tensors_alone():
    tensors, table = small(dtype=torch.float32), new_table().float()
    with torch.autocast(DEVICE, torch.bfloat16):
        got = with_gradients(partial(ours, *tensors), table)
    expected = with_gradients(partial(ours, *(x.bfloat16() for x in tensors)), table)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_without_gradients(mode):
    layer, tensors = Layer(), small()
    with mode():
        out = layer(*tensors)
    assert not out.requires_grad
    assert torch.equal(out, layer(*tensors))


def test_forward_mode_and_second_derivatives():
    (q, k, v), table = small(), new_table()
    bias = torch.randn(7, 9, dtype=torch.float64).to(DEVICE)
    primals = q, k, v, bias
    direction = tuple(torch.randn_like(x) for x in primals)

    def results(attention):
        def function(q, k, v, bias):
            return attention(q, k, v, bias=bias, softcap=2.0, **curved(table))

        def tangent(*primals):
            return torch.func.jvp(function, primals, direction)[1]

        def loss(*primals):
            return function(*primals).square().sum()

        forward_over_reverse = torch.func.jvp(torch.func.grad(loss, (0, 1, 2, 3)), primals, direction)
        twice_reverse = torch.autograd.functional.vhp(loss, primals, direction)
        return torch.func.jvp(tangent, primals, direction), forward_over_reverse, twice_reverse

    torch.testing.assert_close(results(attend), results(standard_attention))


def test_a_trained_tensor_has_only_its_first_gradient():
    q, k, v, table = leaves(*small(), new_table())
    (dq,) = torch.autograd.grad(ours(q, k, v, table).square().sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dq.sum().backward()

    def size_of_dq(table):
        return torch.func.grad(lambda q: ours(q, k, v, table * 2).square().sum())(q.detach()).sum()

    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.func.grad(size_of_dq)(table.detach())


@pytest.mark.parametrize("between", ["nothing", "vmap", "grad", "jvp"])
def test_a_captured_tensor_with_a_tangent_is_refused(between):
    (q, k, v), tables = small(), new_table(3)
    function = {
        "nothing": lambda tables: ours(q, k, v, tables[0]),
        "vmap": torch.vmap(partial(ours, q, k, v)),
        "grad": lambda tables: torch.func.grad(lambda q: ours(q, k, v, tables[0]).sum())(q),
        "jvp": lambda tables: torch.func.jvp(lambda q: ours(q, k, v, tables[0]), (q,), (q,)),
    }[between]
    with pytest.raises((ValueError, NotImplementedError), match=r"tangent|no second derivative"):
        torch.func.jvp(function, (tables,), (tables,))
