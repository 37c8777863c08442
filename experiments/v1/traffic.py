"""This experiment measures FLOPs, HBM bytes and time for the table and block sizes of the first paper's Figure 2."""

import functools
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashtrio.api import platform
from flashtrio.params import AttentionParams
from flashtrio.v1 import io_model
from flashtrio.v1.config import backward_tiles, forward_tiles

from ..harness import counters
from ..harness.baselines import IMPLEMENTATIONS, Attend
from ..harness.benchmark import BOTH, FORWARD, flops, padding_mask, prepare, random_inputs, run_benchmark
from ..harness.store import Experiment, Row
from ..harness.timer import Call

BATCH = 64
SEQLEN = 1024
HEADS = 16
HEAD_DIM = 64
DROPOUT = 0.1
BLOCK_SIZES = (32, 64, 128, 256, 512)


class Setup(NamedTuple):
    impl: str
    direction: str
    mask: bool = False
    dropout: bool = False
    block_k: int | None = None  # None means v1's own choice.


TABLE = [Setup(impl, BOTH, True, dropout) for dropout in (True, False) for impl in ("standard", "v1")]
SWEEP = [Setup("standard", FORWARD), *(Setup("v1", FORWARD, block_k=size) for size in BLOCK_SIZES)]


def _hopper() -> bool:
    return platform.is_hopper(torch.device("cuda"))


def _with_block_size(block_k: int, q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
    from flashtrio.v1.forward import forward

    # A tile of scores has to fit in registers, so the widest key blocks get fewer queries.
    tiles = forward_tiles(HEAD_DIM, _hopper())._replace(block_k=block_k, stages=2)
    if block_k > (256 if _hopper() else 128):
        tiles = tiles._replace(block_q=16, warps=8, stages=1)
    return forward(q, k, v, AttentionParams(HEAD_DIM**-0.5), tiles).out


def _call_of(setup: Setup) -> tuple[Attend, dict[str, Any]]:
    attend = partial(_with_block_size, setup.block_k) if setup.block_k else IMPLEMENTATIONS[setup.impl]
    return attend, {"mask": padding_mask(BATCH, SEQLEN) if setup.mask else None, "dropout_p": DROPOUT * setup.dropout}


def counted_bytes(setup: Setup, hopper: bool) -> int:
    passes = (False, True) if setup.direction == BOTH else (False,)
    if setup.impl == "standard":
        count = partial(io_model.standard_bytes, SEQLEN, HEAD_DIM, mask=setup.mask, dropout=setup.dropout)
        return BATCH * HEADS * sum(count(backward=backward) for backward in passes)
    block_k = setup.block_k or forward_tiles(HEAD_DIM, hopper).block_k
    total = io_model.forward_bytes(SEQLEN, HEAD_DIM, block_k)
    if setup.direction == BOTH:
        total += io_model.backward_bytes(SEQLEN, HEAD_DIM, backward_tiles(HEAD_DIM, hopper).block_k)
    return BATCH * HEADS * total


def _setups() -> list[Setup]:
    """Before Hopper, shared memory does not hold the widest block on every card."""
    return TABLE + [setup for setup in SWEEP if _hopper() or setup.block_k != BLOCK_SIZES[-1]]


def _prepared(setup: Setup) -> Call:
    attend, options = _call_of(setup)
    return prepare(attend, setup.direction, random_inputs(BATCH, SEQLEN, HEADS, HEAD_DIM, torch.float16), **options)


def _run_once(setup: Setup) -> None:
    if setup in _setups():
        _prepared(setup)()


@functools.cache
def _read_counters() -> dict[Setup, Row]:
    return dict(zip(_setups(), counters.hbm_rows(__name__, len(_setups())), strict=True))


def measure(direction: str, mask: bool, dropout: bool) -> list[Row]:
    setups = [setup for setup in _setups() if setup[1:4] == (direction, mask, dropout)]
    tensors = random_inputs(BATCH, SEQLEN, HEADS, HEAD_DIM, torch.float16)
    timed = run_benchmark(
        {str(setup): _call_of(setup)[0] for setup in setups}, direction, tensors, **_call_of(setups[0])[1]
    )
    rows = []
    for setup, row in zip(setups, timed, strict=True):
        # There are two matmuls in the forward and four in the backward. v1 adds one more, to recompute S.
        matmuls = 2 if direction == FORWARD else 6 + (setup.impl == "v1")
        counts = {"gflops": flops(tensors[0]) / 2 * matmuls / 1e9, "counted_gb": counted_bytes(setup, _hopper()) / 1e9}
        timing = {"impl": setup.impl, "block_k": setup.block_k, "outcome": row["outcome"], "ms": row.get("ms")}
        rows.append(timing | counts | _read_counters()[setup])
    return rows


CASES = [
    {"direction": direction, "mask": mask, "dropout": dropout}
    for direction, mask, dropout in dict.fromkeys(setup[1:4] for setup in TABLE + SWEEP)
]
WARM_UPS = [partial(_run_once, setup) for setup in TABLE + SWEEP if setup.impl == "v1"]
EXPERIMENT = Experiment("traffic", CASES, measure, ("reference", "v1"), warm_ups=WARM_UPS)

if __name__ == "__main__":
    counters.profile(map(_prepared, _setups()))
