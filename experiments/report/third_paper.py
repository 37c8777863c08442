"""This module computes our figure for each of the third paper's claims."""

import pandas as pd

from ..harness import store
from ..harness.benchmark import BACKWARD, FORWARD
from ..v2 import peak
from ..v3 import ablation, fp8_error, fp8_speed, fp16_error, grid
from .claims import Finding, paper_figures, paragraph
from .findings import along, fp8_rates, grid_rates, sentence, table_3, typical, with_v3
from .second_paper import over_standard, share_of_peak

# Each claim's gain is lost in this variant of the ablation.
SWITCHED_OFF = {
    "v3-specialisation": "no warp specialisation",
    "v3-overlap": "no overlap",
    "v3-pingpong": "no ping-pong",
}


def findings(gpu: str | None = None) -> dict[str, Finding]:
    errors = store.load(fp8_error.EXPERIMENT, gpu)
    return (
        _on_the_grid(with_v3(grid.EXPERIMENT, gpu))
        | {"v3-share-sustained": _sustained(with_v3(peak.EXPERIMENT, gpu))}
        | _ablation(store.load(ablation.EXPERIMENT, gpu))
        | _fp8_rates(store.load(fp8_speed.EXPERIMENT, gpu))
        | _fp16_error(errors, store.load_if_any(fp16_error.EXPERIMENT, gpu))
        | {"v3-fp8-error": _fp8_error(errors)}
    )


def _on_the_grid(measured: store.Measured) -> dict[str, Finding]:
    card = measured.card
    forward = grid_rates(measured.table, FORWARD)
    # The paper shows its backward only in these cells.
    figure_6 = grid_rates(measured.table, BACKWARD).query("head_dim <= 128 and not causal")
    burst = "Ours is a rested burst in bfloat16 with a free clock. The paper ran float16 with the clock at 1830 MHz."
    best = Finding(forward.v3.max(), card, note=burst)
    tallest = max(max(panel["fa2"]) for panel in paper_figures()["v3"]["full"].values())
    fa2 = f"FA2's best rate is {forward.fa2.max():.0f} TFLOP/s here, and its tallest bar in the paper is {tallest}."
    return {
        "v3-rate": best,
        "v3-utilisation": share_of_peak(best),
        "v3-fa2-utilisation": share_of_peak(Finding(forward.fa2.max(), card, why=fa2)),
        "v3-over-fa2": typical(forward.v3 / forward.fa2, card),
        "v3-over-standard": over_standard(forward.v3 / forward.standard, measured),
        "v3-over-cudnn": typical(forward.query("seqlen >= 1024").eval("v3 / cudnn"), card),
        "v3-backward": typical(figure_6.v3 / figure_6.fa2, card),
        "v3-backward-over-cudnn": typical(figure_6.v3 / figure_6.cudnn, card),
    }


def _sustained(measured: store.Measured) -> Finding:
    runs = measured.table[measured.table["pass"] == FORWARD]
    runs = runs.reindex(columns=["impl", "sustained_tflops", "sustained_mhz"])
    best = runs.sort_values("sustained_tflops", ascending=False).drop_duplicates("impl").set_index("impl")
    ours, clocks = best.loc["v3"], runs.sustained_mhz
    theirs = share_of_peak(Finding(best.sustained_tflops["fa3"], measured.card))
    note = paragraph(
        sentence("The mean clock of a run was {:.0f} to {:.0f} MHz.", clocks.min(), clocks.max()),
        sentence("The official FA3 sustains {:.1f}%.", theirs.value),
    )
    return share_of_peak(Finding(ours.sustained_tflops, measured.card, note=note))


