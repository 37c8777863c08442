"""This experiment times small eager models with SDPA and with "trio". In these the host's time matters too.

Both attentions run in one transformers model, in bfloat16, and take turns.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..harness import benchmark
from ..harness.store import Experiment, Row
from .steps import TOLERANCE

IMPLS = ("sdpa", "trio")
LLAMA = {
    "vocab_size": 8192, "hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8,
    "num_attention_heads": 16, "num_key_value_heads": 4,
}  # fmt: skip
VIT: dict[str, int] = {}  # The config's defaults are ViT-B/16.
NEW_TOKENS = 32
ROUNDS = 7
# A task's step returns a tensor that depends on attention, by which the two are compared.
Task = tuple[Any, Callable[[], Tensor]]


def _build(model_class: Any, config: Any) -> Any:
    with torch.device(benchmark.DEVICE):
        return model_class(config).bfloat16()


def _training(model: Any, **batch: Any) -> Task:
    query = next(x for name, x in model.named_parameters() if name.endswith(("q_proj.weight", "query.weight")))

    def step() -> Tensor:
        model.zero_grad()
        model(**batch).loss.backward()
        return query.grad

    return model.train(), step


def vit_training(batch: int, tokens: int) -> Task:
    from transformers import ViTConfig, ViTForImageClassification

    side = 16 * round((tokens - 1) ** 0.5)  # Each patch of 16 x 16 pixels is a token, and one more is the class's.
    model = _build(ViTForImageClassification, ViTConfig(image_size=side, **VIT))
    pixels = torch.randn(batch, 3, side, side, device=model.device, dtype=model.dtype)
    return _training(model, pixel_values=pixels, labels=torch.zeros(batch, dtype=torch.long, device=model.device))


def _llama(batch: int, tokens: int) -> tuple[Any, Tensor]:
    from transformers import LlamaConfig, LlamaForCausalLM

    model = _build(LlamaForCausalLM, LlamaConfig(max_position_embeddings=2 * tokens, **LLAMA))
    return model, torch.randint(LLAMA["vocab_size"], (batch, tokens), device=model.device)


def llama_training(batch: int, tokens: int) -> Task:
    model, ids = _llama(batch, tokens)
    return _training(model, input_ids=ids, labels=ids, use_cache=False)


def llama_generating(batch: int, tokens: int) -> Task:
    """Greedy tokens of a new model part at the first near tie, so the first logits stand for the run."""
    model, ids = _llama(batch, tokens)
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    return model.eval(), lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options).logits[0]


TASKS = {"ViT-B, training": vit_training, "Llama, training": llama_training, "Llama, generate": llama_generating}


def measure(task: str, batch: int, tokens: int) -> list[Row]:
    from flashtrio.compat.transformers import register

    register()
    model, step = TASKS[task](batch, tokens)
    results, times = {}, {impl: list[float]() for impl in IMPLS}
    for turn in range(-1, ROUNDS):  # The first turn warms up.
        for impl in IMPLS[:: 1 if turn % 2 else -1]:
            model.set_attn_implementation(impl)
            start = time.perf_counter()
            results[impl] = step().float()
            results[impl].sum().item()  # This waits for the GPU.
            times[impl] += [(time.perf_counter() - start) * 1e3] * (turn >= 0)
    error = ((results["trio"] - results["sdpa"]).norm() / results["sdpa"].norm()).item()
    if not error < TOLERANCE:
        raise ArithmeticError(f"trio is wrong: its result differs from SDPA's by {error:.3g}")
    return [{"impl": impl, "outcome": "ok", "ms": statistics.median(ms)} for impl, ms in times.items()]


CASES = [
    {"task": task, "batch": batch, "tokens": tokens}
    for task, batch, tokens in (
        ("ViT-B, training", 16, 197), ("ViT-B, training", 256, 197),
        ("Llama, training", 4, 1024), ("Llama, training", 16, 2048),
        ("Llama, generate", 1, 128), ("Llama, generate", 8, 2048),
    )
]  # fmt: skip
PARTS = ("host", "transformers", "v3", "decode")
EXPERIMENT = Experiment("eager_models", CASES, measure, PARTS, "hopper", on_request=True)
