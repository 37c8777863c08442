"""This experiment times forward + backward on each pattern of the gallery, beside FlexAttention's two back ends."""

import os
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import flashtrio
import flashtrio.compat
from flashtrio.params import MaskMod
from flashtrio.reference import exact_attention

from ..harness import benchmark
from ..harness.baselines import FLEX_IMPORTS, IMPLEMENTATIONS, Attend, UnavailableError, compiled
from ..harness.store import Experiment, Row
from ..harness.timer import Call
from .gallery import DISTANCES, MASKS, TABLE, relative_positions, visible_pairs

BATCH, SEQLEN, HEADS, HEAD_DIM = 2, 8192, 16, 128
OURS, DROP_IN, FLEX, FLEX_FA4, DENSE = "ours", "ours as flex", "flex", "flex fa4", "dense"
RIVALS = (FLEX, FLEX_FA4)


class Workload(NamedTuple):
    mask_mod: MaskMod
    inputs: list[Tensor]  # These get a gradient: q, k and v, then the table if there is one.
    dout: Tensor


def workload(pattern: str, seqlen: int) -> Workload:
    *inputs, dout = benchmark.random_inputs(BATCH, seqlen, HEADS, HEAD_DIM, torch.bfloat16)
    if pattern == TABLE:
        inputs.append(torch.randn(HEADS, DISTANCES, device=benchmark.DEVICE))
    return Workload(MASKS[pattern](seqlen, benchmark.DEVICE), inputs, dout)


def contenders(pattern: str) -> tuple[str, ...]:
    return (OURS, DROP_IN, *RIVALS, *([DENSE] if pattern == "causal" else []))


def _require_fa4() -> None:
    # Without its cache on disk, it would compile again what the warm-ups have compiled.
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    try:
        import_module("flash_attn.cute")
    except ImportError as error:
        raise UnavailableError("flash_attn.cute cannot be imported") from error


def implementation(name: str, work: Workload) -> Attend:
    """Return a function of q, k, v and `score_mod`. torch's block mask is made here, outside the timed call."""
    if name == OURS:
        return partial(flashtrio.attention, mask_mod=work.mask_mod)
    if name == DENSE:
        return partial(IMPLEMENTATIONS["v3"], causal=True)
    options: dict[str, Any] = {}
    if name == FLEX_FA4:
        if len(work.inputs) > 3:
            raise UnavailableError("this back end cannot train a captured tensor")
        _require_fa4()
        options["kernel_options"] = {"BACKEND": "FLASH"}
    seqlen = work.dout.shape[1]
    blocks = create_block_mask(work.mask_mod, None, None, seqlen, seqlen, benchmark.DEVICE)
    function = flashtrio.compat.flex_attention if name == DROP_IN else compiled(flex_attention)

    def attend(*qkv: Tensor, score_mod: Any) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        return function(q, k, v, score_mod=score_mod, block_mask=blocks, **options).transpose(1, 2)

    return attend


def prepare(name: str, work: Workload) -> Call:
    attend = implementation(name, work)

    def by_position(q: Tensor, k: Tensor, v: Tensor, table: Tensor | None = None) -> Tensor:
        return attend(q, k, v, score_mod=None if table is None else relative_positions(table))

    call = benchmark.prepare(by_position, benchmark.BOTH, [*work.inputs, work.dout])
    if name in RIVALS:
        try:
            call()
        except Exception as error:  # Their compilers raise errors of many types, and none should end the run.
            raise UnavailableError(f"{type(error).__name__}: {error}") from error
    return call


def checker(work: Workload, visible: Tensor) -> benchmark.Check:
    """Return a check of every gradient of the last head. The reference gets tensors, and runs no mod of its own.

    A wrong rival is recorded as skipped, and only a wrong kernel of ours stops the run.
    """

    def last_head(x: Tensor) -> Tensor:
        return x[:, :, -1:] if x.ndim == 4 else x[-1]

    leaves = [last_head(x).double().requires_grad_() for x in work.inputs]
    places = torch.arange(len(visible), device=visible.device)
    for row in range(len(work.dout)):
        bias = None
        if len(leaves) > 3:  # The backward of indexing would be far slower than that of `gather`.
            distances = (places[:, None] - places).clamp(0, DISTANCES - 1)
            bias = leaves[3].expand(len(places), -1).gather(1, distances)
        q, k, v = (x[row : row + 1] for x in leaves[:3])
        out: Any = exact_attention(q, k, v, mask=visible, bias=bias)
        out.backward(last_head(work.dout)[row : row + 1])
    expected: Row = {name: x.grad for name, x in zip(("dq", "dk", "dv", "dtable"), leaves, strict=False)}

    def check(impl: str, gradients: Any) -> None:
        try:
            for (name, want), got in zip(expected.items(), gradients, strict=True):
                benchmark.judge(f"{impl} ({name})", (last_head(got) - want).norm() / want.norm())
        except ArithmeticError as error:
            raise (UnavailableError(str(error)) if impl in RIVALS else error) from None

    return check


def measure(pattern: str, seqlen: int) -> list[Row]:
    """`visible` is the share of all pairs that the mask leaves, and only those count as FLOPs."""
    work = workload(pattern, seqlen)
    visible = visible_pairs(work.mask_mod, seqlen, benchmark.DEVICE)
    share = visible.sum().item() / visible.numel()
    flops = benchmark.WORK[benchmark.BOTH] * benchmark.flops(work.dout) * share
    check = checker(work, visible)
    entries = {name: benchmark.Entry(partial(prepare, name, work), check, flops) for name in contenders(pattern)}
    return [{"visible": share} | row for row in benchmark.run_entries(entries)]


def _run_once(name: str, pattern: str, seqlen: int) -> None:
    prepare(name, workload(pattern, seqlen))()


CASES: list[Row] = [{"pattern": name, "seqlen": SEQLEN // 2 if name == TABLE else SEQLEN} for name in MASKS]
WARM_UPS = [
    partial(_run_once, name, **case)
    for name in (FLEX_FA4, FLEX, OURS, DROP_IN, DENSE)  # The slowest to compile come first.
    for case in CASES
    if name in contenders(case["pattern"])
]
EXPERIMENT = Experiment("masks", CASES, measure, ("v3", "v3_extras"), "hopper", WARM_UPS, FLEX_IMPORTS)
