"""`install`, as code that imports flash-attn sees it."""

import importlib
import pickle
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.backends import DEVICE

import flashtrio
from flashtrio.api import dispatch
from flashtrio.compat import install

SCRIPT = """
import flash_attn.bert_padding
from flash_attn import flash_attn_varlen_qkvpacked_func

tokens, indices, cu_seqlens, longest, _ = flash_attn.bert_padding.unpad_input(qkv, real)
out = flash_attn_varlen_qkvpacked_func(tokens, cu_seqlens, longest)
out = flash_attn.bert_padding.pad_input(out, indices, *real.shape)
"""


def state():
    modules = {name: module for name, module in sys.modules.items() if name.startswith("flash_attn")}
    return modules, list(sys.meta_path), [each.version for each in metadata.distributions(name="flash-attn")]


@pytest.fixture
def installed():
    """`shadow`, because a machine with a GPU may have the real packages."""
    before = state()
    with install(shadow=True):
        yield
    assert state() == before


@pytest.fixture
def real_package(tmp_path, monkeypatch):
    (tmp_path / "flash_attn").mkdir()
    for name in ("__init__.py", "bert_padding.py"):
        (tmp_path / "flash_attn" / name).write_text("REAL = True")
    monkeypatch.syspath_prepend(tmp_path)
    earlier = {name: sys.modules.pop(name) for name in state()[0]}
    yield
    for name in state()[0]:
        del sys.modules[name]
    sys.modules.update(earlier)


def test_a_script_that_unpads_gives_sdpas_result():
    qkv = torch.randn(2, 9, 3, 2, 16, device=DEVICE)
    real = torch.arange(9, device=DEVICE) < torch.tensor([[9], [5]], device=DEVICE)
    want = torch.nn.functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), real[:, None, None])
    names = {"qkv": qkv, "real": real}
    with install(shadow=True), mock.patch.object(dispatch, "launcher", wraps=dispatch.launcher) as launcher:
        exec(SCRIPT, names)
    launcher.assert_called_once()
    torch.testing.assert_close(names["out"][real], want.transpose(1, 2)[real], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("flash_attn", "flash_attn"),
        ("flash_attn.flash_attn_interface", "flash_attn.flash_attn_interface"),
        ("flash_attn.layers.rotary", "flash_attn.layers.rotary"),
        ("flash_attn_3", "flash_attn_3"),
        ("flash_attn_3.flash_attn_interface", "flash_attn_3.flash_attn_interface"),
        ("flash_attn_interface", "flash_attn_3.flash_attn_interface"),
    ],
)
def test_a_module_is_the_drop_in_itself(installed, name, ours):
    assert find_spec(name) is not None
    module = importlib.import_module(name)
    assert module is importlib.import_module(f"flashtrio.compat.{ours}")
    assert module.__name__ == module.__spec__.name == f"flashtrio.compat.{ours}"


def test_a_pickle_that_names_flash_attn_loads(installed):
    from flashtrio.compat.flash_attn.layers.rotary import RotaryEmbedding

    assert pickle.loads(b"cflash_attn.layers.rotary\nRotaryEmbedding\n.") is RotaryEmbedding


def test_a_module_that_we_lack_is_not_found(installed):
    assert find_spec("flash_attn.ops") is None
    with pytest.raises(ModuleNotFoundError, match=r"'flash_attn\.ops': flashtrio\.compat\.install\(\) stands in"):
        importlib.import_module("flash_attn.ops.triton.layer_norm")


def test_the_metadata_that_libraries_read(installed, tmp_path):
    assert metadata.version("flash_attn") == metadata.version("Flash-Attn") == "2.8.4"
    assert metadata.version("flash_attn_3") == "3.0.0"
    assert list(metadata.distributions(path=[str(tmp_path)])) == []
    with mock.patch.object(sys, "path", []):  # or it would read every installed package
        owners = metadata.packages_distributions()
    assert (owners["flash_attn"], owners["flash_attn_interface"]) == (["flash-attn"], ["flash-attn-3"])


@pytest.mark.filterwarnings("ignore:flash-attn-3 is installed")
@pytest.mark.parametrize("imported", [False, True], ids=["only-installed", "imported"])
def test_a_real_package_is_hidden_only_on_request(real_package, imported):
    if imported:
        importlib.import_module("flash_attn.bert_padding")
    before = state()
    with install(shadow=True):
        assert hasattr(importlib.import_module("flash_attn.bert_padding"), "pad_input")
    assert state() == before
    with pytest.warns(UserWarning, match="flash-attn is installed.*shadow=True"), install():
        assert importlib.import_module("flash_attn.bert_padding").REAL


@pytest.mark.skipif(bool(find_spec("flash_attn") or find_spec("flash_attn_interface")), reason="flash-attn is here")
@pytest.mark.filterwarnings("error")
def test_a_second_installation_does_not_take_the_first_for_the_real_package():
    with install() as first:
        module = importlib.import_module("flash_attn")
        with install():
            first.undo()
            assert importlib.import_module("flash_attn") is module
    assert find_spec("flash_attn") is None


def test_it_outlasts_its_result_and_the_process_ends_quietly():
    code = "import flashtrio.compat\nflashtrio.compat.install(shadow=True)\nimport flash_attn.bert_padding"
    source = Path(flashtrio.__file__).parents[1]
    ended = subprocess.run([sys.executable, "-c", code], cwd=source, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "Exception ignored" not in ended.stderr


def test_shadow_must_be_a_flag():
    with pytest.raises(TypeError, match="shadow must be True or False"):
        install(shadow="no")
