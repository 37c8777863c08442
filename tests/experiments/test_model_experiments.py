"""The whole-model timings, on models of toy size."""

import gc
import weakref
from functools import partial

import pandas as pd
import pytest
import torch
from support.backends import DEVICE, GPU, needs_package, runs_triton
from torch.nn.attention import SDPBackend

from experiments.harness import benchmark, store
from experiments.models import attentions, bert, gpt2, gpt3, steps
from experiments.models.findings import findings
from experiments.models.workloads import Bert, Gpt, Size
from flashtrio.api.platform import installed
from flashtrio.reference import exact_attention, standard_attention

needs_transformers = needs_package(installed("transformers"), "needs transformers")
TOY = Size(layers=1, hidden=64, heads=1, vocabulary=64)
TOY_GPT = partial(Gpt, TOY._replace(layers=3, heads=2), 4, 32, torch.float32, 0.1, 0.1)
TOY_BERT = partial(Bert, TOY._replace(layers=3, heads=2), 4, 32, 0.1)


@pytest.fixture(autouse=True)
def on_this_device(monkeypatch):
    monkeypatch.setattr(benchmark, "DEVICE", DEVICE)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # it is slow, and memory must come back without it
    if not GPU:
        memory = {"num_alloc_retries": 0, "allocated_bytes.all.peak": 2**29}
        monkeypatch.setattr(torch.cuda, "memory_stats", lambda: memory)
        monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda: 1.0)
        for name in ("set_per_process_memory_fraction", "reset_peak_memory_stats"):
            monkeypatch.setattr(torch.cuda, name, lambda *_: None)


@runs_triton
@pytest.mark.parametrize("seqlen", [37, 64])
def test_the_megatron_style_baseline_matches_float64(seqlen):
    from experiments.models import megatron

    *inputs, dout = benchmark.random_inputs(2, seqlen, 3, 16, torch.float32)
    results = []
    for attend in (megatron.attention, exact_attention):
        leaves = [x.clone().requires_grad_() for x in inputs]
        out = attend(*leaves, causal=True, scale=0.4).float()
        results.append([out, *torch.autograd.grad(out, leaves, dout)])
    torch.testing.assert_close(*results, atol=2e-5, rtol=0)
    with pytest.raises(ValueError, match="only causal"):
        megatron.attention(*inputs, causal=False, scale=0.4)


@runs_triton
def test_the_megatron_style_baseline_drops_weights():
    from experiments.models import megatron

    zeros, one_hot = torch.zeros(1, 64, 1, 64, device=DEVICE), torch.eye(64, device=DEVICE)[None, :, None]
    weights = megatron.attention(zeros, zeros, one_hot, causal=True, scale=1.0, dropout_p=0.25)[0, :, 0]
    assert weights.count_nonzero().item() / (64 * 65 / 2) == pytest.approx(0.75, abs=0.04)


@needs_transformers
@runs_triton
@pytest.mark.parametrize(
    ("module", "case", "ran"),
    [
        (gpt2, {"dropout": True}, {"v1", "v2", "none", "megatron", "eager"}),
        (bert, {}, {"v1", "v2", "none", "eager"}),
        (gpt3, {}, {"v1", "v2", "standard"}),
    ],
    ids=["gpt2", "bert", "gpt3"],
)
@pytest.mark.filterwarnings("ignore:.*kernel not used", "ignore:.*runtime disabled")
def test_each_experiment_times_its_attentions(monkeypatch, module, case, ran):
    monkeypatch.setattr(steps, "TIMED_STEPS", 1)
    monkeypatch.setitem(module.SIZES, "toy", TOY)
    monkeypatch.setitem(gpt2.TOKENS, "toy", 64)
    monkeypatch.setitem(gpt3.BATCHES, ("toy", 32), 2)
    monkeypatch.setattr(bert, "BATCH", 2)
    table = pd.DataFrame(module.measure("toy", 32, **case)).set_index("impl")
    timed = table.query("outcome == 'ok'")
    assert ran <= set(timed.index)
    assert table.outcome.drop(timed.index).str.startswith("skipped: ").all()
    assert (timed.tokens_per_s * timed.ms).tolist() == pytest.approx([64e3] * len(timed))
    assert table.error[["v1", "v2"]].between(1e-4, steps.TOLERANCE / 2).all()
    if module is gpt3:
        flops = 6 * 64 * timed.parameters + 12 * 64 * 32**2 * 2
        assert timed.tflops.tolist() == pytest.approx((flops / timed.ms / 1e9).tolist())


@needs_transformers
def test_sdpa_is_given_the_padding_and_scale(monkeypatch):
    monkeypatch.setitem(attentions.BASELINES, "math", partial(attentions.BASELINES["cudnn"].func, SDPBackend.MATH))
    (row,) = steps.benchmark_steps(TOY_BERT, ["math"], "eager")
    assert row["outcome"] == "ok" and row["error"] < steps.TOLERANCE / 2


def without_key_gradient(q, k, v, **options):
    return standard_attention(q, k.detach() + 0 * k, v, **options)


