"""The tiles that v3's tables can choose, and ways to make a call use a given one."""

import contextlib
import itertools
from unittest import mock

import torch

from flashtrio.v3.forward.config import forward_tiles

from .plans import without_plans

LENGTHS = torch.logspace(0, 20, 200, 2).int().tolist()
SWITCHES = ("specialised", "overlap", "pingpong")


def forward_choices(head_dim, causal):
    return sorted({forward_tiles(head_dim, causal, seqlen) for seqlen in LENGTHS})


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
