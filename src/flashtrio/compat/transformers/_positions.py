"""Where position_ids say that packed documents start."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..._torch import dynamo_comptime, is_view

comptime = dynamo_comptime()
KEEP_ORDER = (operator.add, operator.getitem, "unsqueeze", "expand", "view", "reshape", "contiguous", "to", "long")
_last_was_a_range = [False]


def may_restart(positions: Any, batch: int, tokens: int) -> bool:
    """Whether these are the positions of the layer's own tokens, and only their values can rule packing out."""
    if not isinstance(positions, Tensor) or positions.ndim not in (2, 3) or tokens < 2:
        return False
    if positions.shape[-1] != tokens or (positions.shape[-2] != 1 and positions.shape[-2] != batch):
        return False
    if torch.compiler.is_dynamo_compiling():
        comptime(_look_at_the_graph)
        return not _is_a_range()
    return True


def starts_of_documents(positions: Tensor, real: Tensor | None, batch: int) -> Tensor:
    """(batch, tokens), true at each row's first token and wherever its positions return to their lowest.

    Multimodal positions are (axes, batch, tokens). They repeat within an image, and all axes return together only
    where a document starts. Padding, which `real` marks false, may have any position.
    """
    positions = (positions if positions.ndim == 3 else positions[None]).expand(-1, batch, -1)
    if real is None:
        real = torch.ones_like(positions[0], dtype=torch.bool)
    lowest = torch.where(real, positions, positions.amax()).amin(2, keepdim=True)
    restarts = (positions == lowest).all(0) & real
    # Rolling keeps the length. A slice that is one shorter would make torch.export rule out a length of 2.
    first = torch.arange(real.shape[1], device=real.device) == 0
    falls = (positions < positions.roll(1, 2)).all(0) & real & real.roll(1, 1) & ~restarts & ~first
    # Shuffled positions also have a lowest, but reach it only once, and fall elsewhere too.
    shuffled = (restarts.sum(1, keepdim=True) == 1) & falls.any(1, keepdim=True)
    follows_a_token = real.cumsum(1) > 1
    return first | (restarts & follows_a_token & ~shuffled)


def _look_at_the_graph(context: Any) -> None:
    """A model that is given no position_ids makes them with arange. The graph shows that, though not their values."""
    node = context.get_local("positions").as_proxy().node
    _last_was_a_range[0] = _comes_from_arange(node) and not any(map(_writes_integers, node.graph.nodes))


@torch.compiler.assume_constant_result
def _is_a_range() -> bool:
    return _last_was_a_range[0]


def _comes_from_arange(node: Node) -> bool:
    if node.target is torch.arange:
        return len(node.args) < 3 and "step" not in node.kwargs
    inputs = [each for each in node.all_input_nodes if _length(each) != "1"]
    if node.target not in KEEP_ORDER or len(inputs) != 1 or _length(inputs[0]) != _length(node):
        return False
    return (node.target is operator.add or node.args[0] is inputs[0]) and _comes_from_arange(inputs[0])


def _writes_integers(node: Node) -> bool:
    """Whether this might change positions in place."""
    name = getattr(node.target, "__name__", str(node.target))
    name = name.removeprefix("__").removesuffix("__")  # A graph holds `==` as the method `__eq__`, which only reads.
    augmented = name.startswith("i") and hasattr(operator, f"__{name[1:]}__")
    in_place = name.endswith("_") or name == "setitem" or augmented
    target = node.kwargs.get("out") or (node.args[0] if in_place and node.args else None)
    if not isinstance(target, Node) or not isinstance(value := target.meta.get("example_value"), Tensor):
        return False
    return value.dtype in (torch.int32, torch.int64) and (is_view(value) or _length(target) != "1")


def _length(node: Node) -> str:
    """Of the last axis. Comparing symbolic sizes as text adds no guard to the graph."""
    value = node.meta.get("example_value")
    return str(value.shape[-1]) if isinstance(value, Tensor) and value.ndim else "1"
