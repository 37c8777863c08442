"""Caches whose memory is shared or recycled, and starts that lie outside a sequence."""

import itertools
import random
from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import GPU, every_decoder, featured_versions
from support.caches import assert_attends, held, ints, normal, paged
from support.drop_in import compiled, running_on

from flashtrio import attention_with_kvcache
from flashtrio.api import cache_plan
from flashtrio.api.overlap import overlap, overlaps_itself


@every_decoder
@pytest.mark.parametrize("entry", [None, -1, 99], ids=["nan", "-1", "past the end"])
@pytest.mark.parametrize("new", [0, 3])
def test_pages_behind_the_window_are_ignored(version, entry, new):
    q, (k, v) = normal(2, 3, 2, 64), held([60, 9], 64, starts=[37, 0])  # the first query's window begins at key 37
    *caches, table = paged(k, v, 16)
    if entry is not None:
        table[0, :2] = entry
    added = {name: torch.stack([x[0, 57:60], x[1, 6:9]]) for name, x in (("k", k), ("v", v)) if new}
    got = attention_with_kvcache(
        q,
        *caches,
        ints([60 - new, 9 - new]),
        page_table=table,
        window=(20, 0),
        return_lse=True,
        version=version,
        **added,
    )
    assert_attends(got, q, k, v, [37, 0], [60, 9], window=(20, 0))


def test_a_missing_page_at_the_edge_of_the_window_raises_before_anything_is_written():
    q, memory, table = normal(1, 3, 2, 64).cpu(), normal(2, 4, 16, 2, 64).cpu(), ints([[-1, -1, 2, 3]]).cpu()
    before, call = memory.clone(), partial(attention_with_kvcache, q, *memory, 57, k=q, v=q, page_table=table)
    with pytest.raises(ValueError, match="from 0 to 3, got -1"):
        call(window=(26, 0))
    assert torch.equal(memory, before)
    assert call(window=(25, 0)).isfinite().all()


@featured_versions
def test_a_long_prompt_ignores_the_slots_behind_the_window(version):
    q, (k, v) = normal(1, 20, 2, 64), held([60], 64, starts=[31])
    with running_on(version):
        got = attention_with_kvcache(q, k, v, 60, window=(9, 0), return_lse=True)
    assert_attends(got, q, k, v, [31], [60], window=(9, 0))


@every_decoder
@pytest.mark.parametrize("start", [-1, 14, 2**31 - 1])
def test_a_start_outside_the_sequence_raises_on_the_cpu_and_elsewhere_spoils_it(version, start):
    q, new, memory = normal(3, 1, 2, 64), normal(3, 4, 2, 64), normal(2, 3, 16, 2, 64)
    before, starts = memory.clone(), ints([11, 13, start])  # padding may reach into the new tokens, and up to their end
    call = partial(attention_with_kvcache, q, *memory, 9, k=new, v=-new, cache_starts=starts, version=version)
    if not GPU:
        with pytest.raises(ValueError, match=f"cache_starts must be at .*, got {start}"):
            call()
        assert torch.equal(memory, before)
    with mock.patch.object(cache_plan, "check_values"):
        out, lse = call(return_lse=True)
    assert out[2].isnan().all() and lse[2].isnan().all()
    assert torch.equal(memory[:, 2], before[:, 2])
    assert_attends((out[:2], lse[:2]), q, *memory, [11, 13], [13, 13])


ALIASES = {
    "one tensor": lambda x: (x, x),
    "two views": lambda x: (x[:], x[:]),
    "shifted": lambda x: (x[:, 1:], x[:, :-1]),
    "some channels": lambda x: (x, x[..., :32]),
    "overlapping rows": lambda x: (x.as_strided(x.shape, (128, 128, 64, 1)), x.clone()),
}


