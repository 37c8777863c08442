"""A program that follows the manual of the release at 9bc5d7b keeps working.

stored/released-api.txt has every name and signature that the manual showed. It is never written again.
"""

import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
RELEASED = (ROOT / "tests/stored/released-api.txt").read_text().splitlines()
OPS = "forward backward append_to_cache read_cache quantize_fp8 forward_fp8_blocks forward_fp8_plain"
TARGETS = "reproduce reproduce-all figures test sanitize lint lab"
EXPERIMENTS = """
    ablation bert costs decoding fp8_drift fp8_emulation fp8_error fp8_speed gpt2 gpt3 grid lra_listops lra_steps memory
    off_grid peak perplexity pretrained sparse_density sparse_lengths speedup traffic v2_late v2_parallel v2_warps
    variants
"""


def without_annotations(function):
    return [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line.partition("(")[0])
def test_a_released_call_still_binds(line):
    name, _, arguments = line.partition("(")
    found = pkgutil.resolve_name(name)
    if not arguments:
        assert isinstance(found, property)
        return
    released, now = without_annotations(eval(f"lambda {arguments[:-1]}: None")), without_annotations(found)
    by_position = [each for each in released if each.kind != each.KEYWORD_ONLY]
    assert now[: len(by_position)] == by_position
    assert [each for each in released if each not in now] == []
    assert [each for each in now if each not in released and each.default is each.empty] == []


@pytest.mark.parametrize("name", OPS.split())
def test_a_released_op_keeps_its_name(name):
    import flashtrio  # noqa: F401

    assert hasattr(torch.ops.flashtrio, name)


def test_the_released_make_targets_remain():
    assert set(TARGETS.split()) <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


def test_the_released_experiments_keep_their_names():
    from experiments.__main__ import EXPERIMENTS as now

    assert set(EXPERIMENTS.split()) <= set(now)


@pytest.mark.parametrize("module", ["experiments.variants", "experiments.ring_model"])
def test_a_released_command_prints_its_table(module):
    assert re.search(r"\d", subprocess.check_output([sys.executable, "-m", module], cwd=ROOT, text=True))
