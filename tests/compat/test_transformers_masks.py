"""Whatever a model does with its mask, or passes beside it, the result is eager attention's or a clear refusal."""

import copy
import operator

import pytest
import torch
from support import tiny_models
from support.backends import DEVICE, GPU, needs_gpu
from support.tiny_models import LENGTH, MARKS, WINDOW, Call, assert_same, batch, generated, pair, results

from flashtrio.compat.transformers import register

pytestmark, calls = MARKS, tiny_models.calls


@pytest.mark.parametrize("kept", [1, 3])
@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("window", [WINDOW, 64])
@torch.no_grad()
def test_layers_that_share_keys_and_keep_only_the_last_logits(window, padding, kept, calls):
    """Gemma 4 in transformers 5.27 gives those layers only the last queries, and the last rows of the mask."""
    ours, eager = pair("gemma4_text", sliding_window=window)
    inputs = batch(padding) | {"logits_to_keep": kept}
    assert_same(ours(**inputs).logits, eager(**inputs).logits)
    assert [(call.causal, call.bias) for call in calls] == [(True, None)] * 4
    assert padding or not any(call.mask for call in calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_with_layers_that_share_keys(cache):
    inputs = batch("left")
    assert_same(*(generated(model, inputs, cache) for model in pair("gemma4_text")))


def written_to(mask):
    mask[..., 0] = 0
    return mask


def written_through_a_view(mask):
    mask[:, :, -2:].fill_(0)
    return mask


USES = {
    "last row": lambda mask: mask[:, :, -1:, :],
    "first row": lambda mask: mask[:, :, :1],
    "scaled": lambda mask: 0.5 * mask.clamp(min=-4),
    "compared": lambda mask: torch.where(mask < -1, -3.0, 0.0),
    "transposed": lambda mask: torch.maximum(mask, mask.mT),
    "joined": lambda mask: torch.cat([mask[..., 1:], mask[..., :1]], dim=3),
    "added to": lambda mask: operator.iadd(mask, torch.arange(mask.shape[3], device=mask.device) / 4),
    "cast": lambda mask: mask.to(torch.float64).to(device=mask.device, dtype=torch.float32).contiguous(),
    "written to": written_to,
    "written through a view": written_through_a_view,
}


def with_use(use, **settings):
    models = pair("mistral", num_hidden_layers=1, **settings)
    for model in models:
        model.model.layers[0].self_attn.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"attention_mask": use(kwargs["attention_mask"])}), with_kwargs=True
        )
    return models


@pytest.mark.parametrize(("window", "padding"), [(None, None), (WINDOW, "right")])
@pytest.mark.parametrize("use", USES)
@torch.no_grad()
def test_any_use_of_the_mask(use, window, padding):
    ours, eager = with_use(USES[use], sliding_window=window)
    inputs = batch(padding)
    assert_same(ours(**inputs).logits, eager(**inputs).logits)


@torch.no_grad()
def test_uses_of_the_mask_in_one_graph():
    ours, eager = with_use(lambda mask: USES["scaled"](USES["transposed"](written_to(written_through_a_view(mask)))))
    inputs = {"input_ids": batch()["input_ids"]}
    torch.compiler.reset()
    assert_same(torch.compile(ours, fullgraph=True, backend="eager")(**inputs).logits, eager(**inputs).logits)


def test_a_mask_that_is_only_moved_or_measured_is_never_computed(calls):
    ours, eager = with_use(lambda mask: mask.to(mask.device, mask.dtype).contiguous()[:, :, -mask.size(2) :])
    inputs = batch()
    assert_same(results(ours, inputs), results(eager, inputs))
    assert calls == [Call(True, window=(WINDOW - 1, 0))]


def test_a_layer_that_wrongly_calls_itself_causal(calls):
    ours, eager = pair("bert")
    for layer in ours.bert.encoder.layer:
        layer.attention.self.is_causal = True
    inputs = batch()
    assert_same(results(ours, inputs), results(eager, inputs))
    assert calls == [Call(False)] * 2


def test_a_layer_that_gets_no_mask_and_wrongly_calls_itself_causal():
    from sweep.cases import RIGHT, verdicts

    register("swept", version="portable")
    assert verdicts("bridgetower", lambda: None)["plain"] == (RIGHT, "")


def test_a_causal_layer_with_no_mask_is_not_aligned_by_a_guess():
    from transformers import AttentionInterface

    register()
    q, k = torch.zeros(1, 1, 3, 8), torch.zeros(1, 1, 5, 8)
    with pytest.raises(NotImplementedError, match="3 queries and 5 keys"):
        AttentionInterface()["trio"](torch.nn.Module(), q, k, k, None, is_causal=True)


@pytest.mark.parametrize("keyword", ["sinks", "alibi_slopes", "a_keyword_of_next_year"])
@torch.no_grad()
def test_a_keyword_that_is_not_known_is_refused_by_name(keyword):
    ours, eager = pair("llama", num_hidden_layers=1)
    inputs = batch()
    with pytest.raises(NotImplementedError, match=keyword):
        ours(**inputs, **{keyword: torch.zeros(2, device=DEVICE)})
    inputs |= {keyword: None, "token_type_ids": inputs["attention_mask"], "num_items_in_batch": 3}
    assert_same(ours(**inputs).logits, eager(**inputs).logits)


