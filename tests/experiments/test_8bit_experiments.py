"""The emulation of the 8-bit kernels, and the experiments that judge them on whole models."""

import pandas as pd
import pytest
import torch
from support.backends import DEVICE, needs_package, runs_v3
from support.fp8 import relative_error

import flashtrio
from experiments.models import fp8_quality, fp8_training, perplexity
from experiments.v3 import fp8_arithmetic, fp8_emulation
from flashtrio.api.platform import installed


@runs_v3
@pytest.mark.parametrize("mode", ["per-tensor", "e4m3", "int8"])
def test_the_emulation_makes_the_kernels_errors(hopper, mode):
    q, k, v = (fp8_emulation.with_outliers(1, 384, heads, 64).bfloat16() for heads in (2, 1, 1))
    given = [x.to(DEVICE) for x in (q, k, v)]
    if mode == "per-tensor":
        out = flashtrio.attention_fp8(flashtrio.quantize_fp8(*given, block_scales=False, rotate=False), causal=True)
    else:
        out = flashtrio.attention(*given, causal=True, fp8=perplexity.EIGHT_BITS[mode])
    emulated = fp8_arithmetic.attend(mode, *(x[0].transpose(0, 1).float() for x in (q, k, v)), 1 / 8).transpose(0, 1)
    exact = flashtrio.attention(q.double(), k.double(), v.double(), causal=True)
    assert relative_error(emulated, exact) == pytest.approx(relative_error(out, exact), rel=0.05)
    assert relative_error(out, emulated.double()) < 0.5 * relative_error(out, exact)


@pytest.mark.xdist_group("transformers")
@needs_package(installed("transformers"), "needs transformers")
def test_each_mode_reaches_every_layer_of_a_model():
    model = perplexity.small_gpt2("standard", perplexity.Recipe(layers=2, heads=1, context=128)).eval()
    windows = torch.randint(256, (2, 129))
    expected = perplexity.next_token_losses(model, windows).mean().exp().item()
    table = pd.DataFrame(fp8_quality.compare(model, windows)).assign(model="toy")
    found = fp8_quality.standings(table).loc["toy"]
    assert len(table) == 8 and found.perplexity.nunique() == 4
    assert found.perplexity["bfloat16"] == pytest.approx(expected, rel=1e-4)
    assert found.error["bfloat16"] < 0.004 < found.error.drop("bfloat16").min()


def test_a_training_is_judged_by_its_mean_and_fails_with_nan():
    ends = {"v3": (2.0, 2.1, 2.2), "e4m3": (2.3, 2.1, 2.0), "int8": (2.2, 2.2, 2.3), "broken": (2.1, 2.1, torch.nan)}
    rows = [
        {"impl": impl, "seed": seed, "outcome": "ok", "step": 9, "loss": loss}
        for impl, losses in ends.items()
        for seed, loss in enumerate(losses)
    ]
    assert fp8_training.standings(pd.DataFrame(rows)).within.tolist() == [True, True, False, False]
