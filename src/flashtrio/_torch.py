"""How torch's modes bear on a call: tracing, autocast, devices and streams. Every private torch API is used here."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._library.autograd import make_autograd_impl
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

Returned = TypeVar("Returned")
Function = TypeVar("Function", bound=Callable[..., Any])
Given = TypeVar("Given", Tensor, Tensor | None)

any_autocast_enabled = torch._C._is_any_autocast_enabled
in_function_mode = torch._C._is_torch_function_mode_enabled
any_requires_grad = torch._C._any_requires_grad
assert_async = torch._assert_async
without_dynamo = torch._disable_dynamo  # It is torch.compiler.disable, but imports Dynamo only when first called.


def _keys(*names: str) -> int:
    keys = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr() for name in names)
    return functools.reduce(int.__or__, keys)


# Whatever gives an op another meaning shows as a dispatch key. On a tensor: meta, fake, batched, functional, lazily
# negated or conjugated. On a thread: dispatch modes, jit tracing, torch.func. Listing the harmless keys instead sends
# the unknown to the dispatcher too.
SPECIAL_TENSOR = ~_keys("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView")
SPECIAL_THREAD = ~_keys("BackendSelect", "ADInplaceOrView")
# With these keys, nothing stands between an op's autograd kernel and its body. That is how compiled code calls an op.
ONLY_AUTOGRAD = (_keys("CUDA", "AutogradCUDA"), _keys("CPU", "AutogradCPU"))
ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
AUTOCAST_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
EMPTY_STRIDED = [getattr(torch._C._dynamo.guards, f"_empty_strided_{kind}") for kind in ("cpu", "cuda")]
PER_THREAD_STREAM = 2  # cudaStreamPerThread


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether nothing traces, transforms or watches the call, so that it may bypass torch's dispatcher.

    The dispatcher costs the host more time than the launch does.
    """
    if (
        torch.compiler.is_compiling()  # This comes first, so that Dynamo reads no further.
        or in_function_mode()
        or torch._C._dispatch_tls_local_include_set().raw_repr() & SPECIAL_THREAD
    ):
        return False
    return are_ordinary(*tensors)


def in_a_mode() -> bool:
    """Whether something traces or watches the call that a `recogniser` would not notice."""
    return torch.compiler.is_compiling() or in_function_mode() or in_forward_mode()


def recogniser(*tensors: Tensor) -> Callable[..., bool]:
    """A test, in one call, of whether other tensors have these ones' types, layouts, devices and dispatch keys.

    The keys include those of the thread, so the test also fails once a dispatch mode, a transform or autocast is on.
    It fails too if it is given one tensor twice.
    """
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def are_ordinary(*tensors: Tensor | None) -> bool:
    """Whether these are tensors in the memory of a CPU or a CUDA GPU, with no subclass or wrapper."""
    for x in tensors:
        if x is not None and (type(x) not in ORDINARY_TYPES or torch._C._dispatch_keys(x).raw_repr() & SPECIAL_TENSOR):
            return False
    return True


def in_functorch_grad() -> bool:
    """Whether the call is inside torch.func.grad or its kin, outside torch.compile."""
    if torch.compiler.is_compiling():
        return False
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key() == torch._C._functorch.TransformType.Grad for level in levels)


def in_forward_mode() -> bool:
    """Whether any tensor may carry a tangent, under torch.func.jvp and its kin or in a dual level."""
    return forward_ad._current_level >= 0


def has_tangent(x: Tensor | None) -> bool:
    return in_forward_mode() and x is not None and forward_ad.unpack_dual(x).tangent is not None


def add_autograd_kernels(*ops: Any) -> None:
    """Replaces the kernel by which each custom op enters autograd, for two reasons.

    torch lets a custom op drop a tangent without a word, which gives a derivative of zero. These then raise.
    And torch's kernel always goes through the dispatcher a second time, which costs the host more than a launch does.
    """
    for op in ops:
        kernel = functools.partial(_enter, make_autograd_impl(op._opoverload, op), without_dynamo(op._init_fn))
        for device in ("CPU", "CUDA", "MPS", "XPU", "PrivateUse1"):
            op._lib.impl(op._name, kernel, f"Autograd{device}", with_keyset=True)