@every_decoder
@pytest.mark.parametrize("alias", ALIASES)
def test_caches_that_share_memory_may_be_read_but_not_written(version, alias):
    q, memory = normal(2, 1, 2, 64), normal(2, 16, 2, 64)
    before, (k_cache, v_cache) = memory.clone(), ALIASES[alias](memory)
    with pytest.raises(ValueError, match="share memory"):
        attention_with_kvcache(q, k_cache, v_cache, 5, k=q, v=-q[..., : v_cache.shape[3]], version=version)
    assert torch.equal(memory, before)
    got = attention_with_kvcache(q, k_cache, v_cache, 5, return_lse=True, version=version)
    assert_attends(got, q, k_cache, v_cache, [0, 0], [5, 5])


def test_a_compiled_call_refuses_two_views_of_one_cache():
    q, cache = normal(2, 1, 2, 64), normal(2, 16, 2, 64)
    with pytest.raises(ValueError, match="share memory"):
        compiled(lambda x: attention_with_kvcache(q, x[:, 1:], x[:, :-1], 5, k=q, v=-q))(cache)


@pytest.mark.parametrize("axis", range(5))
def test_caches_may_be_interleaved_in_one_tensor(axis):
    q, (k, v) = normal(2, 1, 2, 64), normal(2, 2, 8, 2, 64)
    caches = torch.stack([k, v], axis).unbind(axis) if axis < 4 else torch.cat([k, v], 3).chunk(2, 3)
    attention_with_kvcache(q, *caches, 5, k=q, v=-q)
    assert torch.equal(caches[0][:, 5:6], q) and torch.equal(caches[1][:, 5:6], -q)


def test_overlap_agrees_with_a_list_of_all_addresses():
    draw, memory = random.Random(0), torch.arange(200)

    def view():
        return memory.as_strided(draw.choices(range(1, 4), k=3), draw.choices(range(25), k=3), draw.randrange(30))

    for a, b in itertools.combinations([view() for _ in range(60)], 2):
        assert overlap(a, b) == bool({*a.flatten().tolist()} & {*b.flatten().tolist()})
        assert overlaps_itself(a.shape, a.stride()) == (len(a.unique()) < a.numel())


@pytest.mark.parametrize(
    ("table", "lengths", "options", "collide"),
    [
        ([[0, 1], [2, 1]], [20, 20], {}, True),  # both write one slot
        ([[0, 1], [0, 1]], [3, 9], {}, True),  # the first writes a slot that the second holds
        ([[0, 1], [0, 2]], [15, 20], {}, True),  # and the second only reads that page
        ([[0, 0], [1, 2]], [20, 3], {}, True),  # a sequence overwrites its own key
        ([[0, 1], [0, 2]], [16, 20], {}, False),  # a shared prefix
        ([[0, 0], [1, 2]], [20, 3], {"window": (8, 0)}, False),  # a page is used again once the window has left it
        ([[0, 0], [0, 0]], [3, 9], {"cache_starts": torch.tensor([0, 4], dtype=torch.int32)}, False),
    ],
)
def test_on_the_cpu_appends_that_collide_raise(table, lengths, options, collide):
    q, memory = normal(2, 1, 2, 64).cpu(), normal(2, 3, 16, 2, 64).cpu()
    before, table, lengths = memory.clone(), ints(table).cpu(), ints(lengths).cpu()
    call = partial(attention_with_kvcache, q, *memory, lengths, page_table=table, **options)
    assert call().isfinite().all()
    if collide:
        with pytest.raises(ValueError, match="the appends collide"):
            call(k=q, v=-q)
        assert torch.equal(memory, before)
    else:
        call(k=q, v=-q)
        assert torch.equal(memory[0, table[[0, 1], lengths // 16], lengths % 16], q[:, 0])


@every_decoder
def test_an_expanded_table_shows_a_collision_on_any_device(version):
    q, caches, table = normal(2, 1, 2, 64), normal(2, 2, 16, 2, 64), ints([[0, 1]]).expand(2, 2)
    with mock.patch.object(cache_plan, "check_values"), pytest.raises(ValueError, match="the appends collide"):
        attention_with_kvcache(q, *caches, ints([3, 20]), k=q, v=-q, page_table=table, version=version)
