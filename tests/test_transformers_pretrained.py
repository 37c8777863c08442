"""Pretrained GPT-2 and BERT give what they give with eager attention. They download 1 GB, so they run on request."""

import os

import pytest
import torch
from backends import DEVICE
from tiny_models import MARKS, generated, results

from flashtrio.compat.transformers import register

on_request = pytest.mark.skipif(not os.environ.get("FLASHTRIO_SLOW_TESTS"), reason="1 GB: set FLASHTRIO_SLOW_TESTS=1")
pytestmark = [*MARKS, on_request]

FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "vocab.*", "merges.txt"]
TEXTS = ["The capital of France is", "A kernel that never writes its scores to memory can read a much longer text than"]


def load(name, head, side):
    """The model with our attention and with eager, and the texts padded on one side."""
    import transformers
    from huggingface_hub import snapshot_download

    try:  # unlike from_pretrained, this gives up at the first attempt
        folder = snapshot_download(name, allow_patterns=FILES)
    except Exception as error:  # each of the hub's HTTP clients has errors of its own
        pytest.skip(f"{name} cannot be downloaded ({type(error).__name__})")
    register()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    auto = getattr(transformers, f"AutoModelFor{head}")
    ours, eager = (auto.from_pretrained(folder, attn_implementation=x).to(DEVICE) for x in ("trio", "eager"))
    return ours, eager, dict(tokenizer(TEXTS, padding=True, return_tensors="pt").to(DEVICE))


@pytest.fixture(scope="module")
def gpt2():
    return load("openai-community/gpt2", "CausalLM", "left")


def assert_close(ours, eager):
    for got, right in zip(ours, eager, strict=True):
        gap, size = (got - right).abs().max().item(), right.abs().max().item()
        print(f"largest difference {gap:.1e}, largest value {size:.3g}")
        assert gap < 1e-4 * size


def test_gpt2_on_a_left_padded_batch(gpt2):
    ours, eager, inputs = gpt2
    assert_close(results(ours, inputs), results(eager, inputs))


def test_gpt2_on_packed_sequences(gpt2):
    ours, eager, inputs = gpt2
    real = inputs["attention_mask"].bool()
    tokens, positions = inputs["input_ids"][real][None], (real.cumsum(1) - 1)[real][None]
    inputs = {"input_ids": tokens, "position_ids": positions, "use_cache": False}
    assert_close(results(ours, inputs), results(eager, inputs))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_gpt2_generates_the_same_text(gpt2, cache):
    *models, inputs = gpt2
    ours, eager = (torch.stack(generated(model, inputs, cache, tokens=8)) for model in models)
    assert torch.equal(ours.argmax(-1), eager.argmax(-1))
    assert_close([ours], [eager])


def test_bert_on_a_padded_batch():
    ours, eager, inputs = load("google-bert/bert-base-uncased", "MaskedLM", "right")
    assert_close(results(ours, inputs), results(eager, inputs))
