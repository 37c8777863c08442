"""A server's calls: packed queries over pages, e4m3 caches, MLA, trees and chunks."""

import random
from itertools import pairwise
from unittest import mock

import numpy
import pytest
import torch
from support.backends import DEVICE, EVERY_CASE, GPU, PORTABLE, V2, V3, kernels_need_gpu, needs_gpu, needs_memory
from support.batches import E4M3, Batch, random_batch
from support.caches import held, ints, normal, paged

from flashtrio import attention_with_kvcache
from flashtrio.api import cache_plan

pytestmark = pytest.mark.parametrize("version", [PORTABLE, V2, V3])
MIXED = {"lengths": [300, 0, 530, 1, 77, 200], "queries": [70, 0, 1, 1, 0, 3]}
DECODING = {"lengths": [400, 3, 0], "queries": [1] * 3, "packed": False}
TREES = {"lengths": [140, 9, 90], "queries": [20, 5, 30], "nodes": 20}
CASES = {
    "mixed": MIXED,
    "pages of one": MIXED | {"page_size": 1, "appends": True, "rotates": True},
    "shared pages": {"lengths": [100, 70], "queries": [1, 5], "prefix_pages": 4, "appends": True},
    "more queries than keys": {"lengths": [5, 0], "queries": [40, 2]},
    "window": MIXED | {"options": {"window": (40, 2)}, "starts": [9, 0, 500, 1, 0, 199]},
    "chunks": MIXED | {"options": {"chunk": 48}, "starts": [9, 0, 7, 0, 0, 3]},
    "e4m3 cache": MIXED | {"e4m3": "kv", "dtype": torch.bfloat16, "appends": True, "rotates": True},
    "e4m3 queries": DECODING | {"e4m3": "qkv"},
    "trees": TREES,
    "trees by depth": TREES | {"appends": True, "rotates": True, "options": {"causal": True, "window": (2, 0)}},
    "latent": {"lengths": [300, 20], "queries": [1, 5], "heads": 16, "kv_heads": 1, "head_dim": 576, "value_dim": 512}
    | {"latent": "shared", "appends": True},
    "qv": DECODING | {"heads": 80, "kv_heads": 1, "value_dim": 512, "latent": "qv", "page_size": 24},
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_a_batch_agrees_with_float64(version, case):
    Batch(**CASES[case]).check(version)


@pytest.mark.parametrize("seed", range(48 if GPU else 30 if EVERY_CASE else 12))
def test_random_batches(version, seed):
    kernels_need_gpu(version)
    random_batch(random.Random(seed), 3000 if GPU else 400).check(version)


@pytest.mark.parametrize(
    "options", [{}, {"window": (90, 0), "sinks": torch.ones(4, device=DEVICE)}], ids=["causal", "window and sinks"]
)
def test_a_deterministic_token_has_the_same_bits_however_it_is_computed(version, options, monkeypatch):
    # The interpreter multiplies with BLAS, whose sums depend on a row's place in its tile. The tensor cores' do not.
    monkeypatch.setattr("numpy.matmul", lambda a, b, dtype: numpy.einsum("ik,kj->ij", a, b, dtype=dtype))
    kernels_need_gpu(version, unless=not options)
    tokens, dtype = 1500 if GPU else 200, torch.bfloat16 if GPU or version == "portable" else torch.float16
    q, (k, v) = 3 * normal(tokens, 4, 64, dtype=dtype), held([tokens, 1600, 33], 1632, 1, dtype=dtype)
    options = options | {"causal": True, "deterministic": True, "version": version}
    prefilled = attention_with_kvcache(q[None], k[:1], v[:1], tokens, **options)[0]

    # One by one, each token as a sequence of its own over the same pages.
    *caches, table = paged(k, v, 16)
    some = torch.arange(0, tokens, 1 if (version == "portable") != GPU else 19, device=DEVICE)
    decoded = attention_with_kvcache(
        q[some, None], *caches, some.int() + 1, page_table=table[:1].expand(len(some), -1), **options
    )
    assert torch.equal(decoded[:, 0], prefilled[some])

    # In chunks, after some padding, and beside other sequences.
    *caches, table = paged(k.roll(5, 1), v.roll(5, 1), 24)
    for first, end in pairwise([0, 1, 70, tokens]):
        packed, bounds = torch.cat([q[first:end], q[:2]]), ints([0, end - first, end - first + 1, end - first + 2])
        where = {"page_table": table, "cache_starts": ints([5, 5, 5]), "cu_seqlens_q": bounds}
        chunk = attention_with_kvcache(packed, *caches, ints([end + 5, 300, 38]), **where, **options)
        assert torch.equal(chunk[:-2], prefilled[first:end])


WRONG = {
    "too long": lambda named: named["cache_seqlens"].__setitem__(1, 2**31 - 1),
    "negative": lambda named: named["cache_seqlens"].__setitem__(1, -5),
    "page past the end": lambda named: named["page_table"].__setitem__((1, 0), 2**31 - 1),
    "negative page": lambda named: named["page_table"].__setitem__((1, 0), -(2**31)),
}


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("fault", WRONG)
def test_wrong_values_spoil_only_their_own_sequence(version, fault, queries):
    batch = Batch([90, 600, 40], [2, queries, 1], appends=True)
    named = batch.arguments()
    want = attention_with_kvcache(**named, version=version)
    before = [x.clone() for x in batch.caches]
    WRONG[fault](named)
    with mock.patch.object(cache_plan, "check_values"):
        out = attention_with_kvcache(**named, version=version)
    assert out[2 : 2 + queries].isnan().all()
    torch.testing.assert_close((out[:2], out[-3:]), (want[:2], want[-3:]), rtol=0, atol=2e-3)
    torch.testing.assert_close(batch.caches, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("bounds", [[0, 2, 10**9, 6], [0, 2, -(10**9), 6]], ids=["past the end", "negative"])
def test_wrong_bounds_touch_nothing_outside(version, bounds):
    batch = Batch([90, 60, 40], [2, 3, 1], appends=True)
    named, before = batch.arguments() | {"cu_seqlens_q": ints(bounds)}, batch.caches[0].clone()
    if not GPU:
        with pytest.raises(ValueError, match="cu_seqlens_q must never fall"):
            attention_with_kvcache(**named, version=version)
    with mock.patch.object(cache_plan, "check_values"):
        attention_with_kvcache(**named, version=version)
    changed = (batch.caches[0].nan_to_num() != before.nan_to_num()).flatten(1).any(1).nonzero()
    assert set(changed.flatten().tolist()) <= {int(batch.table[0, 5])}


def test_appending_rounds_to_e4m3_as_torch_does(version):
    """Every float16 number is written. Those beyond 448 saturate."""
    new = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.float16).view(1, 128, 8, 64)
    caches = torch.zeros(2, *new.shape, device=DEVICE).to(E4M3)
    attention_with_kvcache(
        normal(1, 0, 8, 64), *caches, 0, k=new, v=new, v_descale=new.new_tensor(2).float(), version=version
    )
    for cache, descale in zip(caches, (1, 2), strict=True):
        want = (new.float() / descale).clamp(-448, 448).to(E4M3)
        torch.testing.assert_close(cache.float(), want.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_bfloat16_queries_keep_their_range_over_an_e4m3_cache(version, size):
    batch = Batch(**DECODING, dtype=torch.bfloat16, e4m3="kv")
    batch.q = [x * size for x in batch.q]
    batch.descales["k_descale"] /= size
    batch.check(version)


@needs_memory(30)
@pytest.mark.parametrize("dtype", [torch.float16, E4M3], ids=["fp16", "e4m3"])
def test_a_cache_of_more_than_two_billion_elements(version, dtype):
    batch = Batch([700, 300], [1, 150], e4m3="kv" * (dtype == E4M3), appends=True)
    pages = 2**32 // batch.caches[0][0].numel() + len(batch.caches[0])
    large = [x.new_empty(pages, *x.shape[1:]) for x in batch.caches]
    for pool, small in zip(large, batch.caches, strict=True):
        pool[-len(small) :] = small
    named = batch.arguments()
    moved = {"k_cache": large[0], "v_cache": large[1], "page_table": batch.table + (pages - len(batch.caches[0]))}
    out = attention_with_kvcache(**named | moved, version=version)
    assert torch.equal(out[:-2], batch.check(version))


@needs_gpu
def test_a_graph_replays_on_another_batch(version):
    batch = Batch([2000, 2000, 2000], [100, 100, 100])
    named = batch.arguments()
    attention_with_kvcache(**named, version=version)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attention_with_kvcache(**named, version=version)
    for lengths, bounds in (([2000, 1, 700], [0, 1, 2, 3]), ([900, 0, 1999], [0, 290, 290, 291])):
        named["cache_seqlens"].copy_(ints(lengths)), named["cu_seqlens_q"].copy_(ints(bounds))
        graph.replay()
        assert torch.equal(out, attention_with_kvcache(**named, version=version))


@pytest.mark.parametrize("given", ["k_descale", "v_descale"])
def test_one_descale_serves_a_cache_that_holds_both_keys_and_values(version, given):
    q, k = normal(1, 3, 2, 48, dtype=torch.float16), normal(1, 3, 1, 48, dtype=torch.float16)
    cache, descale = torch.zeros(1, 8, 1, 48, device=DEVICE).to(E4M3), torch.full((1,), 1 / 32, device=DEVICE)
    out = attention_with_kvcache(q, cache, cache[..., :32], 0, k=k, causal=True, version=version, **{given: descale})
    torch.testing.assert_close(out[0, 0], k[0, 0, :, :32].expand(2, -1), rtol=0.07, atol=0.01)
