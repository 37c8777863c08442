"""This module computes our figure for each of the first paper's claims about its kernels."""

import pandas as pd

from ..harness import store
from ..v1 import memory, speedup, traffic
from ..v1.sparse import density, fixed_keys, lengths
from ..v1.sparse.findings import SHAPE, gains_at_an_eighth, times_by_density
from .claims import Finding, paper_figures, paragraph
from .findings import by_impl, sentence, short, typical, wins_from


def findings(gpu: str | None = None) -> dict[str, Finding]:
    io, speed, peak = (store.load(module.EXPERIMENT, gpu) for module in (traffic, speedup, memory))
    ms = by_impl(speed.table, ["mask", "dropout", "seqlen"], "ms")
    gain = ms.standard / ms.v1
    mib = by_impl(peak.table, ["seqlen"], "mib")
    return _sparse(gpu) | {
        "v1-traffic": _traffic(io, dropout=True, edition="first_edition"),
        "v1-traffic-no-dropout": _traffic(io, dropout=False, edition="revised_edition"),
        "v1-time": _time(io),
        "v1-speedup": typical(gain.xs((True, True)), speed.card),
        "v1-speedup-plain": typical(gain.xs((False, False)), speed.card),
        "v1-memory": Finding(mib.standard[4096] / mib.v1[4096], peak.card),
        "v1-linear": Finding(mib.v1[65536] / mib.v1[4096], peak.card),
    }


def _figure_2(io: store.Measured, dropout: bool) -> pd.DataFrame:
    return io.table.query(f"direction == 'both' and dropout == {dropout}").set_index("impl")


def _traffic(io: store.Measured, dropout: bool, edition: str) -> Finding:
    """The gigabytes go with the ratio, because a heavier baseline raises it as much as a lighter kernel does."""
    rows = _figure_2(io, dropout)
    gb = rows.measured_gb.astype(float)
    if gb.isna().any():
        counted = rows.counted_gb["standard"] / rows.counted_gb["v1"]
        why = f"It needs Nsight Compute and leave to read the hardware counters. Counting tiles gives {counted:.2f}x."
        return Finding(float("nan"), io.card, why=why)
    paper = paper_figures()["v1"][edition]["gb"]
    note = paragraph(
        "The verdict is on the range's lower end, which is from the edition without dropout." if dropout else "",
        f"Standard attention moves {gb['standard']:.1f} GB and v1 {gb['v1']:.1f} GB, where the paper's "
        f"{edition.replace('_', ' ')} has {paper['standard']} and {paper['v1']}. Against that baseline, our v1 would "
        f"gain {paper['standard'] / gb['v1']:.1f}x.",
    )
    return Finding(gb["standard"] / gb["v1"], io.card, note=note)


def _time(io: store.Measured) -> Finding:
    timed, plain = (_figure_2(io, dropout).ms for dropout in (True, False))
    note = sentence(
        "The range's lower end is from the edition without dropout. In that case ours is {:.2f}x.",
        plain["standard"] / plain["v1"],
    )
    return Finding(timed["standard"] / timed["v1"], io.card, note=note)


def _sparse(gpu: str | None) -> dict[str, Finding]:
    by_length = store.load(lengths.EXPERIMENT, gpu)
    ms, mib = (by_impl(by_length.table, ["seqlen"], values) for values in ("ms", "mib"))
    crossover = wins_from(ms.v1 / ms.linformer) or float("inf")
    why = "The length depends on the card's balance of arithmetic and bandwidth, and on our own Linformer."
    note = "Ours has no mask or dropout, and the paper's runs had both."
    return {
        "v1-block-sparse": _by_density(store.load(density.EXPERIMENT, gpu)),
        "v1-crossover": Finding(crossover, by_length.card, why=why, note=note),
        "v1-sparse-over-linformer": _over_linformer(by_length, store.load_if_any(fixed_keys.EXPERIMENT, gpu)),
        "v1-linformer-memory": Finding(mib.linformer[65536] / mib.v1[65536], by_length.card),
    }


def _by_density(measured: store.Measured) -> Finding:
    gains = gains_at_an_eighth(measured.table)["v1 over its dense self"]
    papers = gains[tuple(density.PAPERS[name] for name in gains.index.names)]
    note = sentence("At the paper's 4k tokens, with blocks of 128, it is {:.2f}x.", papers)
    dense, sparse = times_by_density(measured.table)
    shape = tuple(density.PAPERS[name] for name in SHAPE)
    full, eighth = (sparse.v1.get((*shape, share), float("nan")) for share in (1, 1 / 8))
    causes = sentence(
        "There a pattern that lists every block takes {:.2f}x the dense kernel's time, and one block in eight is "
        "{:.2f}x as fast as that.",
        full / dense.v1[shape],
        full / eighth,
    )
    why = (
        "A pattern's blocks limit how many keys a pass can hold, and reading the inputs and writing the outputs does "
        "not shrink with the density."
    )
    return Finding(gains.min(), measured.card, (gains.min(), gains.max()), note=paragraph(note, causes), why=why)


def _over_linformer(butterfly: store.Measured, fixed: store.Measured | None) -> Finding:
    """The paper's times imply a fixed number of keys for each query, so that pattern is judged where it was run."""
    judged = fixed or butterfly
    ms = by_impl(judged.table, ["seqlen"], "ms")
    gains = ms.linformer / ms["v1 sparse"]
    worst = gains.idxmin() if gains.notna().any() else None
    hides_nothing = ", where the pattern hides no key" if fixed and worst and worst <= fixed_keys.KEYS else ""
    why = paragraph(
        f"It is worst at {short(worst)} tokens{hides_nothing}." if worst else "",
        sentence("Block-sparse v2 has {:.2f}x at its worst.", (ms.linformer / ms["v2 sparse"]).min()),
    )
    growing = by_impl(butterfly.table, ["seqlen"], "ms")
    keys = (butterfly.table.density * butterfly.table.seqlen).max()
    if fixed:
        note = (
            f"Each query sees {fixed_keys.KEYS} keys, with mask and dropout. With our butterfly, which grows to "
            f"{keys:,.0f} keys, and with neither, it is {(growing.linformer / growing['v1 sparse']).min():.2f}x."
        )
    else:
        note = (
            f"Our butterfly grows to {keys:,.0f} keys for each query. The paper's times imply a fixed number, and its "
            "runs had mask and dropout. These results do not hold that case."
        )
    return Finding(gains.min(), judged.card, (gains.min(), gains.max()), note=note, why=why)
