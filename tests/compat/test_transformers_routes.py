"""Padded and packed training reaches v3, eager and compiled, and gives what the mask would have given."""

import itertools
import operator
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.backends import DEVICE, GPU, V3
from support.tiny_models import (
    LENGTH,
    MARKS,
    assert_same,
    batch,
    one_by_one,
    packed,
    pair,
    results,
    skip_if_it_has_its_own_attention,
    with_gradient,
)

import flashtrio
from flashtrio.api import dispatch, platform
from flashtrio.compat.transformers import register

pytestmark = MARKS


@pytest.fixture
def kernels(monkeypatch):
    """The kernel of each forward. `portable` stands in for v3, in float32, and takes only the features that v3 does."""
    seen, forward = [], dispatch.forward

    def spy(q, k, v, params, launch=None):
        seen.append(params.kernel)
        return forward(q, k, v, params, launch)

    stand_in = dispatch.KERNELS["portable"]._replace(version=3, supports=dispatch.KERNELS["v3"].supports)
    monkeypatch.setitem(dispatch.KERNELS, "v3", stand_in)
    monkeypatch.setattr(platform, "hopper_fault", lambda device: None)
    monkeypatch.setattr(platform, "triton_fault", lambda device: "it would take long to compile")
    monkeypatch.setattr(dispatch, "cached_choice", dispatch.choose)
    monkeypatch.setattr(dispatch, "forward", spy)
    torch.compiler.reset()
    yield seen
    torch.compiler.reset()


def compiled(model):
    return torch.compile(model, fullgraph=True, backend="aot_eager" if GPU else "eager")


@pytest.mark.parametrize("padding", ["left", "right", "both"])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "bert"])
def test_padded_batches(kind, padding, kernels):
    ours, eager = pair(kind, None)
    inputs = batch(padding)
    assert_same(results(ours, inputs), results(eager, inputs))
    assert kernels == ["v3"] * 2


@pytest.mark.parametrize("kind", ["mistral", "modernbert"])
def test_the_logits_of_right_padding_are_eager_attentions_too(kind, kernels):
    """A loss may include them, and an image generator reads them from its text encoder."""
    inputs = batch("right")
    assert_same(*(with_gradient(model, model(**inputs).logits) for model in pair(kind, None)))
    assert kernels == ["v3"] * 2


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_one_graph_takes_any_padding(kind, kernels):
    ours, eager = pair(kind, None, num_hidden_layers=1)
    ours = compiled(ours)
    for padding in (None, "left", "right", "both", "inner"):
        inputs = batch(padding)
        with torch.compiler.set_stance("fail_on_recompile" if padding else "default"):
            assert_same(results(ours, inputs), results(eager, inputs))
    assert kernels == ["v3"] * 5


def test_no_layer_of_a_padded_graph_looks_for_documents_in_the_models_own_positions(kernels):
    """The first layer's arithmetic on integers must not look like a write to them."""
    targets = []

    def backend(graph, inputs):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph

    ours, _ = pair("llama", None)
    with torch.no_grad():
        torch.compile(ours, fullgraph=True, backend=backend)(**batch("right"))
    assert kernels == ["v3"] * 2
    assert torch.searchsorted not in targets


@pytest.mark.parametrize("write", [operator.iand, operator.imod, lambda x, y: x.__iand__(y), torch.Tensor.remainder_])
def test_a_graph_sees_each_kind_of_write_to_a_range(write):
    from flashtrio.compat.transformers._positions import may_restart

    def restarts(x):
        positions = torch.arange(8)[None]
        same = positions == 3
        before = may_restart(positions, 1, 8)
        write(positions, 3)
        return x + same, before, may_restart(positions, 1, 8)

    torch.compiler.reset()
    assert torch.compile(restarts, fullgraph=True, backend="eager")(torch.ones(8))[1:] == (False, True)


def test_cross_attention_to_a_padded_batch(kernels):
    inputs = batch() | {"encoder_hidden_states": torch.randn(2, 5, 128, device=DEVICE)}
    inputs["encoder_attention_mask"] = torch.tensor([[1, 1, 0, 0, 0], [0, 1, 1, 1, 0]], device=DEVICE)
    assert_same(*(results(model, inputs) for model in pair("gpt2", None, add_cross_attention=True)))
    assert kernels == ["v3"] * 4


def test_a_mask_stays_where_v3_cannot_run(kernels, monkeypatch):
    """Moving the tokens would then be a cost with no gain."""
    monkeypatch.setattr(platform, "hopper_fault", lambda device: "there is no Hopper")
    monkeypatch.setattr("flashtrio.compat.transformers._layer.attend_sequences", None)
    inputs = batch("right")
    assert_same(*(results(model, inputs) for model in pair("llama", None)))


