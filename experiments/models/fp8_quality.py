"""What 8-bit attention costs two pretrained models: the error in each layer, and the perplexity.

The kernels' arithmetic is emulated on a CPU, by v3/fp8_arithmetic.py. The rest of each model stays in float32.
"""

import math
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..harness.store import Experiment, Row
from ..v3.fp8_arithmetic import MODES, attend, bfloat16
from .perplexity import next_token_losses
from .pretrained import download
from .text import english

MODELS = {"GPT-2": "openai-community/gpt2", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct"}
CONTEXT = 1024
WINDOWS = 8


def _emulated(mode: str, _: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, scaling: float, **options: Any) -> Any:
    return attend(mode, q[0], k[0], v[0], scaling).transpose(0, 1)[None].contiguous(), None


def _compared(
    rows: list[Row], layer: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, scaling: float, **options: Any
) -> Any:
    """Every mode gets the inputs of the exact model, so a layer's error holds none from the layers before it."""
    wide = [bfloat16(x).double() for x in (q, k, v)]
    exact = scaled_dot_product_attention(wide[0], wide[1], wide[2], is_causal=True, scale=scaling, enable_gqa=True)
    for mode in MODES:
        error = (attend(mode, q[0], k[0], v[0], scaling) - exact[0]).norm() / exact.norm()
        rows.append({"mode": mode, "layer": layer.layer_idx, "error": error.item()})
    return exact.float().transpose(1, 2).contiguous(), None


@torch.no_grad()
def compare(model: Any, windows: Tensor) -> list[Row]:
    """Return a row for each mode and layer, with the error on the first window and the perplexity over all."""
    from transformers import AttentionInterface

    def losses(attention: Any, windows: Tensor) -> Tensor:
        AttentionInterface.register("emulated", attention)
        model.set_attn_implementation("emulated")
        return torch.cat([next_token_losses(model, window) for window in windows.split(1)]).double()

    rows: list[Row] = []
    losses(partial(_compared, rows), windows[:1])
    by_mode = {mode: losses(partial(_emulated, mode), windows) for mode in MODES}
    summary = {}
    for mode, own in by_mode.items():
        gap_error = (own - by_mode["bfloat16"]).std().item() / math.sqrt(len(own))
        summary[mode] = {"perplexity": own.mean().exp().item(), "gap_error": gap_error, "tokens": len(own)}
    return [row | summary[row["mode"]] for row in rows]


def measure(model: str) -> list[Row]:
    folder, text = download(MODELS[model]), english()
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(folder)(text.content.decode(), verbose=False).input_ids
    windows = torch.tensor(tokens).unfold(0, CONTEXT + 1, CONTEXT)
    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return [row | text.columns for row in compare(loaded, windows[:: len(windows) // WINDOWS][:WINDOWS])]


def standings(table: pd.DataFrame) -> pd.DataFrame:
    """Return each model's and mode's mean error over the layers, and its perplexity beside bfloat16's."""
    means = table.groupby(["model", "mode"], sort=False)[["error", "perplexity", "gap_error"]].mean()
    return means.assign(gap=means.perplexity.div(means.perplexity.xs("bfloat16", level="mode"), level="model") - 1)


EXPERIMENT = Experiment("fp8_quality", [{"model": name} for name in MODELS], measure, (), "cpu", on_request=True)
