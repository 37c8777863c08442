"""What is peculiar to the CUDA decoding kernel. test_kvcache.py holds it to all that Triton's must do."""

import random
import struct
from unittest import mock

import pytest
import torch
from support.backends import GPU, HALVES, runs_triton, runs_v3
from support.caches import check_cache, held, ints, normal, paged

from flashtrio import attention_with_kvcache
from flashtrio.api import cache_plan
from flashtrio.cuda_common.addressing import divisor

pytestmark = [runs_triton, runs_v3, pytest.mark.usefixtures("hopper")]


@pytest.fixture
def streamed(monkeypatch):
    from flashtrio.decode import split_kv_cuda

    monkeypatch.setattr(split_kv_cuda, "prepare", mock.Mock(wraps=split_kv_cuda.prepare))
    return split_kv_cuda.prepare


@pytest.fixture
def sms(monkeypatch):
    return lambda count: monkeypatch.setattr("flashtrio.decode.forward.processors", lambda x: count)


@pytest.mark.parametrize("reason", [None, "rows", "page size", "value dim", "address", "stride", "deterministic"])
def test_it_leaves_other_calls_to_triton(streamed, reason):
    q, (k, v) = (
        normal(1, 1, 17 if reason == "rows" else 16, 64),
        held([40], 48, 1, 64, 32 if reason == "value dim" else 64),
    )
    if reason == "address":
        k = torch.cat([k.new_zeros(1), k.flatten()])[1:].view_as(k)
    if reason == "stride":
        v = torch.cat([v, v[..., :4]], -1)[..., :64]
    check_cache(2, q, k, v, [40], 24 if reason == "page size" else None, deterministic=reason == "deterministic")
    assert streamed.call_count == (reason is None)


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("batch", [1, 3], ids=["alone on an SM", "sharing"])
def test_more_pages_than_a_warp_looks_up_at_once(streamed, sms, head_dim, batch):
    sms(1)
    lengths = [4500 if head_dim == 128 else 8500, 0, 33][:batch]
    check_cache(2, normal(batch, 1, 3, head_dim), *held(lengths, 8512, 1, head_dim), lengths, 16)
    assert streamed.call_args.args[-2] == 1  # num_splits


@pytest.mark.parametrize(("num_splits", "head_dim"), [(2, 128), (16, 64), (17, 128), (33, 64), (65, 64), (128, 128)])
def test_any_number_of_splits_is_combined(streamed, num_splits, head_dim):
    from flashtrio.decode.config import CudaConfig

    lengths = [64 * num_splits - 9, 0, 70]
    with mock.patch("flashtrio.decode.forward.cuda_config", return_value=(CudaConfig(8, 4, 2), num_splits)):
        check_cache(2, normal(3, 2, 3, head_dim), *held(lengths, 64 * num_splits, 1, head_dim), lengths)
    assert streamed.call_args.args[-2] == num_splits


@pytest.mark.parametrize(("entry", "spoils"), [(1, False), (2, True), (70, True), (74, True), (75, False)])
def test_only_a_wrong_page_that_holds_a_token_spoils_the_sequence(streamed, entry, spoils):
    *caches, table = paged(*held([1190], 1280, 1), 16)
    table[0, entry] = -7
    with mock.patch.object(cache_plan, "check_values"):
        out = attention_with_kvcache(
            normal(1, 1, 2, 64), *caches, 1190, page_table=table, cache_starts=ints([47]), version=2
        )
    assert (out.isnan() if spoils else out.isfinite()).all()
    streamed.assert_called_once()


@pytest.mark.parametrize("seed", range(40 if GPU else 4))
def test_random_cases(streamed, sms, seed):
    """A seed fixes the kernel's variant, and runs several sets of lengths on it."""
    draw = random.Random(seed)
    head_dim, dtype = draw.choice([64, 128]), draw.choice(HALVES) if GPU else torch.float16
    seqlen_q, kv_heads, page_size = draw.choice([1, 1, 2, 5]), draw.randint(1, 3), draw.choice([None, 16, 48, 256])
    heads = kv_heads * draw.randint(1, 16 // seqlen_q)
    options = {
        "causal": True, "window": (draw.randint(40, 700), draw.randint(0, 2)), "softcap": 4.0,
        "alibi_slopes": normal(heads).float().abs() / 64, "sinks": normal(heads).float(),
    }  # fmt: skip
    options, padded = {name: x for name, x in options.items() if draw.random() < 0.4}, draw.random() < 0.3
    for _ in range(8 if GPU else 1):
        sms(draw.choice([1, 8, 132]))
        capacity = 768 * (draw.randint(1, 8) if GPU else 1)
        lengths = [draw.randint(0, capacity) for _ in range(3)]
        starts = [draw.randint(0, length) for length in lengths] if padded else None
        caches = held(lengths, capacity, kv_heads, head_dim, dtype=dtype, starts=starts)
        q = normal(3, seqlen_q, heads, head_dim, dtype=dtype)
        check_cache(2, q, *caches, lengths, page_size, starts=starts, **options)
    assert streamed.called


@pytest.mark.parametrize("value", [1, 2, 3, 7, 48, 641, 2**16 + 1, 2**30 - 1, 2**30])
def test_a_divisor_is_exact_up_to_31_bits(value):
    _, multiplier, shift = struct.unpack("<3I", divisor(value))
    last = (2**31 - 1) // value * value
    assert all(n * multiplier >> shift == n // value for n in (0, value - 1, value, last - 1, last, 2**31 - 1))
