"""The compiler wrapper and its cache."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.backends import needs_nvrtc

pytestmark = needs_nvrtc


def program(body="*x = VALUE;", value=1):
    from flashtrio.jit.compiler import Program

    source = f'#include "value.cuh"\nextern "C" __global__ void set(int* x) {{ {body} }}'
    return Program("set.cu", {"set.cu": source, "value.cuh": f"#define VALUE {value}"}, "sm_90a")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    from flashtrio.jit import cache

    monkeypatch.setenv("FLASHTRIO_CACHE_DIR", str(tmp_path / "cache"))
    return cache


def test_a_compile_error_carries_the_compilers_message(cache):
    with pytest.raises(RuntimeError, match=r'(?s)compiling set\.cu.*"missing" is undefined'):
        cache.cached_cubin(program("*x = missing;"))


@pytest.mark.parametrize(("name", "folder"), [("FLASHTRIO_CACHE_DIR", "x"), ("XDG_CACHE_HOME", "x/flashtrio")])
def test_a_tilde_means_the_home_folder(cache, name, folder, tmp_path, monkeypatch):
    monkeypatch.delenv("FLASHTRIO_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(name, "~/x")
    assert cache.cache_dir() == tmp_path / folder


def test_the_second_request_is_read_from_disk(cache, monkeypatch):
    cubin = cache.cached_cubin(program())
    assert cubin.startswith(b"\x7fELF")
    monkeypatch.setattr(cache, "compile_program", None)
    assert cache.cached_cubin(program()) == cubin


def test_a_header_or_compiler_change_compiles_again(cache, monkeypatch):
    assert cache.cached_cubin(program()) != cache.cached_cubin(program(value=2))
    monkeypatch.setattr(cache, "compiler_version", lambda: "99.0")
    cache.cached_cubin(program())
    assert len(list(cache.cache_dir().iterdir())) == 3


@pytest.mark.parametrize("size", [0, 32, 500])
def test_a_truncated_file_is_replaced(cache, size):
    cubin = cache.cached_cubin(program())
    (path,) = cache.cache_dir().iterdir()
    path.write_bytes(path.read_bytes()[:size])
    assert cache.cached_cubin(program()) == cubin
    assert path.read_bytes().endswith(cubin)


EIGHT_AT_ONCE = """
import multiprocessing, warnings
from concurrent.futures import ProcessPoolExecutor
from flashtrio.jit import cache
from test_jit import program

forks = multiprocessing.get_context("fork")
gate, binary = forks.Barrier(8), cache.compile_program(program())

def compile_together(_):
    gate.wait(30)  # all have missed the cache, and now write at once
    return binary

def work(_):
    return all(cache.cached_cubin(program()) == binary.cubin for _ in range(20))

cache.compile_program = compile_together
warnings.filterwarnings("error", "flashtrio")
with ProcessPoolExecutor(8, forks) as pool:
    assert all(pool.map(work, range(8)))
"""


def test_eight_processes_at_once_leave_one_good_file(cache, monkeypatch):
    paths = os.pathsep.join(
        [str(Path(__file__).parent), str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / "src")]
    )
    environment = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", EIGHT_AT_ONCE], env=environment, timeout=90, check=True)
    assert [path.suffix for path in cache.cache_dir().iterdir()] == [".bin"]
    monkeypatch.setattr(cache, "compile_program", None)
    assert cache.cached_cubin(program()).startswith(b"\x7fELF")


def test_a_read_only_cache_still_serves_what_it_holds(cache, monkeypatch):
    """Permissions do not bind root, so the refusal is staged."""

    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    stored = cache.cached_cubin(program())
    monkeypatch.setattr(Path, "write_bytes", refuse)
    with pytest.warns(UserWarning, match="Permission denied"):
        assert cache.cached_cubin(program(value=2)) != stored
    monkeypatch.setattr(cache, "compile_program", None)
    assert cache.cached_cubin(program()) == stored


def test_an_unwritable_cache_warns_and_works(cache):
    cache.cache_dir().write_text("a file where the folder should be")
    with pytest.warns(UserWarning, match="FLASHTRIO_CACHE_DIR"):
        assert cache.cached_cubin(program()).startswith(b"\x7fELF")
