"""Which versions this machine can test. Cases are written once and parametrised with these."""

import os
import shutil
import sys

import pytest
import torch

from flashtrio.api.platform import installed, interpreter_fault

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
CAPABILITY = torch.cuda.get_device_capability() if GPU else (0, 0)
HALVES = [torch.float16, torch.bfloat16]
EVERY_CASE = GPU or bool(os.environ.get("FLASHTRIO_SLOW_TESTS"))


def needs_package(present, reason):
    """In CI these tests run regardless, so a missing package fails the run."""
    return pytest.mark.skipif(not present and not os.environ.get("CI"), reason=reason)


needs_gpu = pytest.mark.skipif(not GPU, reason="needs a CUDA GPU")
needs_hopper = pytest.mark.skipif(CAPABILITY != (9, 0), reason="needs a Hopper GPU")
needs_nvrtc = needs_package(installed("cuda.bindings"), "needs cuda-bindings and NVRTC")
needs_triton = needs_package(installed("triton"), "needs Triton")
runs_triton = needs_package(
    installed("triton") and (CAPABILITY >= (8, 0) if GPU else not interpreter_fault()),
    "needs Triton, with a GPU from Ampere on or a working interpreter",
)
needs_model = pytest.mark.skipif(
    GPU
    or not (os.environ.get("CI") or (sys.platform == "linux" and shutil.which("g++") and installed("cuda.bindings"))),
    reason="the model of Hopper runs where there is no GPU, and needs Linux, g++ and cuda-bindings",
)
runs_v3 = needs_hopper if GPU else needs_model

PORTABLE = pytest.param("portable", id="portable")
V1 = pytest.param(1, id="v1", marks=runs_triton)
V2 = pytest.param(2, id="v2", marks=runs_triton)
V3 = pytest.param(3, id="v3", marks=runs_v3)  # conftest.py brings the model

every_version = pytest.mark.parametrize("version", [PORTABLE, V1, V2, V3])
general_versions = pytest.mark.parametrize("version", [PORTABLE, V1, V2])  # any head dim
featured_versions = pytest.mark.parametrize("version", [PORTABLE, V2, V3])  # windows, packed sequences and the rest
V2_TRITON, V2_CUDA = pytest.param("v2-triton", marks=runs_triton), pytest.param("v2-cuda", marks=[runs_triton, runs_v3])
DECODERS = PORTABLE, V2_TRITON, V2_CUDA, V3
every_decoder = pytest.mark.parametrize("version", DECODERS, indirect=True)  # see conftest.py
both_halves = pytest.mark.parametrize("dtype", HALVES, ids=["fp16", "bf16"])
causal_or_not = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


def needs_memory(gigabytes):
    enough = GPU and torch.cuda.get_device_properties(0).total_memory >= gigabytes * 1e9
    return pytest.mark.skipif(not enough, reason=f"needs a GPU with {gigabytes} GB")


def kernels_need_gpu(version, unless=False):
    """For a case that the interpreter and the model can run, but that CI has no time for."""
    if version != "portable" and not (EVERY_CASE or unless):
        pytest.skip("slow without a GPU: set FLASHTRIO_SLOW_TESTS=1")


def v3_needs_gpu(version, unless=False):
    """The same for v3 alone, since the model takes seconds to build each kernel."""
    kernels_need_gpu(version, unless or version != 3)


def hurried(version):
    """Whether the version runs in Triton's interpreter with little time. Its cost goes with the number of tiles."""
    return version in (1, 2) and not EVERY_CASE


def take_turns(version, causal, index):
    """In a hurry, v1 runs the case with this index causal and v2 does not, or the reverse. So every pair occurs."""
    if hurried(version):
        kernels_need_gpu(version, unless=(version + causal + index) % 2 == 0)


def name_of(version):
    """The version's key in dispatch.KERNELS."""
    return version if version == "portable" else f"v{version}"
