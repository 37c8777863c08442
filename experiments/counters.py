"""Reading HBM traffic from the hardware counters, by running a module of this package under Nsight Compute."""

import csv
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

METRICS = ("dram__bytes_read.sum", "dram__bytes_write.sum")
DIVIDER = "spin_kernel"  # what torch.cuda._sleep launches, here to mark where one call's kernels end


class NoCountersError(Exception):
    """The counters cannot be read here. The message says why."""


def profile(calls: Iterable[Callable[[], object]]) -> None:
    """The profiled module's side: run each call once unobserved, and once under the counters."""
    for call in calls:
        call()
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            call()
            torch.cuda._sleep(1)
            torch.cuda.synchronize()


def hbm_bytes(module: str) -> list[float]:
    """Bytes read and written by each call that `python -m module` passes to `profile`."""
    ncu = shutil.which("ncu") or shutil.which("ncu", path="/usr/local/cuda/bin")
    if ncu is None:
        raise NoCountersError("Nsight Compute (ncu) is not installed")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "counters.csv")
        options = ["--csv", "--print-units=base", "--clock-control=none", "--profile-from-start=off"]
        command = [ncu, *options, f"--metrics={','.join(METRICS)}", f"--log-file={log}", sys.executable, "-m", module]
        done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
        report = log.read_text() if log.exists() else ""
    if done.returncode:
        lines = (report + done.stdout + done.stderr).splitlines()
        raise NoCountersError("ncu failed: " + next((line for line in lines if "ERR" in line), "".join(lines[-1:])))
    return bytes_between_dividers(report)


def bytes_between_dividers(report: str) -> list[float]:
    totals, running = [], 0.0
    for row in csv.DictReader(line for line in report.splitlines() if line.startswith('"')):
        if DIVIDER not in row["Kernel Name"]:
            running += float(row["Metric Value"].replace(",", ""))
        elif row["Metric Name"] == METRICS[-1]:
            totals.append(running)
            running = 0.0
    return totals
