"""A result goes stale when the machine code or the launches that it measured change, and only then."""

import json
import shutil
from pathlib import Path

import pytest
from support.backends import GPU, needs_nvrtc, needs_triton

from experiments.__main__ import EXPERIMENTS
from experiments.harness import fingerprint, store
from experiments.harness.samples import SAMPLES
from experiments.harness.syntax import syntax_hash

needs_compilers = [needs_nvrtc, needs_triton, pytest.mark.skipif(GPU, reason="it needs no GPU, so it runs without one")]
DECODED = store.Experiment("decoded", [{"n": 1}], lambda n: [{"ms": 1.0}], ("decode",), needs="cpu")


class TestWithCompilers:
    pytestmark = needs_compilers

    def test_the_stored_fingerprints_are_those_of_this_source(self):
        stored = store.fingerprints()
        same = stored["compilers"] == fingerprint.compilers()
        names = [*SAMPLES, *fingerprint.PYTHON_PARTS] if same else fingerprint.PYTHON_PARTS
        now = fingerprint.fingerprints(names, stored["parts"])
        changed = [name for name, part in now.items() if fingerprint.changes(stored["parts"][name], part)]
        assert changed == [], "run `make fingerprint`"

    @pytest.fixture(scope="class")
    def known(self):
        stored = store.fingerprints()
        same = stored["compilers"] == fingerprint.compilers()
        return stored["parts"] if same else fingerprint.fingerprints(["decode"], {})

    @pytest.mark.parametrize(
        ("file", "before", "after", "stale"),
        [
            ("decode/cuda/split_kv.cu", "\n", "\n// A new comment.\n", False),
            ("decode/cuda/softmax.cuh", "1.4426950409f", "1.44f", True),
            ("decode/config.py", "EVICT_FIRST_BYTES = 200", "EVICT_FIRST_BYTES = 100", True),
        ],
        ids=["a comment", "a constant in a kernel", "a constant in a launch"],
    )
    def test_an_edit_makes_a_result_stale_only_if_it_changes_what_runs(
        self, known, file, before, after, stale, tmp_path, monkeypatch
    ):
        def write_fingerprints(parts):
            store.FINGERPRINTS.write_text(json.dumps({"source_hash": store.source_hash(), "parts": parts}))

        library = shutil.copytree(store.LIBRARY, tmp_path / "flashtrio")
        monkeypatch.setattr(store, "LIBRARY", library)
        monkeypatch.setattr(store, "FINGERPRINTS", tmp_path / "fingerprints.json")
        monkeypatch.syspath_prepend(tmp_path)  # the workers import the copy
        write_fingerprints(known)
        store.run(DECODED, tmp_path, tmp_path / "scratch")

        text = (library / file).read_text()
        assert before in text
        (library / file).write_text(text.replace(before, after, 1))
        write_fingerprints(fingerprint.fingerprints(["decode"], known))
        measured = store.load(DECODED, results=tmp_path)
        assert measured.stale == measured.caption.endswith("have changed since") == stale


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_part_that_an_experiment_names_exists(name):
    assert set(EXPERIMENTS[name].parts) <= store.fingerprints()["parts"].keys() == {*SAMPLES, *fingerprint.PYTHON_PARTS}


@pytest.mark.parametrize("pattern", [each for patterns in fingerprint.PYTHON_PARTS.values() for each in patterns])
def test_every_pattern_finds_files(pattern):
    assert list(store.LIBRARY.glob(pattern))


@pytest.mark.parametrize(
    ("source", "same"),
    [
        ('"""A docstring."""\nimport math\ndef half(x: float):\n    return x.exp() / 2  # a comment', True),
        ("def halved(scores):\n    return scores.exp() / 2", True),
        ("def half(x):\n    return x.exp() / 3", False),
        ("def half(x):\n    return x.log() / 2", False),
    ],
)
def test_python_is_hashed_by_what_it_does(source, same, tmp_path):
    hashes = []
    for name, text in (("old", "def half(x):\n    return x.exp() / 2"), ("new", source)):
        (folder := tmp_path / name).mkdir()
        (folder / f"{name}.py").write_text(text)
        hashes.append(syntax_hash(folder.glob("*.py"), folder))
    assert (hashes[0] == hashes[1]) == same


@pytest.mark.parametrize(
    ("measured_on", "old_source", "stale"),
    [("new", "old", False), ("old", "new", False), ("old", "old", True)],
    ids=["measured before make fingerprint", "only the compilers changed", "the source changed"],
)
def test_make_fingerprint_keeps_the_results_of_todays_source_fresh(measured_on, old_source, stale, tmp_path):
    old = {"source_hash": old_source, "parts": {"decode": {"code": "other"}}}
    new = store.fingerprints() | {"source_hash": "new"}
    store.run(DECODED, tmp_path, tmp_path / "scratch")
    path = store.record_file(DECODED, tmp_path)
    hashes = {"source_hash": measured_on, "kernel_hash": store.kernel_hash(DECODED, old)}
    path.write_text(json.dumps(json.loads(path.read_text()) | hashes))
    store.update_kernel_hashes(DECODED, old, new, tmp_path)
    assert store.load(DECODED, results=tmp_path).stale == stale


def test_a_record_without_a_kernel_hash_is_stale():
    assert store.load(EXPERIMENTS["ablation"], "h100-80gb-hbm3", Path(__file__).parents[1] / "stored/format-1").stale
