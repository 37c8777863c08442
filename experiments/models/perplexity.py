"""A small GPT-2 should learn the same whichever kernel computes its attention (first paper, Table 2 and Figure 4)."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from flashtrio.compat.transformers import register

from ..harness import store
from ..harness.baselines import UnavailableError, ours
from ..harness.warm_up import Variant
from ..report.claims import Finding
from .text import bigram_entropy, training_text

HEAD_DIM = 64
VERSIONS: dict[str, Any] = {"v1": 1, "v2": 2, "v3": 3, "portable": "portable"}
EIGHT_BITS: dict[str, Any] = {"e4m3": True, "int8": "int8"}  # These run v3 with that `fp8`.
SEEDS = range(5)  # Standard attention runs with each, which shows how far two right runs may differ.
RUNS = (("standard", 0), ("v1", 0), ("v2", 0), ("v3", 0), *(("standard", seed) for seed in SEEDS[1:]))


class Recipe(NamedTuple):
    """The learning rate is gentle and ends at zero, so that two runs stay close although they round differently."""

    layers: int = 4
    heads: int = 4
    context: int = 256
    batch: int = 128
    steps: int = 400
    rate: float = 1e-3
    check_every: int = 25
    held_out_windows: int = 512


RECIPE = Recipe()


def implementation(impl: str) -> str:
    """Return the `attn_implementation` for "standard", for one of our versions, or for an 8-bit mode."""
    if impl == "standard":
        return "eager"
    register(f"trio_{impl}", version=VERSIONS.get(impl, 3), fp8=EIGHT_BITS.get(impl, False))
    return f"trio_{impl}"


def small_gpt2(impl: str, recipe: Recipe) -> torch.nn.Module:
    from transformers import AutoModelForCausalLM, GPT2Config

    config = GPT2Config(
        vocab_size=256,
        n_positions=recipe.context,
        n_embd=recipe.heads * HEAD_DIM,
        n_layer=recipe.layers,
        n_head=recipe.heads,
        activation_function="gelu_pytorch_tanh",  # This is GPT-2's activation, in one kernel.
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation=implementation(impl))
    # Position embeddings start as sinusoids, so that looking one token back is the same linear map at every position.
    # The model then learns to do so a little sooner.
    angles = torch.arange(recipe.context)[:, None] * torch.logspace(0.3, -1.7, config.n_embd // 2)
    model.transformer.wpe.weight.data = 0.04 * torch.cat([angles.sin(), angles.cos()], 1)
    return model


def next_token_losses(model: torch.nn.Module, windows: Tensor) -> Tensor:
    logits = model(windows[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten(), reduction="none")


def train(impl: str, seed: int, tokens: Tensor, held_out: Tensor, recipe: Recipe) -> dict[int, float]:
    """Train, and return the loss on the windows `held_out`, by step.

    The seed fixes the first weights and the batches.
    """
    torch.manual_seed(seed)
    model = small_gpt2(impl, recipe).to(tokens.device)
    windows = tokens.unfold(0, recipe.context + 1, 1)
    batches = torch.randint(len(windows), (recipe.steps, recipe.batch)).to(tokens.device)
    optimiser = torch.optim.AdamW(model.parameters(), recipe.rate, betas=(0.9, 0.95), fused=True)
    warm_up = recipe.steps / 4
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / warm_up, (recipe.steps - step) / (recipe.steps - warm_up))
    )

    def losses(batch: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            return next_token_losses(model, batch)

    @torch.no_grad()
    def validate() -> float:
        return torch.cat([losses(batch) for batch in held_out.split(2 * recipe.batch)]).mean().item()

    curve = {0: validate()}
    for step, starts in enumerate(batches, 1):
        losses(windows[starts]).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        if step % recipe.check_every == 0 or step == recipe.steps:
            curve[step] = validate()
    return curve


def measure(runs: tuple[tuple[str, int], ...] = RUNS, recipe: Recipe = RECIPE, device: str = "cuda") -> list[store.Row]:
    text = training_text()
    tokens, rest = text.split()
    held_out = rest.unfold(0, recipe.context + 1, recipe.context)
    held_out = held_out[:: max(1, len(held_out) // recipe.held_out_windows)][: recipe.held_out_windows]
    shared = text.columns | {"bigram_entropy": bigram_entropy(held_out)}
    probe = torch.randn(1, recipe.context, 1, HEAD_DIM, dtype=torch.bfloat16, device=device)
    rows: list[store.Row] = []
    for impl, seed in runs:
        run = {"impl": impl, "seed": seed}
        try:
            if impl != "standard":
                ours(VERSIONS.get(impl, 3), probe, probe, probe, causal=True)
        except UnavailableError as why:
            rows.append(run | {"outcome": f"skipped: {why}"} | shared)
            continue
        curve = train(impl, seed, tokens.to(device), held_out.to(device), recipe)
        rows += [run | {"outcome": "ok", "step": step, "loss": loss} | shared for step, loss in curve.items()]
    return rows


def curves(table: pd.DataFrame) -> pd.DataFrame:
    """Return the loss by step, with a column for each run that was made.

    A run with seed 0 is named after its attention, and the others "seed 1", "seed 2" and so on.
    """
    made = table.query("outcome == 'ok'")
    runs = made.impl.where(made.seed == 0, made.seed.map("seed {}".format))
    return made.assign(run=runs).astype({"step": int}).pivot(index="step", columns="run", values="loss")[runs.unique()]


def furthest(gaps: pd.Series) -> float:
    """Return the ratio of perplexities for the largest of these gaps in loss. A loss of NaN is infinitely far."""
    return float(np.exp(max(gaps.fillna(np.inf), key=abs, default=np.nan)))


def findings(gpu: str | None = None) -> dict[str, Finding]:
    measured = store.load(EXPERIMENT, gpu)
    last = curves(measured.table).iloc[-1]
    ratio = furthest(last.filter(list(VERSIONS)) - last.standard)
    seeds = last.filter(regex="^(standard|seed)")
    spread = seeds.max() - seeds.min()
    note = (
        "A lower perplexity is better. "
        f"Standard attention's own perplexity varies by {np.expm1(spread):.1%} over {len(seeds)} seeds, "
        f"and our difference is {'no larger' if abs(np.log(ratio)) <= spread else 'larger'} than that."
    )
    return {"v1-perplexity": Finding(ratio, measured.card, note=note if len(seeds) > 1 else "")}


WARM_UPS = [Variant(impl, HEAD_DIM, RECIPE.context, causal=True) for impl, _ in RUNS if impl in VERSIONS]
# One case holds every run, so that resuming cannot put runs on different texts into one table.
EXPERIMENT = store.Experiment(
    "perplexity", [{}], measure, ("fp8", "transformers", "v1", "v2", "v3"), warm_ups=WARM_UPS, on_request=True
)
