"""This module builds the table of the first paper's Figure 2, from stored results or by measuring at another shape."""

import pandas as pd
import torch
from IPython.display import Markdown

from experiments.harness import benchmark
from experiments.harness.baselines import IMPLEMENTATIONS
from experiments.harness.store import Measured, this_card
from experiments.report.claims import paper_figures
from experiments.v1 import traffic
from experiments.v1.sparse import density
from flashtrio.api import platform
from flashtrio.v1 import io_model

from . import DEVICE
from .common import shown
from .v1_words import change, fewer, shape_of, span

FIGURE_2 = f"{shape_of(traffic)}, {traffic.SEQLEN:,} tokens"
IMPLS = ("standard", "v1")
OURS = {True: "ours: mask and dropout", False: "ours: mask only"}
EDITIONS = {True: ("paper: first edition", "first_edition"), False: ("paper: revised, mask only", "revised_edition")}


def gb_column(table: pd.DataFrame) -> str:
    """Prefer the hardware counters, where the card had them."""
    return "measured_gb" if table.query("direction == 'both'").measured_gb.notna().all() else "counted_gb"


def figure_2(measured: Measured) -> pd.DataFrame:
    """Return our two cases and the paper's two editions, with a column for each implementation's GB and ms."""
    both = measured.table.query("direction == 'both'").set_index(["dropout", "impl"])
    units, rows = {"gb": gb_column(measured.table), "ms": "ms"}, {}
    for dropout, (name, edition) in EDITIONS.items():
        rows[OURS[dropout]] = {(impl, unit): both[units[unit]][dropout, impl] for impl in IMPLS for unit in units}
        theirs = paper_figures()["v1"][edition]
        rows[name] = {(impl, unit): theirs[unit][impl] for impl in IMPLS for unit in units}
    return pd.DataFrame.from_dict(rows, orient="index")


def _with_ratios(rows: pd.DataFrame, caption: str) -> Markdown:
    columns = {"forward + backward": rows.index}
    for unit, label, gain in (("gb", "GB", "fewer bytes"), ("ms", "ms", "speed-up")):
        columns |= {f"{impl}, {label}": rows[impl, unit] for impl in IMPLS}
        columns[gain] = (rows["standard", unit] / rows["v1", unit]).map("**{:.1f}x**".format, na_action="ignore")
    return Markdown(f"{shown(pd.DataFrame(columns)).data}\n\n{caption}")


def key_table(measured: Measured) -> Markdown:
    counters = gb_column(measured.table) == "measured_gb"
    source = "read from hardware counters" if counters else "counted from the loops, as this card gave no counters"
    rows = figure_2(measured)
    ours, first = rows.iloc[0], rows.iloc[1]
    caption = (
        f"At {FIGURE_2}. The paper used an A100. Our bytes are {source}. A ratio depends on its baseline: against the "
        f"first edition's standard attention, our v1 would move "
        f"{fewer(first['standard', 'gb'] / ours['v1', 'gb'], 'fewer', 'more')} bytes. "
        f"Stored results: {measured.caption}."
    )
    return _with_ratios(rows, caption)


def key_table_here(batch: int, heads: int, seqlen: int, head_dim: int) -> Markdown:
    """Time the key table's two cases on this machine's GPU, and store nothing."""
    if DEVICE != "cuda":
        return Markdown("This machine has no GPU, so nothing was measured.")
    tensors = benchmark.random_inputs(batch, seqlen, heads, head_dim, torch.float16)
    mask, impls = benchmark.padding_mask(batch, seqlen), {name: IMPLEMENTATIONS[name] for name in IMPLS}
    v1_bytes = density.counted_bytes(seqlen, head_dim, None, None, platform.is_hopper(tensors[0].device))
    rows, failures = {}, ""
    for dropout, name in OURS.items():
        counts = {"standard": standard_bytes(seqlen, head_dim, dropout), "v1": v1_bytes}
        rows[name] = {(impl, "gb"): batch * heads * count / 1e9 for impl, count in counts.items()}
        for row in benchmark.run_benchmark(
            impls, benchmark.BOTH, tensors, mask=mask, dropout_p=traffic.DROPOUT * dropout
        ):
            rows[name][row["impl"], "ms"] = row.get("ms", float("nan"))
            if row["outcome"] != "ok":
                failures += f"\n\n{row['impl']} ({name.removeprefix('ours: ')}): {row['outcome']}."
    shape = f"batch {batch}, {heads} heads, head dim {head_dim}, {seqlen:,} tokens"
    caption = f"At {shape}. Timed now on {this_card()}. The bytes are counted from the loops, not measured."
    return _with_ratios(pd.DataFrame.from_dict(rows, orient="index"), caption + failures)


def standard_bytes(seqlen: int, head_dim: int, dropout: bool = True) -> int:
    """Count one head's forward + backward, with a mask."""
    passes = (False, True)
    return sum(io_model.standard_bytes(seqlen, head_dim, backward=back, mask=True, dropout=dropout) for back in passes)


def reading(measured: Measured) -> Markdown:
    """Say what the ratio of bytes rests on."""
    ours, first, plain, revised = (row.xs("gb", level=1) for _, row in figure_2(measured).iterrows())
    table = measured.table.query("direction == 'both' and dropout").set_index("impl")
    baselines = pd.Series([revised.standard, first.standard])
    weight = "heavier" if ours.standard > first.standard else "lighter"
    points = [
        f"**Bytes and FLOPs.** With mask and dropout, standard attention moves {ours.standard:.1f} GB and v1 moves "
        f"{ours.v1:.2f} GB, although v1 does {table.gflops.v1:.0f} GFLOPs of matmuls to standard attention's "
        f"{table.gflops.standard:.0f}.",
        f"**The baseline matters.** Ours is {weight} than the paper's: {ours.standard:.1f} GB against "
        f"{revised.standard}-{first.standard} GB. The paper's kernel moves {first.v1} GB. Against the paper's "
        f"baselines, our v1 would give a ratio of {span(baselines / ours.v1)}. The paper does "
        "not say how it obtained its bytes, and its first edition does not say which mask or dropout it used.",
        f"**Without dropout**, which is the revised edition's case, v1 moves "
        f"{fewer(plain.standard / plain.v1, 'fewer', 'more')} bytes ({plain.v1:.2f} GB against {plain.standard:.1f}), "
        f"where that edition has {revised.standard / revised.v1:.1f}x. Dropout {change(plain.standard, ours.standard)} "
        f"standard attention's traffic, and {change(plain.v1, ours.v1)} v1's.",
    ]
    if gb_column(measured.table) == "measured_gb":
        share = table.measured_gb / table.counted_gb
        points.append(
            f"**Count against counters.** The counters read {share.v1:.0%} of the count for v1, and "
            f"{share.standard:.0%} for standard attention. So counting alone, as the table above does, gives "
            f"{table.counted_gb.standard / table.counted_gb.v1:.1f}x where we measure {ours.standard / ours.v1:.1f}x."
        )
    return Markdown("\n".join(f"- {point}" for point in points))
