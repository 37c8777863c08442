"""The model of Hopper notices a kernel that leaves out a step."""

import pytest
from support.backends import needs_model
from support.checks import check_forward, inputs
from support.v3_tiles import forward_with

from flashtrio.v3.forward.config import WIDE_64

pytestmark = [needs_model, pytest.mark.usefixtures("hopper")]


@pytest.mark.parametrize(
    ("file", "step", "error", "symptom"),
    [
        ("consumer.cuh", "shared.v_pipeline.release_by_warp(v_state);", RuntimeError, "deadlock"),
        ("consumer.cuh", "shared.v_pipeline.wait(v_state);", AssertionError, "non-finite"),
        ("forward.cu", "wait_for_stores();", RuntimeError, "before its stores had left"),
    ],
)
def test_a_missing_step_is_reported(monkeypatch, file, step, error, symptom):
    from flashtrio.v3 import codegen
    from flashtrio.v3.forward import launch

    files = codegen.cuda_files(*codegen.SHARED, launch.FOLDER)
    assert step in files[file]
    monkeypatch.setattr(codegen, "cuda_files", lambda *_: files | {file: files[file].replace(step, "")})
    monkeypatch.setattr(launch, "_kernel", launch._kernel.__wrapped__)
    with forward_with(WIDE_64), pytest.raises(error, match=symptom):
        check_forward(3, *inputs(5, 600, batch=1, heads=1))
