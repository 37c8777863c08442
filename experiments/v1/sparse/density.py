"""This experiment measures time and HBM bytes of forward + backward by block density (first paper, Figure 2 right)."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from flashtrio import BlockMask
from flashtrio.api import platform
from flashtrio.v1 import io_model
from flashtrio.v1.config import backward_tiles, forward_tiles

from ...harness import benchmark, counters
from ...harness.baselines import FLEX_IMPORTS, IMPLEMENTATIONS, Attend, ours
from ...harness.store import Experiment, Row, WarmUp
from ...harness.warm_up import Variant

DENSITIES = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1.0)
DENSE = ("v1", "v2", "v3")
SPARSE: dict[str, Attend] = {name: IMPLEMENTATIONS[name] for name in ("v1", "v2", "flex")}
SPARSE["default"] = partial(ours, None)  # This is v3 on Hopper, and v2 on any other GPU.
# PAPERS is the shape of the paper's Figure 2, at the 4k tokens of its right panel. HBM bytes are read only there.
# LONG has the shape of the paper's appendix.
PAPERS = {"batch": 64, "heads": 16, "seqlen": 4096, "head_dim": 64, "block_size": 128}
LONG = [
    {"batch": 16, "heads": 8, "seqlen": 16384, "head_dim": head_dim, "block_size": block_size}
    for head_dim, block_size in ((64, 128), (64, 256), (128, 128))
]


def scattered(seqlen: int, block_size: int, density: float) -> BlockMask:
    """Each block of queries lists itself and equally many others, drawn at random. That is hard on caches."""
    count = seqlen // block_size
    luck = torch.rand(count, count, generator=torch.Generator().manual_seed(0)) - torch.eye(count)
    return BlockMask(luck.argsort().argsort() < round(density * count), block_size)


def counted_bytes(seqlen: int, head_dim: int, block_size: int | None, density: float | None, hopper: bool) -> int:
    """Return the HBM bytes that v1's forward + backward moves for one head, by the IO model."""
    forward = forward_tiles(head_dim, hopper, block_size)
    backward = backward_tiles(head_dim, hopper, block_size)
    total = io_model.forward_bytes(seqlen, head_dim, forward.block_k, density)
    return total + io_model.backward_bytes(seqlen, head_dim, backward.block_k, density)


def _inputs(case: Row) -> list[torch.Tensor]:
    return benchmark.random_inputs(case["batch"], case["seqlen"], case["heads"], case["head_dim"], torch.float16)


def _profiled_calls() -> Iterator[Any]:
    tensors = _inputs(PAPERS)
    for density in (None, *DENSITIES):
        block_mask = (
            scattered(PAPERS["seqlen"], PAPERS["block_size"], density).to(benchmark.DEVICE) if density else None
        )
        yield benchmark.prepare(IMPLEMENTATIONS["v1"], benchmark.BOTH, tensors, block_mask=block_mask)


def _traffic() -> dict[float | None, Row]:
    read = counters.hbm_rows(__name__, 1 + len(DENSITIES))
    hopper = platform.is_hopper(torch.device("cuda"))
    rows = {}
    for density, row in zip((None, *DENSITIES), read, strict=True):
        block_size = PAPERS["block_size"] if density else None
        count = counted_bytes(PAPERS["seqlen"], PAPERS["head_dim"], block_size, density, hopper)
        rows[density] = {"counted_gb": PAPERS["batch"] * PAPERS["heads"] * count / 1e9} | row
    return rows


def measure(**case: int) -> list[Row]:
    """A row with no density is the dense kernel."""
    traffic = _traffic() if case == PAPERS else {}
    tensors = _inputs(case)
    checks = {}
    impls = {name: IMPLEMENTATIONS[name] for name in DENSE}
    labels: list[tuple[str, float | None]] = [(name, None) for name in DENSE]
    for density in DENSITIES if case["head_dim"] == 64 else (1 / 8,):
        block_mask = scattered(case["seqlen"], case["block_size"], density).to(benchmark.DEVICE)
        check = benchmark.checker(benchmark.BOTH, tensors, block_mask=block_mask)
        for name, attend in SPARSE.items():
            impls[f"{name} {density}"] = partial(attend, block_mask=block_mask)
            checks[f"{name} {density}"] = check
            labels.append((name, density))
    rows = benchmark.run_benchmark(impls, benchmark.BOTH, tensors, checks)
    return [
        {"impl": name, "density": density, "outcome": row["outcome"], "ms": row.get("ms")}
        | (traffic.get(density, {}) if name == "v1" else {})
        for (name, density), row in zip(labels, rows, strict=True)
    ]


def _compile_flex(case: Row) -> None:
    block_mask = scattered(case["seqlen"], case["block_size"], 1 / 8).to(benchmark.DEVICE)
    benchmark.prepare(SPARSE["flex"], benchmark.BOTH, _inputs(case), block_mask=block_mask)()


CASES = [PAPERS, *LONG]
WARM_UPS: list[WarmUp] = [partial(_compile_flex, case) for case in CASES]
WARM_UPS += [
    Variant(impl, case["head_dim"], case["seqlen"] if impl == "v3" else 2048, torch.float16, block_size=size)
    for case in LONG
    for impl in DENSE
    for size in (None, case["block_size"])
]
PARTS = ("v1", "v2", "v3", "v3_extras")
EXPERIMENT = Experiment("sparse_density", CASES, measure, PARTS, warm_ups=WARM_UPS, imports=FLEX_IMPORTS)

if __name__ == "__main__":
    counters.profile(_profiled_calls())
