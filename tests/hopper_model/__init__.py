"""A model of Hopper that runs the real CUDA sources on CPU tensors, so that their logic is tested without a GPU.

It has the operand layouts, swizzles and barriers, and the FP8 accumulator's lost bits. Asynchronous work happens as
late as the program allows, so a missing wait gives a wrong result, and a deadlock is reported. It knows nothing of
time, registers, fences or what ptxas does, and so does not replace a run on the card.
"""

import contextlib
import ctypes
import functools
import struct
from types import SimpleNamespace
from unittest import mock

import torch

from flashtrio.api.dispatch import cached_choice
from flashtrio.api.plans import CACHE_PLANS, PLANS

from .build import library_of

PROCESSORS = 2  # There are few, so that each thread block takes several work tiles.


class Kernel:
    """Stands in for flashtrio.jit.driver.Kernel."""

    def __init__(self, program, name, threads, shared_bytes):
        self.name, self.threads, self.shared_bytes = name, threads, shared_bytes
        library = ctypes.CDLL(str(library_of(program, name)))
        self._launch, self.last_matrix_wavefronts = library.launch, library.last_matrix_wavefronts
        self._launch.restype = ctypes.c_char_p

    def launch(self, blocks, argument, stream, overlaps=False):
        if fault := self._launch(blocks, self.threads, self.shared_bytes, argument, len(argument)):
            raise RuntimeError(f"{self.name}: {fault.decode()}")


def tensor_map(address, sizes, byte_strides, box):
    """Refuses what cuTensorMapEncodeTiled would."""
    assert all(number % 16 == 0 for number in (address, *byte_strides))
    assert min(sizes) > 0
    assert 2 * box[0] in (64, 128)
    assert max(box) <= 256
    assert max(byte_strides) < 2**40
    return struct.pack("<12q32x", address, *(*sizes, 1)[:5], *(*byte_strides, 0)[:4], *box[:2])


@functools.cache
def _counter():
    return torch.zeros(1, dtype=torch.int32)


@contextlib.contextmanager
def as_hopper():
    """Inside, the library takes the CPU for a Hopper card, and v3's launches go to the model.

    Calls with few queries may then choose a Triton kernel, so set TRITON_INTERPRET=1 before Triton is imported.
    """
    replacements = {
        "flashtrio.jit.driver.Kernel": Kernel,
        "flashtrio.jit.driver.tensor_map": tensor_map,
        "flashtrio.jit.driver.stream_counter": lambda device, stream: _counter().data_ptr(),
        "flashtrio.api.platform.is_hopper": lambda device: True,
        "torch.cuda.get_device_properties": lambda device: SimpleNamespace(multi_processor_count=PROCESSORS),
        "torch._C._cuda_getCurrentRawStream": lambda device: 0,
        "torch.cuda.is_current_stream_capturing": lambda: False,
    }
    _counter().zero_()
    with contextlib.ExitStack() as stack:
        for forget in (cached_choice.cache_clear, PLANS.clear, CACHE_PLANS.clear):
            forget()
            stack.callback(forget)
        for target, replacement in replacements.items():
            stack.enter_context(mock.patch(target, replacement, create=target.startswith("torch._C")))
        yield
    assert _counter().item() == 0, "a kernel left its tile scheduler's counter above zero"