def _enter(kernel: Callable[..., Any], body: Callable[..., Any], keys: Any, *arguments: Any) -> Any:
    if in_forward_mode() and any(isinstance(x, Tensor) and has_tangent(x) for x in arguments):
        raise NotImplementedError(
            "a forward-mode tangent reached a flashtrio op in a graph that was exported, traced or compiled without "
            "one. Call the original module, or put torch.func.jvp inside the compiled function"
        )
    if keys.raw_repr() not in ONLY_AUTOGRAD or (torch.is_grad_enabled() and any_requires_grad(*arguments)):
        return kernel(keys, *arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return body(*arguments)


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def constant_while_tracing(function: Function) -> Function:
    """Has torch.compile call the function and keep the answer, instead of tracing into it.

    The attribute is what torch.compiler.assume_constant_result sets. Calling that would import Dynamo and Triton.
    """
    function.__dict__["_dynamo_marked_constant"] = True
    return function


@constant_while_tracing
def compiler_may_recompute() -> bool:
    """Whether the graph that is being traced has an activation memory budget, for the process or for a region."""
    from torch._functorch import config

    in_region = any("memory_budget" in key for key in torch.fx.traceback.get_current_meta().get("custom", ()))
    return in_region or config.activation_memory_budget < 1 or config.aggressive_recomputation


def add_flop_formulas(formulas: dict[Any, Callable[..., int]]) -> None:
    """Adds formulas, which take an op's own arguments, to the FLOP counters that are running and to later ones.

    Registering them on import would import Triton, before a program can ask for its interpreter.
    """
    if (module := sys.modules.get("torch.utils.flop_counter")) is None:
        return
    modes: list[Any] = _get_current_dispatch_mode_stack()
    counters = [mode.counter for mode in modes if type(mode) is module._FlopCounterMode]
    for owner in (module, *counters):
        for op, formula in formulas.items():
            owner.flop_registry.setdefault(op, formula)


def is_dtensor(x: Tensor | None) -> bool:
    """It avoids isinstance, for which every program would have to import DTensor."""
    return hasattr(x, "device_mesh")


def dynamo_comptime() -> Any:
    """Dynamo's hook for looking at a graph while it is traced. Importing it loads Dynamo."""
    from torch._dynamo.comptime import comptime

    return comptime


def expect_builtin_abs(x: Tensor) -> None:
    """Raises, or in Dynamo breaks the graph, unless Dynamo has made `x` by Python's `abs`."""
    fault = "a score_mod or mask_mod used a value that did not come from its own arguments"
    if not torch.compiler.is_dynamo_compiling():
        raise ValueError(fault)
    dynamo_comptime()(_break_unless_abs)


def _break_unless_abs(context: Any) -> None:
    if context.get_local("x").as_proxy().node.target.__name__ != "abs":
        context.graph_break()


def version_of(x: Tensor) -> int | None:
    """A number that each change in place raises. A tensor made under torch.inference_mode() has none."""
    return None if x.is_inference() else x._version


def is_view(x: Tensor) -> bool:
    return x._base is not None


def savable(x: Tensor | None) -> Tensor | None:
    """Autograd cannot save a tensor that was made under torch.inference_mode(), so it gets a copy."""
    if x is None or not x.is_inference():
        return x
    unexpanded = x[tuple(slice(1) if stride == 0 else slice(None) for stride in x.stride())]
    return unexpanded.clone().expand(x.shape)


def current_stream(device: int) -> int:
    """The stream's handle, as torch's compiled code finds it. torch.cuda.current_stream takes many times as long."""
    return torch._C._cuda_getCurrentRawStream(device)


@functools.lru_cache(maxsize=1024)
def allocator(device: int, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Tensor]:
    """It makes an empty contiguous tensor as torch's compiled code does, in half the time of `new_empty`.

    `device` is -1 for the CPU. Any other is a CUDA device, which must be current when a tensor is made.
    """
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return functools.partial(EMPTY_STRIDED[device >= 0], shape, strides, dtype)


def on_device_of(x: Tensor, function: Callable[..., Returned], *arguments: Any) -> Returned:
    """Call `function` with x's device current, and without autocast, which would narrow `portable`'s matmuls."""
    kind = "cuda" if x.is_cuda else x.device.type
    if (kind == "cuda" or torch.amp.is_autocast_available(kind)) and torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return launch_on(x, function, *arguments)
    return launch_on(x, function, *arguments)


def launch_on(x: Tensor, function: Callable[..., Returned], *arguments: Any) -> Returned:
    """Call `function`, which autocast has no effect on, with x's device current."""
    if not x.is_cuda:
        return function(*arguments)
    index = x.get_device()
    if torch._C._cuda_getDevice() != index:
        with torch.cuda.device(index):
            return launch_on(x, function, *arguments)
    torch._C._cuda_setDevice(index)  # a new thread, such as autograd's, has no CUDA context until this call
    if torch._C._cuda_getCurrentRawStream(index) == PER_THREAD_STREAM and not torch.cuda.is_current_stream_capturing():
        # This handle names another stream in each thread, but torch's allocator and v3's tile counter would take them
        # for one. CUDA orders the default stream after all of them, and them after it.
        with torch.cuda.stream(torch.cuda.default_stream(index)):
            return function(*arguments)
    return function(*arguments)


def autocast_inputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Under autocast, attention takes its inputs as a matmul does."""
    if any_autocast_enabled() or torch.is_autocast_enabled("mps"):  # "any" leaves that one out
        return autocast(q), autocast(k), autocast(v)
    return q, k, v


def autocast_like(cache: Tensor, x: Given) -> Given:
    """A cache is not cast, so under autocast what meets it takes its dtype. Beside e4m3 it takes autocast's."""
    if isinstance(x, Tensor) and isinstance(cache, Tensor) and x.dtype != cache.dtype:
        if cache.dtype == torch.float8_e4m3fn:
            return autocast(x)
        kind = x.device.type
        if (
            x.dtype in AUTOCAST_DTYPES
            and cache.dtype in AUTOCAST_DTYPES
            and kind != "meta"
            and torch.is_autocast_enabled(kind)
        ):
            return x.to(cache.dtype)
    return x


def autocast(x: Tensor, shape_only: bool = False) -> Tensor:
    """`x` in autocast's dtype, if that is on for its device. With `shape_only`, a stand-in that costs no copy.

    What is no valid input passes through, for the checks to name.
    """
    if not isinstance(x, Tensor) or x.dtype not in AUTOCAST_DTYPES or x.is_nested or x.layout != torch.strided:
        return x
    kind = x.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return x
    dtype = torch.get_autocast_dtype(kind)
    if shape_only:
        return x.new_empty((), dtype=dtype).requires_grad_(x.requires_grad).expand(x.shape)
    return x.to(dtype)
