"""Continuous batching on our attention gives each request what eager attention gives it alone."""

import dataclasses
import os

import pytest
import torch
from support.backends import DEVICE
from support.tiny_models import MARKS, VOCABULARY, pair

import flashtrio
from flashtrio.api.attention import attend_sequences
from flashtrio.compat.transformers import register

pytestmark = MARKS

PAGE, NEW_TOKENS = 4, 6
LENGTHS = [1, 13, 3, 22, 8]
PACKAGE = "flashtrio.compat.transformers"


def prompts_of(lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(1, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def configs(sampling=None, **settings):
    from transformers import ContinuousBatchingConfig, GenerationConfig

    fields = {field.name for field in dataclasses.fields(ContinuousBatchingConfig)}
    sizes = {"page_size" if "page_size" in fields else "block_size": PAGE, "num_blocks": 96, "max_batch_tokens": 12}
    # `portable` would walk over the whole padded length in a graph.
    batching = ContinuousBatchingConfig(**sizes | {"return_logprobs": True, "use_cuda_graph": False} | settings)
    generation = GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=-1, **sampling or {"do_sample": False})
    return {"generation_config": generation, "continuous_batching_config": batching}


def assert_as_eager(eager, results, count, greedy=True):
    """One pass over a prompt and its answer gives the distribution of each token of the answer."""
    assert [(result.error, len(result.generated_tokens)) for result in results] == [(None, NEW_TOKENS)] * count
    for result in results:
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=DEVICE)
        with torch.no_grad():
            scores = eager(tokens[:, :-1]).logits[0, -NEW_TOKENS:].log_softmax(-1).cpu()
        assert not greedy or result.generated_tokens == scores.argmax(-1).tolist()
        right = scores[range(NEW_TOKENS), result.generated_tokens]
        torch.testing.assert_close(torch.tensor(result.logprobs), right, atol=2e-4, rtol=0)


def assert_generates_as_eager(ours, eager, prompts, **settings):
    results = ours.generate_batch(prompts, **configs(**settings))
    assert_as_eager(eager, list(results.values()), len(prompts))
    assert ours.config._attn_implementation == "trio"


@pytest.fixture(autouse=True)
def without_collecting(monkeypatch):
    """transformers collects garbage after each batch, which takes longer than these batches do."""
    monkeypatch.setattr("gc.collect", lambda: 0)


@pytest.fixture
def reads(monkeypatch):
    """The keys and the options of each call of flashtrio in a step."""
    seen = []

    def in_place(q, keys, values, lengths, **options):
        first_pages = options["page_table"][:, 0].tolist()
        seen.append(options | {"keys": keys, "first_pages": first_pages, "route": f"pages of {keys.shape[1]}"})
        return flashtrio.attention_with_kvcache(q, keys, values, lengths, **options)

    def gathered(*tensors, **options):
        seen.append(options | {"route": "gathered"})
        return attend_sequences(*tensors, **options)

    monkeypatch.setattr(f"{PACKAGE}._paged_layer.attention_with_kvcache", in_place)
    monkeypatch.setattr(f"{PACKAGE}._paged_layer.attend_sequences", gathered)
    return seen


@pytest.fixture
def as_in_graphs(monkeypatch):
    """Pads each step as for a CUDA graph, and runs it with the Python numbers of the first step that had its key.

    A replay sees new values in the same buffers and nothing else, so this is what it would compute.
    """
    from transformers.generation.continuous_batching.model_runner import ModelRunner

    construct, compute, captured, replays = ModelRunner.__init__, ModelRunner.compute_batch, {}, []

    def padding(runner, *args, **kwargs):
        construct(runner, *args, **kwargs)
        runner.pad_inputs = runner.inputs_and_outputs.use_cuda_graph_varlen = True

    def replaying(runner, model, batch):
        key = runner.inputs_and_outputs._get_graph_key()
        replays.append(key in captured)
        compute(runner, model, captured.setdefault(key, batch))

    monkeypatch.setattr(ModelRunner, "__init__", padding)
    monkeypatch.setattr(ModelRunner, "compute_batch", replaying)
    return replays


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma2", "gpt_oss", "stablelm"])
def test_prefill_chunks_beside_decoding_rows(kind):
    assert_generates_as_eager(*pair(kind), prompts_of(LENGTHS))


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_steps_that_are_padded_and_replayed(as_in_graphs, kind):
    assert_generates_as_eager(*pair(kind), prompts_of(LENGTHS), q_padding_interval_size=8, kv_padding_interval_size=64)
    assert any(as_in_graphs)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_cuda_graphs_and_asynchronous_batches_are_the_default(kind, monkeypatch):
    """transformers' reset is held up as on a busy GPU. It must not erase the first batches when it gets its turn."""
    from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingAsyncIOs

    reset = ContinuousBatchingAsyncIOs.reset
    monkeypatch.setattr(ContinuousBatchingAsyncIOs, "reset", lambda self: torch.cuda._sleep(10**8) or reset(self))
    on_time = []
    send = ContinuousBatchingAsyncIOs.get_model_kwargs

    def sending(self, *args, **kwargs):
        on_time.append(torch.cuda.default_stream().query())
        return send(self, *args, **kwargs)

    monkeypatch.setattr(ContinuousBatchingAsyncIOs, "get_model_kwargs", sending)
    ours, eager = pair(kind, version=None)
    with ours.continuous_batching_context_manager(**configs(use_cuda_graph=None)) as manager:
        settings = manager.continuous_batching_config
        on_time.clear()  # The warm-up's batches are thrown away.
        results = [manager.get_result(timeout=120) for _ in manager.add_requests(prompts_of(LENGTHS))]
    assert (settings.cuda_graph_booleans, settings.use_async_batching) == ((True, True), True)
    assert on_time[0]
    assert_as_eager(eager, results, len(LENGTHS))


