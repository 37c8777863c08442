"""The byte counts, against sums done by hand and against what the interpreter sees the kernels move."""

import numpy as np
import pytest
import torch
from support.backends import GPU, runs_triton

from flashtrio import BlockMask
from flashtrio.params import AttentionParams
from flashtrio.triton_common.config import TileConfig
from flashtrio.v1 import io_model
from flashtrio.v1.config import backward_tiles, forward_tiles


def test_standard_attention_moves_the_scores_four_times_forward():
    matrix, scores = 1024 * 64 * 2, 1024 * 1024 * 2
    assert io_model.standard_bytes(1024, 64, backward=False, mask=False, dropout=False) == 4 * scores + 4 * matrix


def test_v1_moves_an_eighth_of_the_bytes_at_the_papers_shape():
    """The hardware counters read 95.5% of the count for standard attention, and 101.5% of it for v1."""
    standard = sum(io_model.standard_bytes(1024, 64, backward=back, mask=True, dropout=True) for back in (False, True))
    ours = io_model.forward_bytes(1024, 64, forward_tiles(64, True).block_k)
    ours += io_model.backward_bytes(1024, 64, backward_tiles(64, True).block_k)
    assert 0.955 * standard / (1.015 * ours) >= 8


@runs_triton
@pytest.mark.skipif(GPU, reason="needs the interpreter; on a GPU the hardware counters check the count")
@pytest.mark.parametrize(("block_k", "density"), [(32, None), (128, None), (64, 0.75)])
def test_v1s_count_is_what_its_kernels_load_and_store(block_k, density, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    from flashtrio.v1.backward import backward
    from flashtrio.v1.forward import forward

    moved = []

    def spy_on(name, mask_at):
        original = getattr(InterpreterBuilder, name)

        def spy(self, *arguments, **options):
            pointers, mask = arguments[0], arguments[mask_at]
            element = pointers.get_element_ty()
            counts = element.is_floating() or element.is_int8()  # a block mask's lists stay in cache
            width = element.primitive_bitwidth // 8 if counts else 0
            moved.append(int(np.broadcast_to(mask.data, pointers.data.shape).sum()) * width)
            return original(self, *arguments, **options)

        monkeypatch.setattr(InterpreterBuilder, name, spy)

    spy_on("create_masked_load", 1)
    spy_on("create_masked_store", 2)
    x, tiles = torch.randn(1, 128, 1, 16).half(), TileConfig(64, block_k, 4, 1)
    params = AttentionParams(0.25, block_mask=BlockMask.global_blocks(128, block_size=64)._lists if density else None)
    clear = torch.Tensor.fill_
    monkeypatch.setattr(torch.Tensor, "fill_", lambda x, value: moved.append(x.nbytes) or clear(x, value))
    monkeypatch.setattr(torch.Tensor, "zero_", lambda x: x.fill_(0))
    forward(x, x, x, params, tiles)
    forward_bytes = io_model.forward_bytes(128, 16, block_k, density)
    assert sum(moved) == forward_bytes
    moved.clear()
    result = forward(x, x, x, params._replace(saves_low_bits=True), tiles)
    backward(x, None, x, x, x, result, params, tiles)
    assert sum(moved) == forward_bytes + io_model.backward_bytes(128, 16, block_k, density)
