"""Machine code on disk, named by a hash of source, options and compiler version.

A file is the SHA-256 of a cubin followed by the cubin, and appears by atomic rename. One that fails its checksum
is compiled again.
"""

import contextlib
import hashlib
import os
import uuid
import warnings
from pathlib import Path

from .compiler import OPTIONS, Program, compile_program, compiler_version


def cache_dir() -> Path:
    if chosen := os.environ.get("FLASHTRIO_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")) / "flashtrio"


def cached_cubin(program: Program) -> bytes:
    identity = repr((program.main, sorted(program.files.items()), program.arch, OPTIONS, compiler_version()))
    path = cache_dir() / f"{Path(program.main).stem}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]

    cubin = compile_program(program).cubin
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(cubin).digest() + cubin)
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        warnings.warn(
            f"flashtrio cannot write its kernel cache in {path.parent} ({error.strerror}), so every process will "
            "compile again. Set FLASHTRIO_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )
    return cubin
