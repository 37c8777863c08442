"""The byte counts, against sums done by hand and against what the interpreter sees the kernels move."""

import numpy as np
import pytest
import torch
from backends import GPU, runs_triton

from flashtrio.scoring import Scoring
from flashtrio.tiles.table import Tiles
from flashtrio.v1 import io_model


def test_standard_attention_moves_the_scores_four_times_forward():
    matrix, scores = 1024 * 64 * 2, 1024 * 1024 * 2
    assert io_model.standard_bytes(1024, 64, backward=False, mask=False, dropout=False) == 4 * scores + 4 * matrix


@runs_triton
@pytest.mark.skipif(GPU, reason="needs the interpreter; on a GPU the hardware counters check the count")
@pytest.mark.parametrize("block_k", [32, 128])
def test_v1s_count_is_what_its_kernels_load_and_store(block_k, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    from flashtrio.v1.backward import backward
    from flashtrio.v1.forward import forward

    moved = []

    def spy_on(name, mask_at):
        original = getattr(InterpreterBuilder, name)

        def spy(self, *arguments, **options):
            pointers, mask = arguments[0], arguments[mask_at]
            width = pointers.get_element_ty().primitive_bitwidth // 8
            moved.append(int(np.broadcast_to(mask.data, pointers.data.shape).sum()) * width)
            return original(self, *arguments, **options)

        monkeypatch.setattr(InterpreterBuilder, name, spy)

    spy_on("create_masked_load", 1)
    spy_on("create_masked_store", 2)
    x, scoring, tiles = torch.randn(1, 128, 1, 16).half(), Scoring(0.25), Tiles(64, block_k, 4, 1)
    result = forward(x, x, x, scoring, tiles)
    assert sum(moved) == io_model.forward_bytes(128, 16, block_k)
    moved.clear()
    backward(x, None, x, x, x, result, scoring, tiles)
    assert sum(moved) == io_model.backward_bytes(128, 16, block_k)
