"""Without a GPU, v1 and v2 run in Triton's interpreter. That must be chosen before Triton is imported."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

pytest.register_assert_rewrite("checks")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