def test_the_cache_is_read_in_place_with_one_table_for_a_step_and_no_mask(reads, monkeypatch):
    ours, eager = pair("llama")
    manager = ours.init_continuous_batching(**configs())
    manager.warmup()
    monkeypatch.setattr(f"{PACKAGE}._masks._smallest_pattern", None)
    requests = manager.add_requests(prompts_of(LENGTHS))
    manager.start()
    try:
        results = [manager.get_result(timeout=60) for _ in requests]
        cache, inputs = manager.batch_processor.cache, manager.batch_processor.inputs_and_outputs
    finally:
        manager.stop(hard_stop=True)
    assert_as_eager(eager, results, len(LENGTHS))
    assert inputs.attention_mask is None
    memory = {x.untyped_storage().data_ptr() for x in getattr(cache, "key_cache", None) or [cache.cache_tensor]}
    assert {read["keys"].untyped_storage().data_ptr() for read in reads} == memory
    assert {read["route"] for read in reads} == {f"pages of {PAGE}"}
    assert {read["cu_seqlens_q"] is None for read in reads} == {False, True}  # Decoding takes the block table.
    assert all(a["page_table"] is b["page_table"] for a, b in zip(reads[::2], reads[1::2], strict=True))


@pytest.mark.parametrize(
    ("window", "lengths", "routes"),
    [
        (32, LENGTHS, {f"pages of {PAGE}"}),
        (6, [3], {f"pages of {PAGE}", "pages of 1"}),
        (8, [22], {"gathered", "pages of 1"}),
    ],
)
def test_a_ring_is_gathered_only_for_a_chunk_that_may_overwrite_its_keys(reads, window, lengths, routes):
    assert_generates_as_eager(*pair("mistral", sliding_window=window), prompts_of(lengths))
    assert {read["route"] for read in reads} == routes


def test_shared_prefixes_and_prompts_that_are_cached_whole(reads):
    ours, eager = pair("llama")
    (prefix,) = prompts_of([2 * PAGE])
    ours.generate_batch([prefix], **configs(max_requests_per_batch=3), persistent_manager=True)
    reads.clear()
    try:
        assert_generates_as_eager(ours, eager, [prefix, prefix, [*prefix, 7, 8, 9]])
    finally:
        ours.destroy_cached_continuous_batching_manager()
    assert len({page for read in reads for page in read["first_pages"]}) == 1


def test_requests_that_fork():
    ours, eager = pair("llama")
    with ours.continuous_batching_context_manager(
        **configs({"do_sample": True, "top_k": 0, "num_return_sequences": 2})
    ) as manager:
        results = [manager.get_result(timeout=60) for _ in 2 * manager.add_requests(prompts_of([9, 6]))]
    assert_as_eager(eager, results, 4, greedy=False)


def test_another_attention_is_left_to_transformers(reads):
    _, eager = pair("llama")
    assert_as_eager(eager, list(eager.generate_batch(prompts_of([5, 2]), **configs()).values()), 2)
    assert not reads


@pytest.mark.parametrize(
    ("kind", "version", "message"),
    [("llama", 1, "version=1"), ("llama4_text", None, "within chunks"), ("bloom", None, "computes attention itself")],
)
def test_what_cannot_be_done_is_refused_before_the_thread_starts(kind, version, message):
    ours, _ = pair(kind, version)
    with pytest.raises(NotImplementedError, match=message):
        ours.generate_batch([[1, 2]], **configs())


def test_a_window_that_only_the_cache_would_apply_is_refused():
    ours, _ = pair("llama", sliding_window=4)
    with pytest.raises(NotImplementedError, match="ignores its config's sliding_window"):
        ours.generate_batch([[1, 2]], **configs())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("layer_idx", 0, "no layer of the cache to itself"), ("is_causal", False, "not causal")],
)
def test_a_layer_that_cannot_use_the_cache_fails_the_requests(name, value, message):
    ours, _ = pair("llama")
    manager = ours.init_continuous_batching(**configs())
    manager.warmup()
    setattr(ours.model.layers[1].self_attn, name, value)
    manager.add_request([1, 2, 3])
    manager.start()
    try:
        assert message in manager.get_result(timeout=60).error
    finally:
        manager.stop(hard_stop=True)


@pytest.mark.skipif(not os.environ.get("FLASHTRIO_SLOW_TESTS"), reason="500 MB: set FLASHTRIO_SLOW_TESTS=1")
def test_pretrained_gpt2_gives_the_greedy_tokens_of_eager_attention():
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "vocab.*", "merges.txt"]
    try:
        folder = snapshot_download("openai-community/gpt2", allow_patterns=files)
    except Exception as error:  # Each of the hub's HTTP clients has errors of its own.
        pytest.skip(f"GPT-2 cannot be downloaded ({type(error).__name__})")
    register()
    texts = ["The capital of France is", "A kernel that never writes its scores to memory can read a much longer text"]
    models = (AutoModelForCausalLM.from_pretrained(folder, attn_implementation=x).to(DEVICE) for x in ("trio", "eager"))
    assert_generates_as_eager(*models, AutoTokenizer.from_pretrained(folder)(texts).input_ids)
