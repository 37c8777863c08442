"""The values of `attention_with_kvcache`."""

import pytest
import torch
from support.backends import DEVICE, GPU, every_decoder, kernels_need_gpu, needs_memory
from support.caches import angles, check_cache, held, ints, normal, paged
from support.checks import check_forward, filled, inputs, ramp

import flashtrio
from flashtrio import attention_with_kvcache

pytestmark = every_decoder


@pytest.mark.parametrize(
    ("seqlen_q", "heads", "causal"), [(1, 8, False), (1, 2, True), (3, 14, True), (70, 4, True), (5, 4, False)]
)
def test_each_sequence_attends_over_its_own_length(version, seqlen_q, heads, causal):
    lengths = [0, 1, 65, 200]
    check_cache(version, normal(4, seqlen_q, heads, 64), *held(lengths, 208), lengths, causal=causal)


@pytest.mark.parametrize("capacity", [1024, *([40_000] if GPU else [])])
def test_long_sequences_are_split_and_merged(version, capacity):
    lengths = [capacity - 1, 3]
    options = {"sinks": normal(4, dtype=torch.float32) + 5, "causal": True}
    check_cache(version, normal(2, 2, 4, 64), *held(lengths, capacity, 1), lengths, **options)


@pytest.mark.parametrize("page_size", [16, 24, 256, *([1, 48, 64] if GPU else [])])
def test_pages_of_any_size(version, page_size):
    lengths, new = [46, 500], (normal(2, 5, 1, 64), normal(2, 5, 1, 64))
    check_cache(version, normal(2, 5, 2, 64), *held(lengths, 768, 1), lengths, page_size, new, causal=True)


def test_a_table_of_one_page_picks_rows(version):
    lengths = [9, 0, 39]
    check_cache(version, normal(3, 1, 2, 64), *held(lengths, 40), lengths, 40, (normal(3, 1, 2, 64),) * 2)


def test_sequences_may_share_pages(version):
    q, (k, v) = normal(2, 1, 2, 64), held([32] * 3, 32)
    out = attention_with_kvcache(q, k, v, 50, page_table=ints([[2, 0], [2, 1]]), version=version)
    rows = (x[ints([[2, 0], [2, 1]])].flatten(1, 2)[:, :50] for x in (k, v))
    torch.testing.assert_close(out, flashtrio.attention(q, *rows, version="portable"), rtol=0, atol=2e-3)


@pytest.mark.parametrize("page_size", [None, 16])
def test_padding_on_the_left_is_never_read(version, page_size):
    lengths, starts = [100, 100, 7], [70, 0, 7]
    caches = held(lengths, 112, starts=starts)
    check_cache(version, normal(3, 2, 2, 64), *caches, lengths, page_size, starts=starts, causal=True)


@pytest.mark.parametrize(
    ("pairs", "interleaved", "options"),
    [(32, False, {"causal": True}), (12, True, {}), (12, False, {"window": (20, None)})],
    ids=["halves", "interleaved, one place", "part, window"],
)
def test_rotary_embedding(version, pairs, interleaved, options):
    lengths, rotary = [0, 77], angles(80, pairs) | {"rotary_interleaved": interleaved}
    new = normal(2, 3, 2, 64), normal(2, 3, 2, 64)
    check_cache(version, normal(2, 3, 10, 64), *held(lengths, 80), lengths, 16, new, rotary=rotary, **options)


@pytest.mark.parametrize(
    "names",
    [["window"], ["softcap"], ["alibi_slopes"], ["scale"], ["window", "softcap", "alibi_slopes", "sinks"]],
    ids=str,
)
def test_options(version, names):
    lengths, slopes, sinks = [2, 150], normal(2, 4, dtype=torch.float32) / 16, normal(4, dtype=torch.float32)
    options = {"window": (70, 1), "softcap": 1.5, "alibi_slopes": slopes, "sinks": sinks, "scale": -0.3}
    check_cache(version, normal(2, 4, 4, 64), *held(lengths, 160), lengths, **{name: options[name] for name in names})


@pytest.mark.parametrize(
    ("head_dim", "value_dim", "dtype"),
    [
        (128, 128, torch.bfloat16), (31, 5, torch.float16), (192, 128, torch.bfloat16), (512, 512, torch.float16),
        (72, 72, torch.float32),
    ],
    ids=str,
)  # fmt: skip
def test_head_dims_and_dtypes(version, head_dim, value_dim, dtype):
    kernels_need_gpu(version, unless=head_dim <= 128)
    if version == 3 and (head_dim not in (128, 192)):
        version = None  # v3 does not take these, and passes them on.
    lengths, new = [30, 520], [normal(2, 2, 1, size, dtype=dtype) for size in (head_dim, value_dim)]
    caches = held(lengths, 528, 1, head_dim, value_dim, dtype)
    check_cache(version, normal(2, 2, 12, head_dim, dtype=dtype), *caches, lengths, new=new, causal=True)


