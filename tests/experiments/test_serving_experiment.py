"""The serving experiment's batches, checks and counts."""

import pandas as pd
import pytest
import torch

import flashtrio
from experiments import serving


@pytest.mark.parametrize("name", ["prefill and decoding", "FP8 cache", "MLA, 16 heads"])
def test_the_check_passes_the_right_result_and_no_other(name):
    batch = serving.BATCHES[name]
    batch = batch._replace(lengths=[70, 30], queries=2 if isinstance(batch.queries, int) else [20, 1])
    named = serving.arguments(batch, "cpu")
    check = serving.checker(batch, named)
    check("ours", flashtrio.attention_with_kvcache(**named))
    with pytest.raises(ArithmeticError, match="fa3 is wrong"):
        check("fa3", flashtrio.attention_with_kvcache(**named | {"page_table": named["page_table"].roll(1, 1)}))


def test_work_is_counted_under_the_causal_mask():
    assert serving.Batch([5], 2, heads=1, kv_heads=1, head_dim=8).flops == 4 * 8 * (4 + 5)
    latent = serving.Batch([5], 1, heads=2, **serving.MLA)
    assert (latent.flops, latent.cache_bytes) == (2 * 2 * 5 * (576 + 512), 5 * 576 * 2)
    assert serving.Batch([5], dtype=torch.float8_e4m3fn).cache_bytes == 5 * 8 * 256


def test_a_missing_rival_gives_no_ratio():
    row = {"batch": "one", "impl": "ours", "outcome": "ok", "ms": 0.5, "tflops": 1.0, "cache_bytes": 10**9}
    [found] = serving.standings(pd.DataFrame([row])).to_dict("records")
    assert found["TB/s"] == 2 and pd.isna(found["over FA3"])