def changed(**changes):
    return lambda *qkv, **options: standard_attention(*qkv, **options | changes)


@needs_transformers
@pytest.mark.parametrize(
    ("build", "wrong"),
    [
        (TOY_GPT, changed(causal=False)),
        (TOY_GPT, changed(scale=1.25 * 32**-0.5)),
        (TOY_GPT, without_key_gradient),
        (TOY_GPT, attentions.BASELINES[attentions.NONE]),
        (TOY_BERT, changed(mask=None)),
        (TOY_BERT, lambda *qkv, **options: standard_attention(*qkv, **options) * torch.nan),
    ],
    ids=["not causal", "scale", "no dK", "no attention", "no padding", "NaN"],
)
def test_a_wrong_attention_stops_the_run(monkeypatch, build, wrong):
    monkeypatch.setitem(attentions.BASELINES, "wrong", wrong)
    with pytest.raises(ArithmeticError, match="wrong is wrong: the model's gradients differ"):
        steps.benchmark_steps(build, ["standard", "wrong", "eager"], "eager")


@needs_transformers
@pytest.mark.parametrize("build", [TOY_GPT, TOY_BERT], ids=["gpt", "bert"])
def test_timed_steps_train_the_whole_model_with_dropout(monkeypatch, build):
    calls, workload = [], build()
    before = [parameter.clone() for parameter in workload.model.parameters()]

    def spy(q, k, v, **options):
        calls.append((len(q), options["dropout_p"]))
        return standard_attention(q, k, v, **options)

    monkeypatch.setitem(attentions.BASELINES, "spy", spy)
    steps.benchmark_steps(lambda: workload, ["spy"], "eager")
    assert calls == [(2, 0.0)] * steps.CHECKED_LAYERS + [(4, 0.1)] * 3 * (1 + steps.TIMED_STEPS)
    moved = [(new - old).abs().max() for new, old in zip(workload.model.parameters(), before, strict=True)]
    assert sum(distance > 5e-6 for distance in moved) > 0.7 * len(moved)  # weight decay alone moves less


@needs_transformers
@pytest.mark.parametrize(
    ("room", "recomputable", "expected"),
    [
        (2, True, {"outcome": "ok", "batch": 2, "recomputed": False}),
        (0, True, {"outcome": "ok", "batch": 1, "recomputed": True}),
        (0, False, {"outcome": "out of memory"}),
    ],
)
def test_what_does_not_fit_shrinks_and_leaves_nothing_behind(monkeypatch, room, recomputable, expected):
    held = []

    def hungry(q, k, v, **options):
        assert all(storage() is None for storage in held)
        if options["dropout_p"] and len(q) > room:
            held.append(weakref.ref(q.untyped_storage()))
            raise torch.OutOfMemoryError
        return standard_attention(q, k, v, **options)

    monkeypatch.setitem(attentions.BASELINES, "hungry", hungry)
    if recomputable:
        monkeypatch.setitem(attentions.RECOMPUTED, "hungry", attentions.RECOMPUTED["standard"])
    first, second = steps.benchmark_steps(TOY_GPT, ["hungry", "eager"], "eager")
    assert expected.items() <= first.items()
    assert (second["outcome"], second["batch"]) == ("ok", 4)
    assert held and all(storage() is None for storage in held)


def test_a_model_that_does_not_fit_is_recorded():
    def build():
        raise torch.OutOfMemoryError

    assert steps.benchmark_steps(build, ["v1"], "eager") == [{"impl": "v1", "outcome": "out of memory"}]


def test_findings_read_the_cases_that_the_claims_name(monkeypatch):
    def load(experiment, gpu):
        speed = {"eager": 1, "standard": 1, "efficient": 1.5, "megatron": 2, "cudnn": 2.5, "v1": 3, "v2": 6}
        rows = []
        for case in experiment.cases:
            ours = (1 + case.get("dropout", 0)) * 1024 / case["seqlen"] * (4 if case["model"] == "medium" else 1)
            rates = {impl: rate * (ours if impl in attentions.OURS else 1) for impl, rate in speed.items()}
            rows += [case | {"impl": impl, "tokens_per_s": rate, "tflops": rate} for impl, rate in rates.items()]
        table = pd.DataFrame(rows).eval("batch = 16384 // seqlen").eval("recomputed = seqlen == 8192")
        return store.Measured(table, {"card": "card", "sms": 132}, stale=False)

    monkeypatch.setattr(store, "load", load)
    assert {claim: finding.value for claim, finding in findings().items()} == pytest.approx(
        {"v1-gpt2": 12, "v1-megatron": 6, "v1-gpt2-4k": 0.75, "v1-bert": 2.4}
        | {"v2-gpt3": 0.75, "v2-gpt3-2k": 3, "v2-gpt3-8k": 0.75, "v2-gpt3-over-v1": 2}
    )
    assert [claim for claim, finding in findings().items() if finding.unlike] == ["v2-gpt3-8k", "v2-gpt3-over-v1"]
