"""Tiny random models give what they give with eager attention, and the kernel gets the smallest mask that will do."""

import subprocess
import sys
from itertools import pairwise

import pytest
import torch
from support import tiny_models
from support.backends import DEVICE, GPU, PORTABLE, V1, V2, V3, general_versions, kernels_need_gpu, needs_hopper
from support.tiny_models import LENGTH, MARKS, WINDOW, Call, assert_same, batch, generated, pair, results

from flashtrio.compat.transformers import register

pytestmark, calls = MARKS, tiny_models.calls

KEYS, SQUARE, LAST_KEYS = (2, 1, 1, LENGTH), (2, 1, LENGTH, LENGTH), (WINDOW - 1, 0)
PARTED = [3, 12, 12, 24]  # where each row's real keys begin and end
WINDOWS = {"mistral": [LAST_KEYS] * 2, "gemma2": [LAST_KEYS, None], "gpt_oss": [LAST_KEYS, None]}
decoders = pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma2", "gpt_oss"])


@pytest.mark.parametrize("padding", [None, "left", "right", "inner"])
@decoders
def test_logits_and_gradients_of_decoders(kind, padding, calls):
    ours, eager = pair(kind)
    inputs = batch(padding)
    assert_same(results(ours, inputs), results(eager, inputs))
    form = {"bounds": PARTED} if padding == "left" else {"mask": padding and KEYS}
    assert calls == [Call(True, window=window, **form) for window in WINDOWS.get(kind, [None] * 2)]


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize(("kind", "window"), [("bert", None), ("modernbert", (3, 3))])
def test_logits_and_gradients_of_encoders(kind, window, padding, calls):
    ours, eager = pair(kind)
    inputs = batch(padding)
    assert_same(results(ours, inputs), results(eager, inputs))
    assert calls == [Call(False, padding and KEYS), Call(False, padding and KEYS, window)]


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("mistral", {"window": (WINDOW, 0)}),
        ("gemma2", {"window": (WINDOW - 2, 0)}),
        ("gemma2", {"softcap": None}),
        ("gemma2", {"scale": None}),
        ("gpt_oss", {"sinks": None}),
        ("gpt_oss", {"window": None}),
        ("modernbert", {"window": None}),
        ("t5", {"bias": None}),
    ],
    ids=str,
)
@torch.no_grad()
def test_these_models_would_show_a_lost_option(kind, change, monkeypatch):
    from flashtrio import attention

    monkeypatch.setattr("flashtrio.compat.transformers._layer.attention", lambda *x, **o: attention(*x, **o | change))
    inputs = batch() | ({"decoder_input_ids": batch()["input_ids"]} if kind == "t5" else {})
    ours, eager = (model(**inputs).logits for model in pair(kind))
    assert (ours - eager).abs().max() > 0.02


@pytest.mark.parametrize(
    ("size", "window"), [(1, (0, 0)), (LENGTH - 1, (LENGTH - 2, 0)), (LENGTH, None), (4096, None)], ids=str
)
def test_a_window_is_passed_only_if_it_hides_a_key(size, window, calls):
    ours, eager = pair("mistral", sliding_window=size, num_hidden_layers=1)
    inputs = batch() | {"use_cache": False}
    assert_same(results(ours, inputs), results(eager, inputs))
    assert calls == [Call(True, window=window)]


@pytest.mark.parametrize(
    ("causal", "size", "queries", "first", "last"),
    [
        (True, 4, 8, 1, 6.5),
        (True, 4, 1, 6.5, 6.5),
        (True, (4, 0), 8, 1, 6),
        (False, 4, 8, 2.5, 6.5),
        (False, (-1, 1), 8, 1.5, 4.5),
    ],
)
def test_a_layer_with_no_mask_has_its_own_window(causal, size, queries, first, last):
    """With equal scores, a row is the mean of the values that it sees, which are 1 to 8."""
    from transformers import AttentionInterface

    register(version="portable")
    v = torch.arange(1.0, 9, device=DEVICE).view(1, 1, 8, 1)
    q, k = torch.zeros_like(v[:, :, :queries]), torch.ones_like(v)
    out, _ = AttentionInterface()["trio"](torch.nn.Module(), q, k, v, None, is_causal=causal, sliding_window=size)
    assert out.flatten()[[0, -1]].tolist() == pytest.approx([first, last])


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
@torch.no_grad()
def test_left_padding_gives_what_a_mask_of_keys_would_in_the_padding_too(kind):
    ours, _ = pair(kind, sliding_window=LENGTH)
    tokens, real = batch("left").values()
    whole = torch.ones(SQUARE, dtype=torch.bool, device=DEVICE).tril() & real.bool()[:, None, None]
    assert_same(ours(tokens, real).logits, ours(tokens, whole).logits)


