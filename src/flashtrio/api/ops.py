"""How a checked call reaches dispatch.py, with autograd.

An eager call goes there directly. Any other goes through a torch.library op, which torch.compile, torch.export and
torch.func understand. An op takes no records, so it gets the fields of AttentionParams one by one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, get_args

import torch
from torch import Tensor

from .._torch import (
    add_autograd_kernels,
    any_requires_grad,
    constant_while_tracing,
    in_forward_mode,
    in_functorch_grad,
    is_dtensor,
    is_eager,
    savable,
)
from ..params import MOST_CAPTURED, AttentionParams, BlockLists, DeferredDq, Forward, Result, Varlen, Version, finished
from . import dispatch, flops
from .checks import HALVES, check_limits
from .derivatives import DIFFERENTIABLE, Backward, Tangent, apply, padded
from .seed import draw_seed


def attend(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, version: Version | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the output, the LSE and, with `return_max`, each row's largest score."""
    if not torch.compiler.is_compiling():
        check_limits(q, k, params.varlen)
    problem = dispatch.problem_of(q, v, params)
    eager = is_eager(q, k, v, *flattened(params, TENSOR_SLOTS)) if problem.features else is_eager(q, k, v)
    params = dispatch.select(q, k, v, params, problem, version, eager)
    return run(q, k, v, params, eager and not in_forward_mode())


