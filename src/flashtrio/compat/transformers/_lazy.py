"""The mask that a model gets. To the model it is eager attention's float mask, so no use of it needs foreseeing."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...api.repeated import Repeater
from ._layout import Layout
from ._model_call import Packing
from ._pattern import Pattern


class Contents:
    """What a LazyMask shares with the views of its last rows."""

    def __init__(
        self, shape: tuple[int, ...], packing: Packing, pattern: Pattern | None = None, values: Tensor | None = None
    ) -> None:
        self.shape, self.packing, self.pattern = shape, packing, pattern
        self.values = values  # once they exist they have the last word, since the model may write to them
        self.found: tuple[Tensor, Any] | None = None  # position_ids, and the documents that a layer found in them
        # The Layout that a layer made from this mask, behind the two values that tell whether the next may reuse it.
        self.layout: tuple[Any, Tensor | None, Layout] | None = None


class LazyMask:
    """Stands for a mask of shape (batch, 1, queries, keys), whose values are computed only if the model uses them.

    A model that just hands it to its layers never pays for a square tensor. What a model computes from it is a LazyMask
    too for as long as it has a mask's form, which is how our layers tell it from a user's own 4-D mask.

    It is not a subclass of Tensor, because torch.compile lets some writes bypass a subclass, and because torch.export
    and hooks for saved tensors cannot keep one.
    """

    def __init__(self, contents: Contents, queries: int, dtype: torch.dtype, device: torch.device) -> None:
        self.contents, self.queries, self.dtype, self.device = contents, queries, dtype, device
        # What a layer left for the others, behind the two values that tell whether the next may run it.
        self.repeater: tuple[Any, Any, Repeater] | None = None

    def pattern(self) -> Pattern | None:
        """None once the model has had the values."""
        pattern = self.contents.pattern
        if pattern is None or self.contents.values is not None:
            return None
        return pattern if pattern.mask is None or pattern.mask.shape[2] == 1 else pattern.last_rows(self.queries)

    def tensor(self) -> Tensor:
        contents = self.contents
        if contents.values is None:
            assert contents.pattern is not None
            hidden = ~contents.pattern.visible(contents.shape, self.device)
            zeros = torch.zeros(contents.shape, dtype=self.dtype, device=self.device)
            contents.values = zeros.masked_fill(hidden, torch.finfo(self.dtype).min)
        first = contents.shape[2] - self.queries
        return contents.values if first == 0 else contents.values[:, :, first:]

    @property
    def shape(self) -> torch.Size:
        batch, heads, _, *keys = self.contents.shape
        return torch.Size((batch, heads, self.queries, *keys))

    @property
    def ndim(self) -> int:
        """4, except on a model's way from one mask to another, as when it repeats one for each query head."""
        return len(self.contents.shape)

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> Any:
        return _call(Tensor.contiguous, self) if self.pattern() is None else self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A model that is spread over devices moves its mask to each."""
        pattern = self.pattern()
        like = torch.empty(0, 0, 0, 0, dtype=self.dtype, device=self.device).to(*_computed(args), **kwargs)
        if pattern is None or like.dtype != self.dtype or kwargs.get("copy"):
            return _call(Tensor.to, self, *args, **kwargs)
        if like.device == self.device:
            return self
        moved = Contents(self.shape, self.contents.packing, pattern.to(like.device))
        return LazyMask(moved, self.queries, self.dtype, like.device)

    def __getitem__(self, index: Any) -> Any:
        """The last rows, which a model takes if it needs only the last logits, still need no values."""
        parts = index if isinstance(index, tuple) and len(index) in (3, 4) else (None,)
        if all(isinstance(x, slice) and x.stop is None and x.step is None for x in parts):
            first = 0 if parts[2].start is None else parts[2].start
            if isinstance(first, int) and first < self.queries and all(x.start is None for x in parts[:2] + parts[3:]):
                rows = min(-first, self.queries) if first < 0 else self.queries - first
                return LazyMask(self.contents, rows, self.dtype, self.device)
        return _call(operator.getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tensor()[_computed(index)] = _computed(value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"an attention mask has no attribute {name!r}")
        found = getattr(self.tensor(), name)
        if not callable(getattr(Tensor, name)) or name.endswith("softmax"):
            return found
        return lambda *args, **kwargs: _kept(found(*_computed(args), **_computed(kwargs)), self)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.higher_order.tag_activation_checkpoint:
            # This is `checkpoint` under torch.compile, which only hands the mask on.
            return func(lambda: args[0](*args[1:]), **kwargs)
        return _call(func, *args, **kwargs or {})

    __hash__ = object.__hash__


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = function(*_computed(args), **_computed(kwargs))
    if function in (torch.softmax, torch.nn.functional.softmax):  # a layer with its own attention has used the mask up
        return result
    groups = [x if isinstance(x, (list, tuple)) else [x] for x in (*args, *kwargs.values())]
    masks = [x for group in groups for x in group if isinstance(x, LazyMask)]
    return _kept(result, masks[0]) if masks else result


def _computed(x: Any) -> Any:
    if isinstance(x, LazyMask):
        return x.tensor()
    if isinstance(x, dict):
        return {name: _computed(each) for name, each in x.items()}
    return type(x)([_computed(each) for each in x]) if type(x) in (list, tuple) else x


def _kept(result: Any, mask: LazyMask) -> Any:
    if isinstance(result, Tensor) and result.ndim >= 4 and result.shape[-1] == mask.shape[-1]:
        contents = Contents(result.shape, mask.contents.packing, values=result)
        return LazyMask(contents, result.shape[2], result.dtype, result.device)
    return result


def _method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: _call(function, *(operands[::-1] if reflected else operands))


# Python looks operators up on the class, and never asks __getattr__ for them.
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    setattr(LazyMask, f"__{_name}__", _method(getattr(operator, f"__{_name}__")))
    setattr(LazyMask, f"__r{_name}__", _method(getattr(operator, f"__{_name}__"), reflected=True))
    setattr(LazyMask, f"__i{_name}__", _method(getattr(operator, f"__i{_name}__")))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"):
    setattr(LazyMask, f"__{_name}__", _method(getattr(operator, f"__{_name}__")))
for _function in (bool, len, iter):
    setattr(LazyMask, f"__{_function.__name__}__", _method(_function))
