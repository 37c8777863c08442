"""How v3 divides a batch over a KV cache among the SMs. test_serving.py holds its results to the rule."""

import random
from unittest import mock

import pytest
import torch
from support.backends import GPU, runs_v3
from support.batches import E4M3, Batch
from support.caches import angles, ints, normal

from flashtrio import attention_with_kvcache
from flashtrio.params import Cache, Rotary
from flashtrio.portable import append as portable_append
from flashtrio.v3.paged import append, launch

pytestmark = [runs_v3, pytest.mark.usefixtures("hopper")]


@pytest.fixture
def sms(monkeypatch):
    return lambda count: monkeypatch.setattr("flashtrio.v3.arguments.processors", lambda device: count)


def splits_of(batch):
    """Checks the batch, and returns how many splits the tile in each used slot has."""
    workspaces, allocator = [], launch.allocator

    def keeping(device, shape, dtype):
        new = allocator(device, shape, dtype)
        return new if dtype != torch.uint8 else lambda: workspaces.append(new()) or workspaces[-1]

    divisions = []
    with (
        mock.patch.object(launch, "allocator", keeping),
        mock.patch.object(
            launch, "Division", lambda *x, make=launch.Division: divisions.append(make(*x)) or divisions[-1]
        ),
    ):
        batch.check(3)
    counts = workspaces[0][: 40 * divisions[0].slots].view(torch.int32)[::10]
    return sorted(count for count in counts.tolist() if count)


def test_even_sequences_are_not_split(sms):
    sms(4)
    assert splits_of(Batch([500] * 4, [1] * 4, packed=False)) == []


def test_one_long_sequence_is_spread_over_all_sms(sms):
    sms(6)
    assert splits_of(Batch([20, 4000, 9], [1] * 3, packed=False)) == [3] * 6


def test_a_few_tiles_of_a_prompt_are_split_by_their_keys(sms):
    sms(5)
    assert splits_of(Batch([2500], [150], heads=1, kv_heads=1, options={"causal": True})) == [4] * 8


@pytest.mark.parametrize("seed", range(40 if GPU else 5))
def test_any_lengths_on_any_number_of_sms(sms, seed):
    draw = random.Random(seed)
    sms(draw.choice([1, 3, 8, 20]))
    count, kv_heads = draw.choice([2, 5, 70]), draw.choice([1, 2, 4])
    rare = 1 if count < 70 or GPU else 0.06
    queries = [draw.choice([1, 1, 2, 140]) if draw.random() < rare else draw.choice([0, 0, 0, 1]) for _ in range(count)]
    lengths = [draw.choice([0, 31, 33, draw.randint(0, 2500 if count < 70 or GPU else 300)]) for _ in range(count)]
    Batch(
        lengths,
        queries,
        kv_heads,
        kv_heads,
        options={"causal": True, "sinks": torch.ones(kv_heads).to("cuda" if GPU else "cpu")},
    ).check(3)


def test_the_workspace_does_not_grow_with_the_capacity():
    named, sizes = Batch([40, 9], [1, 5]).arguments(), []
    for columns in (4, 2**20):
        table = torch.nn.functional.pad(named["page_table"], (0, columns))
        with mock.patch.object(launch, "allocator", wraps=launch.allocator) as allocator:
            attention_with_kvcache(**named | {"page_table": table}, version=3)
        sizes.append([call.args[1] for call in allocator.call_args_list])
    assert sizes[0] == sizes[1] != []


@pytest.mark.parametrize("rotates", [False, True], ids=["plain", "rotated"])
@pytest.mark.parametrize(
    ("new", "stored"),
    [*((dtype, dtype) for dtype in append.DTYPES), (torch.float16, E4M3), (torch.bfloat16, E4M3)],
    ids=str,
)
def test_the_cuda_append_writes_every_dtype_as_portable_does(new, stored, rotates):
    """It also serves the calls whose attention v2 computes, such as those in float32."""
    q, k, v = (normal(2, 3, heads, 48).to(new) for heads in (4, 2, 2))
    caches = [normal(2, 9, 2, 48).to(stored) for _ in "kv"]
    cache = Cache(seqlens=ints([0, 5]), added=3)
    rotary = Rotary(*angles(9, 16).values(), None, False, False) if rotates else None
    ours, theirs = [x.clone() for x in caches], [x.clone() for x in caches]
    got = append.writer_for(q, k, v, *ours, cache, rotary)(q, k, v, *ours, cache, rotary)
    want = portable_append.append(q, k, v, *theirs, cache, rotary)
    for x, y in zip((got, *ours), (want, *theirs), strict=True):
        step = rotates * torch.finfo(y.dtype).eps
        torch.testing.assert_close(x.double(), y.double(), rtol=step, atol=4 * step * (y.dtype == torch.float32))
