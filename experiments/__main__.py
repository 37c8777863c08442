"""`python -m experiments [--all | name ...]` measures what this machine can, and says what it cannot."""

import argparse
import os
import sys
import time
import warnings
from pathlib import Path

import torch

from flashtrio.api import platform

from . import decoding, serving
from .harness import baselines, store
from .harness.baselines import UnavailableError
from .harness.warm_up import in_processes
from .masks import speed as masks
from .models import (
    attentions,
    bert,
    continuous_batching,
    eager,
    fp8_quality,
    fp8_training,
    gpt2,
    gpt3,
    perplexity,
    pretrained,
)
from .models.long_range import steps, training
from .v1 import memory, speedup, standard_steps, traffic
from .v1.sparse import density, fixed_keys, lengths
from .v2 import late_normalisation, parallelism, peak, warp_split
from .v3 import (
    ablation,
    costs,
    fp8_drift,
    fp8_emulation,
    fp8_error,
    fp8_speed,
    fp16_error,
    grid,
    model_shapes,
    off_grid,
    scores,
)
from .variants import speed

OF_16_BITS = (traffic, speedup, memory, standard_steps, grid, peak, ablation, fp16_error, off_grid, model_shapes, costs)
OF_FP8 = (fp8_emulation, fp8_error, fp8_drift, fp8_speed)
OF_IDEAS = (density, lengths, fixed_keys, late_normalisation, parallelism, warp_split)
OF_TRANSFORMERS = (
    gpt2,
    bert,
    gpt3,
    perplexity,
    pretrained,
    eager,
    continuous_batching,
    scores,
    fp8_quality,
    fp8_training,
)
MODULES = (*OF_16_BITS, *OF_FP8, *OF_IDEAS, speed, masks, decoding, serving, steps, training, *OF_TRANSFORMERS)
EXPERIMENTS = {module.EXPERIMENT.name: module.EXPERIMENT for module in MODULES}
KERNELS = [name for name, experiment in EXPERIMENTS.items() if not experiment.on_request]


def unsupported_reason(experiment: store.Experiment) -> str | None:
    """Return the reason why this machine cannot measure the experiment, or None if it can."""
    if experiment in (module.EXPERIMENT for module in OF_TRANSFORMERS) and not platform.installed("transformers"):
        return "it needs the transformers package"
    if experiment.needs == "cpu":
        return None
    device = torch.device("cuda")
    capability = platform.capability(device)
    if capability is None:
        return "there is no CUDA GPU"
    if experiment.needs == "hopper":
        return platform.nvrtc_fault() if platform.is_hopper(device) else "it needs a Hopper GPU"
    return "the kernels need a GPU from Ampere on" if capability < (8, 0) else None


def measure(experiments: list[store.Experiment], results: Path = store.RESULTS, scratch: Path = store.SCRATCH) -> None:
    """Measure the experiments that this machine supports, and skip those that an interrupted run has finished.

    A finished experiment is marked by a copy of its record in `scratch`. The marks are deleted when all are done.
    """
    marks = {}
    pending = []
    for experiment in experiments:
        if why := unsupported_reason(experiment):
            _say_not_measured(experiment, why)
            continue
        mark = marks[experiment.name] = store.scratch_file(experiment, scratch).with_suffix(".done")
        record = store.record_file(experiment, results)
        if mark.exists() and record.exists() and mark.read_bytes() == record.read_bytes():
            _say(f"{experiment.name}: kept from the interrupted run")
        else:
            pending.append(experiment)

    if warm_ups := list(dict.fromkeys(warm_up for experiment in pending for warm_up in experiment.warm_ups)):
        _say("compiling kernels")
        start = time.monotonic()
        in_processes(warm_ups, [module for experiment in pending for module in experiment.imports])
        _say(f"compiling: done in {time.monotonic() - start:.0f} s")
    for number, experiment in enumerate(pending, 1):
        start = time.monotonic()
        try:
            store.run(experiment, results, scratch)
        except UnavailableError as reason:
            _say_not_measured(experiment, reason)
            continue
        store.write_atomically(marks[experiment.name], store.record_file(experiment, results).read_text("utf-8"))
        _say(f"{experiment.name}: done in {time.monotonic() - start:.0f} s ({number} of {len(pending)})")
    for mark in marks.values():
        mark.unlink(missing_ok=True)


def _say_not_measured(experiment: store.Experiment, why: object) -> None:
    _say(f"{experiment.name}: not measured, as {why}. Its figures use the stored results.")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def hide_refusals() -> None:
    """Hide the warnings with which PyTorch's kernels decline a case. The results record each refusal.

    The processes that compile the kernels take the same filters from the environment.
    """
    filters = [os.environ.get("PYTHONWARNINGS", "")]
    for module in (baselines.__name__, attentions.__name__):
        warnings.filterwarnings("ignore", category=UserWarning, module=module)
        filters.append(f"ignore::UserWarning:{module}")
    os.environ["PYTHONWARNINGS"] = ",".join(filters).lstrip(",")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("names", nargs="*", default=[], metavar="name", help=f"only these: {', '.join(EXPERIMENTS)}")
    which.add_argument("--all", action="store_true", help="the whole models too, which take minutes more")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in EXPERIMENTS]:
        parser.error(f"no experiment is called {', '.join(unknown)}. There are: {', '.join(EXPERIMENTS)}")
    # The warning is harmless, because autograd's thread then sets its CUDA context itself.
    warnings.filterwarnings("ignore", "Attempting to run cuBLAS")
    hide_refusals()
    measure([EXPERIMENTS[name] for name in arguments.names or (EXPERIMENTS if arguments.all else KERNELS)])


if __name__ == "__main__":
    main()
