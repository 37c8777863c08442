"""Packed documents in models whose attention layers are not told of them, or that join them outside attention."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch
from support import tiny_models
from support.backends import GPU
from support.tiny_models import (
    BOUNDS,
    MARKS,
    assert_same,
    batch,
    one_by_one,
    packed,
    pair,
    results,
    with_gradient,
)

from flashtrio.compat.transformers import register

pytestmark, calls = MARKS, tiny_models.calls
WITH_MAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1}


@pytest.mark.parametrize("form", ["plain", "by position", "checkpointed", "compiled", "copied", "switched", "direct"])
def test_position_ids_that_the_layers_do_not_get(form):
    ours, eager = pair("persimmon")
    inputs = packed(by_bounds=False)
    inputs["attention_mask"] = batch()["attention_mask"]  # Without it, transformers might part the documents itself.
    expected = one_by_one(eager, inputs)
    if form == "checkpointed":
        ours.train().gradient_checkpointing_enable()
    elif form == "compiled":
        torch.compiler.reset()
        ours.compile(fullgraph=True, backend="aot_eager" if GPU else "eager")
    elif form == "copied":
        ours = pickle.loads(pickle.dumps(copy.deepcopy(ours)))
    elif form == "switched":
        eager.set_attn_implementation("trio")
        ours = eager
    if form == "direct":
        hidden = ours.model.forward(**inputs).last_hidden_state
        assert_same([ours.lm_head(hidden)], expected[:1])
    elif form == "by position":
        logits = ours(inputs["input_ids"], inputs["attention_mask"], inputs["position_ids"]).logits
        assert_same([logits], expected[:1])
    else:
        assert_same(with_gradient(ours, ours(**inputs).logits), expected)


def test_cu_seq_lens_that_the_layers_do_not_get(calls):
    """With rotary embeddings, positions that run on through the row give the same scores."""
    ours, eager = pair("stablelm")
    inputs = packed(by_bounds=True) | {"position_ids": None}
    assert_same(results(ours, inputs), one_by_one(eager, inputs))
    assert [call.bounds for call in calls] == [BOUNDS] * 2


@torch.no_grad()
def test_a_call_that_fails_leaves_nothing_to_the_next():
    ours, eager = pair("persimmon")
    with pytest.raises(NotImplementedError, match="output_attentions"):
        ours(**packed(by_bounds=True), output_attentions=True)
    inputs = batch()
    assert_same([ours(**inputs).logits], [eager(**inputs).logits])


def test_threads_that_share_a_model_keep_their_own_documents():
    ours, eager = pair("persimmon")
    both_inside = Barrier(2, timeout=60)

    def wait(*_):
        both_inside.wait()

    ours.model.embed_tokens.register_forward_hook(wait)
    documents, whole = packed(by_bounds=False) | {"use_cache": True}, batch()
    with ThreadPoolExecutor(2) as pool:
        got = list(pool.map(lambda inputs: ours(**inputs).logits, (documents, whole)))
    assert_same(got, [one_by_one(eager, documents)[0], eager(**whole).logits])


@pytest.mark.parametrize("by_bounds", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("jamba", WITH_MAMBA, "mixes tokens outside attention"),
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"]}, "pack a single row"),
        ("t5", {}, "has cross-attention"),
        ("deberta", {}, "computes attention itself"),
    ],
)
def test_documents_that_would_be_joined_are_refused(kind, settings, cause, by_bounds):
    from flashtrio.compat.transformers._models import READ_BOUNDS_SINCE_5_27

    if kind == "qwen3_5_text" and not READ_BOUNDS_SINCE_5_27:
        cause = "mixes tokens outside attention"
    ours, _ = pair(kind, **settings)
    with pytest.raises(NotImplementedError, match=cause):
        ours(**packed(by_bounds))


@torch.no_grad()
def test_a_vision_tower_does_not_get_the_texts_bounds():
    from sweep.cases import first_that_runs
    from sweep.models import build

    register(version="portable")
    config, eager, inputs = first_that_runs("qwen2_5_vl")
    assert "pixel_values" in inputs
    ours = build(config, "trio")
    bounds = torch.arange(3, dtype=torch.int32) * inputs["input_ids"].shape[1]
    assert_same([ours(**inputs, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds).logits], [eager(**inputs).logits])


@torch.no_grad()
@pytest.mark.parametrize("switched", [False, True], ids=["built", "switched"])
@pytest.mark.parametrize("text", ["trio", "sdpa"])
def test_nor_does_a_tower_that_has_our_attention_by_a_dict(text, switched):
    from transformers import LlavaConfig, LlavaForConditionalGeneration

    class Llava(LlavaForConditionalGeneration):  # No earlier test has had this forward wrapped.
        def forward(self, input_ids=None, **kwargs):
            return super().forward(input_ids, **kwargs)

    def build(attention):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        vision = {
            "model_type": "clip_vision_model",
            "image_size": 4,
            "patch_size": 2,
            "initializer_factor": 5.0,
            **sizes,
        }
        language = {"model_type": "llama", "vocab_size": 100, "initializer_range": 0.2, **sizes}
        config = LlavaConfig(image_token_index=90, image_seq_length=4, vision_config=vision, text_config=language)
        return Llava._from_config(config, attn_implementation=attention).eval()

    register(version="portable")
    parts = {"vision_config": "trio", "text_config": text}
    ours = build("sdpa" if switched else parts)
    if switched:
        ours.set_attn_implementation(parts)
    assert ours.config.vision_config._attn_implementation == "trio"
    inputs = {"input_ids": torch.tensor([[90] * 16 + [7]]), "pixel_values": torch.randn(4, 3, 4, 4)}
    bounds = torch.tensor([0, 17], dtype=torch.int32)
    assert_same([ours(**inputs, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds).logits], [build("eager")(**inputs).logits])


@torch.no_grad()
def test_a_hybrid_model_takes_the_positions_of_padded_rows():
    ours, eager = pair("jamba", **WITH_MAMBA)
    inputs = batch("left")
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(0)
    real = inputs["attention_mask"].bool()
    assert_same([ours(**inputs).logits[real]], [eager(**inputs).logits[real]])


@torch.no_grad()
def test_a_model_that_is_switched_back_is_not_refused():
    ours, eager = pair("jamba", **WITH_MAMBA)
    ours.set_attn_implementation("eager")
    inputs = packed(by_bounds=False)
    assert_same([ours(**inputs).logits], [eager(**inputs).logits])


@pytest.mark.parametrize("kind", ["hunyuan_vl", "kosmos_2_text_model", "qwen3_5_text", "siglip_text_model"])
def test_the_models_that_need_a_rule_of_their_own(kind):
    from sweep.cases import UNCLEAR, WRONG, verdicts

    tiny_models.skip_without(kind)
    register("swept", version="portable")
    found = verdicts(kind, lambda: None)
    assert {case: each for case, each in found.items() if each[0] in (WRONG, UNCLEAR)} == {}
    assert len(found) > 4


def test_what_is_known_of_a_model_follows_the_names_in_its_file(monkeypatch):
    from flashtrio.compat.transformers._models import has_own_attention, has_own_mask

    config = type("LateConfig", (), {"__module__": "configuration_late", "sub_configs": {}})
    assert not has_own_attention(config)
    monkeypatch.setitem(sys.modules, "modeling_late", file := SimpleNamespace(LateAttention=None))
    assert (has_own_attention(config), has_own_mask(config)) == (True, False)
    file.ALL_ATTENTION_FUNCTIONS = None
    assert (has_own_attention(config), has_own_mask(config)) == (False, True)
    file.create_causal_mask = None
    assert not has_own_mask(config)
