"""These are the tables of the README and the docs: every claim with its verdict, and the library beside its rivals."""

import itertools
import math

import pandas as pd

from .. import decoding, serving
from ..harness import store
from ..harness.baselines import HOPPER_RIVALS
from ..harness.benchmark import BACKWARD, FORWARD
from ..models import bert, gpt2, gpt3, perplexity, pretrained
from ..models.findings import findings as training_findings
from ..models.long_range import steps, training
from ..models.long_range.findings import findings as long_range_findings
from ..v1 import memory, speedup, traffic
from ..v1.sparse import density, fixed_keys, lengths
from ..v1.sparse.findings import gains_at_an_eighth
from ..v2 import findings as v2_ideas
from ..v2 import late_normalisation, parallelism, peak, warp_split
from ..v3 import ablation, fp8_error, fp8_speed, fp16_error, grid
from ..variants import speed
from ..variants.findings import rates as feature_rates
from . import first_paper, second_paper, third_paper
from .claims import Claim, Finding, load_claims
from .findings import fp8_rates, grid_rates, short, typical, wins_from

# NAMES and FEATURES map the values that the results store to the words that tables and figures show.
NAMES = {
    "standard": "standard",
    "v1": "our v1",
    "v2": "our v2",
    "v3": "our v3",
    "fa2": "FA2 (PyTorch flash)",
    "flex": "FlexAttention",
    "cudnn": "cuDNN",
    "efficient": "memory-efficient SDPA",
    "fa3": "official FA3",
    "fa4": "FA4",
    "linformer": "Linformer",
    "linear": "linear attention",
    "gemm": "cuBLAS GEMM",
    "v3 fp8": "our FP8",
    "v3 fp8 plain": "our FP8, per-head scales",
    "v3 fp8 with quantiser": "our FP8 with its quantiser",
    "fa3 fp8": "official FA3's FP8",
}
MASKS = {False: "no mask", True: "causal"}
FEATURES = {name: name for name in speed.RIVALS_FOR} | {
    "packed": "varlen",
    "window": "window of 1,024",
    "alibi": "ALiBi",
    "192 with 128": "head dims 192, 128",
}
JUDGED = (
    *(traffic, speedup, memory, density, lengths, fixed_keys),
    *(grid, peak, late_normalisation, parallelism, warp_split, ablation, fp8_speed, fp8_error, fp16_error),
    *(gpt2, bert, gpt3, perplexity, pretrained, steps, training),
)
STALE = ", stale"  # This follows the card of a result whose kernels have changed since it was measured.


def every_finding(gpu: str | None = None) -> dict[str, Finding]:
    kernels = first_paper.findings, second_paper.findings, v2_ideas.findings, third_paper.findings
    models = training_findings, long_range_findings, perplexity.findings, pretrained.findings
    return {claim: finding for area in (*kernels, *models) for claim, finding in area(gpu).items()}


def scoreboard(gpu: str | None = None) -> pd.DataFrame:
    found = every_finding(gpu)
    stale = _stale_results(gpu)
    return pd.DataFrame([_row(claim, found.get(claim.id), stale) for claim in load_claims()])


def _stale_results(gpu: str | None) -> set[tuple[str, str]]:
    """Return the experiment and the card of each stale result that a finding can have come from."""
    folders = {gpu or store.folder_name(store.this_card()), store.DEFAULT_GPU}
    loaded = [(module.EXPERIMENT, _load(module.EXPERIMENT, folder)) for module in JUDGED for folder in folders]
    return {(experiment.name, measured.card) for experiment, measured in loaded if measured and measured.stale}


def _load(experiment: store.Experiment, folder: str) -> store.Measured | None:
    try:
        return store.load(experiment, folder)
    except FileNotFoundError:
        return None


def _row(claim: Claim, finding: Finding | None, stale: set[tuple[str, str]]) -> dict[str, str]:
    verdict, note = claim.verdict(finding)
    row = {
        "id": claim.id,
        "claim": f"{claim.id[:2]}: {claim.text}",
        "paper": "-".join(f"{bound:g}" for bound in claim.bounds) + f"{claim.unit} ({claim.hardware})",
        "ours": "",
        "card": "",
        "verdict": verdict,
        "note": note,
    }
    if finding is None or verdict == "not run":
        return row
    is_stale = any((name, finding.card) in stale for name in claim.experiments)
    return row | {"ours": _shown(finding, claim.unit), "card": finding.card.removeprefix("NVIDIA ") + STALE * is_stale}


def _shown(finding: Finding, unit: str) -> str:
    if pd.isna(finding.value):
        return "not run"
    if math.isinf(finding.value):
        return "none"
    digits = 4 if abs(finding.value - 1) < 0.005 and not finding.spread else 2
    digits = digits if finding.value < 10 else 1 if finding.value < 100 else 0
    spread = f" ({finding.spread[0]:.{digits}f}-{finding.spread[1]:.{digits}f})" if finding.spread else ""
    return f"{finding.value:.{digits}f}{unit}{spread}"


def standings(gpu: str | None = None) -> pd.DataFrame:
    """Return our speed over each rival's on the grid: the geometric mean, and the worst and best cell.

    The last column takes the fastest of cuDNN, FA3 and FA4 in each cell. It needs the first two.
    """
    measured = store.load(grid.EXPERIMENT, gpu)
    rows = []
    for ours, direction in itertools.product(("v3", "v2"), (FORWARD, BACKWARD)):
        rates = grid_rates(measured.table, direction).reindex(columns=[ours, "fa2", *HOPPER_RIVALS])
        rivals = {NAMES[rival]: rates[rival] for rival in ("fa2", *HOPPER_RIVALS)}
        best = rates[list(HOPPER_RIVALS)].max(axis="columns")
        rivals["the best of those"] = best.where(rates.cudnn.notna() & rates.fa3.notna())
        gains = {name: typical(rates[ours] / rival, measured.card) for name, rival in rivals.items()}
        cells = {f"over {name}": _shown(gain, "x") for name, gain in gains.items()}
        rows.append({"kernel": f"{ours} {direction}"} | cells)
    return pd.DataFrame(rows)


