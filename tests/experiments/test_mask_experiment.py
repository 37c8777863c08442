"""The experiment on masks that are written as functions, on the CPU at a toy size."""

import shutil

import pytest
import torch
from support import made_up_results
from support.backends import GPU, needs_model
from torch.nn.attention.flex_attention import create_mask

import flashtrio
from experiments.harness import baselines, benchmark, store
from experiments.masks import findings, gallery, speed

SEQLEN = 256


def flex_by_definition(q, k, v, score_mod, block_mask, kernel_options=None):
    """FlexAttention has no backward on the CPU."""
    places = torch.arange(q.shape[2])
    indices = 0, torch.arange(q.shape[1])[:, None, None], places[:, None], places
    s = q.float() @ k.float().mT * q.shape[3] ** -0.5
    s = (score_mod(s, *indices) if score_mod else s).masked_fill(~block_mask.mask_mod(*indices), -torch.inf)
    return (s.softmax(3) @ v.float()).to(v.dtype)


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setattr(benchmark, "DEVICE", "cpu")
    monkeypatch.setattr(benchmark, "rested", lambda calls: dict.fromkeys(calls, 1.0))
    monkeypatch.setattr(speed, "HEADS", 2)
    monkeypatch.setattr(speed, "compiled", lambda function: function)
    monkeypatch.setattr(speed, "flex_attention", flex_by_definition)
    monkeypatch.setattr(speed, "import_module", lambda name: None)
    monkeypatch.setenv("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "0")
    monkeypatch.setitem(baselines.IMPLEMENTATIONS, "v3", flashtrio.attention)


def outcomes(pattern):
    return {row["impl"]: row["outcome"] for row in speed.measure(pattern, SEQLEN)}


@pytest.mark.parametrize("pattern", gallery.MASKS)
def test_every_contender_computes_the_pattern_and_only_visible_pairs_count(pattern):
    rows = {row["impl"]: row for row in speed.measure(pattern, SEQLEN)}
    skipped = [name for name, row in rows.items() if row["outcome"] != "ok"]
    assert skipped == ([speed.FLEX_FA4] if pattern == gallery.TABLE else [])
    assert (speed.DENSE in rows) == (pattern == "causal")
    pairs = create_mask(gallery.MASKS[pattern](SEQLEN, "cpu"), None, None, SEQLEN, SEQLEN, "cpu").sum().item()
    assert rows[speed.OURS]["tflops"] == pytest.approx(14 * speed.BATCH * 2 * speed.HEAD_DIM * pairs / 1e9)


@pytest.mark.skipif(GPU, reason="the experiment itself runs v3 on a GPU")
@needs_model
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("pattern", ["documents", gallery.TABLE])
def test_v3_passes_the_check(monkeypatch, pattern):
    monkeypatch.setattr(speed, "HEADS", 1)
    work = speed.workload(pattern, SEQLEN)
    assert flashtrio.explain(*work.inputs[:3], mask_mod=work.mask_mod).split()[1] == "v3"
    assert outcomes(pattern)[speed.DROP_IN] == "ok"


@pytest.mark.parametrize("pattern", list(gallery.MASKS)[1:])
def test_a_kernel_of_ours_that_is_only_causal_stops_the_run(monkeypatch, pattern):
    attention = flashtrio.attention
    monkeypatch.setattr("flashtrio.attention", lambda q, k, v, **_: attention(q, k, v, causal=True))
    monkeypatch.setattr(torch.autograd, "grad", lambda *x, grad=torch.autograd.grad: grad(*x, allow_unused=True))
    with pytest.raises(ArithmeticError, match=r"ours \(dq\) is wrong"):
        outcomes(pattern)


def test_the_table_holds_us_against_the_faster_rival_that_ran(tmp_path):
    shutil.copytree(store.RESULTS / store.DEFAULT_GPU, tmp_path / store.DEFAULT_GPU)
    made_up_results.add_masks(tmp_path)
    table = findings.standings(store.load(speed.EXPERIMENT, store.DEFAULT_GPU, tmp_path).table)
    assert table.pattern.tolist() == list(gallery.MASKS)
    assert table.iloc[0].tolist() == ["causal", "50.0%", "500", "450", "250", "400", "600", "1.25x"]
    assert table.iloc[-1].tolist()[-3:] == ["-", "-", "2.00x"]


def test_a_rival_that_is_wrong_fails_or_is_missing_is_recorded(monkeypatch):
    def faulty(q, k, v, kernel_options=None, **_):
        if kernel_options:
            raise KeyError("no such operation")
        return q + k + v

    def missing(name):
        raise ImportError(name)

    monkeypatch.setattr(speed, "flex_attention", faulty)
    found = outcomes("documents")
    assert found[speed.FLEX].startswith("skipped: flex (dq) is wrong")
    assert found[speed.FLEX_FA4] == "skipped: KeyError: 'no such operation'"
    monkeypatch.setattr(speed, "import_module", missing)
    assert outcomes("documents")[speed.FLEX_FA4] == "skipped: flash_attn.cute cannot be imported"
