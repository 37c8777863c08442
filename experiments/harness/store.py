"""This module runs experiments and stores their results in results/<gpu>/<name>.csv, with a record in <name>.json."""

import functools
import hashlib
import json
import os
import re
import subprocess
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch
from tqdm import tqdm  # type: ignore[import-untyped]

import flashtrio

FORMAT_VERSION = 1
SEED = 0
HERE = Path(__file__).parents[1]
RESULTS = HERE / "results"
SCRATCH = HERE / "scratch"
LIBRARY = Path(flashtrio.__file__).parent
FINGERPRINTS = HERE / "fingerprints.json"
DEFAULT_GPU = "h100-80gb-hbm3"

Row = dict[str, Any]
WarmUp = Callable[[], object]


@dataclass(frozen=True)
class Experiment:
    name: str
    cases: Sequence[Row]  # A run saves its progress after each case.
    measure: Callable[..., list[Row]]  # It takes one case as keyword arguments.
    parts: tuple[str, ...]  # These are the parts of the library that it runs, as fingerprint.py names them.
    needs: Literal["cpu", "ampere", "hopper"] = "ampere"  # "ampere" means any GPU from Ampere on.
    warm_ups: Sequence[WarmUp] = ()  # These run first, in other processes, to compile what `measure` needs.
    imports: Sequence[str] = ()  # These slow modules are imported for `measure` while the warm-ups run.
    on_request: bool = False  # This is set if it is too slow for `make reproduce`.


@dataclass(frozen=True)
class Measured:
    table: pd.DataFrame
    record: Row
    stale: bool  # This is set if the kernels have changed since the measurement.

    @property
    def card(self) -> str:
        return str(self.record["card"])

    @property
    def caption(self) -> str:
        return f"{self.card}, {self.record['date']}" + (". The kernels have changed since" if self.stale else "")


def this_card() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"


