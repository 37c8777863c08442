"""Stored results: resuming, records, and refusing what cannot be trusted."""

import itertools
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from experiments.__main__ import EXPERIMENTS, measure
from experiments.harness import store
from experiments.harness.baselines import UnavailableError

SQUARES = store.Experiment("squares", [{"n": 2}, {"n": 3}], lambda n: [{"square": n * n}], ("v1",), needs="cpu")


@pytest.fixture
def results(tmp_path):
    store.run(SQUARES, tmp_path, tmp_path / "scratch")
    return tmp_path


def test_a_run_can_be_read_back(results):
    measured = store.load(SQUARES, results=results)
    assert measured.table.to_dict("list") == {"n": [2, 3], "square": [4, 9]}
    assert measured.caption == f"CPU, {measured.record['date']}"


def test_an_interrupted_run_keeps_the_old_table_and_resumes(results):
    seen = []

    def cubes(n):
        seen.append(n)
        if seen == [2, 3]:
            raise KeyboardInterrupt
        return [{"square": n**3}]

    with pytest.raises(KeyboardInterrupt):
        store.run(replace(SQUARES, measure=cubes), results, results / "scratch")
    assert store.load(SQUARES, results=results).table.square.tolist() == [4, 9]
    store.run(replace(SQUARES, measure=cubes), results, results / "scratch")
    assert seen == [2, 3, 3]
    assert store.load(SQUARES, results=results).table.square.tolist() == [8, 27]
    assert list((results / "scratch").iterdir()) == []


@pytest.mark.parametrize(("restored", "measured"), [(False, "a b b a b"), (True, "a b a b a b")])
def test_an_interrupted_run_skips_the_experiments_that_it_finished_once(tmp_path, restored, measured):
    """Unless their results have been replaced since."""
    seen = []

    def note(name):
        seen.append(name)
        if seen == ["a", "b"]:
            raise KeyboardInterrupt
        return [{"count": len(seen)}]

    both = [store.Experiment(name, [{"name": name}], note, (), needs="cpu") for name in "ab"]
    with pytest.raises(KeyboardInterrupt):
        measure(both, tmp_path, tmp_path / "scratch")
    if restored:
        (tmp_path / "cpu/a.json").write_text("{}")
    for _ in range(2):
        measure(both, tmp_path, tmp_path / "scratch")
    assert " ".join(seen) == measured


def test_a_run_on_another_text_does_not_resume(monkeypatch):
    before = store.scratch_file(SQUARES)
    monkeypatch.setenv("FLASHTRIO_TEXT", "another.txt")
    assert store.scratch_file(SQUARES) != before


def test_an_experiment_that_cannot_start_keeps_its_results_and_says_why(results, capsys):
    def offline(n):
        raise UnavailableError("there is no network")

    measure([replace(SQUARES, measure=offline)], results, results / "scratch")
    assert "squares: not measured, as there is no network" in capsys.readouterr().err
    assert store.load(SQUARES, results=results).table.square.tolist() == [4, 9]


def test_an_edited_table_is_refused(results):
    (results / "cpu/squares.csv").write_text("n,square\n2,5\n")
    with pytest.raises(ValueError, match="not the table that its record describes"):
        store.load(SQUARES, results=results)


@pytest.mark.parametrize("kept", [0, 40], ids=["empty", "cut"])
def test_a_damaged_record_is_named_with_its_cure(results: Path, kept: int) -> None:
    record = results / "cpu/squares.json"
    record.write_text(record.read_text()[:kept])
    message = f"{re.escape(str(record))} is empty, cut short .* `python -m experiments squares`"
    with pytest.raises(ValueError, match=message):
        store.load(SQUARES, results=results)
    with pytest.raises(ValueError, match=message):
        store.update_kernel_hashes(SQUARES, store.fingerprints(), store.fingerprints(), results)
    measure([SQUARES], results, results / "scratch")
    assert store.load(SQUARES, results=results).table.square.tolist() == [4, 9]


@pytest.mark.parametrize("text", ["", '{"n 2": [{"n": 2, "squ'], ids=["empty", "cut"])
def test_a_damaged_progress_file_is_named_with_its_cure(tmp_path: Path, text: str) -> None:
    progress = store.scratch_file(SQUARES, tmp_path)
    progress.write_text(text)
    with pytest.raises(ValueError, match=f"{re.escape(str(progress))} is empty, cut short .* Delete it"):
        store.run(SQUARES, tmp_path, tmp_path)
    progress.unlink()
    store.run(SQUARES, tmp_path, tmp_path)
    assert store.load(SQUARES, results=tmp_path).table.square.tolist() == [4, 9]


def test_a_result_stored_in_format_1_opens_whole():
    """Users keep such files, so these are never written again."""
    measured = store.load(EXPERIMENTS["ablation"], "h100-80gb-hbm3", Path(__file__).parents[1] / "stored/format-1")
    assert measured.table.shape == (6, 12)
    assert measured.table.set_index("impl").ms["no overlap, no ping-pong"] == 3.10486
    assert (measured.card, measured.record["versions"]["cudnn"]) == ("NVIDIA H100 80GB HBM3", 91900)


def test_a_later_format_is_refused(results):
    record = results / "cpu/squares.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="has format 99"):
        store.load(SQUARES, results=results)


def test_only_what_needs_hopper_falls_back_from_another_cards_folder(tmp_path):
    shutil.copytree(store.RESULTS / store.DEFAULT_GPU, tmp_path / store.DEFAULT_GPU)
    (tmp_path / "a100").mkdir()
    assert store.load(EXPERIMENTS["fp8_speed"], "a100", tmp_path).caption.startswith("NVIDIA H100")
    with pytest.raises(FileNotFoundError):
        store.load(EXPERIMENTS["grid"], "a100", tmp_path)


def test_another_hopper_keeps_its_own_results(tmp_path):
    for folder in (store.DEFAULT_GPU, "h200"):
        shutil.copytree(store.RESULTS / store.DEFAULT_GPU, tmp_path / folder)
    record = tmp_path / "h200/fp8_speed.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"card": "NVIDIA H200"}))
    assert store.load(EXPERIMENTS["fp8_speed"], "h200", tmp_path).card == "NVIDIA H200"


@pytest.mark.parametrize("name", ["grid", "fp8_speed"])
def test_an_unknown_card_names_the_known_ones(name):
    with pytest.raises(FileNotFoundError, match=f"Folders that hold {name}: .*{store.DEFAULT_GPU}"):
        store.load(EXPERIMENTS[name], "no-such-card")


def test_an_explanatory_result_comes_from_the_card_asked_for_or_else_from_any(tmp_path):
    experiment, stored = EXPERIMENTS["ablation"], store.RESULTS / store.DEFAULT_GPU
    assert store.load_if_any(experiment, "b", tmp_path) is None
    for folder in "ab":
        (tmp_path / folder).mkdir()
        shutil.copy(stored / "ablation.csv", tmp_path / folder)
        record = json.loads((stored / "ablation.json").read_text()) | {"card": folder}
        (tmp_path / folder / "ablation.json").write_text(json.dumps(record))
    assert [store.load_if_any(experiment, gpu, tmp_path).card for gpu in "abc"] == ["a", "b", "a"]


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_the_stored_results_cover_every_case(name):
    experiment = EXPERIMENTS[name]
    table = store.load(experiment, store.DEFAULT_GPU).table
    cases = [{name: row[name] for name in experiment.cases[0]} for row in table.to_dict("records")]
    assert [case for case, _ in itertools.groupby(cases)] == list(experiment.cases)
