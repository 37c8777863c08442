"""Without a GPU, v1 and v2 run in Triton's interpreter. That must be chosen before Triton is imported."""

import contextlib
import os

import pytest
import torch
from hopper_model import as_hopper

from flashtrio.api.platform import installed

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

pytest.register_assert_rewrite("support")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Each worker holds a CUDA context and its tests' tensors."""
    cores = os.cpu_count() or 1
    return min(cores, 12, torch.cuda.get_device_properties(0).total_memory // 2**32 or 1) if GPU else min(cores, 12)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_plans_from_other_tests():
    from support.plans import forget_plans

    forget_plans()


@pytest.fixture(autouse=True)
def room_for_other_workers():
    """Otherwise each worker would keep the memory of its largest test."""
    yield
    if GPU and torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """The shortcuts halve the time of v1 and v2 without a GPU."""
    if GPU or not installed("triton"):
        return
    from support.interpreter import SHORTCUTS

    for owner, name, shortcut in SHORTCUTS:
        monkeypatch.setattr(owner, name, shortcut)


@pytest.fixture
def hopper():
    """The card, or else its model."""
    with contextlib.nullcontext() if GPU else as_hopper():
        yield


@pytest.fixture(autouse=True)
def hopper_for_v3(request):
    if hasattr(request.node, "callspec") and request.node.callspec.params.get("version") == 3:
        request.getfixturevalue("hopper")


@pytest.fixture
def version(request, monkeypatch):
    """For a KV cache. v2 runs only its Triton kernel, or its CUDA kernel wherever that applies."""
    if request.param == "v2-triton":
        monkeypatch.setattr("flashtrio.decode.forward.cuda_config", lambda problem, sms: None)
    elif request.param == "v2-cuda":
        request.getfixturevalue("hopper")
    return request.param if request.param in ("portable", 3) else 2


@pytest.fixture
def two_sms(hopper, monkeypatch):
    """v3 launches two thread blocks, so that even on small inputs each takes job after job."""
    monkeypatch.setattr("flashtrio.v3.arguments.processors", lambda device: 2)
