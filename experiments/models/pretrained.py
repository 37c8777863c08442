"""OpenAI's GPT-2 has the same perplexity through our kernels as through standard attention. It needs no GPU."""

import json
import math
import os
import subprocess
import sys
from typing import Any, NamedTuple

import torch

from ..harness import store
from ..harness.baselines import UnavailableError, ours
from ..report.claims import Finding
from .perplexity import VERSIONS, furthest, implementation, next_token_losses
from .text import english

MODEL = "openai-community/gpt2"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"]


class Sample(NamedTuple):
    impls: tuple[str, ...]
    # This is the dtype of q, k and v. The rest of the model stays in float32, so that only attention differs.
    precision: str
    windows: int
    context: int


# Triton's interpreter is slow, v1 takes only 16 bits, and the interpreter has no bfloat16.
SAMPLES = {
    "long": Sample(("standard", "portable"), "float32", 4, 1024),
    "short": Sample(("standard", "v1", "v2"), "float16", 1, 384),
}


def download(model: str = MODEL) -> str:
    """Return the model's folder. If the model is not cached and cannot be fetched, this fails without retrying."""
    try:
        import transformers  # noqa: F401
        from huggingface_hub import snapshot_download

        folder = snapshot_download(model, allow_patterns=FILES)
    except Exception as error:  # Each of the hub's HTTP clients has errors of its own.
        raise UnavailableError(f"{model} cannot be loaded ({type(error).__name__}: {error})") from error
    if missing := [name for name in FILES if not os.path.exists(os.path.join(folder, name))]:
        raise UnavailableError(f"{model} cannot be loaded: the cached copy lacks {', '.join(missing)}")
    return folder


@torch.no_grad()
def compare(model: Any, windows: torch.Tensor, impls: tuple[str, ...], precision: str) -> list[store.Row]:
    """Return each attention's loss on the windows of tokens, and its largest gap from the first one's on any token."""
    dtype = getattr(torch, precision)
    losses = []
    rows = []
    for block in model.transformer.h:
        block.attn.c_attn.register_forward_hook(lambda _, inputs, qkv: qkv.to(dtype))
        block.attn.c_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    for impl in impls:
        model.set_attn_implementation(implementation(impl))
        losses.append(torch.cat([next_token_losses(model, window) for window in windows.split(1)]))
        loss = losses[-1].double().mean().item()
        gap = (losses[-1] - losses[0]).abs().max().item()
        row = {"impl": impl, "precision": precision, "tokens": len(losses[-1]), "perplexity": math.exp(loss)}
        rows.append(row | {"loss_gap": loss - losses[0].double().mean().item(), "largest_token_gap": gap})
    return rows


def evaluate(folder: str, sample: Sample) -> list[store.Row]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = english()
    tokens = AutoTokenizer.from_pretrained(folder)(text.content.decode(), verbose=False).input_ids
    windows = torch.tensor(tokens).unfold(0, sample.context + 1, sample.context)[: sample.windows]
    rows = compare(AutoModelForCausalLM.from_pretrained(folder), windows, sample.impls, sample.precision)
    return [row | text.columns for row in rows]


def measure(sample: str) -> list[store.Row]:
    """Measure in a new process, because the interpreter must be chosen before Triton is imported."""
    paths = os.pathsep.join([str(store.LIBRARY.parent), str(store.HERE.parent), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": paths}
    command = [sys.executable, "-m", __name__, download(), sample]
    answer = json.loads(subprocess.check_output(command, env=environment, text=True).splitlines()[-1])
    if isinstance(answer, str):
        raise UnavailableError(answer)
    return answer


def _answer(folder: str, sample: Sample) -> list[store.Row] | str:
    """Return the rows, or the reason why a version cannot run here."""
    probe = torch.randn(1, 1, 1, 64, dtype=torch.float16)
    try:
        for impl in sample.impls[1:]:
            ours(VERSIONS[impl], probe, probe, probe)
    except UnavailableError as why:
        return str(why)
    return evaluate(folder, sample)


def findings(gpu: str | None = None) -> dict[str, Finding]:
    measured = store.load(EXPERIMENT, gpu)
    return {"v1-pretrained": Finding(furthest(measured.table.query("impl != 'standard'").loss_gap), measured.card)}


EXPERIMENT = store.Experiment(
    "pretrained",
    [{"sample": name} for name in SAMPLES],
    measure,
    ("portable", "transformers", "v1", "v2"),
    "cpu",
    on_request=True,
)

if __name__ == "__main__":
    print(json.dumps(_answer(sys.argv[1], SAMPLES[sys.argv[2]])))
