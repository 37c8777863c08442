"""From a CUDA program to a library that runs it on the CPU. What g++ makes is kept in build/."""

import functools
import hashlib
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from .translate import to_cpp

HERE = Path(__file__).parent
BUILT = HERE.parents[1] / "build/hopper_model"
ENTRY = """
extern "C" [[gnu::visibility("default")]]
const char* launch(unsigned blocks, unsigned threads, unsigned shared, const char* packed, unsigned size) {{
  return launch_with({name}, blocks, threads, shared, packed, size);
}}
"""
COMPILER = [
    *("g++", "-std=c++20", "-w", "-Wno-psabi", "-fno-strict-aliasing", "-fno-exceptions", "-iquote", str(HERE)),
    *("-fPIC", "-fvisibility=hidden"),  # each library keeps its own state
    "-U_FORTIFY_SOURCE",  # which forbids a longjmp from one stack to another
    *(["-fuse-ld=gold"] if shutil.which("ld.gold") else []),  # which links in a third of the time
]
# The matmuls take most of a run, and they are in the runtime. A kernel is compiled for longer than it runs.
RUNTIME_LEVEL, KERNEL_LEVEL = ["-O3", "-march=native", "-ffp-contract=off"], "-Og"


def library_of(program, name):
    runtime = _runtime()
    with tempfile.TemporaryDirectory(dir=runtime) as folder:
        source = to_cpp(program, Path(folder)) + ENTRY.format(name=name)
        library = runtime / f"{_digest(source)}.so"
        if not library.exists():
            command = [*COMPILER, KERNEL_LEVEL, "-include", runtime / "kernel.h", "-shared", runtime / "runtime.o"]
            subprocess.run([*command, "-xc++", "-", "-o", f"{folder}/built.so"], input=source, text=True, check=True)
            Path(folder, "built.so").replace(library)
    return library


@functools.cache
def _runtime():
    """A folder with runtime.o, and with cuda.h precompiled as kernel.h."""
    import fcntl  # Windows has none

    sources = {path.name: path.read_text() for path in sorted(HERE.iterdir()) if path.suffix in (".h", ".cc")}
    folder = BUILT / _digest([sources, COMPILER, RUNTIME_LEVEL, KERNEL_LEVEL])
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            signatures = re.findall(r"^inline (\w+ \w+\([^{]*\)) \{", sources["ptx.h"], re.MULTILINE)
            (folder / "instructions.h").write_text("".join(f"{signature};\n" for signature in signatures))
            (folder / "kernel.h").write_text('#include "cuda.h"\n')
            subprocess.run([*COMPILER, KERNEL_LEVEL, "-I.", "-xc++-header", "kernel.h"], cwd=folder, check=True)
            subprocess.run([*COMPILER, *RUNTIME_LEVEL, "-c", HERE / "runtime.cc"], cwd=folder, check=True)
            (folder / "done").touch()
    return folder


def _digest(identity):
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
