"""This experiment measures the tokens per second of transformers' `generate_batch`, with SDPA and with "trio".

A Llama of 1B random weights in bfloat16 answers seeded prompts of ragged lengths, each with the same number of tokens.
Each attention runs with and without CUDA graphs, and a figure shows which is better for it.
"""

import contextlib
import dataclasses
import gc
import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..harness import benchmark
from ..harness.store import Experiment, Row

LLAMA = {
    "vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20,
    "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 65536,
}  # fmt: skip
# The cache has 192 pages of 256 tokens, which is 2 GB, and holds all requests at once.
BATCHING = {"num_blocks": 192, "max_batch_tokens": 2048, "kv_padding_interval_size": 4096}
ROUNDS, ROUNDS_SECONDS = 2, 1.5  # No further round starts after this long.
RIVAL_SECONDS = 25  # A rival that needs longer for one case is recorded as skipped.
STUCK_SECONDS = 40  # A first batch may have to compile our kernels.
# On average, a chosen token's logit may lie this many standard deviations below the best. Rounding changes near ties.
TOLERANCE = 0.05
# cuDNN builds a plan for each new shape, and without the padding of graphs every step has one.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class FailedRequestError(RuntimeError):
    """`generate_batch` only logs an error in its thread, and returns what it has."""


def prompts_of(requests: int, longest: int) -> list[list[int]]:
    """The lengths are uniform from a sixteenth of `longest` up."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(max(longest // 16, 1), longest + 1, (requests,), generator=generator).tolist()
    return [torch.randint(LLAMA["vocab_size"], (length,), generator=generator).tolist() for length in lengths]


def _llama() -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.device(benchmark.DEVICE):
        return AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA), dtype=torch.bfloat16).eval()


def _settings(impl: str, cuda_graphs: bool) -> tuple[str, Any]:
    """Return the attention's name and the config that keep transformers from switching to flash attention.

    Prefixes are not shared, or a later round would find its prompts in the cache.
    """
    from transformers import ContinuousBatchingConfig

    config = ContinuousBatchingConfig(**BATCHING, use_cuda_graph=cuda_graphs, allow_block_sharing=False)
    if hasattr(config, "auto_switch_to_flash"):
        return impl, dataclasses.replace(config, auto_switch_to_flash=False)
    return "paged|sdpa" if impl == "sdpa" else impl, config


def _unless_stuck(work: Callable[[], Any]) -> Any:
    """`generate_batch` would wait for its thread for ever. A daemon's threads are daemons, so Python can still exit."""
    outcomes: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue()

    def run() -> None:
        try:
            outcomes.put((work(), None))
        except BaseException as error:
            outcomes.put((None, error))

    threading.Thread(target=run, daemon=True).start()
    try:
        result, error = outcomes.get(timeout=STUCK_SECONDS)
    except queue.Empty:
        raise TimeoutError(f"generate_batch has not returned after {STUCK_SECONDS} s") from None
    if error is not None:
        raise error
    return result


def _generate(model: Any, prompts: list[list[int]], new_tokens: int, config: Any) -> tuple[list[list[int]], float]:
    """Return the answers, and the seconds from the first request to the last token.

    That leaves out starting and stopping the manager. It is kept, so that a later call replays its graphs.
    """
    from transformers import GenerationConfig

    greedy = GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
    options = {"generation_config": greedy, "continuous_batching_config": config, "persistent_manager": True}
    results = list(_unless_stuck(lambda: model.generate_batch(prompts, **options)).values())
    if errors := [result.error for result in results if result.error is not None]:
        raise FailedRequestError(errors[0])
    if [len(result.generated_tokens) for result in results] != [new_tokens] * len(prompts):
        raise FailedRequestError("generate_batch has not finished every request")
    seconds = max(result.lifespan[1] for result in results) - min(result.created_time for result in results)
    return [result.generated_tokens for result in results], seconds


@torch.no_grad()
def shortfall(model: Any, prompts: list[list[int]], answers: list[list[int]]) -> float:
    """Return how far the chosen tokens' logits lie below the best, in an ordinary pass with SDPA over each request."""
    name, gaps = model.config._attn_implementation, []
    model.set_attn_implementation("sdpa")
    with sdpa_kernel(WITHOUT_CUDNN):
        for prompt, answer in zip(prompts, answers, strict=True):
            tokens = torch.tensor([prompt + answer], device=model.device)
            logits = model(tokens[:, :-1], logits_to_keep=len(answer), use_cache=False).logits[0].float()
            chosen = logits.gather(1, tokens[0, len(prompt) :, None])[:, 0]
            gaps.append((logits.amax(1) - chosen) / logits.std(1))
    model.set_attn_implementation(name)
    return torch.cat(gaps).mean().item()


def _timed(model: Any, impl: str, config: Any, prompts: list[list[int]], new_tokens: int) -> Row:
    """The first batch warms up and is checked. The fastest of the others counts, as one may still capture a graph."""
    answers, _ = _generate(model, prompts, new_tokens, config)
    if not (error := shortfall(model, prompts, answers)) < TOLERANCE:
        raise ArithmeticError(f"{impl} is wrong: its tokens lie {error:.3g} standard deviations below the best")
    times: list[float] = []
    while len(times) < ROUNDS and sum(times) < ROUNDS_SECONDS:
        times.append(_generate(model, prompts, new_tokens, config)[1])
    rate = len(prompts) * new_tokens / min(times)
    return {"outcome": "ok", "ms": min(times) * 1e3, "tokens_per_s": rate, "rounds": len(times), "shortfall": error}


def measure(impl: str, cuda_graphs: bool, requests: int, longest_prompt: int, new_tokens: int) -> list[Row]:
    from flashtrio.compat.transformers import register

    register()
    model, prompts = _llama(), prompts_of(requests, longest_prompt)
    name, config = _settings(impl, cuda_graphs)
    model.set_attn_implementation(name)
    deadline = math.inf if impl == "trio" else time.monotonic() + RIVAL_SECONDS

    def keep_to_time(*_: Any) -> None:
        if time.monotonic() > deadline:
            raise FailedRequestError(f"it takes over {RIVAL_SECONDS} s")

    model.register_forward_pre_hook(keep_to_time)
    try:
        with contextlib.nullcontext() if cuda_graphs else sdpa_kernel(WITHOUT_CUDNN):
            row = _timed(model, impl, config, prompts, new_tokens)
    except (RuntimeError, ArithmeticError) as error:
        if impl == "trio":
            raise
        row = {"outcome": f"skipped: {error}", "ms": None, "tokens_per_s": None}
    model.destroy_cached_continuous_batching_manager()
    gc.collect()  # Collecting this case's graphs while the next case captures one would spoil that capture.
    return [{"prompt_tokens": sum(map(len, prompts))} | row]


CASES = [
    {"impl": impl, "cuda_graphs": cuda_graphs, "requests": 32, "longest_prompt": 1024, "new_tokens": 64}
    for impl in ("trio", "sdpa")
    for cuda_graphs in (False, True)
]
PARTS = ("host", "transformers", "batching", "v3", "decode", "paged")
EXPERIMENT = Experiment("continuous_batching", CASES, measure, PARTS, "hopper", on_request=True)
