"""v3's CUDA source, run on the CPU in hopper_model. Where there is a GPU, the other tests run it on the card."""

import pytest
import torch
from backends import causal_or_not, needs_model
from checks import assert_within_rule, fresh_memory_is_nan, inputs
from hopper_model import as_hopper

from flashtrio.reference import exact_attention, standard_attention
from flashtrio.scoring import Scoring
from flashtrio.v3.table import HEAD_DIMS, forward_tiles

pytestmark = needs_model


@causal_or_not
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_each_tile_with_ragged_lengths_and_several_jobs_for_a_block(causal, head_dim):
    from flashtrio.v3.forward import forward

    for seqlen_q, seqlen_k in ((200, 530), (270, 70), (1, 1)):
        q, k, v = inputs(seqlen_q, seqlen_k, head_dim, torch.bfloat16, batch=1, heads=4, kv_heads=2)
        exact, exact_lse = exact_attention(q, k, v, causal=causal, return_lse=True)
        for tiles in {forward_tiles(head_dim, causal, 2**power) for power in range(20)}:
            with as_hopper(), fresh_memory_is_nan():
                out, lse, _ = forward(q, k, v, Scoring(head_dim**-0.5, causal), tiles)
            assert_within_rule("out", out, standard_attention(q, k, v, causal=causal), exact)
            torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("line", "symptom"),
    [("shared.v_ring.release_by_warp(v_at);", "deadlock"), ("await_stores<0>();", "before its stores had left")],
)
def test_the_model_reports_a_missing_step(monkeypatch, line, symptom):
    from flashtrio.v3 import forward, source

    files = source.cuda_files("flashtrio.v3")
    assert files["forward.cu"].count(line) == 1
    monkeypatch.setattr(source, "cuda_files", lambda _: files | {"forward.cu": files["forward.cu"].replace(line, "")})
    monkeypatch.setattr(forward, "_kernel", forward._kernel.__wrapped__)
    with pytest.raises(RuntimeError, match=symptom), as_hopper():
        forward.forward(*inputs(5, 600, batch=1, heads=1), Scoring(1.0))
