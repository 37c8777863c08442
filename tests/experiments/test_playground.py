"""The playground: its counts against the IO model and the masks, its lessons against the counts, and its controls."""

import json
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from experiments.v2.tile_model import CARDS, KB, V2_CACHED, Setting, costs, paper_blocks, walk
from flashtrio.api.platform import installed
from flashtrio.v1 import io_model

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
sys.path.append(str(NOTEBOOKS))

from plots.playground_lessons import LESSONS  # noqa: E402

TILES = pytest.mark.parametrize("tile", [(16, 16), (32, 128), (128, 32), (64, 256)], ids=str)


@pytest.fixture
def page():
    """Imported late, since every test worker would otherwise load the plotting libraries."""
    if not installed("ipywidgets") and not os.environ.get("CI"):
        pytest.skip("needs ipywidgets")
    from plots import playground_widgets

    return playground_widgets


@pytest.fixture
def outputs(page, monkeypatch):
    """What the cell shows, from top to bottom. An update replaces an output, as it does in JupyterLab."""
    shown = []

    def display(*objects, display_id=False):
        place = len(shown)
        shown.extend(objects)
        return SimpleNamespace(update=lambda new: shown.__setitem__(place, new)) if display_id else None

    monkeypatch.setattr(page, "display", display)
    return shown


@TILES
@pytest.mark.parametrize("seqlen", [128, 4096])
def test_dense_counts_are_the_io_models(seqlen, tile):
    found = costs(Setting(seqlen, 32, *tile))
    assert found["v1"].moved == io_model.forward_bytes(seqlen, 32, tile[1])
    assert found["standard"].parts["S, P"] == 4 * seqlen**2 * 2
    assert {cost.flops for cost in found.values()} == {4 * seqlen**2 * 32}


@TILES
@pytest.mark.parametrize("mask", ["local + global", "butterfly"])
def test_sparse_counts_are_the_io_models(mask, tile):
    setting = Setting(2048, 32, *tile, mask=mask)
    assert costs(setting)["v1"].moved == io_model.forward_bytes(2048, 32, tile[1], walk(setting).visited.mean())


def test_causal_counts_by_hand():
    found, block = costs(Setting(512, 64, 128, 128, mask="causal")), 128 * 64 * 2  # 10 of 16 tiles, in 4 rows
    assert found["standard"].moved == 6 * 512 * 512 * 2 + 16 * block
    assert found["v1"].moved == (10 + 8 + 4) * block + 3 * 512 * 4 + 12 * (2 * block + 2 * 128 * 4)
    assert found["v2"].moved == (4 + 20 + 4) * block + 512 * 4
    assert found[V2_CACHED].moved == 16 * block + 512 * 4
    assert found["v2"].flops == found["standard"].flops * 10 / 16


