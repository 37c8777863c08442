"""A ring that loses a rank, and a program that has no ring."""

import pytest
import torch
from support import ring_jobs as jobs
from support.backends import kernels_need_gpu
from support.ring_ranks import Ranks, ring_marks

import flashtrio

pytestmark = ring_marks
VICTIM = 1  # rank 3 is not its neighbour, and so learns only through the others


def assert_the_others_raised(outcomes):
    for rank, error in enumerate(outcomes):
        if rank != VICTIM:
            assert isinstance(error, RuntimeError), f"rank {rank} gave {error!r}"
            assert f"Rank {rank} of {len(outcomes)} has left the ring" in error.__notes__[0]


@pytest.mark.parametrize(("direction", "after"), [("forward", 0), ("backward", 1)])
def test_a_rank_that_dies_gives_the_others_an_error(tmp_path, direction, after):
    with Ranks(4, tmp_path) as ranks:
        outcomes = ranks.outcomes(jobs.failing, VICTIM, direction, after, jobs.die)
    assert outcomes[VICTIM] is None
    assert_the_others_raised(outcomes)


def test_a_rank_that_dies_halfway_through_a_message(tmp_path):
    with Ranks(2, tmp_path) as ranks:
        outcomes = ranks.outcomes(jobs.dying_halfway, VICTIM)
    assert outcomes[VICTIM] is None
    assert_the_others_raised(outcomes)


def test_a_rank_that_died_between_calls(tmp_path):
    kernels_need_gpu(None)  # each new set of ranks costs seconds
    with Ranks(3, tmp_path) as ranks:
        ranks.run(jobs.call)
        outcomes = ranks.outcomes(jobs.dead_before_the_call, VICTIM)
    assert outcomes[VICTIM] is None
    assert_the_others_raised(outcomes)


def test_a_rank_that_raises_and_lives_frees_the_others(tmp_path):
    kernels_need_gpu(None)
    with Ranks(4, tmp_path) as ranks:
        outcomes = ranks.outcomes(jobs.failing, VICTIM, "backward", 1, jobs.run_out_of_memory)
        assert isinstance(outcomes[VICTIM], torch.OutOfMemoryError)
        assert_the_others_raised(outcomes)
        assert_the_others_raised(ranks.outcomes(jobs.call))


@pytest.mark.parametrize(
    ("missing", "message"), [("is_available", "this build of torch lacks"), ("is_initialized", "init_process_group")]
)
def test_without_a_process_group(monkeypatch, missing, message):
    monkeypatch.setattr(torch.distributed, missing, lambda: False)
    x = jobs.small()
    with pytest.raises(RuntimeError, match=message):
        flashtrio.ring_attention(x, x, x)
