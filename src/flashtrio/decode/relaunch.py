"""Launching a Triton kernel again without Triton's search for the compiled form, which takes longer than the launch."""

from collections.abc import Callable
from typing import Any

from triton.compiler import CompiledKernel

from .._torch import current_stream


def relauncher(kernel: Any, grid: tuple[int, ...], device: int, **options: Any) -> Callable[..., None]:
    """Returns `kernel[grid]`, for calls that pass the same numbers, and tensors of the same dtypes and alignment."""
    compiled = None

    def launch(*arguments: Any) -> None:
        nonlocal compiled
        if compiled is not None:
            compiled(*arguments, stream=current_stream(device))
        elif isinstance(found := kernel[grid](*arguments, **options), CompiledKernel):  # The interpreter has none.
            compiled = found[(*grid, 1, 1)[:3]]

    return launch
