"""The two perplexity experiments, at toy sizes."""

import math

import pandas as pd
import pytest
import torch
from support.backends import DEVICE, needs_package

import flashtrio
from experiments.harness import store
from experiments.harness.baselines import UnavailableError
from experiments.models import perplexity, pretrained, text
from flashtrio.api.platform import installed

pytestmark = pytest.mark.xdist_group("transformers")  # one worker pays for the import
needs_transformers = needs_package(installed("transformers"), "needs transformers")
TOY = perplexity.Recipe(layers=1, heads=1, context=16, batch=4, steps=20, rate=1e-2, check_every=8, held_out_windows=8)


@pytest.fixture(autouse=True)
def default_text(monkeypatch):
    monkeypatch.delenv(text.VARIABLE, raising=False)


def test_a_users_text_is_recorded_by_name_and_hash(tmp_path, monkeypatch):
    (tmp_path / "book.txt").write_bytes(b"a" * 900_000 + b"b" * 100_000)
    monkeypatch.setenv(text.VARIABLE, str(tmp_path / "book.txt"))
    book = text.training_text()
    assert [part.unique().tolist() for part in book.split()] == [[ord("a")], [ord("b")]]
    assert book.columns["text"] == "book.txt"
    assert text.Text("", b"abc").columns["text_hash"] == "sha256:ba7816bf8f01cfea"
    assert len(perplexity.EXPERIMENT.cases) == 1  # with more, a resumed run could mix two texts


def test_a_missing_or_short_text_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv(text.VARIABLE, str(tmp_path / "note.txt"))
    with pytest.raises(FileNotFoundError, match=r"FLASHTRIO_TEXT is .*note.txt', which is not a file"):
        text.training_text()
    (tmp_path / "note.txt").write_text("short")
    with pytest.raises(ValueError, match=r"note.txt has 5 bytes, and training needs 500,000"):
        text.training_text()


def test_bigram_entropy():
    assert text.bigram_entropy(torch.tensor([[0, 1, 0, 2, 0]])) == pytest.approx(math.log(2) / 2)


@needs_transformers
def test_training_follows_standard_attention_and_a_second_seed_does_not(monkeypatch):
    squares = " ".join(str(number**2) for number in range(999)).encode()  # the default text varies with Python
    monkeypatch.setattr(perplexity, "training_text", lambda: text.Text("squares", squares))
    runs = (("standard", 0), ("portable", 0), ("standard", 1))
    loss = perplexity.curves(pd.DataFrame(perplexity.measure(runs, TOY, DEVICE)))
    assert list(loss.index) == [0, 8, 16, 20]
    assert loss.standard[0] == pytest.approx(math.log(256), abs=0.2)
    assert loss.standard[20] < 2.7
    gaps = loss.sub(loss.standard, axis="index").abs().max()
    assert gaps.portable < 0.01 < gaps["seed 1"]


def test_a_version_that_cannot_run_is_recorded_as_skipped():
    [row] = perplexity.measure((("v3", 0),), TOY, "cpu")
    assert "needs a Hopper GPU" in row["outcome"]
    assert row["text"].startswith("the standard library of Python 3.")


@pytest.mark.parametrize(("v2", "ratio"), [(1.97, math.exp(-0.03)), (2.0, math.exp(0.01)), (math.nan, math.inf)])
def test_the_claim_is_judged_on_the_version_that_differs_most(v2, ratio, monkeypatch):
    ends = [("standard", 0, 2.0), ("v1", 0, 2.01), ("v2", 0, v2), ("standard", 1, 2.5)]
    rows = [{"impl": impl, "seed": seed, "outcome": "ok", "step": 9, "loss": loss} for impl, seed, loss in ends]
    table = pd.DataFrame([*rows, {"impl": "v3", "seed": 0, "outcome": "skipped"}])
    monkeypatch.setattr(store, "load", lambda *_: store.Measured(table, {"card": "a card"}, False))
    finding = perplexity.findings()["v1-perplexity"]
    assert finding.value == pytest.approx(ratio)
    assert ("is larger" if math.isinf(ratio) else "is no larger") in finding.note


@needs_transformers
def test_the_comparison_of_a_fixed_model_runs_our_attention_and_shows_a_broken_one(monkeypatch):
    def gap():
        model, windows = perplexity.small_gpt2("standard", TOY).eval(), torch.randint(256, (2, 17))
        return pretrained.compare(model, windows, ("standard", "portable"), "float16")[1]["largest_token_gap"]

    assert gap() < 1e-3
    monkeypatch.setattr("flashtrio.compat.transformers._layer.attention", lambda *qkv, **_: flashtrio.attention(*qkv))
    assert gap() > 1e-2


@needs_transformers
def test_a_model_that_cannot_be_downloaded_is_unavailable(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UnavailableError, match="openai-community/gpt2 cannot be loaded"):
        pretrained.measure("long")
