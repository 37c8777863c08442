"""Pretrained GPT-2 and BERT give what they give with eager attention. They download 1 GB, so they run on request."""

import os
from functools import partial
from pydoc_data.topics import topics

import pytest
import torch
from support.backends import DEVICE, every_version
from support.checks import everything
from support.tiny_models import MARKS, generated, results

import flashtrio
from flashtrio.compat.transformers import register
from flashtrio.reference import exact_attention, standard_attention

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


@pytest.fixture(scope="module")
def activations():
    return gpt2_activations()


def gpt2_activations():
    """q, k, v and dO of each layer in bfloat16, from the loss on 384 tokens of Python's manual."""
    import transformers

    model, _, _ = load("openai-community/gpt2", "CausalLM", "left")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    tokens = tokenizer(" ".join(topics["objects"].split()), return_tensors="pt").input_ids[:, :384].to(DEVICE)
    qkv, outputs = [], []
    for block in model.bfloat16().transformer.h:
        block.attn.c_attn.register_forward_hook(lambda module, inputs, result: qkv.append(result.detach()))
        block.attn.c_proj.register_forward_pre_hook(lambda module, inputs: outputs.append(inputs[0]))
    douts = torch.autograd.grad(model(tokens, labels=tokens).loss, outputs)
    return [[x.unflatten(2, (12, 64)) for x in (*x.chunk(3, 2), dout)] for x, dout in zip(qkv, douts, strict=True)]


def error_of_dq(attend, q, k, v, dout):
    exact = everything(partial(exact_attention, causal=True), q.double(), k.double(), v.double(), dout)["dq"]
    return ((everything(partial(attend, causal=True), q, k, v, dout)["dq"] - exact).norm() / exact.norm()).item()


@every_version
def test_dq_is_as_accurate_as_standard_attentions_in_every_layer_of_gpt2(activations, version):
    for layer in activations:
        ours = error_of_dq(partial(flashtrio.attention, version=version), *layer)
        assert ours <= error_of_dq(standard_attention, *layer)


def test_bert_on_a_padded_batch():
    ours, eager, inputs = load("google-bert/bert-base-uncased", "MaskedLM", "right")
    assert_close(results(ours, inputs), results(eager, inputs))