@pytest.mark.parametrize("padding", ["right", "both"])
def test_no_token_moves_where_v3_takes_the_mask(padding, kernels, monkeypatch):
    monkeypatch.setattr("flashtrio.compat.transformers._layer.attend_sequences", None)
    inputs = batch(padding)
    assert_same(*(results(model, inputs) for model in pair("llama", None)))
    assert kernels == ["v3"] * 2


ROWS = torch.tensor(list(itertools.product([False, True], repeat=6)), device=DEVICE)
RUNS = torch.nn.functional.pad(ROWS.int(), (1, 0)).diff().clamp(min=0).sum(1)
BATCHES = {
    "left": ROWS[(ROWS.int().diff() >= 0).all(1)],
    "right": ROWS[(ROWS.int().diff() <= 0).all(1)],
    "both": ROWS[RUNS <= 1],
    "holes": ROWS,
}


def keeps_its_mask(padding, causal, window, traced):
    if window:
        return traced or padding == "holes" or (padding == "both" and not causal)
    return causal and padding == "holes" and not traced


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
@pytest.mark.parametrize("documents", [1, 2])
@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("padding", BATCHES)
def test_every_mask_of_six_tokens(padding, causal, window, documents, traced, kernels, monkeypatch):
    """Each query, real or not, gets what the square mask gives it. In a graph, a causal layer's holes get 0.

    v3 takes no mask here, as at its widest head dims, so every way of moving the tokens occurs.
    """
    from transformers import AttentionInterface, MistralConfig, masking_utils

    register()
    monkeypatch.setitem(dispatch.KERNELS, "v3", dispatch.KERNELS["v3"]._replace(widest={"mask": 0}))
    for module in ("_masks", "_packing", "_padding"):
        monkeypatch.setattr(f"flashtrio.compat.transformers.{module}.is_tracing", lambda *_: traced)
    real, attend = BATCHES[padding], AttentionInterface()["trio"]
    config = MistralConfig(sliding_window=window, is_causal=causal, attn_implementation="trio")
    create = masking_utils.create_sliding_window_causal_mask if window else masking_utils.create_causal_mask
    mask = create(config, real[..., None].float(), real, None)
    counted = (real.cumsum(1) - 1).clamp(min=0)
    document = counted // (6 // documents)
    together = (document[:, :, None] == document[:, None])[:, None]
    square = (create(config, real[..., None].float(), real, None) == 0).tensor() & together
    masked = keeps_its_mask(padding, causal, window, traced)
    masked |= bool(window) and not causal and padding == "left" and (documents == 2)
    if causal and traced and not masked:
        before_a_token = (together[:, 0].triu() & real[:, None]).any(2)
        square = square & (real | ~before_a_token)[:, None, :, None]

    qkv, dout = torch.randn(3, len(real), 1, 6, 4, device=DEVICE).requires_grad_(), torch.randn(6, 1, 4, device=DEVICE)
    got, _ = attend(torch.nn.Module(), *qkv, mask, position_ids=counted % (6 // documents))
    right, _ = attend(torch.nn.Module(), *qkv, square)
    assert_same(*((out, *torch.autograd.grad((out * dout).sum(), qkv)) for out in (got, right)))
    assert kernels == ["portable" if masked else "v3", "portable"]


@pytest.mark.parametrize("padding", ["right", "left"])
def test_the_host_waits_no_more_often_for_more_layers(padding, kernels):
    class Reads(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in ("tolist", "item", "nonzero", "__bool__", "__int__", "__index__")
            return function(*args, **kwargs or {})

    counts = []
    for layers in (1, 3):
        ours, _ = pair("llama", None, num_hidden_layers=layers)
        with Reads() as reads:
            ours(**packed(by_bounds=False) | batch(padding))
        counts.append(reads.count)
    assert 0 < counts[0] == counts[1]
    assert kernels == ["v3"] * 4


@pytest.mark.parametrize("by_bounds", [False, True], ids=["position_ids", "cu_seq_lens"])
@pytest.mark.parametrize("kind", ["qwen3_5_text", "jamba", "falcon", "stablelm"])
def test_packed_batches(kind, by_bounds, kernels):
    """The hybrids have only attention layers here, as their other layers mix the documents."""
    skip_if_it_has_its_own_attention(kind)
    ours, eager = pair(kind, None)
    inputs = packed(by_bounds)
    assert_same(results(ours, inputs), one_by_one(eager, inputs))
    assert kernels == ["v3"] * 2


@pytest.mark.parametrize("form", ["no cache", "cache", "mask of ones"])
def test_packing_by_position_ids_in_one_graph(form, kernels):
    ours, eager = pair("llama" if form == "mask of ones" else "mistral", None, num_hidden_layers=1)
    inputs = packed(by_bounds=False) | {"use_cache": form == "cache"} | (batch() if form == "mask of ones" else {})
    assert_same(with_gradient(ours, compiled(ours)(**inputs).logits), one_by_one(eager, inputs))
    assert kernels == ["v3"]


def test_a_vision_tower_makes_one_call_for_all_its_windows(kernels):
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    register()
    sizes = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 8, "out_hidden_size": 8}
    patches, found = torch.randn(16, 6, device=DEVICE), []
    for name in ("trio", "eager"):
        torch.manual_seed(0)
        config = qwen.Qwen2_5_VLVisionConfig(**sizes, patch_size=1, window_size=2, initializer_range=0.3)
        tower = qwen.Qwen2_5_VisionTransformerPretrainedModel._from_config(config, attn_implementation=name).to(DEVICE)
        found.append(with_gradient(tower, tower(patches, torch.tensor([[1, 4, 4]], device=DEVICE)).pooler_output))
    assert_same(*found)
    assert kernels == ["v3"]


def test_a_vision_tower_keeps_its_windows_under_v1_and_other_attentions():
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    register()
    register("trio_first", version=1)
    config = qwen.Qwen2_5_VLVisionConfig(depth=1, hidden_size=32, num_heads=2, intermediate_size=8, out_hidden_size=8)
    qwen.Qwen2_5_VisionTransformerPretrainedModel._from_config(config, attn_implementation="trio")
    names = ("trio", "trio_first", "sdpa", "eager", "flash_attention_2")
    answers = [qwen.is_flash_attention_requested(SimpleNamespace(_attn_implementation=name)) for name in names]
    assert answers == [True, False, False, False, True]


def test_a_model_file_that_asks_about_flash_attention_for_another_reason_is_left_alone():
    from flashtrio.compat.transformers._towers import asks_only_to_hand_over_bounds

    tower = "if is_flash_attention_requested(self.config):\n    attend(q, cu_seq_lens_q=bounds)\n"
    assert asks_only_to_hand_over_bounds(tower)
    assert not asks_only_to_hand_over_bounds(tower + "if is_flash_attention_requested(self.config):\n    mask = None")
    assert not asks_only_to_hand_over_bounds(tower + "flash = is_flash_attention_requested(config)")


@pytest.mark.parametrize("inputs", ["tokens", "no cache", "padding"])
def test_export_with_a_length_from_two(inputs, kernels):
    ours, eager = pair("llama", None, num_hidden_layers=1)

    class Logits(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, tokens, real):
            return self.model(tokens, real if inputs == "padding" else None, use_cache=inputs == "tokens").logits

    length = {1: torch.export.Dim("length", min=2, max=4096)}
    exported = torch.export.export(Logits(ours), tuple(batch().values()), dynamic_shapes=(length, length)).module()
    for size in (2, LENGTH - 1):
        given = [x[:, :size] for x in batch("right").values()]
        assert_same(exported(*given), Logits(eager)(*given))
    assert kernels == ["v3"] * 2


@pytest.mark.parametrize("version", [V3])
def test_v3_itself_on_right_padding(version):
    ours, eager = pair("llama", version, num_hidden_layers=1)
    inputs = batch("right")
    exact = results(eager, inputs)
    ours, eager = results(ours.half(), inputs), results(eager.half(), inputs)
    for got, baseline, right in zip(ours, eager, exact, strict=True):
        assert (got - right).norm() < 2 * (baseline - right).norm() < 0.02 * right.norm()


def test_a_layout_that_a_layer_left_is_not_for_a_layer_that_cannot_reach_v3(kernels, monkeypatch):
    from transformers import AttentionInterface, LlamaConfig, masking_utils

    register()
    monkeypatch.setitem(
        dispatch.KERNELS, "v3", dispatch.KERNELS["v3"]._replace(head_dims=range(1, 5), widest={"mask": 0})
    )
    real = torch.tensor([[True] * 4 + [False] * 2], device=DEVICE)
    mask = masking_utils.create_causal_mask(
        LlamaConfig(attn_implementation="trio"), real[..., None].float(), real, None
    )
    with mock.patch("flashtrio.compat.transformers._layer.attention", wraps=flashtrio.attention) as masked:
        for head_dim in (4, 4, 8):
            AttentionInterface()["trio"](torch.nn.Module(), *torch.randn(3, 1, 1, 6, head_dim, device=DEVICE), mask)
    assert kernels == ["v3", "v3", "portable"]
    masked.assert_called_once()
