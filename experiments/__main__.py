"""`python -m experiments [name ...]` measures all that this machine can, and says what it cannot."""

import argparse
import sys
import time
import warnings

import torch

from flashtrio.api import platform

from . import (
    ablation,
    costs,
    fp8_drift,
    fp8_emulation,
    fp8_error,
    fp8_speed,
    grid,
    memory,
    off_grid,
    peak,
    speedup,
    store,
    traffic,
)

OF_16_BITS = (traffic, speedup, memory, grid, peak, ablation, off_grid, costs)
OF_FP8 = (fp8_emulation, fp8_error, fp8_drift, fp8_speed)
EXPERIMENTS = {module.EXPERIMENT.name: module.EXPERIMENT for module in (*OF_16_BITS, *OF_FP8)}


def obstacle(experiment: store.Experiment) -> str | None:
    """Why this machine cannot measure it, if it cannot."""
    if experiment.needs == "cpu":
        return None
    device = torch.device("cuda")
    capability = platform.capability(device)
    if capability is None:
        return "there is no CUDA GPU"
    if experiment.needs == "hopper":
        return platform.nvrtc_fault() if platform.is_hopper(device) else "it needs a Hopper GPU"
    return "the kernels need a GPU from Ampere on" if capability < (8, 0) else None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"by default all: {', '.join(EXPERIMENTS)}")
    names = parser.parse_args().names or list(EXPERIMENTS)
    if unknown := [name for name in names if name not in EXPERIMENTS]:
        parser.error(f"no experiment is called {', '.join(unknown)}. There are: {', '.join(EXPERIMENTS)}")
    warnings.filterwarnings("ignore", "Attempting to run cuBLAS")  # autograd's thread then sets its context itself
    for name in names:
        experiment, start = EXPERIMENTS[name], time.monotonic()
        if why := obstacle(experiment):
            print(f"{name}: not measured, as {why}. Its figures use the stored results.", file=sys.stderr)
            continue
        if experiment.compile_ahead:
            print(f"{name}: compiling its kernels", file=sys.stderr, flush=True)
            experiment.compile_ahead()
        store.run(experiment)
        print(f"{name}: done in {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