def run(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, direct: bool, launch: Forward | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`attend`, once the kernel is chosen. A `direct` call needs no op, and may have a prepared `launch`."""
    q, params = dispatch.with_positive_scale(q, params)
    if params.dropout_p is not None:
        params = params._replace(seed=draw_seed(q.device))

    if not direct:
        out, lse, stats = _by_the_op(q, k, v, params)
    elif not (torch.is_grad_enabled() and any_requires_grad(q, k, v, params.bias, params.sinks, params.trained)):
        out, lse, stats, _ = dispatch.forward(q, k, v, params, launch)
    else:
        tensors = () if all(x is None for x in tensor_fields(params)) else flattened(params, TENSOR_SLOTS)
        out, lse, stats = apply_eagerly(q, k, v, params, launch, *tensors)

    if params.dropout_p is not None and not params.applies_gain:
        # The backward subtracts dO . O from each dO . v. Where one key has all the weight the two must cancel, so the
        # O that it reads has to be v itself, and not v times the gain, rounded.
        out = out * (1 / (1 - params.dropout_p))
    if not params.return_max:
        return out, lse, None
    return out, lse, stats[:, :, 0].detach().masked_fill(lse == -torch.inf, -torch.inf)


def _by_the_op(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> tuple[Tensor, Tensor, Tensor]:
    flat = flattened(params)
    if any(is_dtensor(x) for x in (q, k, v, *flat[:TENSORS])):
        from . import sharded

        return sharded.attend(_by_the_op, q, k, v, params)
    flops.register()
    if not (in_forward_mode() or in_functorch_grad()):
        return forward(q, k, v, *flat)[:3]
    if torch.compiler.is_dynamo_compiling():
        _hide_from_dynamo()
    return _transformed(q, k, v, *flat)


def _transformed(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    return apply(TransformedAttention, *inputs)[:3]


@constant_while_tracing
def _hide_from_dynamo() -> None:
    """Dynamo cannot follow a Function's `jvp`, but the compiler's next stage can. On import this would be slow."""
    torch.compiler.allow_in_graph(_transformed)


CAPTURED = [str(slot) for slot in range(MOST_CAPTURED)]
# The fields of AttentionParams that are tuples, and the types of their items.
TUPLES: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {
    "block_mask": (BlockLists, BlockLists.__annotations__),
    "varlen": (Varlen, Varlen.__annotations__),
    "captured": (lambda *slots: tuple(x for x in slots if x is not None), dict.fromkeys(CAPTURED, Tensor)),
    "window": (lambda left, right: (left, right), {"left": int, "right": int}),
}
SCHEMA_TYPES: dict[Any, str] = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}
SCHEMA_TYPES |= {list[int]: "SymInt[]", list[float]: "float[]"}


def _slots() -> list[tuple[int, int | None, str]]:
    """For each argument of an op: its field's index, its own index if the field is a tuple, and its schema entry."""
    slots: list[tuple[int, int | None, str]] = []
    for field, (name, kind) in enumerate(AttentionParams.__annotations__.items()):
        if name in TUPLES:
            items = enumerate(TUPLES[name][1].items())
            slots += [(field, index, f"{SCHEMA_TYPES[item]}? {name}_{suffix}") for index, (suffix, item) in items]
        elif optional := get_args(kind):
            slots.append((field, None, f"{SCHEMA_TYPES[optional[0]]}? {name}"))
        else:
            slots.append((field, None, f"{SCHEMA_TYPES[kind]} {name}"))
    return sorted(slots, key=lambda slot: not slot[2].startswith("Tensor"))  # Those with a gradient then come first.


SLOTS = _slots()
SCHEMA = ", ".join(entry for _, _, entry in SLOTS)
TENSORS = SCHEMA.count("Tensor?")
TENSOR_SLOTS, NUMBER_SLOTS = SLOTS[:TENSORS], SLOTS[TENSORS:]
tensor_fields = itemgetter(*{field for field, _, _ in TENSOR_SLOTS})


def _getter_of(name: str) -> itemgetter:
    """It picks a field's arguments out of an op's."""
    return itemgetter(*[at for at, slot in enumerate(SLOTS) if AttentionParams._fields[slot[0]] == name])


GETTERS = [_getter_of(name) for name in AttentionParams._fields]
TUPLE_FIELDS = [(AttentionParams._fields.index(name), make) for name, (make, _) in TUPLES.items()]


def flattened(params: AttentionParams, slots: list[tuple[int, int | None, str]] = SLOTS) -> list[Any]:
    fields: tuple[Any, ...] = params
    if params.captured is not None:
        fields = params._replace(captured=(*params.captured, *[None] * MOST_CAPTURED))  # type: ignore[arg-type]
    return [fields[at] if item is None or fields[at] is None else fields[at][item] for at, item, _ in slots]


def unflattened(values: Sequence[Any]) -> AttentionParams:
    fields = [get(values) for get in GETTERS]
    for at, make in TUPLE_FIELDS:  # A window may lack either side. Any other tuple has at least its first item.
        items = fields[at]
        fields[at] = None if items[0] is None and items[1] is None else make(*items)
    return AttentionParams(*fields)


QKV = "Tensor q, Tensor k, Tensor v"
RESULT = "Tensor out, Tensor lse, Tensor stats, Tensor low_bits"


def _forward(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> tuple[Tensor, ...]:
    params = unflattened(flat)
    check_limits(q, k, params.varlen)
    return _as_tensors(dispatch.forward(q, k, v, params))


def _as_tensors(result: Result) -> tuple[Tensor, ...]:
    """An op cannot return None."""
    out, lse, stats, low_bits = result
    return out, lse, stats, out.new_empty(0, dtype=torch.int8) if low_bits is None else low_bits


def _eager_backward(dout: Tensor, dlse: Tensor | None, of_bias: bool, *saved: Any) -> Sequence[Tensor | None]:
    out, lse, stats, low_bits, q, k, v, *rest = saved
    params = unflattened(rest)
    if q.dtype in HALVES and not params.saves_low_bits:
        # The forward could not tell that a backward would follow: vmap hides that, and a traced graph does not know.
        result = dispatch.forward(q, k, v, params._replace(saves_low_bits=True, may_decode=False))
    else:
        result = Result(out, lse, stats, low_bits if params.saves_low_bits else None)
    return dispatch.backward(dout, dlse, q, k, v, result, of_bias, params)


def _backward(dout: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """An op cannot return None."""
    return tuple(dout.new_empty(0) if x is None else x for x in _eager_backward(dout, *rest))


forward = torch.library.custom_op(
    "flashtrio::forward", _forward, mutates_args=(), schema=f"({QKV}, {SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)"
)
backward = torch.library.custom_op(
    "flashtrio::backward", _backward, mutates_args=(),
    schema=f"(Tensor dout, Tensor? dlse, bool of_bias, {RESULT}, {QKV}, {SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)  # fmt: skip


@forward.register_fake
def _empty_result(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> tuple[Tensor, ...]:
    return _as_tensors(dispatch.empty_result(q, k, v, unflattened(flat)))


@backward.register_fake
def _empty_backward(dout: Tensor, dlse: Tensor | None, of_bias: bool, *saved: Any) -> tuple[Tensor, ...]:
    return empty_gradients(dout, of_bias, saved[len(Result._fields) :])


def empty_gradients(dout: Tensor, of_bias: bool, call: Sequence[Any]) -> tuple[Tensor, ...]:
    """`call` holds the arguments of the op `forward`."""
    q, k, v, bias, sinks, trained, *_ = call
    inputs = q, k, v, bias if of_bias else None, sinks, trained
    return tuple(dout.new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs)


def save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> Sequence[Tensor | None]:
    tensors = *output, *[x if x is None else savable(x) for x in inputs[: 3 + TENSORS]]
    ctx.save_for_backward(*tensors)
    ctx.numbers = inputs[3 + TENSORS :]
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)
    return tensors


def differentiate(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: Tensor | None, transformed: bool = False
) -> tuple[Tensor | None, ...]:
    saved, wanted = ctx.saved_tensors, ctx.needs_input_grad
    gradients = _gradients(dout, dlse, wanted[3], saved, ctx.numbers, transformed)
    return padded(ctx, *gradients)


def _gradients(
    dout: Tensor | None, dlse: Tensor | None, of_bias: bool, saved: Sequence[Any], numbers: Sequence[Any],
    transformed: bool = False,
) -> Sequence[Tensor | None]:  # fmt: skip
    dout = torch.zeros_like(saved[0]) if dout is None else dout
    differentiable = transformed or torch.is_grad_enabled() or in_forward_mode()  # create_graph turns grad mode on.
    gradients: Callable[..., Any] = _eager_backward
    if differentiable or not is_eager(dout, dlse, *saved):
        flops.register()
        gradients = partial(apply, Backward) if differentiable else backward
    return gradients(dout, dlse, of_bias, *saved, *numbers)


forward.register_autograd(differentiate, setup_context=save)
add_autograd_kernels(forward, backward)


class EagerAttention(torch.autograd.Function):
    """It has no `setup_context`, with which every call would inspect the signature.

    `tensors` are those of the params, in an op's order. Params that hold none need not be taken apart to be saved.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, launch: Forward | None,
        *tensors: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
        out, lse, stats, low_bits = dispatch.forward(q, k, v, params, launch)
        ctx.save_for_backward(out, lse, stats, low_bits, savable(q), savable(k), savable(v), *map(savable, tensors))
        ctx.options = flattened(params, NUMBER_SLOTS) if tensors else params
        ctx.set_materialize_grads(False)
        if not params.return_max:
            return out, lse, None
        ctx.mark_non_differentiable(stats)
        return out, lse, stats

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        dq, dk, dv, *others = _start_backward(ctx, dout, dlse)
        gradients = free_saved_and_finish(ctx, dq), dk, dv, None, None
        return padded(ctx, *gradients, *others) if others else gradients


def _start_backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Sequence[Any]:
    out, lse, stats, low_bits, q, k, v, *tensors = ctx.saved_tensors
    params = unflattened(tensors + ctx.options) if tensors else ctx.options
    of_bias = bool(tensors) and ctx.needs_input_grad[5]
    gradients = gradients_of(dout, dlse, q, k, v, Result(out, lse, stats, low_bits), of_bias, params)
    return gradients if tensors else gradients[:3]


def free_saved_and_finish(ctx: Any, dq: DeferredDq) -> Tensor:
    """dQ can then take the saved tensors' memory, unless the graph is retained. The caller must hold none of them."""
    if not isinstance(dq, Tensor):
        ctx.maybe_clear_saved_tensors()
    return finished(dq)


def gradients_of(
    dout: Tensor | None, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, result: Result, of_bias: bool,
    params: AttentionParams,
) -> Sequence[Any]:  # fmt: skip
    """The backward of an eager forward. It may defer dQ, and may itself be traced, transformed or differentiated."""
    tensors = () if all(x is None for x in tensor_fields(params)) else flattened(params, TENSOR_SLOTS)
    differentiable = torch.is_grad_enabled() or in_forward_mode()
    if dout is not None and not differentiable and is_eager(dout, dlse, *result, q, k, v, *tensors):
        return dispatch.start_backward(dout, dlse, q, k, v, result, of_bias, params)
    flat = flattened(params)
    return _gradients(dout, dlse, of_bias, (*_as_tensors(result), q, k, v, *flat[:TENSORS]), flat[TENSORS:])


# Function.apply first looks through its arguments for torch.func's wrappers, which `is_eager` has ruled out.
apply_eagerly = super(torch.autograd.Function, EagerAttention).apply


class TransformedAttention(torch.autograd.Function):
    """An op has no forward mode, and torch.func.grad cannot differentiate one. Other calls avoid this style's cost."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        return forward(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        ctx.save_for_forward(*save(ctx, inputs, output))
        ctx.mark_non_differentiable()  # vmap would lose the mark on the row statistics, so they always get a tangent.

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        return differentiate(ctx, *seeds, transformed=True)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        out, _, stats, low_bits, *tensors = ctx.saved_tensors
        tout, tlse = Tangent.apply(*tangents[:DIFFERENTIABLE], *tensors, *ctx.numbers, out, low_bits)
        return tout, tlse, torch.zeros_like(stats), None
