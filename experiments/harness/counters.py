"""The hardware counters are read by running a module of this package under Nsight Compute."""

import csv
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

from .store import Row

HBM_METRICS = {"read": "dram__bytes_read.sum", "written": "dram__bytes_write.sum"}
DIVIDER = "spin_kernel"  # torch.cuda._sleep launches this kernel, which here marks where one call's kernels end.


class NoCountersError(Exception):
    """The counters cannot be read here. The message says why."""


def profile(calls: Iterable[Callable[[], object]]) -> None:
    """Run each call once to warm up, and once under the counters. The profiled module calls this."""
    for call in calls:
        call()
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            call()
            torch.cuda._sleep(1)
            torch.cuda.synchronize()


def rows(module: str, calls: int, metrics: Mapping[str, str]) -> list[Row]:
    """Return a row for each of the module's calls, with a column for each metric.

    If the counters cannot be read, those columns are empty and the column "counters" says why.
    """
    try:
        found = read(module, list(metrics.values()))
    except NoCountersError as reason:
        return [dict.fromkeys(metrics) | {"counters": f"unavailable: {reason}"} for _ in range(calls)]
    return [{column: sums[metric] for column, metric in metrics.items()} | {"counters": "ok"} for sums in found]


def hbm_rows(module: str, calls: int) -> list[Row]:
    """Return a row for each of the module's calls, with the gigabytes that it read from and wrote to HBM."""
    return [
        {
            "measured_gb": None if row["read"] is None else (row["read"] + row["written"]) / 1e9,
            "counters": row["counters"],
        }
        for row in rows(module, calls, HBM_METRICS)
    ]


def read(module: str, metrics: Sequence[str]) -> list[dict[str, float]]:
    """Return each metric, for each call that `python -m module` passes to `profile`."""
    return sums_between_dividers(_report(module, metrics), metrics)


def _report(module: str, metrics: Sequence[str]) -> str:
    ncu = shutil.which("ncu") or shutil.which("ncu", path="/usr/local/cuda/bin")
    if ncu is None:
        raise NoCountersError("Nsight Compute (ncu) is not installed")
    torch.cuda.empty_cache()  # The profiled process needs the memory.
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "counters.csv")
        options = ["--csv", "--print-units=base", "--clock-control=none", "--profile-from-start=off"]
        command = [ncu, *options, f"--metrics={','.join(metrics)}", f"--log-file={log}", sys.executable, "-m", module]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
        report = log.read_text() if log.exists() else ""
    if done.returncode:
        lines = (report + done.stdout + done.stderr).splitlines()
        raise NoCountersError("ncu failed: " + next((line for line in lines if "ERR" in line), "".join(lines[-1:])))
    return report


def sums_between_dividers(report: str, metrics: Sequence[str]) -> list[dict[str, float]]:
    """Sum each metric over the kernels of each call.

    The report has one line for each launch and metric, in an order that the profiler chooses.
    """
    totals: dict[str, list[float]] = {metric: [0.0] for metric in metrics}
    for row in csv.DictReader(line for line in report.splitlines() if line.startswith('"')):
        metric = row["Metric Name"]
        value = row["Metric Value"]
        if value == "n/a":
            raise NoCountersError(f"this card has no counter {metric}")
        if DIVIDER in row["Kernel Name"]:
            totals[metric].append(0.0)
        else:
            totals[metric][-1] += float(value.replace(",", ""))
    return [dict(zip(metrics, sums, strict=True)) for sums in zip(*totals.values(), strict=True)][:-1]
