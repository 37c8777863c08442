"""This experiment compares exact, block-sparse and approximate attention up to 64k tokens (first paper, Figure 3).

It measures the time and the memory of forward + backward.
"""

from functools import partial

import torch

from flashtrio import BlockMask

from ...harness import benchmark
from ...harness.baselines import IMPLEMENTATIONS, Attend, flex
from ...harness.store import Experiment, Row
from ..memory import BATCH, HEAD_DIM, HEADS, peak_mib
from .approximations import linear_attention, linformer

APPROXIMATE: dict[str, Attend] = {"linformer": linformer, "linear": linear_attention}


def _inputs(seqlen: int) -> tuple[list[torch.Tensor], BlockMask]:
    tensors = benchmark.random_inputs(BATCH, seqlen, HEADS, HEAD_DIM, torch.float16)
    return tensors, BlockMask.butterfly(seqlen, device=benchmark.DEVICE)


def measure(seqlen: int) -> list[Row]:
    tensors, butterfly = _inputs(seqlen)
    sparse = {f"{name} sparse": partial(IMPLEMENTATIONS[name], block_mask=butterfly) for name in ("v1", "v2", "flex")}
    checks = dict.fromkeys(sparse, benchmark.checker(benchmark.BOTH, tensors, block_mask=butterfly))
    checks |= {name: benchmark.checker(benchmark.BOTH, tensors, attend) for name, attend in APPROXIMATE.items()}
    impls = sparse | APPROXIMATE | {name: IMPLEMENTATIONS[name] for name in ("v1", "standard")}
    rows = []
    for row in benchmark.run_benchmark(impls, benchmark.BOTH, tensors, checks):
        name = row["impl"]
        ran = row["outcome"] == "ok"
        density = butterfly.blocks.float().mean().item() if name in sparse else None
        mib = peak_mib(impls[name], tensors)[0] if ran else None
        rows.append({"impl": name, "density": density, "outcome": row["outcome"], "ms": row.get("ms"), "mib": mib})
    return rows


def _compile_flex(case: Row) -> None:
    tensors, butterfly = _inputs(case["seqlen"])
    benchmark.prepare(flex, benchmark.BOTH, tensors, block_mask=butterfly)()


CASES = [{"seqlen": 2**power} for power in range(7, 17)]
WARM_UPS = [partial(_compile_flex, case) for case in CASES]
EXPERIMENT = Experiment("sparse_lengths", CASES, measure, ("reference", "v1", "v2"), warm_ups=WARM_UPS)
