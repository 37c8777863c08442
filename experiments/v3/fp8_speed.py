"""This experiment measures FP8's rate and error on the third paper's grid, with and without the time to quantise."""

from functools import partial

from torch import Tensor

import flashtrio
from flashtrio.reference import exact_attention

from ..harness.baselines import UnavailableError, as_e4m3, fp8_without_float32_sums, official_fa3
from ..harness.benchmark import CHECKED_ROWS, flops, outcome_of
from ..harness.store import Experiment, Row
from ..harness.timer import Call, rested
from . import grid

TOLERANCE = 0.1  # The tolerance is relative. e4m3 gives about 0.055 on normal inputs, and a wrong kernel about 1.
# The cost of two-level accumulation ("float32 sums") is measured where it is highest. Short sequences never reach the
# second level, and causal rows reach it half as often.
SUMS_PRICED_FROM = 2048


def timed_calls(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> dict[str, Call]:
    quantized = flashtrio.quantize_fp8(q, k, v)
    e4m3 = as_e4m3(q, k, v)
    # The keys are stored in the results. "plain" stands for e4m3 inputs with per-head scales.
    calls: dict[str, Call] = {
        "v3": partial(flashtrio.attention, q, k, v, causal=causal, version=3),
        "v3 fp8": partial(flashtrio.attention_fp8, quantized, causal=causal),
        "v3 fp8 with quantiser": partial(flashtrio.attention, q, k, v, causal=causal, fp8=True),
        "v3 int8 with quantiser": partial(flashtrio.attention, q, k, v, causal=causal, fp8="int8"),
        "v3 fp8 plain": partial(flashtrio.attention_fp8, e4m3, causal=causal),
        "fa3 fp8": partial(official_fa3, *e4m3, causal),
    }
    if not causal and k.shape[1] >= SUMS_PRICED_FROM:
        calls["v3 fp8 without float32 sums"] = partial(fp8_without_float32_sums, quantized)
    return calls


def measure(head_dim: int, causal: bool, seqlen: int) -> list[Row]:
    q, k, v, _ = grid.inputs(head_dim, seqlen)
    # Only the last queries of the last head are checked.
    checked = (slice(-1, None), slice(-CHECKED_ROWS, None), slice(-1, None))
    expected = exact_attention(q[checked], k[-1:, :, -1:], v[-1:, :, -1:], causal=causal)
    assert isinstance(expected, Tensor)
    calls = timed_calls(q, k, v, causal)
    rows = dict[str, Row]()
    for name, call in list(calls.items()):
        try:
            out = call()
        except (RuntimeError, UnavailableError) as refusal:
            rows[name] = {"outcome": outcome_of(name, refusal)}
            del calls[name]
            continue
        assert isinstance(out, Tensor)
        error = ((out[checked] - expected).norm() / expected.norm()).item()
        if not error < TOLERANCE:
            raise ArithmeticError(f"{name} is wrong: relative error {error:.3g}")
        rows[name] = {"outcome": "ok", "error": error}
    for name, ms in rested(calls).items():
        rows[name] |= {"ms": ms, "tflops": flops(q, causal) / ms / 1e9}
    return [{"impl": name} | row for name, row in rows.items()]


def _run_once(head_dim: int, causal: bool, seqlen: int) -> None:
    q, k, v, _ = grid.inputs(head_dim, seqlen)
    for name, call in timed_calls(q, k, v, causal).items():
        if name.startswith("v3 "):
            call()


WARM_UPS = [partial(_run_once, **case) for case in grid.CASES if case["seqlen"] in (512, 8192)]
EXPERIMENT = Experiment("fp8_speed", grid.CASES, measure, ("fp8", "v3"), "hopper", WARM_UPS)
