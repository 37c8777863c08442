"""This models ring attention's scaling, from v3's measured rates on one card and assumed links between cards.

A step takes the longer of its kernels and its transfer, and then the time to add the results to their float32 sums.
"""

from typing import NamedTuple

import pandas as pd

from flashtrio.ring.layouts import Part, schedule

from .harness import store
from .harness.benchmark import BACKWARD, FORWARD, WORK
from .report.findings import grid_rates
from .report.scoreboard import markdown, short
from .v3 import grid

# These are assumptions, not measurements. Links have their nominal rates, in bytes a second each way for one card.
LINKS = {"NVLink": 450e9, "InfiniBand": 50e9}
LATENCY = 20e-6  # Each transfer takes this many seconds more.
MEMORY_RATE = 2e12  # An elementwise kernel moves this many bytes a second.
# The workload is one causal sequence in bfloat16.
HEADS = 32
KV_HEADS = 8
HEAD_DIM = 128

RANKS = (8, 64)
SHARDS = (2048, 4096, 8192, 16384, 32768)
# These are the bytes of a number in bfloat16 and in float32.
NARROW = 2
WIDE = 4
ADD = NARROW + 2 * WIDE  # Adding reads a partial result, and reads and writes its sum.
MERGE = ADD + 2 * WIDE  # The forward also rescales the sum first.

Rates = dict[tuple[str, bool, int], float]  # FLOP/s by pass, causal and length


class Work(NamedTuple):
    kernel: float  # seconds
    sums: float


def measured_rates(table: pd.DataFrame) -> Rates:
    return {
        (direction, causal, seqlen): tflops * 1e12
        for direction in (FORWARD, BACKWARD)
        for (causal, seqlen, *_), tflops in grid_rates(table, direction).v3.xs(HEAD_DIM, level="head_dim").items()
    }


def kernel_seconds(rates: Rates, direction: str, rows: int, keys: int, causal: bool) -> float:
    """Return the time of a kernel call, at the rate of the longest measured square that fits in its rows and keys."""
    length = max(seqlen for _, _, seqlen in rates if seqlen <= min(rows, keys))
    scores = rows * keys - (rows * rows / 2 if causal else 0)
    return WORK[direction] * 4 * HEADS * HEAD_DIM * scores / rates[direction, causal, length]


def work_of(part: Part, rates: Rates, direction: str, tokens: int) -> Work:
    rows = len(range(tokens)[part.rows])
    keys = len(range(tokens)[part.keys])
    moved = rows * HEADS * MERGE if direction == FORWARD else (rows * HEADS + 2 * keys * KV_HEADS) * ADD
    return Work(kernel_seconds(rates, direction, rows, keys, part.causal), moved * HEAD_DIM / MEMORY_RATE)


def ring_seconds(rates: Rates, direction: str, ranks: int, tokens: int, link: float) -> float:
    """Return the time of one pass with `tokens` on each rank. Every step waits for its slowest rank."""
    parts = zip(*(schedule(rank, ranks, tokens, causal=True, layout="zigzag") for rank in range(ranks)), strict=True)
    steps = [max((work_of(part, rates, direction, tokens) for part in step), key=sum) for step in parts]
    if direction == FORWARD:  # Both parts of the rank's own keys come first.
        first, *visitors, last = steps
        steps = [Work(first.kernel + last.kernel, first.sums + last.sums), *visitors]
    seconds = 0.0
    for step, work in enumerate(steps):
        # K and V travel until all have seen them. Their gradients' sums follow from the second visit on.
        width = NARROW * (step < ranks - 1) + WIDE * (direction == BACKWARD and step > 1)
        transfer = LATENCY + 2 * tokens * KV_HEADS * HEAD_DIM * width / link if width else 0
        seconds += max(work.kernel, transfer) + work.sums
    return seconds


def scaling(rates: Rates) -> pd.DataFrame:
    """Return the ring's time for forward + backward, and its speed-up over one card that has the whole sequence."""
    rows = []
    for ranks in RANKS:
        for tokens in SHARDS:
            whole = ranks * tokens
            alone = sum(kernel_seconds(rates, direction, whole, whole, True) for direction in (FORWARD, BACKWARD))
            row = {"ranks": str(ranks), "tokens on each": short(tokens), "sequence": short(whole)}
            row["one card"] = f"{alone * 1e3:,.1f} ms"
            for name, link in LINKS.items():
                ring = sum(ring_seconds(rates, direction, ranks, tokens, link) for direction in (FORWARD, BACKWARD))
                row[f"ring at {link / 1e9:.0f} GB/s ({name})"] = f"{ring * 1e3:,.1f} ms, {alone / ring:.1f}x"
            rows.append(row)
    return pd.DataFrame(rows)


def scaling_text(gpu: str | None = None) -> str:
    """Return the table and its assumptions, in Markdown. Where the card `gpu` cannot run v3, the H100 stands in."""
    measured = store.load(grid.EXPERIMENT, gpu)
    if not measured.table.query("impl == 'v3'").outcome.eq("ok").all():
        measured = store.load(grid.EXPERIMENT, store.DEFAULT_GPU)
    return (
        f"{markdown(scaling(measured_rates(measured.table)))}\n\n"
        f"A model, for one causal sequence in bfloat16 with {HEADS} query and {KV_HEADS} KV heads at d {HEAD_DIM}. "
        f"Assumed: the links' nominal rates each way, {LATENCY * 1e6:.0f} microseconds more for each transfer, and "
        f"{MEMORY_RATE / 1e12:g} TB/s for the float32 sums. Kernel rates: {measured.caption}."
    )


if __name__ == "__main__":
    print(scaling_text())
