"""`python -m experiments [name ...]` measures all that this machine can, and says what it cannot."""

import argparse
import sys
import time
import warnings

import torch

from flashtrio.api.choice import hopper_obstacle

from . import fp8_drift, fp8_emulation, fp8_error, fp8_speed, grid, memory, peak, speedup, store, traffic

EXPERIMENTS = {
    module.EXPERIMENT.name: module.EXPERIMENT for module in (traffic, speedup, memory, grid, peak, fp8_emulation)
}
# These need Hopper, and no notebook draws them.
ON_REQUEST = {module.EXPERIMENT.name: module.EXPERIMENT for module in (fp8_error, fp8_drift, fp8_speed)}


def obstacle() -> str | None:
    if not torch.cuda.is_available() or torch.version.hip:
        return "there is no CUDA GPU"
    if torch.cuda.get_device_capability() < (8, 0):
        return "the kernels need a GPU from Ampere on"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    known = EXPERIMENTS | ON_REQUEST
    choices = f"by default {', '.join(EXPERIMENTS)}; also {', '.join(ON_REQUEST)}"
    parser.add_argument("names", nargs="*", metavar="name", help=choices)
    names = parser.parse_args().names or list(EXPERIMENTS)
    if unknown := [name for name in names if name not in known]:
        parser.error(f"no experiment is called {', '.join(unknown)}. There are: {', '.join(known)}")
    warnings.filterwarnings("ignore", "Attempting to run cuBLAS")  # autograd's thread then sets its context itself
    for name in names:
        experiment, start = known[name], time.monotonic()
        if name in ON_REQUEST and (why := obstacle() or hopper_obstacle(torch.device("cuda"))):
            sys.exit(f"{name}: not measured, as {why}")
        if experiment.needs_gpu and obstacle():
            print(f"{name}: not measured, as {obstacle()}. Its figures use the stored results.", file=sys.stderr)
            continue
        if name == "grid":
            print("grid: compiling FlexAttention for each shape", file=sys.stderr, flush=True)
            grid.compile_flex_in_parallel()
        store.run(experiment)
        print(f"{name}: done in {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
