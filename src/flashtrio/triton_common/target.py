"""What Triton is about to run on."""

import functools

import torch
import triton
from torch import Tensor


def interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


def is_hopper() -> bool:
    """Whether the current device has the shared memory and the copy engine (TMA) that the tuned configs assume.

    The interpreter counts as one, so that a CPU runs the same tiles.
    """
    return interpreted() or triton.runtime.driver.active.get_current_target().arch == 90


def processors(x: Tensor) -> int:
    """How many SMs x's card has. The interpreter counts as an H100."""
    return _processors(x.get_device()) if x.is_cuda else 132


@functools.cache
def _processors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
