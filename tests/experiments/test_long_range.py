"""The Long Range Arena's generator, checks, model and findings, at toy sizes."""

import statistics
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from support.backends import DEVICE, GPU, needs_gpu, runs_triton

import flashtrio
from experiments.harness import benchmark, store
from experiments.harness.baselines import IMPLEMENTATIONS
from experiments.models.long_range import attentions, encoder, findings, listops, steps, training
from experiments.models.long_range.tasks import ARENA, TASKS, Task
from flashtrio.reference import standard_attention

OPERATORS = {"[MIN": min, "[MAX": max, "[MED": lambda x: int(statistics.median(x)), "[SM": lambda x: sum(x) % 10}
portable = partial(flashtrio.attention, version="portable")


@pytest.fixture(autouse=True)
def on_this_machine(monkeypatch):
    monkeypatch.setattr(benchmark, "DEVICE", DEVICE)
    monkeypatch.setattr(attentions, "CHECKED_QUERIES", 32)


@pytest.fixture
def in_float32(monkeypatch):
    """Most CPUs emulate bfloat16 matmuls, slowly."""
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda device, *_, **__: autocast(device, enabled=False))


def evaluate(words):
    """A stack machine. It gives the value, and the depth and argument count of each operator."""
    stack, operators = [[]], []
    for word in words:
        if word in OPERATORS:
            stack.append([word])
        elif word == "]":
            operator, *arguments = stack.pop()
            operators.append((len(stack), len(arguments)))
            stack[-1].append(OPERATORS[operator](arguments))
        else:
            stack[-1].append(int(word))
    ((value,),) = stack
    return value, operators


def test_the_evaluator_on_a_worked_example():
    text = "[SM 9 [MED 1 8 2 5 ] [MAX 2 [MIN 4 7 ] 0 ] ]"
    assert evaluate(text.split()) == (6, [(2, 4), (3, 2), (2, 3), (1, 3)])


def test_listops_follows_the_published_rules():
    tokens, answers = listops.generate(200, 2048, np.random.default_rng(0))
    assert tokens.shape == (200, 2048)
    operators = []
    for row, answer in zip(tokens, answers, strict=True):
        words = [listops.VOCABULARY[token] for token in np.trim_zeros(row, "b")]
        value, found = evaluate(words)
        assert value == answer
        assert 500 < len(words) < 2000
        operators += found
    assert {depth for depth, _ in operators} == set(range(1, 10))  # digits then reach depth 10
    assert {count for _, count in operators} == set(range(2, 11))
    counts = np.bincount(tokens.ravel())
    for alike in (counts[1:11], counts[11:15]):  # digits, operators
        np.testing.assert_allclose(alike, alike.mean(), rtol=0.05)
    # Keeping only long expressions favours operators, least of all at the last level that may hold them.
    share = sum(depth == 9 for depth, _ in operators) / sum(count for depth, count in operators if depth == 8)
    assert share == pytest.approx(0.25, abs=0.015)


def test_listops_refuses_a_width_that_would_cut_expressions():
    with pytest.raises(ValueError, match="up to 1999 tokens do not fit a width of 1024"):
        listops.generate(1, 1024, np.random.default_rng(0))


def test_guesses_come_from_the_training_set():
    train = listops.Examples(np.array([[11], [11], [12], [12], [12]]), np.array([0, 0, 9, 9, 9]))
    held_out = listops.Examples(np.array([[11], [11], [11], [12]]), np.array([0, 0, 1, 9]))
    assert listops.guesses(train, held_out) == {"commonest": 0.25, "by_operator": 0.75}


@pytest.mark.parametrize(("impl", "seqlen"), [("standard", 32), pytest.param("v1 sparse", 400, marks=runs_triton)])
def test_a_right_attention_passes_the_check(impl, seqlen):
    attentions.check(impl, seqlen, 0.1)


@pytest.mark.parametrize(
    "fault",
    [
        lambda q, k, v, **options: portable(q, k, v, **options | {"block_mask": None}),
        lambda q, k, v, **options: portable(q, k, v, **options | {"mask": None}),
        lambda q, k, v, **options: portable(q, k, v, **options | {"dropout_p": 0.0}),
        lambda q, k, v, **options: portable(q, k.detach() + 0 * k, v, **options),
    ],
    ids=["dense", "unmasked", "no dropout", "no dK"],
)
def test_a_wrong_attention_fails_the_check(monkeypatch, fault):
    monkeypatch.setitem(IMPLEMENTATIONS, "v1", fault)
    with pytest.raises(ArithmeticError, match="v1 sparse is wrong at length 512"):
        attentions.check("v1 sparse", 512, 0.1)


