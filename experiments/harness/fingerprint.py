"""`make fingerprint` writes experiments/fingerprints.json, which says whether a stored result is stale.

The library is divided into parts, and each experiment names those that it runs. A part made of kernels is hashed by
its machine code and its launches, and a part made of Python by its syntax tree. So a comment, a rename or a move
changes no hash, and a new constant or tile size does.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from . import store
from .samples import SAMPLES
from .store import Row
from .syntax import syntax_hash

# The parts that are made of Python, as patterns under src/flashtrio.
PYTHON_PARTS = {
    "host": ("api/*.py", "jit/*.py", "mods/*.py", "v3/**/*.py"),
    "portable": ("portable/*.py",),
    "reference": ("reference.py",),
    "transformers": ("compat/transformers/*.py",),
    "batching": ("compat/transformers/_batching.py",),
}
# A file in one of these parts counts in no other.
EXCLUSIVE = ("batching",)


def compilers() -> Row:
    import triton

    from flashtrio.jit.compiler import compiler_version

    return {"nvrtc": compiler_version(), "triton": triton.__version__}


def fingerprints(names: Iterable[str], known: Row, listing: Path | None = None) -> Row:
    """The named parts. One whose source and launches are those in `known` is not compiled again."""
    names = list(names)
    # The library keeps the kernels that it has loaded, so each part is recorded in a new process. Those are
    # forked from one that has imported the slow modules, but not Triton, which reads its environment on import.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pandas", "torch", "torch.fx.experimental.symbolic_shapes"])
    with ProcessPoolExecutor(mp_context=context, initializer=_without_a_gpu, max_tasks_per_child=1) as pool:
        kernels = {name: pool.submit(_of_kernels, name, known.get(name), listing) for name in names if name in SAMPLES}
        return {name: kernels[name].result() if name in kernels else _of_python(name) for name in names}


def _without_a_gpu() -> None:
    os.environ |= {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}


def _files_of(name: str) -> list[Path]:
    return [file for pattern in PYTHON_PARTS[name] for file in store.LIBRARY.glob(pattern)]


def _of_python(name: str) -> Row:
    taken = {file for other in EXCLUSIVE if other != name for file in _files_of(other)}
    files = [file for file in _files_of(name) if file not in taken]
    return {"code": syntax_hash(files, store.LIBRARY)}


def _of_kernels(name: str, known: Row | None, listing: Path | None) -> Row:
    from .launches import machine_code, record

    launches = record(SAMPLES[name])
    part = {"source": _hash(each.source for each in launches), "launches": _hash(each.arguments for each in launches)}
    if known is not None and part.items() <= known.items():
        return known
    codes = [machine_code(each.compile()) for each in launches]
    if listing is not None:
        lines = (f"{each.kernel} {code} {each.arguments}\n" for each, code in zip(launches, codes, strict=True))
        (listing / f"{name}.txt").write_text("".join(lines))
    return part | {"code": _hash(codes)}


def _hash(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]


def changes(old: Row, new: Row) -> str:
    """What differs between two fingerprints of a part, or an empty string."""
    return " and ".join(key for key in ("code", "launches") if old.get(key) != new.get(key))


def main() -> None:
    from ..__main__ import EXPERIMENTS

    parser = argparse.ArgumentParser(prog="make fingerprint", description=__doc__)
    parser.add_argument("--list", type=Path, metavar="FOLDER", help="also write each launch there, to diff two trees")
    listing = parser.parse_args().list
    if listing is not None:
        listing.mkdir(parents=True, exist_ok=True)

    old = store.fingerprints()
    same_compilers = old["compilers"] == compilers()
    if not same_compilers:
        print(f"The file was made with {old['compilers']}, and these compilers are {compilers()}.")
    parts = fingerprints([*SAMPLES, *PYTHON_PARTS], old["parts"] if same_compilers and not listing else {}, listing)
    for name, part in parts.items():
        changed = changes(old["parts"].get(name, {}), part)
        print(f"{name}: {f'new {changed}' if changed else 'unchanged'}")
    new = {"compilers": compilers(), "source_hash": store.source_hash(), "parts": parts}
    store.write_atomically(store.FINGERPRINTS, json.dumps(new, indent=2) + "\n")
    for experiment in EXPERIMENTS.values():
        store.update_kernel_hashes(experiment, old, new)


if __name__ == "__main__":
    main()
