"""The shortcuts of support/interpreter.py rely on Triton's internals, so they are held to the unchanged interpreter."""

from functools import partial

import pytest
import torch
from support.backends import GPU, V1, V2
from support.checks import everything, inputs

import flashtrio


@pytest.mark.skipif(GPU, reason="with a GPU the kernels are compiled")
@pytest.mark.parametrize("version", [V1, V2])
def test_the_shortcuts_change_no_bit(version, monkeypatch):
    q, k, v = inputs(70, 40, 40, batch=1, heads=1)
    attend = partial(flashtrio.attention, causal=True, mask=torch.rand(70, 40) > 0.2, dropout_p=0.2, version=version)

    def results():
        torch.manual_seed(0)
        return everything(attend, q, k, v, q)

    with_shortcuts = results()
    monkeypatch.undo()
    torch.testing.assert_close(with_shortcuts, results(), rtol=0, atol=0)
