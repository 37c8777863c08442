"""Runs each model type in a process of its own, with limits on its time and memory, and counts the verdicts."""

import argparse
import collections
import multiprocessing
import os
import resource
import sys
import time
import warnings

os.environ |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

import transformers

from flashtrio.compat.transformers import register

from .cases import DOCUMENTED, NOT_BUILT, OWN, REFUSED, RIGHT, UNCLEAR, WRONG, verdicts
from .configs import tiny_config
from .models import build, tokens

SECONDS, BYTES = 120, 5 * 2**30
WORST_FIRST = WRONG, UNCLEAR, REFUSED, DOCUMENTED, RIGHT, OWN, NOT_BUILT


def work(kind, pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    pipe.send(verdicts(kind, lambda: pipe.send(None)))


def in_a_worker(kind):
    """A worker that is lost before eager attention has run is the model's fault, and after that it is ours."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    worker = context.Process(target=work, args=(kind, theirs))
    worker.start()
    theirs.close()
    lost = NOT_BUILT
    try:
        while ours.poll(SECONDS):
            if (found := ours.recv()) is not None:
                return found
            lost = UNCLEAR
        return {"worker": (lost, f"took more than {SECONDS} s")}
    except EOFError:
        return {"worker": (lost, "died")}
    finally:
        worker.kill()
        worker.join()


def main():
    parser = argparse.ArgumentParser(prog="sweep", description=sys.modules[__package__].__doc__)
    parser.add_argument("types", nargs="*", help="model types, such as llama. The default is all of them")
    arguments = parser.parse_args()
    known = sorted(transformers.CONFIG_MAPPING.keys())
    if unknown := set(arguments.types) - set(known):
        parser.error(f"transformers {transformers.__version__} has no model type {', '.join(sorted(unknown))}")
    kinds = arguments.types or known
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    register("swept", version="portable")
    # What this imports, no worker has to.
    build(tiny_config("llama", "small"), "swept")(tokens())

    types, cases, start = collections.Counter(), collections.Counter(), time.monotonic()
    for kind in kinds:
        found = in_a_worker(kind)
        worst = min((verdict for verdict, _ in found.values()), key=WORST_FIRST.index)
        types[worst] += 1
        cases.update(verdict for verdict, _ in found.values())
        names = [name for name, (verdict, _) in found.items() if verdict == worst]
        which = f"{len(found)} cases" if len(names) == len(found) > 1 else "; ".join(names)
        print(f"{kind}: {worst} ({which}) {found[names[0]][1]}".rstrip(), flush=True)

    print(f"\ntransformers {transformers.__version__}, {len(kinds)} model types, {time.monotonic() - start:.0f} s")
    print(f"{'':32}{'types':>6}{'cases':>7}    A type counts under the first verdict that any of its cases has.")
    for verdict in WORST_FIRST:
        print(f"{verdict:32}{types[verdict]:6}{cases[verdict]:7}")
    return 1 if types[WRONG] or types[UNCLEAR] else 0


if __name__ == "__main__":
    sys.exit(main())
