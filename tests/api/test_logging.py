"""What the library says about the kernel that it chose."""

import functools
import logging
import warnings

import pytest
import torch
from support.backends import needs_nvrtc
from support.checks import inputs

import flashtrio
from flashtrio.api import dispatch, platform, report


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch, caplog):
    monkeypatch.setattr(report, "SAID", set())
    monkeypatch.setattr(dispatch, "cached_choice", functools.cache(dispatch.choose_and_report))
    caplog.set_level(logging.INFO, "flashtrio")


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "flashtrio"]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_each_kind_of_call_is_logged_once(compiled, caplog):
    torch.compiler.reset()
    attend = torch.compile(flashtrio.attention, backend="eager", fullgraph=True) if compiled else flashtrio.attention
    for seqlen in (4, 5, 6):
        attend(*inputs(seqlen, seqlen, 8, torch.float64))
    attend(*inputs(4, 4, 8, torch.float64, value_dim=4), softcap=2.0)
    plain, capped = said(caplog)
    assert plain.startswith("portable runs torch.float64 on ")
    assert "with head dim 8\n  not v3: " in plain
    assert "it takes float16, bfloat16 and float32, not torch.float64" in plain
    assert "with head dims 8 and 4, softcap\n" in capped


def test_explain_logs_nothing(caplog):
    flashtrio.explain(*inputs(4, 4))
    assert said(caplog) == []


# v3 takes no bias at the head dims of the test, so those calls need Triton.
MISSING = {
    "a C compiler": ({"triton_can_build": lambda: False}, ("bias",), "portable", "C compiler"),
    "Triton": ({"installed": lambda module: False}, ("bias",), "portable", "triton package. Install"),
    "NVRTC": ({"nvrtc_fault": lambda: "it needs cuda-bindings"}, (), "v2", "cuda-bindings. Install"),
}


def pretend_to_be_an_h100(monkeypatch, **changes):
    whole = {"capability": lambda device: (9, 0), "is_hopper": lambda device: True, "interpreting": lambda: False}
    whole |= {"installed": lambda module: True, "triton_can_build": lambda: True, "nvrtc_fault": lambda: None}
    for name, probe in (whole | changes).items():
        monkeypatch.setattr(platform, name, probe)


@pytest.mark.parametrize("name", MISSING)
def test_a_gpu_that_lacks_software_takes_the_next_kernel_and_warns_once(name, monkeypatch):
    changes, features, kernel, words = MISSING[name]
    pretend_to_be_an_h100(monkeypatch, **changes)
    problems = [dispatch.Problem(torch.device("cuda"), torch.float16, size, size, features) for size in (192, 256)]
    with pytest.warns(UserWarning, match=words) as caught:
        assert [dispatch.cached_choice(problem, None).kernel for problem in problems] == [kernel, kernel]
    assert len(caught) == 1


@pytest.mark.parametrize(("capability", "dtype"), [(None, torch.float16), ((9, 0), torch.float64)])
def test_software_that_would_not_help_is_not_asked_for(capability, dtype, monkeypatch):
    changes = {"capability": lambda device: capability, "is_hopper": lambda device: capability == (9, 0)}
    pretend_to_be_an_h100(monkeypatch, installed=lambda module: False, **changes)
    with warnings.catch_warnings(action="error"):
        assert dispatch.cached_choice(dispatch.Problem(torch.device("cuda"), dtype, 64, 64), None).kernel == "portable"


def test_a_version_that_is_asked_for_may_still_use_tritons_cache(monkeypatch):
    pretend_to_be_an_h100(monkeypatch, triton_can_build=lambda: False)
    assert dispatch.choose(dispatch.Problem(torch.device("cuda"), torch.float16, 64, 64), 2).kernel == "v2"


@needs_nvrtc
@pytest.mark.parametrize(("most_axes", "kernel"), [(5, "v3"), (4, "v2"), (0, "v3")])
def test_varlen_leaves_v3_only_if_the_driver_refuses_just_its_map(most_axes, kernel, monkeypatch):
    def tensor_map(address, sizes, strides, box):
        if len(sizes) > most_axes:
            raise RuntimeError("CUDA_ERROR_INVALID_VALUE")
        return bytes(128)

    monkeypatch.setattr("flashtrio.jit.driver.tensor_map", tensor_map)
    pretend_to_be_an_h100(monkeypatch, varlen_map_fault=platform.varlen_map_fault.__wrapped__)
    plain = dispatch.Problem(torch.device("cuda"), torch.float16, 64, 64)
    assert dispatch.choose(plain, None).kernel == "v3"
    assert dispatch.choose(plain._replace(features=("varlen",)), None).kernel == kernel
