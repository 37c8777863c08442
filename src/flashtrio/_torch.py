"""What a call needs in order to go straight to a kernel, past torch's dispatcher, which costs more than the launch."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Returned = TypeVar("Returned")


def _all_keys_but(*names: str) -> int:
    keys = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr() for name in names)
    return ~functools.reduce(int.__or__, keys)


# Whatever gives an op another meaning shows as a dispatch key. On a tensor: meta, fake, batched, functional, lazily
# negated or conjugated. On a thread: dispatch modes, jit tracing, torch.func. Listing the harmless keys instead sends
# the unknown to the dispatcher too.
SPECIAL_TENSOR = _all_keys_but(
    "CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView"
)
SPECIAL_THREAD = _all_keys_but("BackendSelect", "ADInplaceOrView")
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
PER_THREAD_STREAM = 2  # cudaStreamPerThread


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors in memory, and nothing is tracing, transforming or watching the call."""
    if (
        torch.compiler.is_compiling()  # first, so that Dynamo reads no further
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._dispatch_tls_local_include_set().raw_repr() & SPECIAL_THREAD
    ):
        return False
    for x in tensors:
        if x is not None and (type(x) not in PLAIN_TYPES or torch._C._dispatch_keys(x).raw_repr() & SPECIAL_TENSOR):
            return False
    return True


def on_device_of(x: Tensor, function: Callable[..., Returned], *arguments: Any) -> Returned:
    """Call `function` with x's device current, and without autocast, which would narrow `portable`'s matmuls."""
    cuda = x.is_cuda
    kind = "cuda" if cuda else x.device.type
    if (cuda or torch.amp.is_autocast_available(kind)) and torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return on_device_of(x, function, *arguments)
    if not cuda:
        return function(*arguments)
    index = x.get_device()
    if torch._C._cuda_getDevice() != index:
        with torch.cuda.device(index):
            return on_device_of(x, function, *arguments)
    torch._C._cuda_setDevice(index)  # a new thread, such as autograd's, has no CUDA context until this call
    if torch._C._cuda_getCurrentRawStream(index) == PER_THREAD_STREAM and not torch.cuda.is_current_stream_capturing():
        # This handle names another stream in each thread, but torch's allocator and v3's tile counter would take them
        # for one. CUDA orders the default stream after all of them, and them after it.
        with torch.cuda.stream(torch.cuda.default_stream(index)):
            return function(*arguments)
    return function(*arguments)


@functools.cache
def launcher(module: str, name: str) -> Callable[..., Any]:
    """A function of one of flashtrio's modules, imported on first use: a CPU needs neither Triton nor CUDA."""
    return getattr(importlib.import_module(f".{module}", __package__), name)