def test_caches_may_lie_heads_first_in_one_tensor(version):
    lengths = [5, 30]
    both = torch.stack(held(lengths, 32)).transpose(2, 3).contiguous().transpose(2, 3)
    check_cache(version, normal(2, 1, 2, 64), both[0], both[1], lengths, new=(normal(2, 1, 2, 64), normal(2, 1, 2, 64)))


def test_one_length_for_all_may_be_an_int(version):
    q, k, (k_cache, v_cache) = normal(2, 1, 2, 64), normal(2, 1, 2, 64), held([20, 20], 32)
    out = attention_with_kvcache(q, k_cache, v_cache, 20, k=k, v=-k, version=version)
    assert torch.equal(v_cache[:, 20:21], -k)
    torch.testing.assert_close(out, attention_with_kvcache(q, k_cache, v_cache, ints([21, 21]), version=version))


def test_known_values_under_the_causal_rule_and_a_window(version):
    call = filled(2, 0), filled(8, 0), ramp(8)
    out = attention_with_kvcache(*call, ints([5]), causal=True, version=version)
    assert out[0, :, 0, 0].tolist() == [2.5, 3]
    out = attention_with_kvcache(*call, 8, window=(3, 0), version=version)
    assert out[0, :, 0, 0].tolist() == [5.5, 6.5]


@pytest.mark.parametrize("seqlen_q", [1, 128])
@pytest.mark.parametrize("page_size", [None, 16])
def test_nan_in_unused_slots_stays_there(version, seqlen_q, page_size):
    k, v = held([1, 70], 256, 1)
    *caches, table = paged(k * 0, v * 0 + 0.5, page_size) if page_size else (k * 0, v * 0 + 0.5, None)
    out = attention_with_kvcache(normal(2, seqlen_q, 1, 64), *caches, ints([1, 70]), page_table=table, version=version)
    assert (out == 0.5).all()


def test_huge_logits_survive_the_merge(version):
    q, k = filled(1, 133120, torch.bfloat16), filled(1024, 133120, torch.bfloat16)
    out, lse = attention_with_kvcache(q, k, k, ints([1000]), return_lse=True, version=version)
    assert (out == 133120).all()
    assert lse.isfinite().all()


@pytest.mark.parametrize(("batch", "seqlen_q", "capacity"), [(0, 1, 8), (2, 0, 8), (2, 1, 0)])
def test_nothing_to_do(version, batch, seqlen_q, capacity):
    q, cache, new = normal(batch, seqlen_q, 2, 64), normal(batch, capacity, 2, 64), normal(batch, 0, 2, 64)
    out, lse = attention_with_kvcache(q, cache, cache, 0, k=new, v=new, return_lse=True, version=version)
    assert torch.equal(out, torch.zeros_like(q))
    assert torch.equal(lse, torch.full((batch, 2, seqlen_q), -torch.inf, device=DEVICE))


def test_deterministic_bits_do_not_follow_the_neighbours(version):
    capacity = 4096 if GPU else 576
    q, caches = normal(3, 1, 14, 64), held([capacity] * 3, capacity)
    results = [
        attention_with_kvcache(
            q[: len(lengths)], *(x[: len(lengths)] for x in caches), ints(lengths), deterministic=True, version=version
        )[0]
        for lengths in ([capacity - 9], [capacity - 9, 1], [capacity - 9, capacity, 300])
    ]
    assert all(torch.equal(result, results[0]) for result in results)


@needs_memory(20)
def test_offsets_beyond_32_bits(version):
    memory = torch.empty(4 * 2**30 + 2048, dtype=torch.float16, device=DEVICE)
    caches = memory.as_strided((2, 5, 16, 1, 64), (1024, 2**30, 64, 64, 1)).normal_()
    before, q, new = caches.clone(), normal(1, 1, 1, 64), normal(1, 1, 1, 64)
    call = {"k": new, "v": new, "page_table": ints([[4]]), "version": version}
    out = attention_with_kvcache(q, *caches, ints([9]), **call)
    assert torch.equal(out, attention_with_kvcache(q, *before, ints([9]), **call))
    assert torch.equal(caches, before)
    check_cache(version, normal(5, 1, 1, 64), *caches, [16] * 5)


@needs_memory(8)
def test_more_sequences_than_a_grid_has_rows(version):
    q, k, v = inputs(1, 4, batch=66_000, heads=1)
    out = attention_with_kvcache(q, k.clone(), v.clone(), 3, k=k[:, 3:], v=v[:, 3:], version=version)
    torch.testing.assert_close(out[-2:], check_forward("portable", q[-2:], k[-2:], v[-2:])[0], rtol=0, atol=4e-3)
