"""The CUDA code of a score_mod and a mask_mod, and the arguments that it reads. Importing it needs no CUDA."""

import functools
import math
import struct

import torch
from torch import Tensor

from ..jit.structs import packer
from ..mods.program import ARGUMENTS, Program, gradient_starts
from ..mods.translate import program_of
from ..params import MOST_AXES, AttentionParams

pack_captured = packer("Captured", "v3/cuda")
pack_integer = packer("Integer", "v3/cuda")
pack_captures = packer("Captures", "v3/cuda")

KINDS = {"bool": "bool", "int": "int", "long": "i64", "float": "float"}
ELEMENTS = {
    "bool": "u8", "uint8": "u8", "int8": "signed char", "int16": "short", "int32": "int", "int64": "i64",
    "float16": "Float16", "bfloat16": "Bfloat16", "float32": "float", "float64": "double",
}  # fmt: skip
OF_ANY_KIND = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "abs": "{0} < 0 ? -{0} : {0}", "lt": "{0} < {1}",
    "le": "{0} <= {1}", "eq": "{0} == {1}", "floordiv": "floor_divide({0}, {1})", "min": "min({0}, {1})",
    "max": "max({0}, {1})", "shl": "{0} << {1}", "shr": "{0} >> {1}", "and": "{0} & {1}", "or": "{0} | {1}",
    "xor": "{0} ^ {1}", "where": "{0} ? {1} : {2}", "cast": "{0}",
}  # fmt: skip
# The intrinsics are never fused into a multiply-add, so the forward and the backward round alike.
OF_FLOATS = {
    "add": "__fadd_rn({0}, {1})", "sub": "__fsub_rn({0}, {1})", "mul": "__fmul_rn({0}, {1})", "abs": "fabsf({0})",
    "div": "__fdiv_rn({0}, {1})", "sqrt": "__fsqrt_rn({0})", "floor": "floorf({0})",
    "sigmoid": "__fdiv_rn(1.f, 1.f + __nv_expf(-{0}))",
    **{name: f"__nv_{name}f({{0}})" for name in ("exp", "exp2", "log", "log2", "tanh", "sin", "cos", "erf")},
}  # fmt: skip
# What depends on the score is computed for every pair, and needs no more bits than 16-bit inputs give it.
OF_SCORES = {
    "div": "__fmul_rn({0}, 1.f / {1})", "sqrt": "sqrtf({0})", "exp": "exp2_fast({0} * LOG2_E)",
    "exp2": "exp2_fast({0})", "log": "__fmul_rn(__log2f({0}), LN_2)", "log2": "__log2f({0})", "tanh": "tanh_fast({0})",
    "sigmoid": "1.f / (1.f + exp2_fast(-{0} * LOG2_E))",
}  # fmt: skip
OF_RANGES = {
    **{name: f"range::{name}({{0}}, {{1}})" for name in ("add", "sub", "mul", "lt", "le", "eq")},
    "abs": "range::abs({0})", "min": "range::least({0}, {1})", "max": "range::most({0}, {1})", "cast": "{0}",
    "where": "range::where({0}, {1}, {2})",
}  # fmt: skip
OF_BOOL_RANGES = {"and": "range::least({0}, {1})", "or": "range::most({0}, {1})", "xor": "range::differ({0}, {1})"}
INDICES = "int b, int h, int q_idx, int kv_idx"
RANGES = "int b, int h, Range q_idx, Range kv_idx"


def header(score_mod: str | None, mask_mod: str | None, bias: torch.dtype | None) -> str:
    """The text of mods.cuh. A mod that is not given changes nothing."""
    mask_lines, score_lines, loads = ["return true;"], ["return {score, 1.f};"], 0
    range_lines = ["return {1, 1};"]
    if mask_mod is not None:
        program = program_of(mask_mod, "mask_mod")
        mask_lines = [*_statements(program, program.result), f"return x{program.result};"]
        range_lines = [*_range_statements(program), f"return r{program.result};"]
    if score_mod is not None:
        program = program_of(score_mod, "score_mod")
        loads = len(program.gradients)
        wanted = program.result, program.slope, *(node for gradient in program.gradients for node in gradient)
        factors = ", ".join(f"x{factor}" for _, factor in program.gradients)
        places = ", ".join(_place(program, load) for load, _ in program.gradients)
        returned = f"return {{x{program.result}, x{program.slope}, {{{factors}}}, {{{places}}}}};"
        score_lines = [*_statements(program, *wanted), returned]
    lines = [
        '#include "range.cuh"',
        f"using BiasElement = {ELEMENTS[str(bias or torch.float32).removeprefix('torch.')]};",
        f"constexpr int TRAINED_LOADS = {loads};",
        f"INLINE bool mask_mod(const Captures& c, {INDICES}) {{", *mask_lines, "}",
        f"INLINE Range range_of_mask_mod(const Captures& c, {RANGES}) {{", *range_lines, "}",
        f"INLINE Modified<TRAINED_LOADS> score_mod(const Captures& c, float score, {INDICES}) {{", *score_lines, "}",
    ]  # fmt: skip
    return "\n".join(["#pragma once", *lines, ""])


