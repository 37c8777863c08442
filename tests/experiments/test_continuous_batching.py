"""The experiment on continuous batching runs at tiny sizes, and neither a failure nor a stall goes unnoticed."""

import threading
from pathlib import Path

import pandas as pd
import pytest
from support.backends import DEVICE, needs_package
from support.tiny_models import MARKS

from experiments.harness import benchmark
from experiments.models import continuous_batching as experiment
from flashtrio.api.platform import installed

pytestmark = MARKS

SIZES = {"requests": 3, "longest_prompt": 20, "new_tokens": 4}
KERNEL = "flashtrio.compat.transformers._paged_layer.attention_with_kvcache"


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
    monkeypatch.setattr(experiment, "LLAMA", experiment.LLAMA | sizes | heads)
    monkeypatch.setattr(experiment, "BATCHING", experiment.BATCHING | {"num_blocks": 8, "max_batch_tokens": 16})
    monkeypatch.setattr(experiment, "ROUNDS", 1)
    monkeypatch.setattr(experiment, "RIVAL_SECONDS", 60)
    monkeypatch.setattr(benchmark, "DEVICE", DEVICE)
    monkeypatch.setattr("gc.collect", lambda: 0)  # transformers collects after each batch, which is most of the time.


@pytest.mark.parametrize("case", experiment.CASES, ids=lambda case: f"{case['impl']}-{case['cuda_graphs']}")
def test_each_case_gives_the_rate_of_its_new_tokens(case):
    (row,) = experiment.measure(**case | SIZES)
    assert row["outcome"] == "ok" and 0 < row["ms"] < 60_000
    assert row["tokens_per_s"] * row["ms"] / 1e3 == pytest.approx(12)


def test_a_wrong_attention_stops_the_experiment(monkeypatch):
    monkeypatch.setattr(KERNEL, lambda q, *_, **__: q)
    with pytest.raises(ArithmeticError, match="trio is wrong"):
        experiment.measure("trio", False, **SIZES)


def test_an_error_in_the_thread_stops_the_experiment(monkeypatch):
    monkeypatch.setattr(KERNEL, lambda *_, **__: 1 / 0)
    with pytest.raises(experiment.FailedRequestError):
        experiment.measure("trio", False, **SIZES)


def test_a_thread_that_is_stuck_stops_the_experiment(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(experiment, "STUCK_SECONDS", 0.05)
    monkeypatch.setattr("transformers.LlamaForCausalLM.generate_batch", lambda *_, **__: released.wait())
    with pytest.raises(TimeoutError, match="has not returned"):
        experiment.measure("sdpa", False, **SIZES)
    released.set()


def test_a_slow_rival_is_skipped(monkeypatch):
    monkeypatch.setattr(experiment, "RIVAL_SECONDS", 0)
    assert experiment.measure("sdpa", False, **SIZES)[0]["outcome"].startswith("skipped: ")


@needs_package(installed("seaborn") and installed("IPython"), "needs the notebooks' packages")
def test_the_figure_marks_the_better_setting_and_a_missing_result(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "notebooks")
    import matplotlib.pyplot as plt
    from plots.serving_model_plots import generation_bars

    made_up = {"outcome": ["ok", "ok", "ok", "skipped: made up"], "tokens_per_s": [2000, 3000, 1000, None]}
    figure = generation_bars(pd.DataFrame(experiment.CASES).assign(**made_up))
    plt.close(figure)
    (axes,) = figure.axes
    assert [text.get_text() for text in axes.texts] == ["1,000", "no result", "2,000", "3,000"]
    assert [bar.get_alpha() == 1 for bar in axes.patches] == [True, False, False, True]
