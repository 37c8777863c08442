"""What this machine can run. Nothing here imports Triton or cuda-bindings before it is known to be there."""

import functools
import os
import shutil
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, TypeVar, cast

import torch

from .._torch import constant_while_tracing

NO_TRITON = "it needs the triton package"
NO_COMPILER = "Triton needs a C compiler, such as gcc, and Python's headers"
Probe = TypeVar("Probe", bound=Callable[..., Any])


def _asked_once(probe: Probe) -> Probe:
    cached = functools.cache(probe)

    @functools.wraps(probe)
    def answer(*arguments: Any) -> Any:
        return cached(*arguments)

    return constant_while_tracing(cast(Probe, answer))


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
    folders = sysconfig.get_config_var("INCLUDEPY"), sysconfig.get_path("include")
    headers = any(os.path.exists(os.path.join(folder, "Python.h")) for folder in folders)
    tools = os.name == "nt" or (any(map(shutil.which, compilers)) and headers)  # Triton for Windows brings its own.
    return tools and installed("triton") and not interpreting()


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
def varlen_map_fault() -> str | None:
    """Why v3 cannot address varlen sequences here, if it cannot."""
    from ..v3.arguments import driver_refuses_varlen_maps

    return "this CUDA driver refuses its tensor map for varlen sequences" if driver_refuses_varlen_maps() else None


def triton_fault(device: torch.device) -> str | None:
    """Why our Triton kernels cannot run on the device, if they cannot."""
    if not installed("triton"):
        return NO_TRITON
    if interpreting() and device.type in ("cpu", "cuda"):
        return interpreter_fault()
    if (capability(device) or (0, 0)) < (8, 0):
        return f"it needs an NVIDIA GPU from Ampere on (or TRITON_INTERPRET=1), and the tensors are on {_named(device)}"
    return None


def hopper_fault(device: torch.device) -> str | None:
    """Why our CUDA kernels for Hopper cannot run on the device, if they cannot."""
    if not is_hopper(device):
        return f"it needs a Hopper GPU (compute capability 9.0), and the tensors are on {_named(device)}"
    return nvrtc_fault()


def missing_software(device: torch.device) -> list[str]:
    """The faults that keep a kernel from a GPU that could run it, and that an installation would cure."""
    if (capability(device) or (0, 0)) < (8, 0):
        return []
    nvrtc = nvrtc_fault() if is_hopper(device) else None
    return [NO_TRITON, NO_COMPILER] + ([nvrtc] if nvrtc else [])


def _named(device: torch.device) -> str:
    found = capability(device)
    return f"{device}, of compute capability {found[0]}.{found[1]}" if found else str(device)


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
