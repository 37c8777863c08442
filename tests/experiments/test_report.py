"""The verdicts, the findings behind them, and the generated tables."""

import itertools
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from support import made_up_results

from experiments.harness import store
from experiments.report import first_paper, pages, second_paper, third_paper
from experiments.report.claims import Claim, Finding, load_claims
from experiments.report.findings import grid_rates, typical, wins_from
from experiments.report.key_results import key_results
from experiments.report.scoreboard import JUDGED, fp8_standings, peak_rates, scoreboard, standings
from experiments.v3 import ablation, fp8_speed, grid

ROOT = Path(__file__).parents[2]
CLAIM = Claim("v1-x", "text", "source", "A100", [2, 3], "x", "reach", 0.1)
H100 = made_up_results.H100


@pytest.fixture
def results(tmp_path, monkeypatch):
    """A copy of the stored results, which `store` then reads in their place."""
    folder = shutil.copytree(store.RESULTS, tmp_path / "results")
    for load in (store.load, store.load_if_any):
        monkeypatch.setattr(load, "__defaults__", (None, folder))
    monkeypatch.setattr(store, "source_hash", lambda: "today")
    return folder


@pytest.mark.parametrize(
    ("changes", "value", "card", "verdict"),
    [
        ({}, 1.79, "H100", "missed"),
        ({}, 1.81, "H100", "close"),
        ({}, 1.93, "H100", "close"),
        ({}, 1.95, "H100", "met"),
        ({}, 9, "H100", "met"),
        ({"noise": 0}, 1.99, "H100", "close"),
        ({"tolerance": 0.01}, 1.95, "H100", "missed"),
        ({"rule": "match"}, 3.08, "H100", "met"),
        ({"rule": "match"}, 3.1, "H100", "close"),
        ({"rule": "match"}, 3.31, "H100", "missed"),
        ({"rule": "match"}, math.inf, "H100", "missed"),
        ({"same_card": True}, 9, "NVIDIA H100", "not comparable"),
        ({"same_card": True}, 9, "NVIDIA RTX A1000", "not comparable"),
        ({"same_card": True}, 9, "NVIDIA A100-SXM4-80GB", "met"),
        ({"unlike": "It is emulated."}, 9, "A100", "not comparable"),
        ({}, math.nan, "H100", "not run"),
    ],
)
def test_verdicts(changes, value, card, verdict):
    found, note = replace(CLAIM, **changes).verdict(Finding(value, card))
    assert found == verdict
    assert note or verdict == "met"


def test_a_cause_is_given_only_for_a_shortfall_and_no_verdict_hides_one():
    finding = Finding(1, "H100", note="Note.", why="Cause.")
    assert CLAIM.verdict(finding)[1] == "Ours is 50% below the paper's figure. Cause. Note."
    assert CLAIM.verdict(finding._replace(value=2))[1] == "Note."
    assert "50% below" in CLAIM.verdict(finding._replace(unlike="Another rival."))[1]


def test_each_claim_is_judged_or_says_what_it_needs(results):
    made_up_results.add_later_experiments(results)
    board = scoreboard(H100).set_index("id")
    claims = load_claims()
    assert list(board.columns) == ["claim", "paper", "ours", "card", "verdict", "note"]
    assert set(board.index[board.verdict == "not run"]) == {claim.id for claim in claims if claim.needs}
    assert board.note[board.verdict != "met"].str.endswith(".").all()
    assert not board.note.str.contains(r"\bnan").any()
    assert {name for claim in claims for name in claim.experiments} == {module.EXPERIMENT.name for module in JUDGED}


def test_the_later_experiments_settle_their_claims(results):
    made_up_results.add_later_experiments(results)
    found = first_paper.findings(H100) | second_paper.findings(H100) | third_paper.findings(H100)
    assert found["v1-sparse-over-linformer"].value == pytest.approx(1.25)
    assert "With our butterfly" in found["v1-sparse-over-linformer"].note
    assert [found[f"v3-fp16-error{name}"].value for name in ("", "-textbook")] == pytest.approx([1.5, 2])
    assert "At head dim 64 it is 1.20x" in found["v3-fp16-error-textbook"].note
    assert found["v3-overlap"].value == pytest.approx(1.25)
    assert "the gain is 2.00x" in found["v3-overlap"].note
    assert "dips at 4k" in found["v2-over-standard"].note
    assert "Its softmax slows most" in found["v2-over-standard"].note


