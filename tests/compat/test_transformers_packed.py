"""Documents packed into the rows of a batch give what each gives alone with eager attention."""

from types import SimpleNamespace

import pytest
import torch
from support import tiny_models
from support.backends import DEVICE, GPU, needs_gpu
from support.tiny_models import (
    BOUNDS,
    LENGTH,
    LENGTHS,
    MARKS,
    WINDOW,
    Call,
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


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma2"])
def test_by_position_ids(kind, calls):
    ours, eager = pair(kind)
    inputs = packed(by_bounds=False)
    got = results(ours, inputs)
    assert_same(got, one_by_one(eager, inputs))
    assert_same(got, results(eager, inputs))
    assert calls[0] == Call(True, None, (WINDOW - 1, 0) if kind in ("mistral", "gemma2") else None, BOUNDS)


def collated(inputs, **options):
    from transformers import DataCollatorWithFlattening

    samples = [{"input_ids": tokens} for tokens in inputs["input_ids"].flatten().split(LENGTHS)]
    flat = DataCollatorWithFlattening(**options)(samples)
    return {name: x.to(DEVICE) if isinstance(x, torch.Tensor) else x for name, x in flat.items()}


@pytest.mark.parametrize("form", ["default", "flash_attn_kwargs", "mask of ones"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "gpt_oss", "stablelm", "falcon"])
def test_the_flattening_collator(kind, form, calls):
    tiny_models.skip_if_it_has_its_own_attention(kind)
    ours, eager = pair(kind)
    inputs = packed(by_bounds=False)
    flat = collated(inputs, return_flash_attn_kwargs=form == "flash_attn_kwargs")
    if form == "mask of ones":
        flat["attention_mask"] = torch.ones_like(flat["input_ids"])
    assert_same(with_gradient(ours, ours(**flat).logits.view(2, LENGTH, -1)), one_by_one(eager, inputs))
    assert [(call.mask, call.bounds) for call in calls] == [(None, BOUNDS)] * 2


@pytest.mark.parametrize("kind", ["doge", "bert", "llama"])
def test_position_ids_beside_a_mask_of_ones(kind):
    """Doge folds its mask into a bias, and BERT is not causal."""
    ours, eager = pair(kind)
    inputs = packed(by_bounds=False) | {"attention_mask": batch()["attention_mask"]}
    assert_same(with_gradient(ours, ours(**inputs).logits), one_by_one(eager, inputs))


@pytest.mark.parametrize("padding", ["left", "right", "inner"])
@pytest.mark.parametrize("lengths", [[9], [2, 7]], ids=["one document", "two"])
@torch.no_grad()
def test_the_positions_of_padding_start_no_document(lengths, padding):
    ours, eager = pair("llama" if padding == "inner" else "mistral")  # a window counts the padding within it
    tokens, real = (x[:1] for x in batch(padding).values())
    positions = torch.zeros_like(tokens)
    positions[real.bool()] = torch.cat([torch.arange(length, device=DEVICE) for length in lengths])
    alone = [eager(part[None]).logits[0] for part in tokens[real.bool()].split(lengths)]
    assert_same(ours(tokens, real, positions).logits[real.bool()], torch.cat(alone))


@pytest.mark.parametrize(
    "positions",
    [
        [0, 1, 2, 2, 2, 2, 3, 4, 5, 5, 6, 7],
        [0, 1, 2, 7, 8, 9, 10, 20, 21, 22, 23, 24],
        [5, 3, 8, 1, 0, 9, 2, 11, 4, 7, 6, 10],
    ],
    ids=["repeated", "with gaps", "shuffled"],
)
@torch.no_grad()
def test_positions_that_do_not_restart_are_not_packing(positions, calls):
    ours, eager = pair("llama")
    inputs = batch() | {"position_ids": torch.tensor([positions], device=DEVICE)}
    assert_same(ours(**inputs).logits, eager(**inputs).logits)
    assert calls == [Call(True)] * 2


@pytest.mark.parametrize("documents", [1, 2])
def test_multimodal_positions_restart_only_where_all_axes_do(documents, calls):
    """Each document is an image of 2 x 2 patches, and then two words."""
    from transformers import AttentionInterface

    register(version="portable")
    axes = torch.tensor([[0, 0, 0, 0, 2, 3], [0, 0, 1, 1, 2, 3], [0, 1, 0, 1, 2, 3]], device=DEVICE)
    x, positions = torch.randn(1, 1, 6 * documents, 8, device=DEVICE), axes.repeat(1, documents)[:, None]
    AttentionInterface()["trio"](torch.nn.Module(), x, x, x, None, is_causal=True, position_ids=positions)
    assert calls == [Call(True, bounds=[0, 6, 12] if documents == 2 else None)]


@torch.no_grad()
def test_a_users_mask_is_the_whole_pattern_whatever_the_positions():
    ours, eager = pair("llama")
    inputs = packed(by_bounds=False) | {"attention_mask": torch.ones(2, 1, LENGTH, LENGTH, device=DEVICE).tril().log()}
    assert_same(ours(**inputs).logits, eager(**inputs).logits)


@torch.no_grad()
def test_cross_attention_is_not_parted_by_the_decoders_positions():
    ours, eager = pair("gpt2", add_cross_attention=True)
    inputs = packed(by_bounds=False) | {"encoder_hidden_states": torch.randn(2, LENGTH, 128, device=DEVICE)}
    assert_same(ours(**inputs | {"use_cache": True}).logits, eager(**inputs).logits)


@torch.no_grad()
def test_packing_in_layers_that_get_only_the_last_queries():
    ours, eager = pair("gemma4_text")
    inputs = packed(by_bounds=False) | {"use_cache": True, "logits_to_keep": 5}
    alone = torch.cat([eager(tokens[None]).logits[0] for tokens in inputs["input_ids"].flatten().split(LENGTHS)])
    assert_same(ours(**inputs).logits, alone.view(2, LENGTH, -1)[:, -5:])


@pytest.mark.parametrize("kept", [1, 11])
def test_cu_seq_lens_in_layers_that_get_only_the_last_queries(kept):
    ours, eager = pair("gemma4_text")
    inputs = packed(by_bounds=True)
    assert_same([ours(**inputs, logits_to_keep=kept).logits], [one_by_one(eager, inputs)[0][:, -kept:]])


def test_cu_seq_lens_beside_a_mask_of_ones_in_one_graph():
    ours, eager = pair("llama")
    inputs = packed(by_bounds=True) | {"attention_mask": batch()["attention_mask"]}
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same([compiled(**inputs).logits], one_by_one(eager, inputs)[:1])
    if not GPU:  # there a failed assertion would end the process
        with pytest.raises(RuntimeError, match="cannot be combined with a mask of padding"):
            compiled(**inputs | {"attention_mask": batch("left")["attention_mask"]})


def test_cu_seq_lens_without_their_leading_zero_are_refused():
    bounds = torch.tensor(BOUNDS[1:])
    with pytest.raises(ValueError, match="cu_seq_lens_q must start with 0"):
        pair("llama")[0](**packed(by_bounds=False), cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)


def test_chunks_are_counted_from_the_start_of_each_document():
    ours, eager = pair("llama4_text")
    inputs = packed(by_bounds=True) | {"use_cache": True}
    assert_same(results(ours, inputs), one_by_one(eager, inputs))


@pytest.mark.parametrize("form", ["cache", "mask of ones", "written in the graph"])
def test_position_ids_in_one_graph(form):
    ours, eager = pair("gpt_oss" if form == "cache" else "mistral", num_hidden_layers=1)
    inputs = packed(by_bounds=False) | {"use_cache": True}
    if form == "mask of ones":
        inputs["attention_mask"] = batch()["attention_mask"]

    def logits(inputs):
        if form != "written in the graph":
            return ours(**inputs).logits
        positions = torch.arange(2 * LENGTH, device=DEVICE)
        positions[:] = inputs["position_ids"].flatten()
        return ours(inputs["input_ids"].view(1, -1), position_ids=positions[None]).logits.view(2, LENGTH, -1)

    if form == "cache":  # gpt-oss's experts do not compile into one graph
        ours.model.layers[0].mlp.forward = eager.model.layers[0].mlp.forward = lambda x: (x, None)
    torch.compiler.reset()
    compiled = torch.compile(logits, fullgraph=True, backend="aot_eager" if GPU else "eager")
    assert_same(with_gradient(ours, compiled(inputs)), one_by_one(eager, inputs))


def test_a_graph_refuses_more_documents_than_it_has_room_for():
    """The refusal would end a GPU's context, so this runs on the CPU."""
    from flashtrio.compat.transformers._sequences import bounds_in_a_graph

    starts = torch.arange(256)[None] < 131
    assert bounds_in_a_graph(starts).tolist() == [*range(131), 256]
    assert bounds_in_a_graph(torch.arange(2).expand(300, 2) == 0)[:301].tolist() == [*range(0, 601, 2)]
    with pytest.raises(RuntimeError, match="pass cu_seq_lens_q"):
        bounds_in_a_graph(torch.arange(256)[None] < 132)


@needs_gpu
@torch.no_grad()
def test_a_cuda_graph_follows_the_position_ids_of_each_replay():
    ours, eager = pair("llama", None, num_hidden_layers=1)
    inputs = packed(by_bounds=False)
    tokens, positions = inputs["input_ids"], torch.arange(LENGTH, device=DEVICE).repeat(2, 1)
    ours.half()(tokens, position_ids=positions)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = ours(tokens, position_ids=positions).logits
    positions.copy_(inputs["position_ids"])
    graph.replay()
    assert (logits - eager(**inputs).logits).abs().max() < 0.03


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss", "bert"])
def test_by_cu_seq_lens(kind, use_cache, calls):
    ours, eager = pair(kind)
    inputs = packed(by_bounds=True, dtype=torch.int64 if use_cache else torch.int32) | {"use_cache": use_cache}
    assert_same(results(ours, inputs), one_by_one(eager, inputs))
    assert [call.bounds for call in calls] == [BOUNDS] * 2


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_an_encoder_is_parted_without_a_mask(kind, calls):
    """BERT hands its position_ids to its layers, and ModernBERT does not."""
    ours, eager = pair(kind)
    inputs = packed(by_bounds=False)
    assert_same(results(ours, inputs), one_by_one(eager, inputs))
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
    ours, eager = pair("gpt_oss")
    inputs = packed(by_bounds=False)
    flat = collated(inputs, return_flash_attn_kwargs=True)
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


@pytest.mark.parametrize(("fault", "limit"), [(None, 10), ("the GPU is older than Ampere", 6)])
def test_the_longest_length_is_read_only_where_portable_would_pad_to_it(fault, limit, monkeypatch):
    from flashtrio.compat.transformers import _sequences

    monkeypatch.setattr("flashtrio.api.platform.triton_fault", lambda device: fault)
    monkeypatch.setattr(_sequences, "is_tracing", lambda x: False)
    on_a_gpu = SimpleNamespace(is_cpu=False, is_meta=False, device="cuda", shape=(1, 2, 10, 64))
    assert _sequences._upper_limit(torch.tensor([0, 1, 7, 10]), on_a_gpu, 10) == limit
