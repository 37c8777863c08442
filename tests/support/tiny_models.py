"""Tiny random transformers models in pairs, one with our attention and one with eager, and a record of our calls."""

import copy
from importlib import import_module
from itertools import accumulate
from typing import NamedTuple

import pytest
import torch

import flashtrio
from flashtrio.api.attention import attend_sequences
from flashtrio.api.platform import installed
from flashtrio.compat.transformers import register

from .backends import DEVICE, needs_package

MARKS = [needs_package(installed("transformers"), "needs transformers"), pytest.mark.xdist_group("transformers")]

LENGTH, VOCABULARY, WINDOW = 12, 50, 5
LENGTHS = [8, 1, 3, 2, 10]  # three in the first row, and two in the second. Two outgrow the window
BOUNDS = [0, *accumulate(LENGTHS)]
SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
GROUPED = {"num_key_value_heads": 1, "head_dim": 64, "intermediate_size": 32}
SLIDING = GROUPED | {"sliding_window": WINDOW}  # in Gemma 2 and gpt-oss, only the first layer slides
MODELS = {
    "llama": GROUPED,
    "mistral": SLIDING,
    "gemma2": SLIDING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 40},
    # Every token takes both experts, so that no rounding can change its route.
    "gpt_oss": SLIDING | {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"},
    "llama4_text": GROUPED | {"attention_chunk_size": WINDOW, "intermediate_size_mlp": 32, "moe_layers": []},
    "doge": SLIDING,
    "gemma4_text": SLIDING | {
        "num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2,
        "global_head_dim": 64, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8,
    },
    "stablelm": {"num_key_value_heads": 1, "intermediate_size": 32},
    "persimmon": {"intermediate_size": 32},
    "deberta": {"intermediate_size": 32, "max_position_embeddings": 32},
    "falcon": {"ffn_hidden_size": 32},
    "qwen3_5_text": GROUPED | {"layer_types": ["full_attention"] * 2},
    "jamba": GROUPED | {"attn_layer_period": 1, "attn_layer_offset": 0, "num_experts": 1, "use_mamba_kernels": False},
    "gpt2": {"n_inner": 32, "n_positions": 32, "scale_attn_by_inverse_layer_idx": True},
    "bert": {"intermediate_size": 32, "max_position_embeddings": 32},
    "modernbert": {"intermediate_size": 32, "local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
    "t5": {"d_ff": 32, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    "bloom": {},
    "splinter": {"intermediate_size": 32, "max_position_embeddings": 32, "question_token_id": 1},
    "bigbird_pegasus": {"decoder_layers": 1, "decoder_ffn_dim": 32, "max_position_embeddings": 32, "init_std": 0.1},
}  # fmt: skip
HEADS = {"bert": "ForMaskedLM", "modernbert": "ForMaskedLM", "t5": "ForSeq2SeqLM", "splinter": "", "deberta": ""}
PADDING = {None: slice(0), "left": slice(3), "right": slice(-3, None), "inner": slice(4, 7), "both": [0, -2, -1]}
SHARPENED = {"sinks": 1.5, "relative_attention_bias.weight": 1.5, "Wqkv.weight": 0.1, "self_attn.A": 1.0}


def skip_without(kind):
    import transformers

    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")


def skip_if_it_has_its_own_attention(kind):
    folder = kind.removesuffix("_text")
    if not hasattr(import_module(f"transformers.models.{folder}.modeling_{folder}"), "ALL_ATTENTION_FUNCTIONS"):
        pytest.skip(f"{kind} computes attention itself in this version of transformers")


def pair(kind, version="portable", **settings):
    """One model with our attention and with eager. Its weights are large, so that attention is far from uniform.

    `portable` is the default because on a GPU each set of features would compile kernels of its own.
    """
    import transformers

    register(version=version)
    tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    settings = SIZES | MODELS[kind] | tokens | settings
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.1, **settings)
    auto = getattr(transformers, "AutoModel" + HEADS.get(kind, "ForCausalLM"))
    ours, eager = (auto.from_config(copy.deepcopy(config), attn_implementation=name) for name in ("trio", "eager"))
    for name, weight in ours.named_parameters():
        for ending, size in SHARPENED.items():
            if name.endswith(ending):
                torch.nn.init.normal_(weight, std=size)
    eager.load_state_dict(ours.state_dict())
    return ours.to(DEVICE).eval(), eager.to(DEVICE).eval()


def batch(padding=None):
    """Two sequences, of which the first may have three tokens of padding."""
    real = torch.ones(2, LENGTH, dtype=torch.long, device=DEVICE)
    real[0, PADDING[padding]] = 0
    return {"input_ids": torch.randint(1, VOCABULARY, real.shape, device=DEVICE), "attention_mask": real}


def with_gradient(model, logits):
    """The logits, and the gradient of all weights."""
    model.zero_grad()
    logits.square().mean().backward()
    return logits.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def results(model, inputs):
    """Of the real tokens."""
    logits, real = model(**inputs).logits.float(), inputs.get("attention_mask")
    return with_gradient(model, logits[real.bool()] if real is not None and real.ndim == 2 else logits)


def packed(by_bounds, dtype=torch.int32):
    positions = torch.cat([torch.arange(length, device=DEVICE) for length in LENGTHS])
    inputs = {"input_ids": batch()["input_ids"], "position_ids": positions.view(2, LENGTH), "use_cache": False}
    bounds = torch.tensor(BOUNDS, dtype=dtype, device=DEVICE)
    return inputs | ({"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds} if by_bounds else {})


def one_by_one(model, inputs):
    logits = [model(tokens[None]).logits[0] for tokens in inputs["input_ids"].flatten().split(LENGTHS)]
    return with_gradient(model, torch.cat(logits).unflatten(0, (2, LENGTH)))


def generated(model, inputs, cache, tokens=4):
    options = {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True, "do_sample": False}
    return model.generate(**inputs, cache_implementation=cache, max_new_tokens=tokens, **options).logits


def assert_same(ours, eager):
    """To float32's rounding, at the scale of each tensor."""
    for got, right in zip(ours, eager, strict=True):
        torch.testing.assert_close(got, right, atol=min(2e-4, 1e-4 * right.abs().max().item()), rtol=1e-3)


class Call(NamedTuple):
    causal: bool
    mask: tuple | None = None  # its shape
    window: tuple | None = None
    bounds: list | None = None  # of the keys, in a call of attention_varlen
    bias: tuple | None = None


@pytest.fixture
def calls(monkeypatch):
    """A Call for each call of flashtrio. SDPA is not there to fall back on."""
    seen = []

    def attention(q, k, v, **options):
        mask, bias = (None if options[name] is None else tuple(options[name].shape) for name in ("mask", "bias"))
        seen.append(Call(options["causal"], mask, options["window"], None, bias))
        return flashtrio.attention(q, k, v, **options)

    def in_sequences(q, k, v, varlen, **options):
        seen.append(Call(options["causal"], None, options["window"], varlen.cu_seqlens_k.tolist()))
        return attend_sequences(q, k, v, varlen, **options)

    monkeypatch.setattr("flashtrio.compat.transformers._layer.attention", attention)
    monkeypatch.setattr("flashtrio.api.repeated.heads_first_plan", lambda *_: None)
    monkeypatch.setattr("flashtrio.compat.transformers._layer.attend_sequences", in_sequences)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
    return seen
