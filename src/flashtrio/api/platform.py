"""What this machine can run. Nothing here imports Triton or cuda-bindings before it is known to be there."""

import functools
import os
import shutil
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, TypeVar, cast

import torch

Probe = TypeVar("Probe", bound=Callable[..., Any])


def _untraced(probe: Probe) -> Probe:
    """Have torch.compile call a probe and keep the answer, instead of tracing into it.

    The attribute is what torch.compiler.assume_constant_result sets. Calling that would import Dynamo and Triton.
    """
    probe.__dict__["_dynamo_marked_constant"] = True
    return probe


def _asked_once(probe: Probe) -> Probe:
    cached = functools.cache(probe)

    @functools.wraps(probe)
    def answer(*arguments: Any) -> Any:
        return cached(*arguments)

    return _untraced(cast(Probe, answer))


@_untraced
def compiler_may_recompute() -> bool:
    """Whether the graph that is being traced has an activation memory budget, for the process or for a region."""
    from torch._functorch import config

    in_region = any("memory_budget" in key for key in torch.fx.traceback.get_current_meta().get("custom", ()))
    return in_region or config.activation_memory_budget < 1 or config.aggressive_recomputation


@_asked_once
def installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package is missing
        return False


@_asked_once
def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y") and installed("triton")


@_asked_once
def triton_can_build() -> bool:
    """Whether Triton compiles for a GPU here. It builds each kernel's launcher from C, against Python's headers."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    headers = os.path.exists(os.path.join(sysconfig.get_config_var("INCLUDEPY"), "Python.h"))
    return any(map(shutil.which, compilers)) and headers and installed("triton") and not interpreting()


@_asked_once
def interpreter_fault() -> str | None:
    """Why the installed interpreter cannot run our kernels, if it cannot."""
    if not installed("numpy"):
        return "Triton's interpreter needs numpy"
    import numpy
    import triton

    if triton.__version__.startswith("3.6.") and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0":
        return "Triton 3.6's interpreter cannot run loops under numpy 2.4 or later: upgrade Triton or downgrade numpy"
    return None


@_asked_once
def nvrtc_fault() -> str | None:
    """Why CUDA C++ cannot be compiled here, if it cannot."""
    try:
        from ..jit.compiler import compiler_version

        compiler_version()
    except (ImportError, OSError, RuntimeError) as error:
        return f"it needs cuda-bindings and NVRTC, which torch's CUDA wheels bring ({error})"
    return None


@_asked_once
def capability(device: torch.device) -> tuple[int, int] | None:
    """The compute capability of an NVIDIA GPU; None for any other device."""
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return None
    return torch.cuda.get_device_capability(device)


@_asked_once
def is_hopper(device: torch.device) -> bool:
    """A probe of its own, because Dynamo cannot trace `!=` on a tuple that a probe returned."""
    return capability(device) == (9, 0)
