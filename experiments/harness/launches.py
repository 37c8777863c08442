"""Recording the kernel launches that a function makes on an H100, on a machine that needs no GPU.

This patches the library for the rest of the process, and Triton's interpreter must be off.
"""

import functools
import hashlib
import struct
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from flashtrio.jit.cache import cached_cubin
from flashtrio.jit.compiler import Program

SMS = 132
ADDRESS = 2**40  # every tensor claims to be here, so that a launch's arguments are the same in every run


class Launch(NamedTuple):
    kernel: str
    source: str  # what the compiler is given, which is known without compiling
    compile: Callable[[], bytes]  # returns the cubin
    arguments: str  # the grid, threads, shared memory and arguments, without any names


def record(sample: Callable[[], None]) -> list[Launch]:
    launches: list[Launch] = []
    triton_run = JITFunction.run

    def cuda_kernel(program: Program, name: str, threads: int, shared_bytes: int) -> SimpleNamespace:
        def launch(blocks: int, argument: bytes, stream: int, overlaps: bool = False) -> None:
            arguments = f"{blocks} {threads} {shared_bytes} {argument.hex()}" + " overlaps" * overlaps
            launches.append(Launch(name, _text_of(program), functools.partial(cached_cubin, program), arguments))

        return SimpleNamespace(launch=launch)

    def run(kernel: JITFunction, *args: Any, grid: tuple[int, ...], warmup: bool, **options: Any) -> None:
        def compile_it() -> bytes:
            return triton_run(kernel, *args, grid=grid, warmup=True, **options).asm["cubin"]

        arguments = str(_described([grid, args, options]))
        launches.append(Launch(kernel.__name__, kernel.cache_key, compile_it, arguments))

    _pretend_to_be_an_h100()
    with mock.patch("flashtrio.jit.driver.Kernel", cuda_kernel), mock.patch.object(JITFunction, "run", run):
        sample()
    return launches


def machine_code(cubin: bytes) -> str:
    """A hash of a cubin's instructions and constants. The rest of the file holds names, which a rename changes."""
    (table,), (size, count, names_index) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<3H", cubin, 0x3A)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + size * index) for index in range(count)]
    names = sections[names_index][1]
    digest = hashlib.sha256()
    for name, start, length in sections:
        # Constant bank 4 is a table of addresses, which has an unused entry for every named constant.
        if cubin.startswith((b".text.", b".nv.constant0", b".nv.constant2", b".nv.constant3"), names + name):
            digest.update(cubin[start : start + length])
    return digest.hexdigest()[:16]


def _pretend_to_be_an_h100() -> None:
    replacements: dict[str, Any] = {
        "flashtrio.api.platform.is_hopper": lambda device: True,
        "flashtrio.api.platform.capability": lambda device: (9, 0),
        "flashtrio.v2.ablation.codegen.architecture": lambda device: "sm_90",
        "flashtrio.jit.driver.tensor_map": lambda *layout: hashlib.shake_128(repr(layout).encode()).digest(128),
        "flashtrio.jit.driver.stream_counter": lambda device, stream: ADDRESS,
        "torch.Tensor.data_ptr": lambda tensor: ADDRESS,
        "torch.cuda.get_device_properties": lambda device: SimpleNamespace(multi_processor_count=SMS),
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch._C._cuda_getCurrentRawStream": lambda device: 0,
    }
    for target, replacement in replacements.items():
        mock.patch(target, replacement, create=target.startswith("torch._C")).start()
    triton.knobs.compilation.disable_line_info = True
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )


def _text_of(program: Program) -> str:
    return repr((program.main, program.arch, sorted(program.files.items())))


def _described(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return str(argument.dtype), list(argument.shape), argument.stride()
    if isinstance(argument, TensorDescriptor):
        return _described([argument.base, argument.shape, argument.strides, argument.block_shape])
    if isinstance(argument, dict):
        return _described(list(argument.values()))
    if isinstance(argument, (tuple, list)):
        return [_described(each) for each in argument]
    return argument.value if isinstance(argument, triton.language.constexpr) else argument
