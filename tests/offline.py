"""Compiling the Triton kernels for a GPU that is not there. Needs a process without TRITON_INTERPRET."""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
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


@contextlib.contextmanager
def compiling_for(arch):
    """Inside, a launch only compiles, and adds the result to the list that this yields."""
    compiled, run = [], JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        compiled.append(run(self, *args, grid=grid, warmup=True, **options))

    triton.runtime.driver.set_active(AbsentGpu(arch))
    with mock.patch.object(JITFunction, "run", compile_only):
        yield compiled


def resources(kernel):
    """Registers for each thread, bytes of stack (spills) and bytes of shared memory."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", report).groups()
    return {"registers": int(registers), "stack": int(stack), "shared": kernel.metadata.shared}
