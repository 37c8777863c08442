"""This ablation times the float16 forward with the kernel's switches turned off in turn (third paper, Table 2).

The paper's kernel rescales O after every block, and ours only when it must. That lazy maximum shortens the softmax,
which leaves less to hide, so each switch is also timed without it.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from flashtrio.params import AttentionParams
from flashtrio.v3.forward.config import TileConfig, forward_tiles

from ..harness.benchmark import FORWARD, random_inputs, run_benchmark
from ..harness.store import Experiment, Row

DTYPE = torch.float16
SHAPE = {"batch": 4, "seqlen": 8448, "heads": 16, "head_dim": 128}


class Switches(NamedTuple):
    specialised: bool
    overlap: bool
    pingpong: bool
    lazy_max: bool = True


VARIANTS = {
    "all three": Switches(specialised=True, overlap=True, pingpong=True),
    "no overlap": Switches(specialised=True, overlap=False, pingpong=True),
    "no warp specialisation": Switches(specialised=False, overlap=True, pingpong=True),
    "no ping-pong": Switches(specialised=True, overlap=True, pingpong=False),
    "no overlap, no ping-pong": Switches(specialised=True, overlap=False, pingpong=False),
    "none of the three": Switches(specialised=False, overlap=False, pingpong=False),
}
EAGER = ", eager maximum"
VARIANTS |= {name + EAGER: switches._replace(lazy_max=False) for name, switches in VARIANTS.items()}


def tiles_with(switches: Switches, head_dim: int, seqlen: int) -> TileConfig:
    tiles = forward_tiles(head_dim, False, seqlen)
    assert isinstance(tiles, TileConfig)
    return tiles._replace(**switches._asdict())


def attend(switches: Switches, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from flashtrio.v3.forward.launch import forward

    head_dim = q.shape[3]
    return forward(q, k, v, AttentionParams(head_dim**-0.5), tiles_with(switches, head_dim, k.shape[1])).out


def measure(batch: int, seqlen: int, heads: int, head_dim: int) -> list[Row]:
    tensors = random_inputs(batch, seqlen, heads, head_dim, DTYPE)
    rows = run_benchmark({name: partial(attend, switches) for name, switches in VARIANTS.items()}, FORWARD, tensors)
    return [VARIANTS[row["impl"]]._asdict() | row for row in rows]


def _run_once(switches: Switches) -> None:
    attend(switches, *random_inputs(dtype=DTYPE, **SHAPE)[:3])


WARM_UPS = [partial(_run_once, switches) for switches in VARIANTS.values()]
EXPERIMENT = Experiment("ablation", [SHAPE], measure, ("v3",), "hopper", WARM_UPS)
