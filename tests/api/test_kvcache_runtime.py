"""`attention_with_kvcache` with bad input and under torch's machinery, and `attention`'s way to the same kernel."""

from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import DEVICE, GPU, every_decoder, needs_gpu, runs_triton
from support.batches import Batch
from support.caches import angles, check_cache, held, ints, normal, paged
from support.checks import check_forward, inputs
from support.drop_in import compiled

import flashtrio
from flashtrio import attention_with_kvcache
from flashtrio.api import cache_plan, kvcache
from flashtrio.api.cache_call import Tensors
from flashtrio.api.dispatch import launcher
from flashtrio.params import E4M3


def arguments():
    new = normal(2, 4, 2, 64)
    k_cache, v_cache = normal(2, 2, 16, 2, 64)
    return {"q": normal(2, 4, 4, 64), "k_cache": k_cache, "v_cache": v_cache, "cache_seqlens": 3, "k": new, "v": new}


def packed(tokens):
    return {"q": normal(tokens, 4, 64), "cu_seqlens_q": ints([0, 3, tokens])}


def e4m3_caches():
    return {name: normal(2, 16, 2, 64, dtype=E4M3) for name in ("k_cache", "v_cache")}


BAD = {
    "holds 16 tokens, too few for cache_seqlens 13 and 4 new": lambda: {"cache_seqlens": 13},
    "cache_seqlens must be at least 0, got -1": lambda: {"cache_seqlens": -1},
    "cache_seqlens must be an int or an int32 tensor, got NoneType": lambda: {"cache_seqlens": None},
    "cache_seqlens must be torch.int32": lambda: {"cache_seqlens": ints([1, 2]).long()},
    r"cache_starts must have shape \(batch,\) with q's batch of 2": lambda: {"cache_starts": ints([1])},
    r"page_table must have shape \(batch, pages\)": lambda: {"page_table": ints([0, 1])},
    "page_table must be on q's device": lambda: {"page_table": ints([[0], [1]]).to("meta")},
    "k_cache must have q's batch size": lambda: {"k_cache": normal(3, 16, 2, 64)},
    "v_cache must have k_cache's": lambda: {"v_cache": normal(2, 15, 2, 64)},
    "v_cache must have q's dtype": lambda: {"v_cache": normal(2, 16, 2, 64).float()},
    "got only k": lambda: {"v": None},
    r"v must have v_cache's \(kv_heads, head_dim\)": lambda: {"v": normal(2, 4, 2, 32)},
    "k_cache must have a last stride of 1": lambda: {"k_cache": normal(2, 16, 64, 2).mT},
    "v_cache is expanded": lambda: {"v_cache": normal(1, 16, 2, 64).expand(2, -1, -1, -1)},
    "must be given together": lambda: {"rotary_cos": normal(16, 8)},
    "need new k and v": lambda: {"k": None, "v": None} | angles(16, 8),
    "have 6 positions, too few for a token at 6": lambda: angles(6, 8),
    "1 to 32 pairs": lambda: angles(16, 33),
    "rotary_sin must have rotary_cos's shape": lambda: angles(16, 8) | {"rotary_sin": normal(16, 4)},
    "has no gradient": lambda: {"q": normal(2, 4, 4, 64).requires_grad_()},
    "window's sides must be at least 0": lambda: {"window": (-1, -1)},
    "it takes no KV cache": lambda: {"version": 1},
    "with cu_seqlens_q": lambda: {"cu_seqlens_q": ints([0, 4, 8])},
    "without cu_seqlens_q": lambda: {"q": normal(8, 4, 64)},
    r"k must have shape \(q's 7 tokens": lambda: packed(7) | dict.fromkeys("kv", normal(8, 2, 64)),
    r"cu_seqlens_new must have shape \(3,\)": lambda: {"cu_seqlens_new": ints([0, 8])},
    "qv must have the output's shape": lambda: {"qv": normal(2, 4, 4, 32)},
    "k_descale is for an e4m3 k_cache": lambda: {"k_descale": normal(2).float()},
    "v_cache must have k_cache's dtype": lambda: {"v_cache": normal(2, 16, 2, 64, dtype=E4M3)},
    r"v_descale must broadcast to \(batch, kv_heads\)": lambda: e4m3_caches() | {"v_descale": normal(4).float()},
    "beside an e4m3 cache, q must be": lambda: e4m3_caches() | {"q": normal(2, 4, 4, 64).float()},
    "chunk must be at least 1": lambda: {"chunk": 0},
    "tree_mask must be bool": lambda: {"tree_mask": normal(4, 4)},
    "tree_mask must have shape": lambda: {"tree_mask": normal(4, 5) > 0},
    "cannot be combined": lambda: {"tree_mask": normal(4, 4) > 0, "alibi_slopes": normal(4)},
    "rotary_seqlens needs": lambda: {"rotary_seqlens": ints([0, 0])},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named_before_anything_is_written(message):
    given = arguments() | BAD[message]()
    before = given["k_cache"].clone()
    with pytest.raises((TypeError, ValueError), match=message):
        attention_with_kvcache(**given)
    assert torch.equal(given["k_cache"].float(), before.float())


WRONG = {
    "too few for cache_seqlens 30": ([5, 30], [2, 3]),
    "too few for cache_seqlens 2147483647": ([5, 2**31 - 1], [2, 3]),
    "cache_seqlens must be at least 0": ([5, -3], [2, 3]),
    "from 0 to 3, got 4": ([5, 20], [2, 4]),
    "from 0 to 3, got -1": ([5, 20], [2, -1]),
}


@every_decoder
@pytest.mark.parametrize("message", WRONG)
def test_wrong_values_raise_on_the_cpu_and_elsewhere_spoil_only_their_sequence(version, message):
    lengths, pages = WRONG[message]
    memory, q, new = normal(2, 6, 16, 2, 64), normal(2, 4, 4, 64), normal(2, 4, 2, 64)
    table, want = ints([[0, -1], pages]), memory.clone()  # an entry that holds no token may be anything
    call = partial(attention_with_kvcache, k=new, v=new, version=version, return_lse=True)
    if not GPU:
        with pytest.raises(ValueError, match=message):
            call(q, *memory[:, 1:5], ints(lengths), page_table=table)
    with mock.patch.object(cache_plan, "check_values"):
        out, lse = call(q, *memory[:, 1:5], ints(lengths), page_table=table)
    alone, _ = call(q[:1], *want[:, 1:5], ints([5]), page_table=table[:1], k=new[:1], v=new[:1])
    torch.testing.assert_close(out[:1], alone)
    assert out[1].isnan().all()
    assert lse[1].isnan().all()
    assert torch.equal(memory, want)


@every_decoder
def test_compiled_calls_write_the_cache_and_serve_every_length(version):
    graphs, q, rotary = [], normal(2, 1, 4, 64), angles(32, 16)
    step = partial(attention_with_kvcache, causal=True, version=version, **rotary)

    def counting(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    def decode(both, lengths, new):
        return step(q, both[0], both[1], lengths, k=new, v=-new)

    graphed, ours = torch.compile(decode, backend=counting, fullgraph=True), torch.stack(held([0, 9], 32))
    eager = ours.clone()
    for length in range(3):
        new, lengths = normal(2, 1, 2, 64), ints([length, length + 9])
        assert torch.equal(graphed(ours, lengths, new), decode(eager, lengths, new))
    torch.testing.assert_close(ours, eager, rtol=0, atol=0, equal_nan=True)
    assert len(graphs) == 1


def test_an_int_length_can_be_a_symbol():
    torch._dynamo.reset()
    q, caches = normal(2, 1, 2, 64), held([32, 32], 32)
    graphed = torch.compile(attention_with_kvcache, backend="eager", fullgraph=True, dynamic=True)
    graphed(q, *caches, 5)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(graphed(q, *caches, 21), attention_with_kvcache(q, *caches, 21))


def test_the_ops_keep_their_contracts():
    given = dict.fromkeys(Tensors._fields) | arguments() | packed(8) | {"cache_seqlens": ints([3, 4])}
    options = 0, None, False, kvcache.VERSIONS.index("portable"), True, 0.1, None, False, None, None
    torch.library.opcheck(kvcache.append_op, (*Tensors(**given | angles(16, 4)), *options))
    torch.library.opcheck(kvcache.read_op, (*Tensors(**given | {"k": None, "v": None}), *options))


@pytest.mark.parametrize("case", [{"e4m3": "kv", "nodes": 4}, {"latent": "shared", "head_dim": 80, "value_dim": 64}])
def test_a_servers_batch_compiles(case):
    def run(compile):
        torch.manual_seed(0)
        batch = Batch([40, 9], [1, 4], appends=True, options={"causal": True, "chunk": 16}, **case)
        return compile(attention_with_kvcache)(**batch.arguments()), batch.caches[0].float()

    torch.testing.assert_close(run(compiled), run(lambda function: function), rtol=0, atol=0, equal_nan=True)


def test_one_plan_serves_all_layers_and_lengths():
    layers = [Batch([40, 9], [1, 4], appends=True) for _ in range(2)]
    with mock.patch.object(kvcache, "CachePlan", wraps=kvcache.CachePlan) as plan:
        layers[0].check(None)
        layers[1].lengths[0] = 39
        layers[1].k[0], layers[1].v[0] = layers[1].k[0][:39], layers[1].v[0][:39]
        layers[1].check(None)
    plan.assert_called_once()


def test_a_plan_still_refuses_caches_that_overlap():
    memory, given = normal(3, 2, 16, 2, 64), arguments()
    attention_with_kvcache(**given | {"k_cache": memory[0], "v_cache": memory[1]})
    with pytest.raises(ValueError, match="share memory"):
        attention_with_kvcache(**given | {"k_cache": memory[0], "v_cache": memory.flatten(0, 1)[1:3]})


def test_portables_memory_follows_the_tokens_and_not_the_longest_sequence():
    """Padded to the longest, the keys alone would have 160 times as many elements as the cache."""
    batch, largest = Batch([40_960] + [16] * 159, [1] * 160, packed=False), []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            largest.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    def watched(*given, read=cache_plan.portable_cache.read):
        with Watching():
            return read(*given)

    with mock.patch.object(cache_plan.portable_cache, "read", watched):
        attention_with_kvcache(**batch.arguments(), version="portable")
    assert 0 < max(largest) <= batch.caches[0].numel()


@every_decoder
def test_a_graph_that_saved_the_cache_notices_the_write(version):
    given, weight = arguments(), normal(64).requires_grad_()
    loss = (given["v_cache"] * weight).sum()
    attention_with_kvcache(**given, version=version)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_under_autocast_the_inputs_take_the_caches_dtype():
    given = arguments()
    with torch.inference_mode():
        want = attention_with_kvcache(**given)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(attention_with_kvcache(**given | {name: given[name].float() for name in "qkv"}), want)


def test_a_prompt_with_one_length_runs_the_kernels_for_training():
    q, k, v = inputs(40, 40)
    caches = held([7, 7], 64)
    with mock.patch.object(
        cache_plan, "launcher", lambda module, name: None if name == "reader_for" else launcher(module, name)
    ):
        out = attention_with_kvcache(q, *caches, 7, k=k, v=v, causal=True)
    assert torch.equal(caches[0][:, 7:47], k)
    assert torch.equal(out, check_forward(None, q, *(x[:, :47] for x in caches), causal=True)[0])


@needs_gpu
@every_decoder
@pytest.mark.parametrize("page_size", [16, 1024])
def test_a_graph_replays_as_the_lengths_change(version, page_size):
    q, new, lengths = normal(2, 1, 4, 64), normal(2, 1, 2, 64), ints([0, 0])
    *caches, table = paged(*held([1024, 1024], 1024), page_size)
    step = partial(attention_with_kvcache, k=new, v=new, page_table=table, version=version, **angles(1024, 32))
    step(q, *caches, lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step(q, *caches, lengths)
    for values in ([3, 700], [1023, 64]):
        q.normal_(), new.normal_(), lengths.copy_(ints(values)), table.copy_(table.flip(0))
        copies = [x.clone() for x in caches]
        graph.replay()
        assert torch.equal(out, step(q, *copies, lengths))
        assert torch.equal(caches[0].nan_to_num(), copies[0].nan_to_num())


@needs_gpu
@runs_triton
def test_a_growing_length_compiles_only_a_few_kernels():
    from flashtrio.decode import split_kv_cuda
    from flashtrio.decode.combine import decode_combine
    from flashtrio.decode.split_kv import decode_split_kv

    def kernels():
        caches = (cache for kernel in (decode_split_kv, decode_combine) for cache in kernel.device_caches.values())
        in_cuda = split_kv_cuda._kernel, split_kv_cuda._combine_kernel
        return sum(len(cache[0]) for cache in caches) + sum(kernel.cache_info().currsize for kernel in in_cuda)

    q, (k, v), before = normal(1, 1, 2, 64), held([5000], 5000), kernels()
    for length in (*range(1, 301), *range(301, 5000, 97)):
        flashtrio.attention(q, k[:, :length], v[:, :length])
        attention_with_kvcache(q, k, v, length)
    assert kernels() - before <= 4


@pytest.fixture
def decoded(monkeypatch):
    """The calls that reach the decoding kernel. Without a GPU, v2 is made the fastest version."""
    from flashtrio.api import dispatch
    from flashtrio.decode import forward

    def choose_as_on_a_gpu(problem, version):
        with mock.patch.multiple(
            dispatch.platform, interpreting=lambda: False, triton_fault=lambda _: None, triton_can_build=lambda: True,
            is_hopper=lambda _: False,
        ):  # fmt: skip
            return dispatch.choose(problem, version)

    if not GPU:
        monkeypatch.setattr(dispatch, "cached_choice", choose_as_on_a_gpu)
    spy = mock.Mock(wraps=forward._prepare)
    monkeypatch.setattr(forward, "_prepare", spy)
    launcher.cache_clear()
    yield spy
    launcher.cache_clear()


@runs_triton
@pytest.mark.parametrize("name", ["causal", "window", "mask", "sinks"])
def test_few_queries_through_attention_are_decoded(decoded, name):
    options = {"causal": True, "window": (300, 2), "mask": normal(2, 1, 1, 600) > 0, "sinks": normal(4).float()}
    check_forward(None, *inputs(4, 600, heads=4, kv_heads=1), **{name: options[name]})
    assert decoded.call_count == 1


@runs_triton
@pytest.mark.parametrize("reason", ["many", "gradient", "deterministic", "version", "mask", "bias", "dropout"])
def test_other_calls_are_not(decoded, reason):
    q, k, v = inputs(17 if reason == "many" else 2, 32)
    options = {
        "deterministic": {"deterministic": True},
        "version": {"version": 2},
        "mask": {"mask": normal(2, 2, 1, 32) > 0},
        "bias": {"bias": normal(32)},
        "dropout": {"dropout_p": 0.1},
    }
    assert flashtrio.attention(q.requires_grad_(reason == "gradient"), k, v, **options.get(reason, {})).isfinite().all()
    decoded.assert_not_called()


@needs_gpu
@runs_triton
def test_explain_names_the_decoding_kernel():
    assert "decoding" in flashtrio.explain(*inputs(16, 64))
    assert "decoding" not in flashtrio.explain(*inputs(17, 64))
    check_cache(None, normal(1, 1, 2, 64), *held([9], 16), [9])