def test_the_model_reads_its_tokens_and_not_the_padding(in_float32):
    model = encoder.Classifier(Task(32, 1, 8, 3), standard_attention, 0.0, "first")
    tokens = torch.tensor([[[1, 2, 3, 4]]])
    torch.testing.assert_close(model(torch.nn.functional.pad(tokens, (0, 28))), model(tokens))
    assert (model(tokens[..., :3]) - model(tokens)).abs().max() > 1e-3


def test_the_recipe_learns_short_expressions(in_float32):
    rng = np.random.default_rng(0)
    train, held_out = (listops.generate(count, 8, rng, range(6, 9)) for count in (60 * 32, 500))
    rows = training.curve(training.TASK._replace(seqlen=8), standard_attention, train, held_out)
    assert [row["step"] for row in rows] == [0, 10, 20, 40, 60]
    assert rows[-1]["accuracy"] > listops.guesses(train, held_out)["commonest"] + 0.08


@pytest.mark.skipif(GPU, reason="a GPU runs the real thing below")
@pytest.mark.parametrize(("slow_from", "lengths"), [(64, [32, 32]), (32, [16, 32])])
def test_a_step_is_warmed_up_and_timed_whole(monkeypatch, slow_from, lengths):
    seen = []

    def attend(q, k, v, **options):
        seen.append((q.shape[1], q.dtype, options["dropout_p"]))
        return portable(q, k, v, **options)

    for name in ("synchronize", "Stream", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 2**20)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 2**22)
    monkeypatch.setattr(steps, "captured", lambda step, _: step)
    monkeypatch.setattr(steps, "rested", lambda calls: {name: float(call()) for name, call in calls.items()})
    monkeypatch.setattr(steps, "SLOW_FROM", slow_from)
    monkeypatch.setattr(steps, "WARM_UP_TOKENS", 16)
    monkeypatch.setitem(IMPLEMENTATIONS, "v1", attend)
    monkeypatch.setitem(TASKS, "toy", Task(32, 2, 8, 2, documents=2))
    (row,) = steps.measure("toy", "v1")
    assert (row["outcome"], row["mib"], row["density"]) == ("ok", 3, 1)
    assert seen[1:] == [(length, torch.bfloat16, 0.1) for length in lengths for _ in range(4)]  # 2 layers, 2 documents

    def too_large(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(steps, "train_step", too_large)
    assert steps.measure("toy", "v1")[0]["outcome"] == "out of memory"


@needs_gpu
@runs_triton
def test_a_captured_step_trains():
    task = Task(512, 4, 8, 2)
    attend = attentions.attention("v1 sparse", attentions.pattern("v1 sparse", task.seqlen))
    model = encoder.Classifier(task, attend, 0.1, "mean").cuda()
    optimizer, batch = encoder.adamw(model, 1e-3), steps.random_batch(task)
    step = partial(encoder.train_step, model, optimizer, *batch)
    first, last = step(), torch.empty((), device="cuda")
    replay = steps.captured(lambda: last.copy_(step()), optimizer)
    for _ in range(100):
        replay()
    assert optimizer.state[model.places]["step"] == 102
    assert last < first / 2


def test_findings_average_the_five_tasks_and_take_the_worst_accuracy(monkeypatch):
    ms = {"standard": 8.0, "v1": 4.0, "v1 sparse": 1.0}
    timed = [{"task": task, "impl": impl, "ms": ms[impl]} for task in ARENA for impl in ms]
    timed[0]["ms"] *= 32
    timed += [{"task": "Path-X", "impl": impl, "ms": 1.0} for impl in ms]
    guess = {"by_operator": 0.3, "held_out": 2000}
    trained = [guess | {"impl": impl, "accuracy": accuracy} for impl in ms for accuracy in (0.9, 0.3 + ms[impl] / 100)]
    tables = {"lra_steps": timed, "lra_listops": trained}
    monkeypatch.setattr(
        store,
        "load",
        lambda of, gpu: store.Measured(pd.DataFrame(tables[of.name]), {"card": "H100", "sms": 132}, False),
    )
    values = {claim: finding.value for claim, finding in findings.findings().items()}
    assert values == pytest.approx({"v1-lra": 4, "v1-lra-sparse": 16, "v1-listops": 31})
    assert findings.findings()["v1-listops"].note.endswith("inconclusive.")
    assert "in 3 of the 5 tasks it fills only 64 of the 132 SMs" in findings.findings()["v1-lra"].why
    trained.append({"impl": "v1", "outcome": "out of memory"})
    assert np.isnan(findings.findings()["v1-listops"].value)
