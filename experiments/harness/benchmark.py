"""The benchmark checks each implementation against float64, and then times them all side by side."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashtrio import BlockMask
from flashtrio.reference import exact_attention

from .baselines import RIVALS, Attend, UnavailableError
from .store import Row
from .timer import Call, rested

DEVICE = "cuda"
CHECKED_ROWS = 2048
# The tolerance is relative. Rounding to bfloat16 gives an error under 0.01, and a wrong kernel about 1.
TOLERANCE = 0.02
FORWARD = "forward"
BACKWARD = "backward"
BOTH = "both"
# The papers count the work of each pass in units of the forward's FLOPs.
WORK = {FORWARD: 1.0, BACKWARD: 2.5, BOTH: 3.5}
Check = Callable[[str, Any], None]


class Entry(NamedTuple):
    prepare: Callable[[], Call]
    check: Check
    flops: float


def random_inputs(
    batch: int, seqlen: int, heads: int, head_dim: int, dtype: torch.dtype, kv_heads: int | None = None
) -> list[Tensor]:
    """Return q, k, v and the incoming gradient."""
    counts = heads, kv_heads or heads, kv_heads or heads, heads
    return [torch.randn(batch, seqlen, count, head_dim, dtype=dtype, device=DEVICE) for count in counts]


def padding_mask(batch: int, seqlen: int) -> Tensor:
    """Return the first paper's padding mask, in which each sequence loses up to 20 keys at its end."""
    lengths = torch.randint(seqlen - 20, seqlen + 1, (batch, 1, 1, 1), device=DEVICE)
    return torch.arange(seqlen, device=DEVICE) < lengths


def spelled_out(block_mask: BlockMask, seqlen: int, rows: slice, cols: slice = slice(None)) -> Tensor:
    """Expand the given rows and columns of a square block mask to a mask over single scores."""
    blocks = block_mask.blocks
    block_of = torch.arange(seqlen, device=blocks.device) // block_mask.block_size
    return blocks[block_of[rows, None], block_of[cols]]


def flops(q: Tensor, causal: bool = False, keys: int | None = None) -> float:
    """There are as many keys as queries, unless `keys` is given."""
    return 4 * q.numel() * (keys or q.shape[1]) / (2 if causal else 1)


def prepare(attend: Attend, direction: str, tensors: list[Tensor], **options: Any) -> Call:
    """Return the call to time, which gives the output or the three gradients."""
    *inputs, dout = tensors
    if direction == FORWARD:
        return lambda: (attend(*inputs, **options),)
    leaves = [x.detach().requires_grad_() for x in inputs]
    if direction == BOTH:
        return lambda: torch.autograd.grad(attend(*leaves, **options), leaves, dout)
    return partial(torch.autograd.grad, attend(*leaves, **options), leaves, dout, retain_graph=True)


def checker(direction: str, tensors: list[Tensor], exact: Attend = exact_attention, **options: Any) -> Check:
    """Return a check against float64 of the last sequence's last KV head, and of the query heads that read it.

    The reference is computed a band of queries at a time. An approximate method passes its own as `exact`.
    """
    kv_heads = tensors[1].shape[2]

    def last_group(x: Tensor) -> Tensor:
        return x[-1:, :, -(x.shape[2] // kv_heads) :]

    q, k, v, dout = (last_group(x).double() for x in tensors)
    leaves = [x.requires_grad_(direction != FORWARD) for x in (q, k, v)]
    mask = options.get("mask")
    causal = options.get("causal", False)
    outs = []
    for row in range(0, q.shape[1], CHECKED_ROWS):
        rows = slice(row, row + CHECKED_ROWS)
        cols = slice(row + CHECKED_ROWS if causal else None)
        band_mask = None if mask is None else mask[-1:, ..., cols]
        if block_mask := options.get("block_mask"):
            listed = spelled_out(block_mask, q.shape[1], rows, cols)
            band_mask = listed if band_mask is None else listed & band_mask
        out: Any = exact(q[:, rows], k[:, cols], v[:, cols], causal=causal, mask=band_mask)
        if direction != FORWARD:
            out.backward(dout[:, rows])
        outs.append(out.detach())
    expected: list[Any] = [torch.cat(outs, 1)] if direction == FORWARD else [x.grad for x in leaves]

    def check(name: str, results: Any) -> None:
        for got, want in zip(results, expected, strict=True):
            judge(f"{name} ({direction})", (last_group(got) - want).norm() / want.norm(), options.get("dropout_p", 0))

    return check


def judge(name: str, relative_error: Tensor, dropout_p: float = 0.0) -> None:
    """Raise an ArithmeticError unless the relative error is the expected one.

    Whatever dropout draws, it leaves the mean alone and adds noise of a known relative size.
    """
    error = relative_error.item()
    noise = (dropout_p / (1 - dropout_p)) ** 0.5
    if not abs(error - noise) < TOLERANCE + 0.3 * noise:
        raise ArithmeticError(f"{name} is wrong: relative error {error:.3g}, expected {noise:.3g}")


def run_benchmark(
    impls: Mapping[str, Attend],
    direction: str,
    tensors: list[Tensor],
    checks: Mapping[str, Check] | None = None,
    /,
    **options: Any,
) -> list[Row]:
    """Return a row for each implementation, with its time or why it has none. A wrong result stops the run.

    `checks` holds the checks of those that compute something other than exact attention with these options.
    """
    check = checker(direction, tensors, **options)
    work = WORK[direction] * flops(tensors[0], options.get("causal", False), tensors[1].shape[1])
    entries = {
        name: Entry(partial(prepare, attend, direction, tensors, **options), (checks or {}).get(name, check), work)
        for name, attend in impls.items()
    }
    return [{"pass": direction} | row for row in run_entries(entries)]


def run_entries(entries: Mapping[str, Entry]) -> list[Row]:
    """Benchmark implementations that need not share their inputs, and return a row for each."""
    calls, rows = admitted(entries)
    for name, ms in rested(calls).items():
        rows[name] = {"outcome": "ok", "ms": ms, "tflops": entries[name].flops / ms / 1e9}
    return [{"impl": name} | rows[name] for name in entries]


def admitted(entries: Mapping[str, Entry]) -> tuple[dict[str, Call], dict[str, Row]]:
    """Run and check each entry. Return the calls that were right, and a row for each entry that could not run."""
    calls: dict[str, Call] = {}
    rows: dict[str, Row] = {}
    for name, entry in entries.items():
        try:
            calls[name] = entry.prepare()
            entry.check(name, calls[name]())
            calls[name]()  # Warm up again, now that the allocator holds what the check left behind.
        except (RuntimeError, UnavailableError) as error:
            rows[name] = {"outcome": outcome_of(name, error)}
            calls.pop(name, None)
    return calls, rows


def outcome_of(name: str, error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory"
    if isinstance(error, UnavailableError) or name.split()[0] in RIVALS:
        reason = str(error).strip().partition("\n")[0]
        # A rival's errors name the folder that it was built in, which does not belong in the results.
        return "skipped: " + re.sub(r"(?<!\S)/\S*/", "", reason)
    raise error