def _statements(program: Program, *wanted: int) -> list[str]:
    types = {at: "u32" if node.op == "index" else KINDS[node.kind] for at, node in enumerate(program.nodes)}
    nodes = program.needed_for(*wanted)
    return [f"[[maybe_unused]] const auto x{at} = {types[at]}({_expression(program, at)});" for at in nodes]


def _expression(program: Program, at: int) -> str:
    op, kind, operands, detail = program.nodes[at]
    given = [f"x{each}" for each in operands]
    if op in ARGUMENTS:
        return op
    if op == "constant":
        bits = torch.tensor(detail, dtype=torch.float64, device="cpu").float().view(torch.int32)
        return f"__int_as_float({int(bits)})" if kind == "float" else f"{int(detail)}ll"
    if op in ("integer", "real"):
        return f"c.reals[{detail}]" if op == "real" else f"c.integers[{detail}].value"
    if op == "index":
        return f"c.tensors[{detail[0]}].index({detail[1]}, {given[0]})"
    if op == "load":
        return f"c.tensors[{detail.slot}].load<{ELEMENTS[detail.dtype]}>({', '.join(given)})"
    if op == "floordiv" and kind == "int" and (divisor := program.nodes[operands[1]]).op == "integer":
        return f"c.integers[{divisor.detail}].divide({given[0]})"
    forms = OF_ANY_KIND
    if kind == "float":
        forms = forms | OF_FLOATS | (OF_SCORES if program.reads("score", at) else {})
    return forms[op].format(*given)


def _range_statements(program: Program) -> list[str]:
    """Node n has the range rn over a tile. One that is the same for all pairs is computed as it is, as xn."""
    nodes = program.needed_for(program.result)
    fixed = [at for at in nodes if not (program.reads("q_idx", at) or program.reads("kv_idx", at))]
    lines = _statements(program, *fixed)
    for at in nodes:
        if (kind := program.nodes[at].kind) != "float":
            expression = f"Range::of(x{at})" if at in fixed else _range_expression(program, at)
            lines.append(f"[[maybe_unused]] const Range r{at} = {expression}.as_{kind}();")
    return lines


def _range_expression(program: Program, at: int) -> str:
    op, kind, operands, detail = program.nodes[at]
    given = [f"r{each}" for each in operands]
    forms = OF_RANGES | (OF_BOOL_RANGES if kind == "bool" else {})
    if op in ARGUMENTS:
        return op
    if any(program.nodes[each].kind == "float" for each in operands):
        return "Range{}"
    if op == "index":
        return f"range::index(c.tensors[{detail[0]}], {detail[1]}, {given[0]})"
    if op == "load":
        return f"range::load<{ELEMENTS[detail.dtype]}>(c.tensors[{detail.slot}], {', '.join(given)})"
    if op == "floordiv" and kind == "int" and (divisor := program.nodes[operands[1]]).op == "integer":
        return f"range::divide({given[0]}, c.integers[{divisor.detail}])"
    return forms.get(op, "Range{{}}").format(*given)


def _place(program: Program, load: int) -> str:
    _, _, indices, capture = program.nodes[load]
    place = f"c.tensors[{capture.slot}].place({', '.join(f'x{index}' for index in indices)})"
    return f"c.gradient_starts[{capture.slot}] + {place}"


def captured_argument(x: Tensor | None, broadcasts: bool = False) -> bytes:
    """With `broadcasts`, any index will do along an axis of size 1."""
    if x is None:
        return b""
    pairs = zip(x.shape, x.stride(), strict=True)
    strides = [0 if broadcasts and size == 1 else stride * x.element_size() for size, stride in pairs]
    sizes = (min(size, 2**31) for size in x.shape)
    packed = struct.pack(f"<{x.ndim}Q", *strides), struct.pack(f"<{x.ndim}I", *sizes)
    assert x.ndim <= MOST_AXES
    return pack_captured(data=x.data_ptr(), strides=packed[0], sizes=packed[1])


@functools.lru_cache(maxsize=1024)
def _integer_argument(value: int) -> bytes:
    size = min(max(abs(value), 1), 2**31)  # The kernel divides only by those that fit an int.
    shift = (size - 1).bit_length()
    multiplier = -(-(2 ** (31 + shift)) // size)
    return pack_integer(value=value % 2**64, sign=-1 if value < 0 else 1, multiplier=multiplier, shift=shift)


def captures_argument(params: AttentionParams) -> bytes:
    if params.score_mod is None and params.mask_mod is None:
        return b""
    captured, reals = params.captured or (), params.reals or []
    starts = {} if params.score_mod is None else gradient_starts(program_of(params.score_mod, "score_mod"), captured)
    largest = torch.finfo(torch.float32).max
    return pack_captures(
        tensors=b"".join(map(captured_argument, captured)),
        integers=b"".join(map(_integer_argument, params.integers or [])),
        reals=struct.pack(f"<{len(reals)}f", *(x * math.inf if abs(x) > largest else x for x in reals)),
        gradient_starts=struct.pack(f"<{len(captured)}I", *(starts.get(slot, 0) for slot in range(len(captured)))),
    )
