"""The tiles that v3's tables can choose, and ways to make a call use a given one."""

import contextlib
import itertools
from unittest import mock

import torch

from flashtrio.v3.backward import schedule
from flashtrio.v3.backward.config import backward_tiles
from flashtrio.v3.forward.config import forward_tiles

from .plans import without_plans

LENGTHS = torch.logspace(0, 20, 200, 2).int().tolist()
SWITCHES = ("specialised", "overlap", "pingpong")


def forward_choices(head_dim, causal):
    return sorted({forward_tiles(head_dim, causal, seqlen, seqlen_q=seqlen) for seqlen in LENGTHS})


def backward_choices(head_dim):
    return sorted({backward_tiles(head_dim, seqlen_q=seqlen, one_tile=seqlen <= 128) for seqlen in LENGTHS})


def ablations():
    """The tiles for head dim 128 with some switches off, by the names of those."""
    chosen = (off for count in (1, 2, 3) for off in itertools.combinations(SWITCHES, count))
    return {"-".join(off): forward_choices(128, False)[0]._replace(**dict.fromkeys(off, False)) for off in chosen}


@contextlib.contextmanager
def forward_with(tiles):
    """The library remembers the kernel for each shape, so it has to forget before and after."""
    from flashtrio.v3.forward import launch

    with without_plans(), mock.patch.object(launch, "forward_tiles", return_value=tiles) as table:
        yield
    table.assert_called()


@contextlib.contextmanager
def backward_with(tiles):
    from flashtrio.v3.backward import launch

    with without_plans(), mock.patch.object(launch, "backward_tiles", return_value=tiles) as table:
        yield
    table.assert_called()


@contextlib.contextmanager
def rings():
    """Yields a list of what the backward chose for its sums of dQ: a ring, or None.

    A deterministic call may have a ring here too, so that tests can compare bits.
    """
    made, choose = [], schedule.ring_for
    recording = mock.patch.object(
        schedule, "ring_for", lambda work, pairs: made.append(choose(work, pairs)) or made[-1]
    )
    with without_plans(), recording, mock.patch.object(schedule, "may_recycle", lambda varlen, _: not varlen):
        yield made


@contextlib.contextmanager
def without_a_ring():
    with without_plans(), mock.patch.object(schedule, "ring_for", return_value=None):
        yield


@contextlib.contextmanager
def late_share(rule):
    """Puts `rule` in the place of the backward's own, and yields a list of what it chose."""
    chosen = []
    recording = mock.patch.object(schedule, "late_share", lambda *given: chosen.append(rule(*given)) or chosen[-1])
    with without_plans(), recording:
        yield chosen
    assert chosen


def late_but_for_one_group():
    return late_share(lambda work, elements: (work.groups - 1, 2))
