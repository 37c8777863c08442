"""The rules of docs/architecture.md."""

import ast
import re
import sys
from collections import namedtuple
from functools import partial
from importlib.util import resolve_name
from pathlib import Path

import pytest
import torch
from support.backends import DEVICE, runs_v3

import flashtrio
from flashtrio.api import dispatch
from flashtrio.params import AttentionParams

LIBRARY = Path(flashtrio.__file__).parent
ROOT = Path(__file__).parents[2]
SOURCES = sorted(path for path in LIBRARY.rglob("*") if path.suffix in (".py", ".cu", ".cuh"))
# A package may import only from the layers below its own. It may not import its neighbours in a layer.
LAYERS = [
    ["plots"],
    ["experiments"],
    ["compat", "ring", "reference"],
    ["api"],
    ["v1", "v2", "v3", "decode", "portable", "sparse"],
    ["triton_common", "cuda_common", "jit"],
    ["mods"],
    ["params"],
    ["_torch", "layout", "low_bits"],
]
DEPTH = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}


def package_of(module):
    first, *rest = module.split(".")
    return (rest or [None])[0] if first == "flashtrio" else first


def wrong_imports(module, source):
    """`module` ends in __init__ if it is a package."""
    own, imported = package_of(module), []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            imported += [f"{base}.{alias.name}" for alias in node.names]
    others = [name for name in imported if package_of(name) in DEPTH and package_of(name) != own]
    return [name for name in others if DEPTH[package_of(name)] <= DEPTH[own]]


@pytest.mark.parametrize("folder", [LIBRARY, ROOT / "experiments", ROOT / "notebooks/plots"], ids=lambda x: x.name)
def test_imports_run_one_way(folder):
    files = [file for file in folder.rglob("*.py") if file != LIBRARY / "__init__.py"]
    modules = {".".join(file.relative_to(folder.parent).with_suffix("").parts): file.read_text() for file in files}
    assert len(modules) > 5
    assert {module: wrong for module, text in modules.items() if (wrong := wrong_imports(module, text))} == {}


@pytest.mark.parametrize("line", ["from ..api import ops", "from .. import v1", "import flashtrio.decode.config"])
def test_an_import_upwards_or_sideways_is_noticed(line):
    assert wrong_imports("flashtrio.v2.forward", line)


def test_private_torch_calls_stand_in_one_file():
    private = re.compile(r"\btorch\.(\w+\.)*_[a-zA-Z]|from torch[\w.]* import _|forward_ad\._")
    assert [file.name for file in SOURCES if private.search(file.read_text())] == ["_torch.py"]


def test_an_option_is_named_in_few_files():
    named = [file for file in SOURCES if "compat" not in file.parts and "softcap" in file.read_text().lower()]
    assert len(named) <= 12, named


@runs_v3
@pytest.mark.parametrize("training", [False, True])
def test_a_forward_call_passes_through_few_files(hopper, training):
    q = torch.randn(1, 32, 1, 64, dtype=torch.bfloat16, device=DEVICE, requires_grad=training)
    call, files = partial(flashtrio.attention, q, q, q, causal=True), set()
    call()  # The first call also compiles.
    sys.setprofile(lambda frame, event, argument: files.add(Path(frame.f_code.co_filename)))
    try:
        call()
    finally:
        sys.setprofile(None)
    ours = {file.relative_to(LIBRARY).as_posix() for file in files if file.is_relative_to(LIBRARY)}
    assert "v3/forward/launch.py" in ours
    assert len(ours | {"jit/driver.py"}) <= 8, ours  # The model of Hopper stands in for the driver.


@pytest.mark.parametrize("version", [None, 1, 2, 3, "portable"])
def test_a_new_option_is_refused_until_a_kernel_lists_it(version, monkeypatch):
    fields = {**AttentionParams(1.0)._asdict(), "temperature": 2.0}
    params = namedtuple("WithNewOption", fields)(**fields)
    monkeypatch.setattr(dispatch, "FEATURES", dispatch.features_in(type(params)))
    q = torch.zeros(1, 32, 1, 64, dtype=torch.float16, device=DEVICE)
    with pytest.raises(ValueError, match="it takes no temperature"):
        dispatch.select(q, q, q, params, dispatch.problem_of(q, q, params), version, eager=True)


def test_an_option_that_a_kernel_no_longer_lists_is_refused(monkeypatch):
    portable = dispatch.KERNELS["portable"]
    monkeypatch.setitem(dispatch.KERNELS, "portable", portable._replace(supports=portable.supports - {"softcap"}))
    monkeypatch.setattr(dispatch, "cached_choice", dispatch.choose)
    q = torch.zeros(1, 4, 1, 8, dtype=torch.float64)
    with pytest.raises(ValueError, match="it takes no softcap"):
        flashtrio.attention(q, q, q, softcap=1.0)


def test_a_cache_call_is_held_to_the_decoding_kernels_list():
    problem = dispatch.Problem(torch.device(DEVICE), torch.float16, 64, 64, ("bias",))
    assert "it takes no bias" not in dispatch.unsupported_reasons("v2", problem)
    over_a_cache = problem._replace(features=("bias", dispatch.KV_CACHE))
    assert "it takes no bias" in dispatch.unsupported_reasons("v2", over_a_cache)