@pytest.mark.parametrize("version", [PORTABLE, V1, V2, pytest.param(3, id="v3", marks=needs_hopper)])
def test_each_version_under_autocast_is_as_close_to_float32_as_eager(version):
    """Llama's rotary embedding makes q and k float32 while v has 16 bits."""
    ours, eager = pair("llama", version, num_hidden_layers=1)
    inputs = batch()
    exact = results(eager, inputs)
    for model in (ours, eager):
        model.forward = torch.autocast(DEVICE, torch.bfloat16)(model.forward)
    for got, baseline, right in zip(results(ours, inputs), results(eager, inputs), exact, strict=True):
        assert (got - right).norm() < 2 * (baseline - right).norm() < 0.1 * right.norm()


@pytest.mark.parametrize(("kind", "padding"), [("gemma2", None), ("gpt_oss", "left")])
@pytest.mark.parametrize("version", [PORTABLE, V2, V3])
def test_each_version_takes_windows_caps_sinks_and_left_padding(version, kind, padding):
    kernels_need_gpu(version)
    ours, eager = pair(kind, version, num_hidden_layers=1)
    inputs = batch(padding)
    exact = results(eager, inputs)
    ours, eager = results(ours.half(), inputs), results(eager.half(), inputs)
    for got, baseline, right in zip(ours, eager, exact, strict=True):
        assert (got - right).norm() < 2 * (baseline - right).norm() < 0.02 * right.norm()


@pytest.mark.parametrize("pattern", ["window", "packed", "float mask"])
@pytest.mark.parametrize("version", [V1])
@torch.no_grad()
def test_v1_gets_every_pattern_as_a_mask(version, pattern, calls):
    ours, eager = pair("mistral", version, num_hidden_layers=1)
    inputs = {"input_ids": batch()["input_ids"], "use_cache": False}
    if pattern == "packed":
        inputs["position_ids"] = torch.arange(LENGTH, device=DEVICE)[None] % 7
    if pattern == "float mask":
        inputs["attention_mask"] = torch.full(SQUARE, -1e4, device=DEVICE).triu(2)
    assert (ours.half()(**inputs).logits - eager(**inputs).logits).abs().max() < 0.03
    assert calls == [Call(False, SQUARE)]
    with pytest.raises(NotImplementedError, match="version=1 cannot add a bias"):
        ours(**inputs | {"attention_mask": torch.full(KEYS, -2.0, device=DEVICE)})


@general_versions
def test_left_padding_in_float16(version):
    ours, eager = pair("llama", version, num_hidden_layers=1)
    inputs = batch("left")
    got, right = ours.half()(**inputs).logits.float(), eager(**inputs).logits
    assert got.isfinite().all()
    assert (got - right)[inputs["attention_mask"].bool()].abs().max() < 0.03


@pytest.mark.parametrize("kind", ["splinter", "bigbird_pegasus"])
def test_models_whose_layers_do_not_say_rightly_whether_they_are_causal(kind, calls):
    tokens = batch()["input_ids"]
    assert_same(*(model(tokens, use_cache=False)[0] for model in pair(kind)))
    assert calls


def test_a_named_version_is_never_replaced():
    ours, _ = pair("llama", 3)
    with pytest.raises(ValueError, match=r"version=3 cannot run this call.*not torch\.float32"):
        ours(**batch("inner"))


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@decoders
def test_generation(kind, cache, padding, calls):
    inputs = batch(padding)
    assert_same(*(generated(model, inputs, cache) for model in pair(kind, None if kind == "llama" else "portable")))
    windows = WINDOWS.get(kind, [None] * 2)
    assert calls[:2] == [Call(True, window=window, bounds=padding and PARTED) for window in windows]
    assert len(calls) == 8
    for step in calls[2:]:  # in the form that a decoding kernel takes
        assert step.bounds is None and step.bias is None
        assert step.mask[:3] == (2, 1, 1) if step.mask else not (padding and kind == "llama")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["mistral", "gpt_oss"])
