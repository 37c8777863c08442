"""Without a GPU, v1 and v2 run in Triton's interpreter. That must be chosen before Triton is imported."""

import os

import pytest
import torch

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

pytest.register_assert_rewrite("checks", "fp8")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Each worker holds a CUDA context and its tests' tensors."""
    cores = os.cpu_count() or 1
    return min(cores, 12, torch.cuda.get_device_properties(0).total_memory // 2**32 or 1) if GPU else min(cores, 12)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def hopper():
    from fp8 import card_or_model

    with card_or_model():
        yield
