"""DTensors over four CPU ranks."""

import pytest
import torch
from support import sharded_jobs as jobs
from support.ring_ranks import Ranks, ring_marks

pytestmark = ring_marks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(4, tmp_path_factory.mktemp("ranks")) as started:
        yield started


@pytest.mark.parametrize("axes", [(0,), (2,), (None,), (0, 2), (2, 2), (2, None)], ids=str)
def test_a_split_by_batch_or_heads_runs_locally_and_stays(ranks, axes):
    assert ranks.run(jobs.plain, axes) == [(axes, 0)] * 4


@pytest.mark.parametrize("batch", [3, 5])
def test_the_batch_need_not_divide_evenly(ranks, batch):
    assert ranks.run(jobs.plain, (0,), batch=batch) == [((0,), 0)] * 4


@pytest.mark.parametrize(
    ("axes", "sizes", "kept"),
    [
        ((1,), {}, (None,)),
        ((2,), {"kv_heads": 1}, (2,)),
        ((2,), {"kv_heads": 2}, (None,)),
        ((2, 2), {"kv_heads": 2}, (2, None)),
    ],
    ids=["tokens", "one KV head", "too few KV heads", "KV heads for one dimension"],
)
def test_any_other_split_is_gathered(ranks, axes, sizes, kept):
    assert [found for found, _ in ranks.run(jobs.plain, axes, **sizes)] == [kept] * 4


def test_it_compiles(ranks):
    assert ranks.run(jobs.plain, (0, 2), compiled=True) == [((0, 2), 0)] * 4


@pytest.mark.parametrize("bias_shape", [(20, 20), (8, 20, 20), (4, 1, 20, 20)], ids=str)
def test_options_follow_the_split(ranks, bias_shape):
    assert all(ranks.run(jobs.with_options, (0, 2), bias_shape))


def test_packed_sequences_split_by_heads(ranks):
    assert all(ranks.run(jobs.packed))


@pytest.mark.parametrize("axes", [(1,), (0, 1)], ids=str)
def test_the_stand_in_for_sdpa_stays_sharded(ranks, axes):
    assert ranks.run(jobs.as_sdpa, axes) == [(axes, 0)] * 4


@pytest.mark.parametrize("same_seeds", [False, True])
def test_replicas_drop_the_same_weights_and_shards_do_not(ranks, same_seeds):
    first, second, first_again, second_again = ranks.run(jobs.dropped, same_seeds)
    assert torch.equal(first, first_again)
    assert torch.equal(second, second_again)
    assert not torch.equal(first, second)


def test_a_dtensor_beside_ordinary_keys_is_refused(ranks):
    assert all("must all be DTensors" in str(error) for error in ranks.outcomes(jobs.mixed))