def test_generation_that_outgrows_the_window(kind, cache):
    inputs = {name: x[:, 1:4] for name, x in batch("left").items()}
    assert_same(*(generated(model, inputs, cache, tokens=7) for model in pair(kind)))


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("cache", ["sliding", "whole", "static"])
@torch.no_grad()
def test_a_window_over_a_prompt_in_parts(cache, padding, calls):
    """A sliding cache drops old keys, and so moves the first. A whole one leaves it to the window to hide them."""
    from transformers import DynamicCache, StaticCache

    ours, eager = pair("gemma2")
    tokens, real = batch(padding).values()
    config = None if cache == "whole" else ours.config
    cache = StaticCache(config, max_cache_len=20) if cache == "static" else DynamicCache(config=config)
    parts = [ours(tokens[:, a:b], real[:, :b], past_key_values=cache).logits for a, b in pairwise([0, 4, 7, 8, 12])]
    assert_same(torch.cat(parts, 1)[:, 3:], eager(tokens, real).logits[:, 3:])
    assert all(call.mask is None or call.mask[2] == 1 for call in calls)


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@torch.no_grad()
def test_a_prompt_in_two_parts(static, padding, calls):
    """In a static cache, neither the top left nor the bottom right aligns the second part."""
    from transformers import DynamicCache, StaticCache

    ours, eager = pair("llama")
    tokens, real = batch(padding).values()
    cache = StaticCache(ours.config, max_cache_len=20) if static else DynamicCache()
    ours(tokens[:, :7], real[:, :7], past_key_values=cache)
    assert_same(ours(tokens[:, 7:], real, past_key_values=cache).logits, eager(tokens, real).logits[:, 7:])
    assert calls[-1] == Call(True, padding and KEYS)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("keys", [5, 17])
def test_cross_attention(keys, padded, calls):
    ours, eager = pair("gpt2", add_cross_attention=True)
    real = torch.arange(keys, device=DEVICE) < torch.tensor([[keys - 2 * padded], [keys]], device=DEVICE)
    inputs = batch() | {"encoder_hidden_states": torch.randn(2, keys, 128, device=DEVICE)}
    inputs["encoder_attention_mask"] = real
    assert_same(results(ours, inputs), results(eager, inputs))
    assert calls[:2] == [Call(True), Call(False, (2, 1, 1, keys) if padded else None)]


@pytest.mark.parametrize(("kind", "window"), [("llama", None), ("mistral", (WINDOW, WINDOW))])
def test_a_decoder_that_is_told_not_to_be_causal(kind, window, calls):
    ours, eager = pair(kind)
    inputs = batch() | {"is_causal": False}
    assert_same(results(ours, inputs), results(eager, inputs))
    assert calls == [Call(False, window=window)] * 2


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("kind", ["llama4_text", "doge"])
def test_chunks_and_a_model_that_edits_its_mask(kind, padding):
    ours, eager = pair(kind, **{"sliding_window": None} if kind == "doge" else {})
    inputs = batch(padding)
    assert_same(results(ours, inputs), results(eager, inputs))


@pytest.mark.parametrize("causal", [False, True])
def test_a_pattern_of_the_models_own_is_not_taken_for_a_window(causal):
    from transformers import masking_utils

    create = masking_utils.create_sliding_window_causal_mask
    create = create if causal else masking_utils.create_bidirectional_sliding_window_mask
    embeddings, own = torch.empty(2, LENGTH, 0, device=DEVICE), lambda row, head, query, key: key % 3 != 1
    ours, eager = (create(model.config, embeddings, None, past_key_values=None, and_mask_function=own)
                   for model in pair("mistral", num_hidden_layers=1))  # fmt: skip
    assert torch.equal(ours, eager)


@pytest.mark.parametrize("padding", [None, "right"])
def test_a_position_bias_and_its_gradient(padding, calls):
    ours, eager = pair("t5")
    inputs = batch(padding) | {"decoder_input_ids": batch()["input_ids"]}
    assert_same(results(ours, inputs), results(eager, inputs))
    bias, keys = (1, 2, LENGTH, LENGTH), padding and KEYS
    assert calls[1:4] == [Call(False, keys, bias=bias), Call(True, bias=bias), Call(False, keys, bias=bias)]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_with_a_position_bias(cache):
    """The bias spans the whole of a static cache, of which a prompt of two tokens sees a part."""
    inputs = batch("right") | {"decoder_input_ids": torch.tensor([[0, 5], [0, 7]], device=DEVICE)}
    assert_same(*(generated(model, inputs, cache) for model in pair("t5")))


@pytest.mark.parametrize("kind", ["gemma2", "t5"])
def test_a_float_mask_is_a_bias_with_a_gradient(kind):
    """It is added after Gemma's cap, and on top of T5's bias."""
    inputs, bias, found = batch(), torch.randn(SQUARE, device=DEVICE), []
    inputs |= {"decoder_input_ids": inputs["input_ids"]} if kind == "t5" else {}
    for model in pair(kind):
        leaf = bias.clone().requires_grad_()
        found.append((*results(model, inputs | {"attention_mask": leaf}), leaf.grad))
    assert_same(*found)


