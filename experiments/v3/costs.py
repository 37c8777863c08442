"""This experiment measures what a rate leaves out: the host's time for a call, peak memory and compile time.

All three are at head dim 128 in bfloat16.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import flashtrio

from ..harness.baselines import IMPLEMENTATIONS, UnavailableError, fa3_function
from ..harness.benchmark import BACKWARD, BOTH, FORWARD, checker, outcome_of, prepare, random_inputs
from ..harness.store import Experiment, Row
from ..harness.timer import Call

COMPARED = ("v3", "cudnn", "fa3")
HEAD_DIM = 128
DTYPE = torch.bfloat16
HOST_SEQLEN = 256
ROUNDS = 5
CALLS = 200  # A round's launches fit in the driver's queue, so the host never waits.
MEMORY_BATCH = 1
MEMORY_HEADS = 16
MEMORY_SEQLENS = (2048, 4096, 8192, 16384)


def host_microseconds(calls: Mapping[str, Call]) -> dict[str, float]:
    """Return the host's median time for each call, over rounds in which the implementations take turns."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            times[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return {name: statistics.median(rounds) for name, rounds in times.items()}


def bare_call(name: str, q: Tensor, k: Tensor, v: Tensor) -> Call:
    """Call each library's own entry point in its own layout, so that none is charged for a wrapper of ours."""
    if name == "cudnn":
        return partial(scaled_dot_product_attention, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    return partial(fa3_function(), q, k, v) if name == "fa3" else partial(flashtrio.attention, q, k, v, version=3)


@sdpa_kernel(SDPBackend.CUDNN_ATTENTION)
def host_time() -> list[Row]:
    rows: list[Row] = []
    for requires_grad in (False, True):
        q, k, v, _ = (x.requires_grad_(requires_grad) for x in random_inputs(1, HOST_SEQLEN, 1, HEAD_DIM, DTYPE))
        calls = {}
        case = {"pass": FORWARD, "seqlen": HOST_SEQLEN, "requires_grad": requires_grad}
        for name in COMPARED:
            try:
                call = bare_call(name, q, k, v)
                call()
                calls[name] = call
            except (RuntimeError, UnavailableError) as error:
                rows.append(case | {"impl": name, "outcome": outcome_of(name, error)})
        rows += [case | {"impl": name, "outcome": "ok", "us": us} for name, us in host_microseconds(calls).items()]
    return rows


def peak_memory() -> list[Row]:
    """Measure the peak memory of forward + backward, beyond q, k, v and the incoming gradient."""
    rows: list[Row] = []
    for seqlen in MEMORY_SEQLENS:
        tensors = random_inputs(MEMORY_BATCH, seqlen, MEMORY_HEADS, HEAD_DIM, DTYPE)
        check = checker(BOTH, tensors)
        for name in COMPARED:
            row = {"pass": BOTH, "seqlen": seqlen, "impl": name}
            try:
                mib = _peak_mib(prepare(IMPLEMENTATIONS[name], BOTH, tensors), partial(check, name))
                rows.append(row | {"outcome": "ok", "mib": mib})
            except (RuntimeError, UnavailableError) as error:
                rows.append(row | {"outcome": outcome_of(name, error)})
    return rows


def _peak_mib(call: Call, check: Callable[[object], None]) -> float:
    torch.cuda.empty_cache()  # A cached block that is slightly too large would be counted whole.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = call()
    peak = torch.cuda.max_memory_allocated()
    check(results)
    return (peak - before) / 2**20


def compile_time() -> list[Row]:
    """Measure the time to compile all the kernels of each pass, bypassing both our cache and NVRTC's."""
    from flashtrio.jit import compiler
    from flashtrio.v3.backward.config import backward_tiles
    from flashtrio.v3.backward.launch import Variant, backward_program
    from flashtrio.v3.backward.workspace import SIDE_KERNELS, Format
    from flashtrio.v3.forward import config, launch

    forward = launch.Variant(DTYPE, HEAD_DIM, False, config.forward_tiles(HEAD_DIM, False, MEMORY_SEQLENS[-1]))
    form = Format(DTYPE, HEAD_DIM, backward_tiles(HEAD_DIM))
    sides = [form.side_program(name) for name in SIDE_KERNELS]
    passes = {
        FORWARD: [launch.forward_program(forward)],
        BACKWARD: [backward_program(Variant(form, recycles=True)), *sides],
    }
    rows: list[Row] = []
    with mock.patch.object(compiler, "OPTIONS", (*compiler.OPTIONS, "--no-cache")):
        for direction, programs in passes.items():
            start = time.perf_counter()
            for program in programs:
                compiler.compile_program(program)
            rows.append({"pass": direction, "impl": "v3", "outcome": "ok", "seconds": time.perf_counter() - start})
    return rows


COSTS: dict[str, Callable[[], list[Row]]] = {"host": host_time, "memory": peak_memory, "compile": compile_time}


def measure(cost: str) -> list[Row]:
    return COSTS[cost]()


EXPERIMENT = Experiment("costs", [{"cost": cost} for cost in COSTS], measure, ("host", "v3"), needs="hopper")
