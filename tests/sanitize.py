"""`make sanitize`: test_sanitize.py under three of compute-sanitizer's tools, one process for each tool and version."""

import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

SANITIZER = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
TOOLS = ("memcheck", "racecheck", "synccheck")
VERSIONS = ("v1", "v2", "v3", "fp8", "paged")  # as the tests' names have them


def is_clean(tool, version):
    command = [
        *(SANITIZER, "--tool", tool, "--error-exitcode", "9", "--kernel-name", "regex=^(v[123]|decode)_"),
        # cuda-bindings probes for driver functions newer than the driver. Our own calls raise when they fail.
        *("--report-api-errors", "no"),
        # Each of the processes needs a port, and by default there are only ten.
        *("--max-connections", str(4 * len(TOOLS) * len(VERSIONS))),
        *(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", version),
        Path(__file__).parent / "kernels/test_sanitize.py",
    ]
    # Without torch's caching allocator each tensor is an allocation of its own, whose bounds memcheck knows.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    # If compute-sanitizer ends before the tests that it started, those would hold a pipe open for ever.
    with tempfile.TemporaryFile("w+") as log:
        done = subprocess.run(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        log.seek(0)
        output = log.read()
    summary = re.findall(r"\d+ passed.*|(?:ERROR|RACECHECK) SUMMARY.*", output)
    print(
        f"{tool}, {version}:",
        f"status {done.returncode}\n{output}" if done.returncode else "; ".join(summary),
        flush=True,
    )
    return done.returncode == 0


if __name__ == "__main__":
    if SANITIZER is None or not torch.cuda.is_available():
        sys.exit("make sanitize needs a CUDA GPU, and compute-sanitizer from the CUDA toolkit on the PATH")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        verdicts = list(pool.map(lambda job: is_clean(*job), itertools.product(TOOLS, VERSIONS)))
    sys.exit(0 if all(verdicts) else "compute-sanitizer found faults")
