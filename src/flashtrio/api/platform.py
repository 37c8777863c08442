"""What this machine can run. Nothing here imports Triton or cuda-bindings before it is known to be there."""

import functools
from importlib.util import find_spec

import torch


@functools.cache
def installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package is missing
        return False


@functools.cache
def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter. Like Triton, this reads TRITON_INTERPRET once."""
    if not installed("triton"):
        return False
    from ..tiles.target import interpreted

    return interpreted()


@functools.cache
def interpreter_fault() -> str | None:
    """Why the installed interpreter cannot run our kernels, if it cannot."""
    import triton

    if not installed("numpy"):
        return "Triton's interpreter needs numpy"
    import numpy

    if triton.__version__.startswith("3.6.") and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0":
        return "Triton 3.6's interpreter cannot run loops under numpy 2.4 or later: upgrade Triton or downgrade numpy"
    return None


@functools.cache
def capability(device: torch.device) -> tuple[int, int] | None:
    """The compute capability of an NVIDIA GPU; None for any other device."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return torch.cuda.get_device_capability(device)
