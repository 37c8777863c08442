"""Calls with every option on. Tests share them, because each set of options is a kernel to compile."""

from functools import partial

import pytest
import torch

import flashtrio

from .backends import DEVICE
from .checks import inputs
from .varlen import bounds, varlen

batch_or_packed = pytest.mark.parametrize("packed", [False, True], ids=["batch", "packed"])


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def score_changes(*slopes_shape):
    """The options that are not trained."""
    return {"window": (17, 3), "softcap": 2.0, "alibi_slopes": random(*slopes_shape).abs() / 8}


def with_everything(version, packed, batch=2, seqlen_q=12, seqlen_k=24, **options):
    """The function, [q, k, v], and by name the sinks and, where it is taken, a bias."""
    options = score_changes(2) | {"version": version} | options
    tensors, trained = (
        [x.contiguous() for x in inputs(seqlen_q, seqlen_k, batch=batch, kv_heads=1)],
        {"sinks": random(2)},
    )
    if not packed:
        return partial(flashtrio.attention, **options), tensors, trained | {"bias": random(seqlen_q, seqlen_k)}
    cu_q, cu_k = (bounds([size + size // 4 * (-1) ** b for b in range(1, batch + 1)]) for size in (seqlen_q, seqlen_k))
    return varlen(cu_q, cu_k, **options), [x.flatten(0, 1).clone() for x in tensors], trained


def captured(run):
    """A CUDA graph of `run`, and the tensors that each replay writes."""
    run()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    return graph, results
