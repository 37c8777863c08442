"""Sequences packed into the rows of a batch give what each gives alone with eager attention."""

from itertools import accumulate

import pytest
import tiny_models
import torch
from backends import DEVICE, GPU
from tiny_models import LENGTH, MARKS, WINDOW, Call, assert_same, batch, pair, results, with_gradient

pytestmark, calls = MARKS, tiny_models.calls

LENGTHS = [8, 1, 3, 2, 10]  # three in the first row, and two in the second. Two outgrow the window
BOUNDS = [0, *accumulate(LENGTHS)]


def packed(by_bounds, dtype=torch.int32):
    positions = torch.cat([torch.arange(length, device=DEVICE) for length in LENGTHS])
    inputs = {"input_ids": batch()["input_ids"], "position_ids": positions.view(2, LENGTH), "use_cache": False}
    bounds = torch.tensor(BOUNDS, dtype=dtype, device=DEVICE)
    return inputs | ({"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds} if by_bounds else {})


def one_by_one(model, inputs):
    logits = [model(tokens[None]).logits[0] for tokens in inputs["input_ids"].flatten().split(LENGTHS)]
    return with_gradient(model, torch.cat(logits).unflatten(0, (2, LENGTH)))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma2"])
def test_by_position_ids(kind, calls):
    ours, eager = pair(kind)
    inputs = packed(by_bounds=False)
    got = results(ours, inputs)
    assert_same(got, one_by_one(eager, inputs))
    assert_same(got, results(eager, inputs))
    assert calls[0] == Call(True, None, (WINDOW - 1, 0) if kind in ("mistral", "gemma2") else None, BOUNDS)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss", "bert"])
def test_by_cu_seq_lens(kind, use_cache, calls):
    ours, eager = pair(kind)
    inputs = packed(by_bounds=True, dtype=torch.int64 if use_cache else torch.int32) | {"use_cache": use_cache}
    assert_same(results(ours, inputs), one_by_one(eager, inputs))
    assert [call.bounds for call in calls] == [BOUNDS] * 2


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_an_encoder_reads_position_ids_as_eager_attention_does(kind, calls):
    """They part its sequences in transformers 5.27, and not in 5.17. Neither needs a mask."""
    ours, eager = pair(kind)
    inputs = packed(by_bounds=False)
    assert_same(results(ours, inputs), results(eager, inputs))
    assert [call.mask for call in calls] == [None] * 2


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("maker", ["create_causal_mask", "create_sliding_window_causal_mask"])
def test_an_images_tokens_see_each_other_in_a_packed_sequence(maker, compiled):
    """A graph may refuse instead. That would end a GPU's context, so this runs on the CPU."""
    from transformers import AttentionInterface, masking_utils

    ours, eager = pair("mistral")
    x, positions = torch.randn(2, 1, LENGTH, 8), packed(by_bounds=False)["position_ids"].cpu()
    images = torch.full_like(positions, -1)
    images[:, 3:7] = 0
    make, layer, attend = getattr(masking_utils, maker), ours.model.layers[0].self_attn, AttentionInterface()["trio"]

    def mask_of(model):
        return make(model.config, x[:, 0], None, None, position_ids=positions, block_sequence_ids=images)

    expected = (x @ x.mT + mask_of(eager)).softmax(3) @ x
    torch.compiler.reset()
    try:
        mask = (torch.compile(mask_of, fullgraph=True, backend="eager") if compiled else mask_of)(ours)
    except RuntimeError as error:
        if compiled and str(error).endswith("need an attention_mask"):
            return
        raise
    torch.testing.assert_close(attend(layer, x, x, x, mask, scaling=1.0)[0].transpose(1, 2), expected)


def test_the_flattening_collator_with_checkpointing(calls):
    from transformers import DataCollatorWithFlattening

    ours, eager = pair("gpt_oss")
    inputs = packed(by_bounds=False)
    samples = [{"input_ids": tokens} for tokens in inputs["input_ids"].flatten().split(LENGTHS)]
    flat = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(samples)
    flat = {name: x.to(DEVICE) if isinstance(x, torch.Tensor) else x for name, x in flat.items()}
    ours.train().gradient_checkpointing_enable()
    assert_same(with_gradient(ours, ours(**flat).logits.view(2, LENGTH, -1)), one_by_one(eager, inputs))
    assert [call.bounds for call in calls] == [BOUNDS] * 4


@pytest.mark.parametrize("floats", [False, True])
def test_a_whole_mask_applies_within_each_sequence(floats):
    ours, eager = pair("llama")
    causal = torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).tril()
    inputs = packed(by_bounds=True) | {"attention_mask": causal.float().log() if floats else causal}
    assert_same(results(ours, inputs), one_by_one(eager, inputs))


def test_a_compiled_model_with_cu_seq_lens_reads_no_mask():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager" if GPU else "eager")(graph, inputs)

    ours, eager = pair("mistral", num_hidden_layers=1)
    inputs = packed(by_bounds=True)
    ours.compile(fullgraph=True, backend=backend)
    assert_same(results(ours, inputs), one_by_one(eager, inputs))
    # After other models Dynamo may start again, and it empties the graph that it gave up.
    (call,) = (node for node in graphs[-1].graph.nodes if "flashtrio" in str(node.target))
    arguments = [node.meta["example_value"] for node in call.all_input_nodes]
    assert {x.dtype for x in arguments if isinstance(x, torch.Tensor)} == {torch.float32, torch.int32}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cu_seq_lens_k": None}, ValueError, "given together, and cu_seq_lens_k is not"),
        ({"cu_seq_lens_q": None}, ValueError, "given together, and cu_seq_lens_q is not"),
        ({"cu_seq_lens_q": BOUNDS}, TypeError, "cu_seq_lens_q must be an int32 or int64 tensor, got list"),
        ({"cu_seq_lens_k": torch.zeros(6)}, TypeError, "cu_seq_lens_k must be an int32 or int64 tensor"),
        ({"cu_seq_lens_q": torch.tensor([BOUNDS])}, ValueError, r"shape \(sequences \+ 1,\)"),
        ("padding", NotImplementedError, "mask of padding"),
        ("cache", NotImplementedError, "keys from a cache"),
    ],
)
@torch.no_grad()
def test_bounds_that_cannot_be_honoured_are_refused(change, error, message):
    ours, _ = pair("llama", num_hidden_layers=1)
    if change == "padding":
        change = batch("left")
    elif change == "cache":
        change = {"past_key_values": ours(**batch()).past_key_values}
    with pytest.raises(error, match=message):
        ours(**packed(by_bounds=True) | change)
