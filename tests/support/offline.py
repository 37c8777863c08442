"""Compiling the Triton kernels for a GPU that is not there. Needs a process without TRITON_INTERPRET."""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend, nvidia
from triton.runtime.jit import JITFunction


class AbsentGpu:
    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return self.arch  # Triton keeps one cache for each device

    def get_current_stream(self, device):
        return 0


class Allocated(Exception):
    """Carries a kernel's needs out of the compiler once its shared memory is allocated."""


def stop_after_allocating(backend, module, *rest, make_llir=CUDABackend.make_llir):
    """Lowering to LLVM, LLVM itself and ptxas take most of the time, and change neither answer."""

    def stop(passes, *arguments):
        passes.run(module, "allocate")
        text = str(module)
        matmul = "wgmma" if "warp_group_dot" in text else "mma.sync" if "nvidia_mma" in text else None
        raise Allocated({"shared": module.get_int_attr("ttg.shared"), "matmul": matmul})

    with mock.patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", stop):
        make_llir(backend, module, *rest)


@contextlib.contextmanager
def compiling_for(arch, names, fully=False):
    """Inside, no kernel runs. Those in `names` are compiled once, and their needs added to the list that this yields.

    These are the bytes of shared memory and the matrix instruction. `fully` adds registers and spills.
    """
    needs, waiting, run = [], set(names), JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        if self.__name__ not in waiting:
            return
        waiting.remove(self.__name__)
        try:
            with (
                contextlib.nullcontext()
                if fully
                else mock.patch.object(CUDABackend, "make_llir", stop_after_allocating)
            ):
                found = resources(run(self, *args, grid=grid, warmup=True, **options))
        except Allocated as allocated:
            (found,) = allocated.args
        needs.append({"kernel": self.__name__} | found)

    triton.runtime.driver.set_active(AbsentGpu(arch))
    with mock.patch.object(JITFunction, "run", compile_only):
        yield needs


def matmul_in(code):
    return next((instruction for instruction in ("wgmma", "mma.sync") if instruction in code), None)


def resources(kernel):
    """Registers are for each thread, and the bytes of stack are spills."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
    shared, matmul = kernel.metadata.shared, matmul_in(kernel.asm["ptx"])
    return {"shared": shared, "matmul": matmul, "registers": registers, "stack": stack}