@pytest.mark.parametrize("rows", [1, LENGTH])
@pytest.mark.parametrize("hidden", [None, -1e4, -torch.inf], ids=["boolean", "-10000", "-inf"])
def test_a_users_mask_is_the_whole_pattern_even_in_a_causal_model(hidden, rows):
    ours, eager = pair("llama")
    visible = torch.rand(2, 1, rows, LENGTH, device=DEVICE) < 0.6
    visible[..., -1] = True
    additive = batch() | {"attention_mask": torch.where(visible, 0.0, hidden or -torch.inf)}
    inputs = additive if hidden else additive | {"attention_mask": visible}
    assert_same(results(ours, inputs), results(eager, additive))


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_acts_in_training_and_checkpointing_repeats_it(reentrant):
    ours, eager = pair("llama", attention_dropout=0.5)
    inputs = batch("left") | {"use_cache": False}
    without = results(eager, inputs)
    assert_same(results(ours, inputs), without)
    torch.manual_seed(1)
    dropped = results(ours.train(), inputs)
    assert (dropped[0] - without[0]).abs().max() > 0.5
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(1)
    assert_same(results(ours, inputs), dropped)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_boolean_mask_may_be_refilled_before_the_backward(checkpointing):
    ours, eager = pair("llama")
    inputs = batch("right") | {"use_cache": False}
    if checkpointing:
        ours.train().gradient_checkpointing_enable()
    real = inputs["attention_mask"].bool()
    logits = ours(**inputs | {"attention_mask": (refilled := real.clone())}).logits
    refilled[:, 2:] = False
    assert_same(tiny_models.with_gradient(ours, logits.float()[real]), results(eager, inputs))


@pytest.mark.parametrize("packed", [False, True], ids=["left padding", "packed"])
def test_compiles_into_one_graph(packed):
    ours, eager = pair("gemma2", num_hidden_layers=1)
    inputs = batch("left")
    if packed:
        positions = torch.arange(LENGTH, device=DEVICE)[None] % 7
        inputs |= {"attention_mask": None, "position_ids": positions, "use_cache": False}
    ours.compile(fullgraph=True, backend="aot_eager" if GPU else "eager")
    assert_same(results(ours, inputs), results(eager, inputs))


@pytest.mark.parametrize(
    ("kind", "inputs", "message"),
    [
        ("bloom", {}, "BloomConfig computes attention itself"),
        ("gpt2", {"output_attentions": True}, "output_attentions"),
        ("llama", {"output_attentions": True}, "output_attentions"),
        ("llama", {"indices": torch.zeros(1)}, "indexer"),
        ("llama", {"block_table": torch.zeros(1)}, "paged cache"),
        ("llama", {"read_index": [torch.zeros(1)]}, "paged cache"),
    ],
)
def test_what_cannot_be_done_is_refused(kind, inputs, message):
    ours, _ = pair(kind)
    with pytest.raises(NotImplementedError, match=message):
        ours(**batch() | inputs)


def test_a_paged_cache_that_reaches_the_layer_is_refused():
    """Later versions of transformers keep it in the model, and pass on only its indices."""
    from transformers import AttentionInterface

    register()
    with pytest.raises(NotImplementedError, match="paged cache"):
        AttentionInterface()["trio"](torch.nn.Identity(), *torch.zeros(3, 1, 1, 4, 8), cache=object())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": "flashtrio"}, ValueError, "cannot contain 'flash'"),
        ({"name": "sdpa"}, ValueError, "cannot contain 'sdpa'"),
        ({"name": "org/kernel"}, ValueError, "letters, digits"),
        ({"name": "taken"}, ValueError, "already names another"),
        ({"name": 2}, TypeError, "must be a string"),
        ({"version": "v2"}, ValueError, "version must be"),
        ({"version": True}, ValueError, "version must be"),
    ],
)
def test_bad_arguments(arguments, error, message, monkeypatch):
    from transformers import AttentionInterface

    monkeypatch.setitem(AttentionInterface._global_mapping, "taken", print)
    with pytest.raises(error, match=message):
        register(**arguments)


def test_transformers_is_needed_only_by_register():
    code = (
        f"import sys; sys.path[:] = {sys.path}; from flashtrio.compat.transformers import register;"
        "assert 'transformers' not in sys.modules; sys.modules['transformers'] = None; register()"
    )
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120).stderr
    assert "ImportError: register needs the transformers package" in errors