def _ablation(measured: store.Measured) -> dict[str, Finding]:
    """The kernel with its lazy maximum is judged. The gain without it shows whether that explains a miss."""
    rates = measured.table.set_index("impl").tflops.reindex(list(ablation.VARIANTS))
    lazy = "Our lazy maximum, which the paper's kernel lacks, shortens the softmax and leaves less to hide."
    papers = paper_figures()["v3"]["ablation"]["all three"]
    found = {}
    for claim, variant in SWITCHED_OFF.items():
        eager = rates["all three" + ablation.EAGER] / rates[variant + ablation.EAGER]
        note = sentence("With the maximum updated at every block, as in the paper, the gain is {:.2f}x.", eager)
        why = f"{lazy} These results do not test whether that is the cause." if pd.isna(eager) else ""
        without = f"With {variant}, ours runs at {rates[variant]:.0f} TFLOP/s. The paper's whole kernel has {papers}."
        found[claim] = Finding(rates["all three"] / rates[variant], measured.card, None, note, paragraph(without, why))
    return found


def _fp8_rates(measured: store.Measured) -> dict[str, Finding]:
    best = fp8_rates(measured.table).max()
    transposing = Finding(
        best["v3 fp8 plain"],
        measured.card,
        note=sentence("The official FA3 reaches {:.0f} TFLOP/s on the same inputs.", best["fa3 fp8"]),
        why=f"The transpose is what costs: with V laid out beforehand, the rate is {best['v3 fp8']:.0f} TFLOP/s.",
    )
    return {
        "v3-fp8-rate": Finding(best["v3 fp8"], measured.card),
        "v3-fp8-rate-transposing": transposing,
        "v3-fp8-rate-quantising": Finding(best["v3 fp8 with quantiser"], measured.card),
    }


def _fp16_error(one_draw: store.Measured, seeds: store.Measured | None) -> dict[str, Finding]:
    if seeds is None:
        rmse = table_3(one_draw.table).kernel
        gain = rmse["fp16 standard"] / rmse["fp16 fused"]
        return {"v3-fp16-error": Finding(gain, one_draw.card, note="These results hold one seed.")}

    rmse = seeds.table.pivot(index=["head_dim", "seed"], columns="variant", values="rmse")
    judged = fp8_error.CENTRE["head_dim"]

    def gain_over(baseline: str) -> Finding:
        gains = rmse[baseline] / rmse.v3
        others = [
            f"At head dim {head_dim} it is {typical(gains[head_dim], seeds.card).value:.2f}x."
            for head_dim in gains.index.unique("head_dim").drop(judged)
        ]
        note = paragraph(f"The range is over {len(gains[judged])} seeds at head dim {judged}.", *others)
        return typical(gains[judged], seeds.card)._replace(note=note)

    return {
        "v3-fp16-error": gain_over("standard, scales Q"),
        "v3-fp16-error-textbook": gain_over("standard, scales the scores"),
    }


def fp8_gains(table: pd.DataFrame) -> pd.DataFrame:
    """Return how many times lower each FP8 kernel's error is than the per-tensor baseline's, by shape."""
    shapes = along(table, "head_dim", "seqlen")
    rmse = shapes.pivot(index=["head_dim", "seqlen"], columns=["source", "variant"], values="rmse")
    return rmse.kernel.filter(like="fp8").rdiv(rmse.emulation["fp8 per-tensor baseline"], axis="index")


def fp8_gains_at_centre(table: pd.DataFrame) -> pd.Series:
    return fp8_gains(table).loc[fp8_error.CENTRE["head_dim"], fp8_error.CENTRE["seqlen"]]


def _fp8_error(measured: store.Measured) -> Finding:
    gains = fp8_gains(measured.table)
    centre = fp8_gains_at_centre(measured.table)
    both = gains["fp8 blocks and rotation"]
    note = (
        "The paper gives no shape, and we picked the one whose errors match its table. The range is over "
        f"{len(gains)} shapes. Rotation alone gives {centre['fp8 rotation only']:.2f}x, and block scales alone "
        f"{centre['fp8 blocks only']:.2f}x."
    )
    return Finding(centre["fp8 blocks and rotation"], measured.card, (both.min(), both.max()), note)
