"""This module builds the third notebook's key table, from stored results or by measuring at another shape."""

from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd
import torch
from IPython.display import Markdown
from torch import Tensor

import flashtrio
from experiments.harness import benchmark, store, timer
from experiments.harness.baselines import IMPLEMENTATIONS
from experiments.harness.store import Measured
from experiments.report.claims import load_claims
from experiments.report.findings import fp8_rates, grid_rates, table_3, typical
from experiments.v2.peak import data_sheet_tflops
from experiments.v3 import fp8_emulation as emulation
from experiments.v3 import fp8_error, fp8_speed, grid
from flashtrio.api import dispatch

from . import DEVICE
from .common import refusals, shown
from .fp8_plots import BASELINE, BOTH, gains_by_shape
from .v1_words import span

NAN = float("nan")
MAX_DEMO_SEQLEN = 8192
MAX_DEMO_TILES = 4096


class Figures(NamedTuple):
    """These are one column of the key table. Rates are in TFLOP/s, and NaN stands for no figure."""

    burst: float
    sustained: float
    over_fa2: str
    fp8_transposing: float
    fp8_alone: float = NAN
    fp8_quantising: float = NAN
    fp8_error: str = "-"


def check_demo(demo_seqlen: int, block_q: int, block_k: int) -> None:
    """Refuse sizes that leave nothing to check, or that the simulation would need many minutes or gigabytes for."""
    if not 2 <= demo_seqlen <= MAX_DEMO_SEQLEN:
        raise ValueError(
            f"demo_seqlen must be from 2 to {MAX_DEMO_SEQLEN}, got {demo_seqlen}: one token has no gradient to check, "
            "and the float64 reference holds every score. For long sequences, change seqlen"
        )
    if (tiles := -(-demo_seqlen // block_q) * -(-demo_seqlen // block_k)) > MAX_DEMO_TILES:
        raise ValueError(
            f"block_q {block_q} and block_k {block_k} cut demo_seqlen {demo_seqlen} into {tiles} tiles, and the "
            f"simulation is too slow for more than {MAX_DEMO_TILES}"
        )


def hopper_results(gpu: str | None) -> str | None:
    """Return `gpu`, unless that card could not run v3. The H100's results then stand in."""
    ran = store.load(grid.EXPERIMENT, gpu).table.query("impl == 'v3' and outcome == 'ok'")
    return gpu if len(ran) else store.DEFAULT_GPU


def why_not_here(head_dim: int) -> str:
    """Say why v3's kernels cannot run this head dim on this machine. The text is empty if they can."""
    problem = dispatch.Problem(torch.device(DEVICE), torch.float16, head_dim, head_dim)
    return "; ".join(dispatch.unsupported_reasons("v3", problem))


def share(tflops: float, card: str) -> str:
    """Return "849 (86%)". A card whose peak we do not know gets no share."""
    if pd.isna(tflops):
        return "-"
    peak = data_sheet_tflops(card)
    return f"{tflops:.0f}" if pd.isna(peak) else f"{tflops:.0f} ({tflops / peak:.0%})"


def times(ratio: float, digits: int = 2) -> str:
    return "-" if pd.isna(ratio) else f"{ratio:.{digits}f}x"


def _column(figures: Figures, burst_card: str, sustained_card: str) -> dict[str, object]:
    return {
        "16 bits, in a burst: TFLOP/s (share of peak)": share(figures.burst, burst_card),
        "16 bits, sustained": share(figures.sustained, sustained_card),
        "speed-up over FA2": figures.over_fa2,
        "FP8, transposing V in the kernel: TFLOP/s": figures.fp8_transposing,
        "FP8, after an untimed quantiser has transposed V": figures.fp8_alone,
        "FP8, with the quantiser timed": figures.fp8_quantising,
        "FP8's error: times lower than with one scale for each tensor": figures.fp8_error,
    }


def _table(columns: Mapping[str, dict[str, object]], caption: str) -> Markdown:
    table = pd.DataFrame(columns, dtype=object).rename_axis("forward pass").reset_index()
    return Markdown(f"{shown(table).data}\n\n{caption}")


def _paper() -> dict[str, object]:
    value = {claim.id: claim.bounds for claim in load_claims()}
    figures = Figures(
        burst=value["v3-rate"][0],
        sustained=NAN,
        over_fa2=span(pd.Series(value["v3-over-fa2"])),
        fp8_transposing=value["v3-fp8-rate"][0],
        fp8_error=times(value["v3-fp8-error"][0], 1),
    )
    return _column(figures, "H100", "H100")


def key_table(rates: Measured, peak: Measured, speed: Measured, errors: Measured) -> Markdown:
    forward, fp8 = grid_rates(rates.table, "forward"), fp8_rates(speed.table).max()
    sustained = peak.table[peak.table["pass"] == "forward"].groupby("impl").sustained_tflops.max()
    rmse = table_3(errors.table)
    error = f"{rmse.emulation[BASELINE] / rmse.kernel[BOTH]:.1f}x ({span(gains_by_shape(errors.table)[BOTH])} by shape)"

    def sixteen_bits(impl: str) -> tuple[float, float, str]:
        gains = forward[impl] / forward.fa2
        mean = f"{typical(gains, rates.card).value:.1f}x ({span(gains)} by shape)" if gains.notna().any() else "-"
        return forward[impl].max(), sustained.get(impl, NAN), mean

    ours = Figures(*sixteen_bits("v3"), fp8["v3 fp8 plain"], fp8["v3 fp8"], fp8["v3 fp8 with quantiser"], error)
    official = Figures(*sixteen_bits("fa3"), fp8["fa3 fp8"])
    columns = {
        "paper": _paper(),
        "our v3": _column(ours, rates.card, peak.card),
        "today's official FA3": _column(official, rates.card, peak.card),
    }
    origins = "; ".join(dict.fromkeys(measured.caption for measured in (rates, peak, speed)))
    caption = (
        "Each rate is the best of the shapes measured. The *peak* is the tensor cores' rate on the data sheet. The "
        "paper's 16 bits are float16, and ours bfloat16. The *quantiser* is the kernel that rounds the inputs to FP8."
    )
    return _table(columns, f"{caption} Stored rates: {origins}. Stored errors: {errors.caption}.")


def key_table_here(batch: int, heads: int, seqlen: int, head_dim: int) -> Markdown:
    """Measure the key table at one shape on this machine's GPU, and store nothing."""
    if fault := why_not_here(head_dim):
        return Markdown(f"Nothing was measured. v3 cannot run here: {fault}.")
    tensors = benchmark.random_inputs(batch, seqlen, heads, head_dim, torch.bfloat16)
    impls = {name: IMPLEMENTATIONS[name] for name in ("v3", "fa2", "fa3")}
    rows = benchmark.run_benchmark(impls, benchmark.FORWARD, tensors) + _fp8_rows(*tensors[:3])
    table = pd.DataFrame(rows).reindex(columns=["impl", "outcome", "tflops"])
    rate = table.set_index("impl").tflops

    def sixteen_bits(impl: str) -> tuple[float, float, str]:
        call = benchmark.prepare(impls[impl], benchmark.FORWARD, tensors)
        ms = timer.sustained(call).ms if pd.notna(rate[impl]) else NAN
        return rate[impl], benchmark.flops(tensors[0]) / ms / 1e9, times(rate[impl] / rate.fa2, 1)

    error = times(_fp8_gain(min(batch * heads, max(fp8_error.TOKENS // seqlen, 1)), seqlen, head_dim), 1)
    ours = Figures(*sixteen_bits("v3"), rate["v3 fp8 plain"], rate["v3 fp8"], rate["v3 fp8 with quantiser"], error)
    official, card = Figures(*sixteen_bits("fa3"), rate["fa3 fp8"]), store.this_card()
    columns = {"our v3": _column(ours, card, card), "today's official FA3": _column(official, card, card)}
    shape = f"batch {batch}, {heads} heads, head dim {head_dim}, {seqlen:,} tokens, without a mask"
    notes = [f"At {shape}. Measured now on {card}.", *(note.data for note in refusals(table))]
    return _table(columns, "\n\n".join(notes))


def _fp8_rows(q: Tensor, k: Tensor, v: Tensor) -> list[store.Row]:
    last = [x[-1:, :, -1:].double() for x in (q, k, v)]
    expected = emulation.exact(last[0][0, -benchmark.CHECKED_ROWS :, 0], last[1][0, :, 0], last[2][0, :, 0])

    def check(name: str, out: Tensor) -> None:
        error = (out[-1, -benchmark.CHECKED_ROWS :, -1] - expected).norm() / expected.norm()
        if not error < fp8_speed.TOLERANCE:
            raise ArithmeticError(f"{name} is wrong: relative error {error:.3g}")

    calls = fp8_speed.timed_calls(q, k, v, causal=False)

    def entry(name: str) -> benchmark.Entry:
        return benchmark.Entry(lambda: calls[name], check, benchmark.flops(q))

    names = "v3 fp8 plain", "v3 fp8", "v3 fp8 with quantiser", "fa3 fp8"
    return benchmark.run_entries({name: entry(name) for name in names})


def _fp8_gain(heads: int, seqlen: int, head_dim: int) -> float:
    """Return the RMSE of the paper's baseline over our kernel's, on the paper's inputs with outliers."""
    with torch.device(DEVICE):
        tensors = [emulation.with_outliers(heads, seqlen, head_dim) for _ in range(3)]
    band = benchmark.CHECKED_ROWS
    expected = emulation.in_bands(emulation.exact, *(x.double() for x in tensors), band=band)
    rounded = (emulation.quantised(emulation.half(x), None) for x in tensors)
    baseline = emulation.in_bands(emulation.standard, *rounded, band=band)
    q, k, v = (x.half()[:, :, None] for x in tensors)
    ours = flashtrio.attention(q, k, v, fp8=True).reshape(expected.shape)
    return ((baseline - expected).norm() / (ours - expected).norm()).item()
