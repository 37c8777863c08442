"""This ablation compares warps that split Q with warps that split K (second paper, section 3.3).

It also measures the peak rate of mma.sync.
"""

import functools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from flashtrio.api import platform
from flashtrio.v2.ablation.config import GENERAL, HEAD_DIMS, HOPPER, Split, WarpTiles

from ..harness import counters
from ..harness.baselines import IMPLEMENTATIONS, UnavailableError
from ..harness.benchmark import FORWARD, prepare, run_benchmark
from ..harness.store import Experiment, Row
from ..harness.timer import Call, rested
from ..v3 import grid

SEQLEN = 4096
PEAK = "mma.sync peak"
PEAK_ROUNDS = 4096
PEAK_BLOCKS_PER_SM = (1, 2, 4, 8)
# A wavefront is one cycle of shared memory, which moves up to 128 bytes. Neither kind counts what cp.async writes.
METRICS = {
    "load_wavefronts": "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum",
    "store_wavefronts": "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_st.sum",
    "ldmatrix_instructions": "smsp__inst_executed_op_ldsm.sum",
}


def settings(head_dim: int, hopper: bool) -> dict[str, WarpTiles]:
    """Return the best tile for each way of splitting.

    The last setting has split K's tile, and so its traffic from L2.
    """
    table = HOPPER if hopper else GENERAL
    q, k, once = (table[split, head_dim] for split in Split)
    alike = WarpTiles(Split.Q, k.block_q, k.block_k, warps=min(k.warps, k.block_q // 16), hold_q=True)
    return {"split Q": q, "split K": k, "split K, merged once": once, "split Q, K's tile": alike}


def _settings_here(head_dim: int) -> dict[str, WarpTiles]:
    return settings(head_dim, platform.is_hopper(torch.device("cuda")))


def attend(tiles: WarpTiles, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if fault := platform.nvrtc_fault():
        raise UnavailableError(fault)
    from flashtrio.v2.ablation.warps import forward

    return forward(q, k, v, tiles)


def peak(device: torch.device) -> Row:
    """Return the best rate of mma.sync alone, over several numbers of warps for each SM."""
    if fault := platform.nvrtc_fault():
        return {"outcome": f"skipped: {fault}"}
    from flashtrio.v2.ablation.warps import PEAK_A, PEAK_B, PEAK_WARPS, repeated_product

    calls: dict[str, Call] = {}
    work = {}
    for blocks in PEAK_BLOCKS_PER_SM:
        count = blocks * PEAK_WARPS * torch.cuda.get_device_properties(device).multi_processor_count
        a, b = (torch.randn(count, *shape, dtype=torch.bfloat16, device=device) for shape in (PEAK_A, PEAK_B))
        call = partial(repeated_product, a, b, PEAK_ROUNDS)
        # The tensor cores cut their sums short, by up to 2^-23 of the sum in each round.
        torch.testing.assert_close(call().double() / PEAK_ROUNDS, a.double() @ b.double().mT, rtol=0.005, atol=0.02)
        calls[str(blocks)] = call
        work[str(blocks)] = 2 * a.numel() * PEAK_B[0] * PEAK_ROUNDS
    tflops, ms = max((work[name] / ms / 1e9, ms) for name, ms in rested(calls).items())
    return {"outcome": "ok", "ms": ms, "tflops": tflops}


def _profiled_calls() -> Iterator[Call]:
    for head_dim in HEAD_DIMS:
        tensors = grid.inputs(head_dim, SEQLEN)
        for tiles in _settings_here(head_dim).values():
            yield prepare(partial(attend, tiles), FORWARD, tensors)


@functools.cache
def _read_counters() -> dict[tuple[int, str], Row]:
    """One run of the profiler serves every head dim."""
    keys = [(head_dim, name) for head_dim in HEAD_DIMS for name in _settings_here(head_dim)]
    return dict(zip(keys, counters.rows(__name__, len(keys), METRICS), strict=True))


def measure(head_dim: int, seqlen: int) -> list[Row]:
    tensors = grid.inputs(head_dim, seqlen)
    ours = _settings_here(head_dim)
    batch, _, heads, _ = tensors[0].shape
    impls = {name: partial(attend, tiles) for name, tiles in ours.items()}
    rows = run_benchmark(impls | {"fa2": IMPLEMENTATIONS["fa2"]}, FORWARD, tensors)
    for row, (name, tiles) in zip(rows, ours.items(), strict=False):
        traffic = tiles.traffic(head_dim, seqlen, seqlen)._asdict()
        row |= {"block_q": tiles.block_q, "block_k": tiles.block_k, "warps": tiles.warps}
        row |= {f"{part}_gb": batch * heads * count / 1e9 for part, count in traffic.items()}
        row |= _read_counters()[head_dim, name]
    return [*rows, {"pass": FORWARD, "impl": PEAK} | peak(tensors[0].device)]


def _run_once(head_dim: int, name: str) -> None:
    attend(_settings_here(head_dim)[name], *grid.inputs(head_dim, SEQLEN)[:3])


CASES = [{"head_dim": head_dim, "seqlen": SEQLEN} for head_dim in HEAD_DIMS]
WARM_UPS = [partial(_run_once, head_dim, name) for head_dim in HEAD_DIMS for name in settings(head_dim, True)]
EXPERIMENT = Experiment("v2_warps", CASES, measure, ("v2_ablation",), "ampere", WARM_UPS)

if __name__ == "__main__":
    counters.profile(_profiled_calls())
