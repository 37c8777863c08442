"""The arithmetic behind the table of ring attention's scaling."""

import itertools
import math

import pytest

from experiments import ring_model
from experiments.harness import store
from experiments.harness.benchmark import BACKWARD, FORWARD
from experiments.ring_model import HEAD_DIM, HEADS, KV_HEADS, ring_seconds

RATE, RANKS, TOKENS = 5e14, 4, 4096
FLAT = dict.fromkeys(itertools.product((FORWARD, BACKWARD), (False, True), (512, 1024)), RATE)


@pytest.fixture
def only_kernels_and_links(monkeypatch):
    monkeypatch.setattr(ring_model, "LATENCY", 0)
    monkeypatch.setattr(ring_model, "MEMORY_RATE", math.inf)


@pytest.mark.parametrize(("direction", "products"), [(FORWARD, 2), (BACKWARD, 5)])
def test_free_links_divide_the_work_evenly(only_kernels_and_links, direction, products):
    flops = products * 2 * HEADS * HEAD_DIM * (RANKS * TOKENS) ** 2 / 2
    assert ring_seconds(FLAT, direction, RANKS, TOKENS, math.inf) == pytest.approx(flops / RATE / RANKS)


@pytest.mark.parametrize(("direction", "width"), [(FORWARD, 2), (BACKWARD, 2 + 4)])
def test_a_slow_link_takes_the_time_of_its_bytes(only_kernels_and_links, direction, width):
    sent = (RANKS - 1) * 2 * TOKENS * KV_HEADS * HEAD_DIM * width
    assert ring_seconds(FLAT, direction, RANKS, TOKENS, 1.0) == pytest.approx(sent)


def test_the_table_has_a_speed_up_below_the_number_of_ranks_in_every_cell():
    lines = ring_model.scaling_text(store.DEFAULT_GPU).split("\n\n")[0].splitlines()[2:]
    assert len(lines) == len(ring_model.RANKS) * len(ring_model.SHARDS)
    for line in lines:
        ranks, *_, fast, slow = line.strip("| ").split(" | ")
        fast, slow = (float(cell.split()[-1].removesuffix("x")) for cell in (fast, slow))
        assert 0 < slow <= fast < int(ranks)
