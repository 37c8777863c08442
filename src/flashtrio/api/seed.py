"""Dropout's seed, which the backward must get as the forward drew it."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._torch import compiler_may_recompute

SEEDS = 2**63 - 1


def draw_seed(device: torch.device) -> Tensor:
    """One int64 from torch's generator for the device.

    Under a memory budget, torch.compile may compute any value again in the backward graph, and would draw another seed.
    It restores the generator's state only for a draw inside a checkpoint.
    """
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled() and compiler_may_recompute():
        return checkpoint(_draw_like, torch.empty(1, dtype=torch.int64, device=device), use_reentrant=False)
    return torch.randint(SEEDS, (1,), device=device)


def _draw_like(x: Tensor) -> Tensor:
    """Inductor would replace `randint` with a generator of its own, whose state it does not always restore."""
    return torch.ops.aten.random.to(x, SEEDS)