def test_results_in_the_released_format_give_a_scoreboard_that_marks_them_stale(results):
    made_up_results.mark_fresh(results)
    shutil.copytree(ROOT / "tests/stored/format-1", results, dirs_exist_ok=True)
    for name in ("fp16_error", "standard_steps", "sparse_fixed_keys"):
        (results / H100 / f"{name}.csv").unlink(missing_ok=True)
    board = scoreboard(H100)
    stale = board[board.card.str.endswith("stale")]
    assert stale.id.tolist() == ["v3-specialisation", "v3-overlap", "v3-pingpong"]
    assert "not run" not in stale.verdict.tolist()
    assert board.set_index("id").verdict["v3-fp16-error-textbook"] == "not run"
    assert pages.claims_table(board, "v3").count("*stale*") == 3
    assert "stale" not in pages.claims_table(board, "v1").lower()
    assert "**Stale.**" in pages.captioned(stale, store.load(ablation.EXPERIMENT, H100))


@pytest.mark.parametrize(("tflops", "ours", "verdict"), [(227, "72.8%", "met"), (200, "64.1%", "missed")])
def test_an_a100_gets_a_verdict_on_73_percent(results, monkeypatch, tflops, ours, verdict):
    made_up_results.add_a100(results, tflops)
    monkeypatch.setattr(store, "this_card", lambda: made_up_results.A100)
    key = key_results()
    assert key.loc["v2", ["Paper", "Ours", "Verdict"]].tolist() == ["73% (A100)", ours, verdict]
    assert "made up" in key.loc["v2", "Our card"]
    assert key.Verdict.iloc[0] == "not run"  # This card has no hardware counters.
    assert key.loc["v3", "Our card"].str.startswith("H100").all()
    assert pages.key_table(key, "notebooks").count(" on H100") == 2


def test_an_h100_gets_no_verdict_on_73_percent():
    assert key_results(H100).Verdict["v2"].startswith("needs an A100")


def test_the_claim_on_v2_over_v1_is_what_the_papers_bars_give_in_its_cells():
    cells = grid_rates(store.load(grid.EXPERIMENT, H100).table, "both").query(
        "head_dim <= 128 and batch * heads >= 132"
    )
    bars = second_paper.papers_bars(cells.index)
    (claim,) = (claim for claim in load_claims() if claim.id == "v2-over-v1")
    assert typical(bars.v2 / bars.v1, "H100").value == pytest.approx(claim.value, abs=0.005)


def test_the_readme_fits_in_100_lines():
    assert len((ROOT / "README.md").read_text(encoding="utf-8").splitlines()) <= 100


@pytest.mark.parametrize(
    ("gains", "length"),
    [([1.1, 1.2, 1.3], 512), ([1.1, 0.9, 1.3], 2048), ([0.9, 1.2, 1.0], None), ([0.9, 1.2, float("nan")], None)],
)
def test_fp8_pays_from_where_it_stays_ahead(gains, length):
    assert wins_from(pd.Series(gains, index=[512, 1024, 2048])) == length


def test_fp8_standings_do_without_the_official_fa3(monkeypatch):
    measured = store.load(fp8_speed.EXPERIMENT, H100)
    measured.table.loc[measured.table.impl == "fa3 fp8", "tflops"] = None
    monkeypatch.setattr(store, "load", lambda *_: measured)
    assert fp8_standings().ours.eq("not run").tolist() == [True, True, False, False]


def loading(monkeypatch, rows):
    measured = store.Measured(pd.DataFrame(rows), {"card": "H100"}, stale=False)
    monkeypatch.setattr(store, "load", lambda *_: measured)


@pytest.mark.parametrize(
    ("fa3", "fa4", "shown"),
    [([1, 8], {}, "1.00x (0.50-2.00)"), ([1, 8], {"fa4": [8, 1]}, "0.50x (0.50-0.50)"), ([None, None], {}, "not run")],
)
def test_the_best_rival_is_chosen_in_each_cell(monkeypatch, fa3, fa4, shown):
    rates = {"v2": [1, 1], "v3": [4, 4], "fa2": [1, 1], "cudnn": [2, 2], "fa3": fa3} | fa4
    shape = {"head_dim": 64, "causal": False, "batch": 1, "heads": 1}
    cells = itertools.product(("forward", "backward"), rates, range(2))
    loading(
        monkeypatch, [shape | {"pass": p, "impl": impl, "seqlen": n, "tflops": rates[impl][n]} for p, impl, n in cells]
    )
    assert standings().set_index("kernel").iloc[:, -1]["v3 backward"] == shown


def test_peak_rates_tell_what_could_not_run_from_what_was_not_asked_to(monkeypatch):
    ran = {"head_dim": 128, "outcome": "ok", "tflops": 2, "sustained_tflops": 1}
    rows = [ran | {"pass": "forward", "impl": impl} for impl in ("v2", "v3", "cudnn", "fa3", "gemm")]
    rows += [ran | {"pass": "backward", "impl": impl} for impl in ("v3", "cudnn")]
    loading(monkeypatch, [*rows, {"head_dim": 128, "pass": "backward", "impl": "fa3", "outcome": "skipped: why"}])
    assert peak_rates().iloc[-1].tolist() == ["backward", 128, "2 / 1", "not run", "2 / 1", "-", "-"]
