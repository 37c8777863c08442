"""This experiment times the decoding of one new token for each sequence, over a contiguous or paged KV cache."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

import flashtrio
from flashtrio.reference import exact_attention

from .harness import benchmark
from .harness.baselines import IMPLEMENTATIONS
from .harness.store import Experiment, Row
from .harness.timer import Call, rested, sustained
from .report.findings import by_impl

HEADS = 32
KV_HEADS = 8
HEAD_DIM = 128
LAYERS = 4
REPEATS = 8
GOAL_AT_BATCH_1 = 1.15
PAGING_GOAL = 1.05
SHAPES = ((1, 32768), (16, 8192), (64, 2048))
OURS = "ours"
PAGED = {f"pages of {size}": size for size in (16, 256)}
COMPARED = (OURS, *PAGED, "cudnn", "fa2")


class Layer(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor


def layer(batch: int, seqlen: int) -> Layer:
    shapes = (batch, 1, HEADS, HEAD_DIM), *[(batch, seqlen, KV_HEADS, HEAD_DIM)] * 2
    return Layer(*(torch.randn(shape, dtype=torch.bfloat16, device=benchmark.DEVICE) for shape in shapes))


def prepare(name: str, q: Tensor, k: Tensor, v: Tensor) -> Call:
    """Return the call to time.

    Our kernel reads the lengths from the device, as it would in a server. Pages are shuffled over the whole cache.
    """
    if name in IMPLEMENTATIONS:
        return partial(IMPLEMENTATIONS[name], q, k, v)
    lengths = torch.full((len(q),), k.shape[1], dtype=torch.int32, device=q.device)
    table = None
    if size := PAGED.get(name):
        order = torch.randperm(len(k) * k.shape[1] // size, device=q.device)
        k, v = (x.reshape(-1, size, *x.shape[2:])[order] for x in (k, v))
        table = order.argsort().int().view(len(q), -1)
    return partial(flashtrio.attention_with_kvcache, q, k, v, lengths, page_table=table)


def checker(q: Tensor, k: Tensor, v: Tensor) -> benchmark.Check:
    exact = exact_attention(q[-1:], k[-1:], v[-1:])
    assert isinstance(exact, Tensor)
    return lambda name, out: benchmark.judge(name, (out[-1:] - exact).norm() / exact.norm())


def in_a_graph(calls: list[Call]) -> Callable[[], None]:
    """Capture the calls in a CUDA graph, and return the function that replays it.

    The graph holds only addresses, so `calls`, which own the paged caches, must outlive it.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph.replay


def measure(batch: int, seqlen: int) -> list[Row]:
    """Time one shape in two ways.

    `ms` is the time of a single call after L2 has been filled with writes. `layer_ms` is the time of a call among other
    layers, each of which has its own cache.
    """
    layers = [layer(batch, seqlen) for _ in range(LAYERS)]
    check = checker(*layers[0])
    flops = 4.0 * batch * HEADS * seqlen * HEAD_DIM
    entries = {name: benchmark.Entry(partial(prepare, name, *layers[0]), check, flops) for name in COMPARED}
    calls, rows = benchmark.admitted(entries)
    # The implementations differ by a few parts in a thousand, which one timing cannot tell from noise.
    repeats = pd.DataFrame([rested(calls) for _ in range(REPEATS)])
    for name, first in calls.items():
        ms = repeats[name].mean()
        in_turn = [first, *(prepare(name, *each) for each in layers[1:])]
        layer_ms = sustained(in_a_graph(in_turn), seconds=0.2).ms / LAYERS
        rows[name] = {"outcome": "ok", "ms": ms, "tflops": flops / ms / 1e9, "ms_error": repeats[name].sem()}
        rows[name] |= {"layer_ms": layer_ms, "cache_bytes": 2 * layers[0].k.nbytes}
    return [{"impl": name} | rows[name] for name in COMPARED]


def standings(table: pd.DataFrame) -> pd.DataFrame:
    """Return the microseconds, our rate and the ratios that the goals use, for each shape and way of timing."""
    parts = {}
    shape = ["batch", "seqlen"]
    cache_bytes = by_impl(table, shape, "cache_bytes")[OURS]
    for timing, column in (("alone", "ms"), ("among layers", "layer_ms")):
        times = by_impl(table, shape, column).reindex(columns=list(COMPARED)) * 1e3
        ratios = {"TB/s": cache_bytes / times[OURS] / 1e6, "over cudnn": times["cudnn"] / times[OURS]}
        parts[timing] = times.assign(**ratios, paging=times[list(PAGED)].max(axis=1) / times[OURS] - 1)
    return pd.concat(parts, names=["timing"])


def goals(table: pd.DataFrame) -> pd.DataFrame:
    """Judge each goal on the time of a single call.

    The ratios are not rounded first, because near the rate of HBM the kernels differ by less than 1%.
    """
    rows = []
    for (batch, seqlen), row in standings(table).loc["alone"].iterrows():
        speed = row["over cudnn"]
        paged = 1 + row.paging
        floors = (1, GOAL_AT_BATCH_1) if batch == 1 else (1,)
        judged = [(f"at least {floor:g}x cuDNN's speed", speed, speed >= floor) for floor in floors]
        judged.append((f"paged, under {PAGING_GOAL:g}x our time", paged, paged < PAGING_GOAL))
        for goal, ratio, met in judged:
            rows.append((batch, seqlen, goal, ratio, "not run" if pd.isna(ratio) else "met" if met else "missed"))
    return pd.DataFrame(rows, columns=["batch", "keys", "goal", "ratio", "verdict"])


def _run_once(name: str, batch: int, seqlen: int) -> None:
    prepare(name, *layer(batch, seqlen))()


CASES: list[Row] = [{"batch": batch, "seqlen": seqlen} for batch, seqlen in SHAPES]
WARM_UPS = [partial(_run_once, name, **case) for name in (OURS, *PAGED) for case in CASES]
EXPERIMENT = Experiment("decoding", CASES, measure, ("decode", "paged"), "ampere", WARM_UPS)