def peak_rates(gpu: str | None = None) -> pd.DataFrame:
    """Return the TFLOP/s at N 16k without a mask, as "rested / sustained". A dash was not asked to run."""
    table = store.load(peak.EXPERIMENT, gpu).table
    text = table.tflops.map("{:.0f} / ".format) + table.sustained_tflops.map("{:.0f}".format)
    table = table.assign(text=text.where(table.outcome == "ok", "not run"))
    cells = table.pivot(index=["pass", "head_dim"], columns="impl", values="text").sort_index(ascending=[False, True])
    cells = cells[["v3", "fa3", "cudnn", "v2", "gemm"]].fillna("-").rename(columns=NAMES)
    return cells.rename_axis(index=["pass", "head dim"], columns=None).reset_index()


def fp8_standings(gpu: str | None = None) -> pd.DataFrame:
    """Return FP8's headline figures. A ratio is the geometric mean on the grid, with the worst and best cell."""
    measured = store.load(fp8_speed.EXPERIMENT, gpu)
    rates = fp8_rates(measured.table)
    long = rates.query("head_dim >= 128 and seqlen >= 8192")
    gains = {
        "`attention_fp8` over the official FA3's FP8": rates["v3 fp8"] / rates["fa3 fp8"],
        "The same with per-head scales, as FA3 has them": rates["v3 fp8 plain"] / rates["fa3 fp8"],
        "With the quantiser, over our bfloat16, for d >= 128 and N >= 8k": long["v3 fp8 with quantiser"] / long.v3,
    }
    rows = {name: _shown(typical(gain, measured.card), "x") for name, gain in gains.items()}
    head_dim, causal, seqlen = rates["v3 fp8"].idxmax()
    where = f"d {head_dim}, N {short(seqlen)}, {MASKS[causal]}"
    rows["Best rate of `attention_fp8`"] = f"{rates['v3 fp8'].max():.0f} TFLOP/s ({where})"
    return pd.DataFrame(rows.items(), columns=["figure", "ours"])


def fp8_pays_from(gpu: str | None = None) -> pd.DataFrame:
    """Return the length from which FP8, its quantiser included, beats our bfloat16 forward."""
    rates = fp8_rates(store.load(fp8_speed.EXPERIMENT, gpu).table)
    gain = (rates["v3 fp8 with quantiser"] / rates.v3).unstack(["head_dim", "causal"])
    never = f"not by {short(gain.index.max())}"
    pays = pd.Series({cell: short(length) if (length := wins_from(gain[cell])) else never for cell in gain})
    return pays.unstack().rename(columns=MASKS).rename_axis("head dim").reset_index()


def sparse_standings(gpu: str | None = None) -> pd.DataFrame:
    measured = store.load(density.EXPERIMENT, gpu)
    gains = gains_at_an_eighth(measured.table).map(lambda gain: _shown(Finding(gain, measured.card), "x")).reset_index()
    gains = gains.assign(seqlen=gains.seqlen.map(short))
    return gains.rename(columns={"seqlen": "length", "head_dim": "head dim", "block_size": "block"})


def feature_standings(gpu: str | None = None) -> pd.DataFrame:
    """Compare each feature's causal forward + backward with ours without it, and with the fastest rival that has it."""
    rows = []
    for feature, rate in feature_rates(store.load(speed.EXPERIMENT, gpu).table).xs(True, level="causal").iterrows():
        ours = rate[speed.OURS]
        rivals = rate[list(speed.RIVALS_FOR[feature])].dropna().astype(float)
        gain = f"{ours / rivals.max():.2f}x {NAMES[rivals.idxmax()]}" if len(rivals) else "not run"
        rows.append((FEATURES[feature], rate.kernel, f"{ours:.0f}", f"{ours / rate[speed.DENSE]:.0%}", gain))
    return pd.DataFrame(rows, columns=["feature", "kernel", "TFLOP/s", "of our dense rate", "over the fastest rival"])


def decoding_standings(gpu: str | None = None) -> pd.DataFrame:
    """Return the microseconds, our rate, our speed over cuDNN, and what the slower page size adds to our time."""
    table = decoding.standings(store.load(decoding.EXPERIMENT, gpu).table)
    formats = dict.fromkeys(decoding.COMPARED, "{:.1f}")
    formats |= {"TB/s": "{:.2f}", "over cudnn": "{:.3f}x", "paging": "{:+.1%}"}
    cells = _formatted(table, formats).rename(columns=NAMES | {"over cudnn": "over cuDNN"}).reset_index()
    return cells.assign(seqlen=cells.seqlen.map(short)).rename(columns={"seqlen": "keys"})


def serving_standings(gpu: str | None = None) -> pd.DataFrame:
    table = serving.standings(store.load(serving.EXPERIMENT, gpu).table)
    formats = dict.fromkeys(table, "{:.0f}") | {"over FA3": "{:.2f}x", "TB/s": "{:.2f}"}
    return _formatted(table, formats).reset_index()


def _formatted(table: pd.DataFrame, formats: dict[str, str]) -> pd.DataFrame:
    cells = pd.DataFrame({name: table[name].map(form.format, "ignore") for name, form in formats.items()})
    return cells.fillna("not run")


def markdown(table: pd.DataFrame) -> str:
    lines = [table.columns, ["---"] * len(table.columns), *table.to_numpy()]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