@TILES
def test_a_tile_is_visited_if_any_score_shows_and_cut_unless_all_do(tile):
    setting = Setting(1024, 64, *tile, mask="causal butterfly")
    i, j = np.ogrid[:1024, :1024]
    visible = (j <= i) & np.isin((i ^ j) // max(128, *tile), (0, 1, 2, 4))
    scores = visible.reshape(-1, tile[0], 1024 // tile[1], tile[1])
    visited, cut = walk(setting)
    assert np.array_equal(visited, scores.any((1, 3)))
    assert np.array_equal(cut, visited & ~scores.all((1, 3)))


@pytest.mark.parametrize(("mask", "tiles"), [("local", 22), ("global", 15), ("local + global", 34), ("butterfly", 32)])
def test_patterns_of_eight_blocks(mask, tiles):
    assert walk(Setting(mask=mask)).visited.sum() == tiles


def test_the_papers_rule_gives_tiles_that_fit():
    assert [paper_blocks(kb, 64) for kb in (16, 32, 192, 256)] == [(16, 16), (32, 32), (64, 128), (64, 256)]
    assert all(Setting(4096, d, sram_kb=kb, by_rule=True).fits for d in (16, 64, 256) for kb in range(42, 513, 2))
    assert not Setting(head_dim=256, sram_kb=41, by_rule=True).fits
    assert sum(Setting().on_chip.values()) == (16 + 32 + 33 + 64) * KB
    assert Setting(sram_kb=145).fits and not Setting(sram_kb=144).fits


@pytest.mark.parametrize("bad", [{"seqlen": 1000}, {"block_k": 8}, {"sram_kb": 0}, {"mask": "band"}, {"card": "T4"}])
def test_a_bad_setting_is_named(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} must be"):
        Setting(**bad)


@pytest.mark.parametrize(
    ("title", "factors"),  # by which the traffic of standard attention, v1 and v2 changes
    [
        ("Small tiles save nothing", (1, 1 / 8, 1)),
        ("SRAM buys traffic", (1, 1 / 4, 1)),
        ("Wide heads cost twice", (1, 4, 1)),
        ("Swap the loops", (1, 1, 9 / 33)),
        ("A mask costs or saves", (3 / 2, 33 / 64, 33 / 64)),
        ("Sparsity bends the curve", (3 / 2, 1 / 16, 1 / 14)),
        ("A faster card is harder to feed", (1, 1, 1)),
    ],
)
def test_each_lesson_shows_what_it_says(title, factors):
    start, end = LESSONS[title].start, LESSONS[title].end
    assert start.fits and end.fits
    changes = [costs(end)[name].moved / costs(start)[name].moved for name in ("standard", "v1", "v2")]
    assert changes == pytest.approx(factors, rel=0.07)


def test_the_lessons_that_compare():
    small = costs(LESSONS["Small tiles save nothing"].start)
    assert small["v1"].moved > small["standard"].moved
    wide = costs(LESSONS["A faster card is harder to feed"].start)["v1"]
    assert CARDS["A100"].roof(wide.intensity) == 312
    assert wide.microseconds(CARDS["H100"]) == pytest.approx(wide.moved / 3.35e6)


def test_v1_goes_down_columns_and_v2_along_rows(page):
    from plots.playground_plots import visiting_order

    visited = np.tri(3, dtype=bool)
    assert visiting_order(visited, "v1").tolist() == [[1, 0, 0], [2, 4, 0], [3, 5, 6]]
    assert visiting_order(visited, "v2").tolist() == [[1, 0, 0], [1, 2, 0], [1, 2, 3]]


def test_the_figure_follows_the_controls_and_keeps_no_trace(page, outputs):
    board = page.Playground(Setting())
    first = outputs[2].data
    board.controls["sram_kb"].value = 64
    _, words, picture, _ = outputs
    assert "needs 145 KB, and does not fit in 64 KB" in words.data
    assert picture.data != first
    board.controls["sram_kb"].value = 256
    assert outputs[2].data == first


def test_the_rule_and_the_lessons_move_the_controls(page, outputs, monkeypatch):
    drawn = []
    monkeypatch.setattr(page, "png", lambda setting: drawn.append(setting) or b"")
    board = page.Playground(Setting())
    board.controls["by_rule"].value = True
    assert (board.controls["block_k"].value, board.controls["block_k"].disabled) == (256, True)
    for title, lesson in LESSONS.items():
        drawn.clear()
        board.lesson.value = title
        ((name, value),) = lesson.change.items()
        board.controls[name].value = value
        assert [costs(setting) for setting in drawn] == [costs(lesson.start), costs(lesson.end)]
        assert drawn[-1].card == lesson.end.card and lesson.action in board.advice.value
    with pytest.raises(ValueError, match="the slider for sram_kb takes"):
        board.show(Setting(sram_kb=100))


def test_the_advice_for_tiles_that_do_not_fit_would_work(page):
    assert "smaller tiles" in page.headline(Setting(head_dim=256, sram_kb=64))
    assert "more SRAM" in page.headline(Setting(head_dim=256, sram_kb=32))


def test_a_batch_run_gets_the_still_view(page, outputs, monkeypatch):
    monkeypatch.setattr(page, "attended", lambda: False)
    page.play(Setting(65536, mask="causal butterfly"))
    note, _, picture, table = (output.data for output in outputs)
    assert "make lab" in note and picture.startswith(b"\x89PNG") and "| standard | 48 GB |" in table


@pytest.mark.usefixtures("page")
def test_the_lab_saves_the_figure_and_no_dead_controls():
    from traitlets.config import Config

    lab = runpy.run_path(str(NOTEBOOKS.parent / ".jupyter/lab_config.py"), {"get_config": Config})["c"]
    controls = {"output_type": "display_data", "data": {"application/vnd.jupyter.widget-view+json": {"model_id": "1"}}}
    picture = {"output_type": "display_data", "data": {"image/png": "..."}}
    notebook = {"metadata": {"widgets": {}}, "cells": [{"source": "# Title"}, {"outputs": [controls, picture]}]}
    lab.FileContentsManager.pre_save_hook(model={"type": "notebook", "content": notebook}, path="playground.ipynb")
    saved = json.dumps(notebook)
    assert "image/png" in saved and "Run" in saved and "widget" not in saved
    lab.FileContentsManager.pre_save_hook(model={"type": "file", "content": "text"}, path="README.md")


def test_the_stored_page_has_a_picture_and_no_widget():
    text = (NOTEBOOKS / "more/playground.ipynb").read_text(encoding="utf-8")
    assert "image/png" in text and "model_id" not in text
    assert "widgets" not in json.loads(text)["metadata"]