def folder_name(card: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", card.lower().removeprefix("nvidia ")).strip("-")


def source_hash() -> str:
    """Return a hash of the library's whole text."""
    paths = sorted(path for path in LIBRARY.rglob("*") if path.suffix in (".py", ".cu", ".cuh"))
    return _hash("".join(path.read_text(encoding="utf-8") for path in paths))


def fingerprints() -> Row:
    return _read_json(FINGERPRINTS, "Restore it from git, then run `make fingerprint`")


def kernel_hash(experiment: Experiment, known: Row) -> str:
    """Return a hash of the parts that the experiment runs, from the fingerprints `known`."""
    parts = [known["parts"].get(name, {}) for name in sorted(experiment.parts)]
    return _hash(json.dumps([[part.get("code"), part.get("launches")] for part in parts]))


def update_kernel_hashes(experiment: Experiment, old: Row, new: Row, results: Path = RESULTS) -> None:
    """Give the new hash to the records that are known to be of today's source.

    They were measured on this very text, or they were fresh and only the compilers have changed.
    """
    for path in results.glob(f"*/{experiment.name}.json"):
        record = _read_record(path)
        was_fresh = record.get("kernel_hash") == kernel_hash(experiment, old)
        if new["source_hash"] in (record["source_hash"], old["source_hash"] if was_fresh else None):
            write_atomically(path, json.dumps(record | {"kernel_hash": kernel_hash(experiment, new)}, indent=2) + "\n")


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def run(experiment: Experiment, results: Path = RESULTS, scratch: Path = SCRATCH) -> None:
    """Measure every case on this machine. Cases that an interrupted run of the same code finished are reused."""
    record = _record(experiment)
    progress = scratch_file(experiment, scratch)
    finished: dict[str, list[Row]] = {}
    if progress.exists():
        finished = _read_json(progress, f"Delete it, and {experiment.name} starts again from its first case")
    with tqdm(experiment.cases, experiment.name, unit="case") as cases:
        for case in cases:
            label = ", ".join(f"{name} {value}" for name, value in case.items())
            cases.set_postfix_str(label)
            if label not in finished:
                torch.cuda.empty_cache()
                torch.manual_seed(SEED)
                finished[label] = [case | row for row in experiment.measure(**case)]
                write_atomically(progress, json.dumps(finished))

    table = pd.DataFrame([row for rows in finished.values() for row in rows])
    text = table.to_csv(index=False, float_format="%.6g", lineterminator="\n")
    path = record_file(experiment, results)
    write_atomically(path.with_suffix(".csv"), text)
    write_atomically(path, json.dumps(record | {"table_hash": _hash(text)}, indent=2) + "\n")
    progress.unlink()


def record_file(experiment: Experiment, results: Path = RESULTS) -> Path:
    """Return the path to which this machine writes the experiment's record."""
    return results / folder_name(_card(experiment)) / f"{experiment.name}.json"


def scratch_file(experiment: Experiment, scratch: Path = SCRATCH) -> Path:
    """Return the path of the experiment's progress file.

    Its name depends on the card, the code, the cases and the settings, so that only the same run resumes from it.
    """
    settings = sorted(item for item in os.environ.items() if item[0].startswith("FLASHTRIO_"))
    identity = [_record(experiment) | {"date": None}, list(experiment.cases), settings, source_of_experiments()]
    return scratch / f"{experiment.name}-{_hash(json.dumps(identity))}.json"


def load(experiment: Experiment, gpu: str | None = None, results: Path = RESULTS) -> Measured:
    """Load the results in the folder `gpu`. The default is this machine's if there are any, and else the H100's.

    Only Hopper can measure what needs Hopper, and whole models are measured on request, so for those the H100's also
    stand in for a folder that has none.
    """
    if experiment.needs == "cpu":
        folders = ["cpu"]
    elif not gpu:
        folders = [folder_name(this_card()), DEFAULT_GPU]
    else:
        optional = experiment.needs == "hopper" or experiment.on_request
        folders = [gpu, DEFAULT_GPU] if optional and (results / gpu).is_dir() else [gpu]
    paths = [results / folder / f"{experiment.name}.csv" for folder in folders]
    path = next((path for path in paths if path.exists()), None)
    if path is None:
        known = sorted(found.parent.name for found in results.glob(f"*/{experiment.name}.csv"))
        raise FileNotFoundError(f"{paths[0]} does not exist. Folders that hold {experiment.name}: {known}")
    record = _read_record(path.with_suffix(".json"))
    if record["format_version"] != FORMAT_VERSION:
        raise ValueError(f"{path} has format {record['format_version']}, and this checkout reads {FORMAT_VERSION}")
    if record["table_hash"] != _hash(path.read_text(encoding="utf-8")):
        raise ValueError(f"{path} is not the table that its record describes. Measure again, or restore it from git")
    same_kernels = not experiment.parts or record.get("kernel_hash") == kernel_hash(experiment, fingerprints())
    return Measured(pd.read_csv(path), record, stale=not same_kernels and record["source_hash"] != source_hash())


def load_if_any(experiment: Experiment, gpu: str | None = None, results: Path = RESULTS) -> Measured | None:
    """Load an experiment that only explains another result, from any card if this one lacks it. None means no card."""
    folders = [path.parent.name for path in sorted(results.glob(f"*/{experiment.name}.csv"))]
    choices = [gpu or folder_name(this_card()), DEFAULT_GPU, *folders]
    return next((load(experiment, folder, results) for folder in choices if folder in folders), None)


def source_of_experiments() -> str:
    return _hash("".join(path.read_text(encoding="utf-8") for path in sorted(HERE.rglob("*.py"))))


def _read_record(path: Path) -> Row:
    return _read_json(path, f"Measure again with `python -m experiments {path.stem}`, or restore it from git")


def _read_json(path: Path, cure: str) -> Row:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is empty, cut short or otherwise not valid JSON. {cure}") from error


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _card(experiment: Experiment) -> str:
    return "CPU" if experiment.needs == "cpu" else this_card()


def _record(experiment: Experiment) -> Row:
    record: Row = {
        "format_version": FORMAT_VERSION,
        "date": datetime.now(UTC).date().isoformat(),
        "card": _card(experiment),
        "seed": SEED,
        "source_hash": source_hash(),
        "versions": {"flashtrio": flashtrio.__version__, "torch": torch.__version__},
    }
    if (known := fingerprints())["source_hash"] == record["source_hash"]:  # Otherwise `make fingerprint` will add it.
        record["kernel_hash"] = kernel_hash(experiment, known)
    if experiment.needs != "cpu":
        record["sms"] = torch.cuda.get_device_properties(0).multi_processor_count
        record |= _limits()
        record["versions"] |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
        record["versions"]["triton"] = next((d.version for d in metadata.distributions(name="triton")), None)
    return record


@functools.cache
def _limits() -> Row:
    return dict(zip(("power_limit", "clock_limit"), ask_the_card("power.limit", "clocks.max.sm"), strict=True))


def ask_the_card(*fields: str) -> list[str | None]:
    """Return what nvidia-smi says of these fields, such as "700.00 W", or None where it gives no number."""
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = ["nvidia-smi", f"--id={card}", f"--query-gpu={','.join(fields)}", "--format=csv,noheader"]
    try:
        answers = subprocess.check_output(query, text=True).strip().split(", ")
    except (OSError, subprocess.CalledProcessError):
        return [None for _ in fields]
    return [answer if answer[:1].isdigit() else None for answer in answers]
