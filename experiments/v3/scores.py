"""This experiment times the forward on scores as wide as a trained model's, and on GPT-2's own q, k and v.

A row's spread is the standard deviation of its scaled scores. It is 1 for the normal inputs of the papers' grid.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ..harness import benchmark, store
from ..harness.baselines import HOPPER_RIVALS, IMPLEMENTATIONS
from ..harness.benchmark import FORWARD, random_inputs, run_benchmark
from ..harness.store import Experiment, Row
from ..models import pretrained
from ..models.text import english
from .grid import HIDDEN, TOKENS

SPREADS = (1, 3, 8, 18)
SEQLEN = 4096
LAYERS = (0, 4, 8, 11)
CONTEXT = 1024  # GPT-2's longest
COPIES = 32  # of that one sequence, in a batch
ACTIVATIONS = store.SCRATCH / "gpt2-activations.pt"


@functools.cache
def activations() -> dict[int, Tensor]:
    """Return GPT-2's q, k and v for each of LAYERS, stacked. They are computed once on the CPU, and kept on disk."""
    if not ACTIVATIONS.exists():
        folder = pretrained.download()
        from transformers import AutoModel, AutoTokenizer

        model: Any = AutoModel.from_pretrained(folder)
        found: dict[int, Tensor] = {}
        for layer in LAYERS:
            model.h[layer].attn.c_attn.register_forward_hook(functools.partial(_keep, found, layer))
        tokens = AutoTokenizer.from_pretrained(folder)(english().content.decode(), verbose=False).input_ids
        with torch.no_grad():
            model(torch.tensor([tokens[:CONTEXT]]))
        ACTIVATIONS.parent.mkdir(parents=True, exist_ok=True)
        torch.save(found, unfinished := ACTIVATIONS.with_suffix(".partial"))
        unfinished.replace(ACTIVATIONS)
    return torch.load(ACTIVATIONS)


def _keep(found: dict[int, Tensor], layer: int, module: object, inputs: object, qkv: Tensor) -> None:
    found[layer] = qkv.unflatten(2, (3, -1, 64)).movedim(2, 0).bfloat16().contiguous()


def spread_of(q: Tensor, k: Tensor) -> float:
    """Return the largest spread that the last query of the first sequence has in any head."""
    scores = torch.einsum("hd,nhd->hn", q[0, -1].float(), k[0].float()) * q.shape[3] ** -0.5
    return scores.std(1).max().item()


def measure(source: str, level: int, head_dim: int, causal: bool, dtype: str) -> list[Row]:
    """`level` is the spread of normal inputs, or the layer of GPT-2."""
    if source == "normal":
        q, k, v, _ = random_inputs(TOKENS // SEQLEN, SEQLEN, HIDDEN // head_dim, head_dim, getattr(torch, dtype))
        q *= level
    else:
        q, k, v = (x.to(benchmark.DEVICE).repeat(COPIES, 1, 1, 1) for x in activations()[level])
    impls = {name: IMPLEMENTATIONS[name] for name in ("v3", *HOPPER_RIVALS)}
    rows = run_benchmark(impls, FORWARD, [q, k, v, v], causal=causal)
    return [{"largest_spread": spread_of(q, k)} | row for row in rows]


CASES: list[Row] = [
    *(
        {"source": "normal", "level": spread, "head_dim": head_dim, "causal": causal, "dtype": dtype}
        for dtype in ("bfloat16", "float16")
        for head_dim in (64, 128)
        for causal in (False, True)
        for spread in SPREADS
    ),
    *({"source": "GPT-2", "level": layer, "head_dim": 64, "causal": True, "dtype": "bfloat16"} for layer in LAYERS),
]
WARM_UPS = [functools.partial(measure, **case) for case in CASES if case["source"] == "normal" and case["level"] == 1]
EXPERIMENT = Experiment("scores", CASES, measure, ("v3", "v3_float16"), "hopper", WARM_UPS, on_request=True)
