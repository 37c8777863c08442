"""Kernels are compiled on many cores before any measuring. Each takes seconds, and then stays in a cache on disk."""

import contextlib
import importlib
import multiprocessing
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from flashtrio import BlockMask

from . import benchmark
from .baselines import IMPLEMENTATIONS, UnavailableError
from .store import WarmUp

GIB_FOR_A_WORKER = 5  # FlexAttention compiles for each shape, so a worker must run it at full size.


@dataclass(frozen=True)
class Variant:
    """This is a small call that needs the same kernels as a measured one.

    A kernel that no warm-up covers is compiled when it is first used.
    """

    impl: str
    head_dim: int
    seqlen: int = 512
    dtype: torch.dtype = torch.bfloat16
    causal: bool = False
    padded: bool = False
    dropout_p: float = 0.0
    block_size: int | None = None

    def __call__(self) -> None:
        options: dict[str, Any] = {"causal": self.causal, "dropout_p": self.dropout_p}
        if self.padded:
            options["mask"] = benchmark.padding_mask(2, self.seqlen)
        if self.block_size:
            options["block_mask"] = BlockMask.local(self.seqlen, block_size=self.block_size, device=benchmark.DEVICE)
        tensors = benchmark.random_inputs(2, self.seqlen, 2, self.head_dim, self.dtype)
        benchmark.prepare(IMPLEMENTATIONS[self.impl], benchmark.BOTH, tensors, **options)()


def in_processes(warm_ups: Sequence[WarmUp], imports: Iterable[str] = ()) -> None:
    torch.cuda.empty_cache()
    room = torch.cuda.mem_get_info()[0] // 2**30 // GIB_FOR_A_WORKER
    workers = max(min(14, len(warm_ups), (os.cpu_count() or 1) - 1, room), 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(_run, warm_ups)
        for module in imports:
            importlib.import_module(module)
        list(results)


def _run(warm_up: WarmUp) -> None:
    from torch._inductor import config

    config.compile_threads = 1
    # An error is ignored here, because the measurement will meet it again and report it.
    with contextlib.suppress(RuntimeError, ArithmeticError, UnavailableError):
        warm_up()
    torch.cuda.empty_cache()