def test_a_sink_for_each_query_is_refused():
    from sweep import configs, models

    tiny_models.skip_without("inkling2_text")
    register()
    with pytest.raises(NotImplementedError, match=r"a sink for each query \(sinks\)"):
        models.build(configs.tiny_config("inkling2_text", "small"), "trio")(models.tokens())


def with_own_config(model, module):
    """The model again, from a subclass of its config that is defined in `module`."""
    own = type("MyConfig", (type(model.config),), {"__module__": module})
    config = own(**{name: x for name, x in copy.deepcopy(model.config.to_dict()).items() if name != "model_type"})
    again = type(model)._from_config(config, attn_implementation="trio")
    again.load_state_dict(model.state_dict())
    return again.to(DEVICE).eval()


@pytest.mark.parametrize("module", ["__main__", "configuration_mine"])
@pytest.mark.parametrize(("kind", "window"), [("llama", None), ("mistral", (WINDOW - 1, 0))])
def test_a_users_subclass_of_a_config(kind, window, module, calls, monkeypatch):
    monkeypatch.setattr("__main__.MyAttention", torch.nn.Identity, raising=False)
    _, eager = pair(kind)
    inputs = batch()
    assert_same(results(with_own_config(eager, module), inputs), results(eager, inputs))
    assert calls == [Call(True, window=window)] * 2


def test_a_subclass_of_a_refused_config_is_refused():
    with pytest.raises(NotImplementedError, match="MyConfig computes attention itself"):
        with_own_config(pair("bloom")[1], "__main__")(**batch())


@pytest.mark.parametrize("kind", ["gpt_neo", "data2vec-vision"])
def test_a_model_with_a_table_of_attention_layers_is_refused(kind):
    from transformers import AutoConfig, AutoModel

    register()
    with torch.device("meta"):
        with pytest.raises(NotImplementedError, match="SelfAttention computes attention itself"):
            AutoModel.from_config(AutoConfig.for_model(kind), attn_implementation="trio")
        assert AutoModel.from_config(AutoConfig.for_model(kind), attn_implementation="eager").num_parameters()


def operands_of_flashtrio(graph):
    """The dtypes of the tensors in each call."""
    found = [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
    nodes = [node for module in found for node in module.graph.nodes if "flashtrio" in str(node.target)]
    values = [[each.meta["example_value"] for each in node.all_input_nodes] for node in nodes]
    return [{x.dtype for x in each if isinstance(x, torch.Tensor)} for each in values]


@pytest.mark.parametrize(("kind", "checkpointed"), [("mistral", False), ("gpt2", True)])
def test_a_compiled_model_that_makes_its_own_positions_needs_no_mask_and_no_bounds(kind, checkpointed):
    """GPT-2 hands its mask to `checkpoint` as an argument."""
    found = []

    def backend(graph, inputs):
        found[:] = operands_of_flashtrio(graph)
        return torch._dynamo.lookup_backend("aot_eager" if GPU or checkpointed else "eager")(graph, inputs)

    ours, eager = pair(kind, num_hidden_layers=1)
    if checkpointed:
        layer = ours.transformer.h[0]
        layer.forward = lambda *x, run=layer.forward, **o: torch.utils.checkpoint.checkpoint(
            lambda hidden, mask: run(hidden, None, mask, position_ids=o["position_ids"]),
            x[0],
            x[2],
            use_reentrant=False,
        )
    inputs = {"input_ids": batch()["input_ids"]}
    torch.compiler.reset()
    ours.compile(fullgraph=True, backend=backend)
    assert_same(results(ours, inputs), results(eager, inputs))
    assert found == [{torch.float32}]


@torch.no_grad()
def test_decoding_with_a_static_cache_compiles_into_one_graph():
    from transformers import StaticCache, masking_utils

    ours, eager = pair("llama", num_hidden_layers=1)
    tokens, real = batch("left").values()
    cache = StaticCache(ours.config, max_cache_len=LENGTH)
    ours(tokens[:, :-2], real[:, :-2], past_key_values=cache)
    torch.compiler.reset()
    step, logits = torch.compile(ours, fullgraph=True, backend="eager"), []
    for at in (LENGTH - 2, LENGTH - 1):  # as `generate` does, this makes the mask outside the graph
        mask = masking_utils.create_causal_mask(ours.config, torch.empty(2, 1, 0, device=DEVICE), real, cache)
        with torch.compiler.set_stance("fail_on_recompile" if logits else "default"):
            logits.append(step(tokens[:, at, None], mask, past_key_values=cache).logits)
    assert_same(torch.cat(logits, 1), eager(tokens, real).logits[:, -2:])


@needs_gpu
@torch.no_grad()
def test_decoding_does_not_wait_for_the_device():
    ours, eager = pair("mistral", None, num_hidden_layers=1)
    tokens = batch()["input_ids"]
    cache = ours.half()(tokens[:, :-2]).past_key_values
    ours(tokens[:, -2:-1], past_key_values=cache)
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = ours(tokens[:, -1:], past_key_values=cache).logits
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (logits - eager(tokens).logits[:, -1:]).abs().max() < 0.03
