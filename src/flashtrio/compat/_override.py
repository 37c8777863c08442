"""The drop-in as the kernel of aten::scaled_dot_product_attention, switched by torch's registry of flash attentions.

The Python function stays torch's own. So every reference to it is reached, and TorchScript and the tensor subclasses
that know it by identity still do.
"""

import contextlib
import functools
import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import attention as registry

from .._torch import are_ordinary
from ._sdpa import scaled_dot_product_attention

NAME = "flashtrio"
OP = "aten::scaled_dot_product_attention"
# The key of torch's own kernel. Under any other, torch.compile would go on using the one that it had found before.
KEY = "CompositeImplicitAutograd"
# A call meets this key before any transform of torch.func has acted on it, so our rules for those still apply.
TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"
TRACERS = ("FakeTensor", "FunctionalTensor")


def activate() -> Callable[[], None]:
    """Returns what undoes it."""
    previous = registry.current_flash_attention_impl()
    registry.activate_flash_attention_impl(NAME)

    def undo() -> None:
        if previous is not None:
            registry.activate_flash_attention_impl(previous)
        elif registry.current_flash_attention_impl() is not None:
            registry.restore_flash_attention_impl()

    return undo


class Override:
    """In force from its creation until `remove`.

    torch.compile has no guard on an op's kernel, and its caches do not know which one was traced. So the graphs in
    memory are dropped at both ends, and those on disk get a tag.
    """

    def __init__(self) -> None:
        from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode  # This import takes seconds.

        torch.compiler.reset()
        refusals = (TypeError, ValueError, GuardOnDataDependentSymNode)
        self.library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for key, are_ours in ((KEY, _are_plain), (TRANSFORMS_KEY, _are_plain_inside)):
                fallback = torch.library.get_kernel(OP, "CPU" if key == KEY else key)
                kernel = functools.partial(_attend, are_ours, fallback, refusals)
                self.library.impl(OP, torch.compiler.disable(kernel), key, with_keyset=True)
        torch.compiler.config.cache_key_tag += _tag()

    def remove(self) -> None:
        del self.library  # A library's kernels last as long as it does.
        torch.compiler.config.cache_key_tag = torch.compiler.config.cache_key_tag.replace(_tag(), "")
        torch.compiler.reset()


def _attend(
    are_ours: Callable[[list[Tensor]], bool],
    fallback: Any,
    refusals: tuple[type[Exception], ...],
    keys: Any,
    *arguments: Any,
    **options: Any,
) -> Tensor:
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    # sdpa_kernel switches this flag off, on any device, to ask for another backend.
    if torch.backends.cuda.flash_sdp_enabled() and are_ours(tensors):
        with contextlib.suppress(*refusals):  # torch runs what we refuse, or raises its own error.
            return _laid_out_like(tensors[0], scaled_dot_product_attention(*arguments, **options))
    return fallback.call_boxed(keys, *arguments, **options)


def _laid_out_like(query: Tensor, out: Tensor) -> Tensor:
    """torch's flash kernels order the output's axes as the query's are, and a caller's `view` may rely on that."""
    if query.ndim != 4 or query.stride(3) != 1 or query.stride(1) >= query.stride(2):
        return out.contiguous()
    if 0 < query.stride(0) < query.stride(2):  # (seqlen, batch, heads, head_dim)
        return out.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)
    return out


def _are_plain(tensors: list[Tensor]) -> bool:
    return are_ordinary(*tensors) or _are_compiled(tensors)


def _are_plain_inside(tensors: list[Tensor]) -> bool:
    """Whether they are ordinary once the wrappers of torch.func are taken off."""
    return are_ordinary(*map(torch.func.debug_unwrap, tensors))


def _are_compiled(tensors: list[Tensor]) -> bool:
    """Whether torch.compile is tracing plain tensors, into a graph that it will store under our tag."""
    tagged = _tag() in torch.compiler.config.cache_key_tag
    plain = all(type(x).__name__ in TRACERS and x.device.type in ("cpu", "cuda") for x in tensors)
    return tagged and plain and not torch.compiler.is_exporting()


@functools.cache
def _tag() -> str:
    """A stored graph holds a trace of our Python, so it must not outlive that."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return NAME + hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


registry.register_flash_attention_impl(NAME, register_fn=Override)
