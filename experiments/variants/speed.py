"""This experiment times forward + backward with each feature: ours, the rivals that have it, and ours without it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

import flashtrio

from ..harness import benchmark
from ..harness.baselines import FLEX_IMPORTS, IMPLEMENTATIONS, RIVALS, Attend, UnavailableError, efficient
from ..harness.store import Experiment, Row
from ..harness.timer import Call
from .flex import flex
from .workloads import FEATURES, Shape, Workload, baseline, checker, workload

SHAPE = Shape()
OURS = "ours"
DENSE = "dense"
FUSED = ("flex", "cudnn", "efficient")
RIVALS_FOR = {
    "packed": ("flex", "fa2", "fa4"),
    "window": ("flex", "fa2", "fa4"),
    "softcap": ("flex", "fa4"),
    "alibi": ("flex",),
    "sinks": ("flex", "fa4"),
    "dropout": ("fa2", "cudnn", "efficient"),
    "192 with 128": (*FUSED, "fa2", "fa4"),
    "frozen bias": FUSED,
    "trained bias": FUSED,
}


def _with_varlen_arguments(attend: Attend, work: Workload) -> Attend:
    """Adapt a varlen function, which takes (tokens, heads, head_dim) tensors, two cu_seqlens and two max_seqlens."""
    bounds = work.cu_seqlens
    longest = max(work.lengths, default=work.dout.shape[1])

    def varlen(*qkv: Tensor, **options: Any) -> Tensor:
        return attend(*(x.flatten(0, 1) for x in qkv), bounds, bounds, longest, longest, **options).view_as(work.dout)

    return varlen


def _varlen_fa2(*arguments: Any, causal: bool, window: tuple[int, int] | None = None) -> Any:
    """Call FA2 through PyTorch's varlen interface, because SDPA offers neither varlen nor windows."""
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn(*arguments, window_size=window or (-1, 0 if causal else -1))


def implementation(name: str, work: Workload) -> Attend:
    if name in (OURS, DENSE):
        return _with_varlen_arguments(flashtrio.attention_varlen, work) if work.lengths else flashtrio.attention
    if name == "fa2" and (work.lengths or "window" in work.options):
        return _with_varlen_arguments(_varlen_fa2, work)
    if name == "fa4" and work.lengths:
        return _with_varlen_arguments(IMPLEMENTATIONS[name], work)
    if name == "efficient":
        return efficient
    return flex(work) if name == "flex" else IMPLEMENTATIONS[name]


def prepare(name: str, work: Workload) -> Call:
    attend = implementation(name, work)
    trained = list(work.inputs)[3:]

    def by_position(q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Tensor:
        return attend(q, k, v, **dict(zip(trained, others, strict=True)), **work.options)

    return benchmark.prepare(by_position, benchmark.BOTH, [*work.inputs.values(), work.dout])


def _recording_rivals(check: benchmark.Check) -> benchmark.Check:
    """A rival that is wrong on one of these rarer paths gets no time, and the run goes on."""

    def lenient(name: str, gradients: Any) -> None:
        try:
            check(name, gradients)
        except ArithmeticError as error:
            raise (UnavailableError(str(error)) if name in RIVALS else error) from None

    return lenient


def _entries(names: tuple[str, ...], work: Workload) -> dict[str, benchmark.Entry]:
    check = _recording_rivals(checker(work))
    return {name: benchmark.Entry(partial(prepare, name, work), check, work.flops) for name in names}


def kernel(work: Workload) -> str:
    """Return the name of the kernel that flashtrio chooses, which is the same for varlen and dense inputs."""
    arguments: dict[str, Any] = work.inputs | work.options
    return flashtrio.explain(**arguments).split()[1]


def measure(feature: str, causal: bool) -> list[Row]:
    work = workload(feature, causal, SHAPE)
    without_feature = baseline(feature, causal, SHAPE)
    kernels = {OURS: kernel(work), DENSE: kernel(without_feature)}
    rows = benchmark.run_entries(_entries((OURS, *RIVALS_FOR[feature]), work) | _entries((DENSE,), without_feature))
    return [{"impl": row["impl"], "kernel": kernels.get(row["impl"])} | row for row in rows]


def _run_once(name: str, build: Callable[..., Workload], feature: str, causal: bool) -> None:
    prepare(name, build(feature, causal, SHAPE))()


CASES: list[Row] = [
    {"feature": feature, "causal": causal}
    for feature in FEATURES
    for causal in (False, True)
    if causal or feature != "window"
]
WARM_UPS = [
    *(
        partial(_run_once, name, workload, **case)
        for name in ("flex", "fa4", OURS, "cudnn")
        for case in CASES
        if name in (OURS, *RIVALS_FOR[case["feature"]])
    ),
    *(partial(_run_once, DENSE, baseline, **case) for case in CASES if case["feature"] in ("packed", "window")),
]
PARTS = ("v2", "v3", "v3_variants", "v3_extras")  # v2 computes the gradient of a bias.
EXPERIMENT = Experiment("variants", CASES, measure, PARTS, "hopper", WARM_UPS, FLEX_IMPORTS)
