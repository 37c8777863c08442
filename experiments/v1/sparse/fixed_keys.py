"""This experiment races block-sparse attention against Linformer as the first paper does (Figure 3, left).

The paper's block-sparse times grow in proportion to the length, so each query must attend to a fixed number of keys.
Its runs also have a padding mask and dropout.
"""

from functools import partial

import torch

from flashtrio import BlockMask

from ...harness import benchmark
from ...harness.baselines import IMPLEMENTATIONS
from ...harness.store import Experiment, Row
from ...harness.warm_up import Variant
from ..memory import BATCH, HEAD_DIM, HEADS
from ..speedup import DROPOUT
from .approximations import linformer

BLOCK_SIZE = 128
KEYS = 512  # Each query attends to this many keys, or to all of a shorter sequence.


def pattern(seqlen: int) -> BlockMask:
    """Return the mask in which each block of queries sees its own block of keys, and those just before it."""
    index = torch.arange(seqlen // BLOCK_SIZE, device=benchmark.DEVICE)
    return BlockMask((index[:, None] - index) % len(index) < KEYS // BLOCK_SIZE, BLOCK_SIZE)


def measure(seqlen: int) -> list[Row]:
    tensors = benchmark.random_inputs(BATCH, seqlen, HEADS, HEAD_DIM, torch.float16)
    options: Row = {"mask": benchmark.padding_mask(BATCH, seqlen), "dropout_p": DROPOUT}
    blocks = pattern(seqlen)
    sparse = {f"{name} sparse": partial(IMPLEMENTATIONS[name], block_mask=blocks) for name in ("v1", "v2")}
    checks = dict.fromkeys(sparse, benchmark.checker(benchmark.BOTH, tensors, block_mask=blocks, **options))
    checks["linformer"] = benchmark.checker(benchmark.BOTH, tensors, linformer, **options)
    rows = benchmark.run_benchmark(sparse | {"linformer": linformer}, benchmark.BOTH, tensors, checks, **options)
    return [{"impl": row["impl"], "outcome": row["outcome"], "ms": row.get("ms")} for row in rows]


CASES = [{"seqlen": 2**power} for power in range(7, 17)]
WARM_UPS = [
    Variant(name, HEAD_DIM, dtype=torch.float16, padded=True, dropout_p=DROPOUT, block_size=BLOCK_SIZE)
    for name in ("v1", "v2")
]
EXPERIMENT = Experiment("sparse_fixed_keys", CASES, measure, ("reference", "v1", "v2"), warm_ups=WARM_UPS)
