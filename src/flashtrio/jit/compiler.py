"""From source to machine code. This needs no GPU, driver or nvcc."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

OPTIONS = ("-std=c++17", "-default-device", "--use_fast_math", "--ptxas-options=-v")


class Program(NamedTuple):
    main: str  # which of the files is compiled; the others are its headers
    files: Mapping[str, str]
    arch: str
    if_serialised: "Program | None" = None  # what to compile instead if ptxas makes this one's matmuls run one by one


class Binary(NamedTuple):
    cubin: bytes
    log: str  # ptxas's report of registers and spills, and any warnings


def checked(result: tuple[Any, ...], doing: str) -> Any:
    """The value of a cuda-bindings call, which returns its status first."""
    status, *values = result
    if status:
        raise RuntimeError(f"{status.name} while {doing}")
    return values[0] if len(values) == 1 else values


def compiler_version() -> str:
    return ".".join(map(str, checked(nvrtc.nvrtcVersion(), "asking NVRTC's version")))


def compile_program(program: Program) -> Binary:
    binary = _compile(program)
    return _compile(program.if_serialised) if program.if_serialised and "serialized" in binary.log else binary


def _compile(program: Program) -> Binary:
    doing = f"compiling {program.main}"
    headers = {name.encode(): text.encode() for name, text in program.files.items() if name != program.main}
    source, name = program.files[program.main].encode(), program.main.encode()
    handle = checked(nvrtc.nvrtcCreateProgram(source, name, len(headers), [*headers.values()], [*headers]), doing)
    try:
        options = [option.encode() for option in (f"-arch={program.arch}", *OPTIONS)]
        compiled = nvrtc.nvrtcCompileProgram(handle, len(options), options)
        raw_log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(handle), doing))
        checked(nvrtc.nvrtcGetProgramLog(handle, raw_log), doing)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        checked(compiled, f"{doing}:\n{log}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(handle), doing))
        checked(nvrtc.nvrtcGetCUBIN(handle, cubin), doing)
        return Binary(bytes(cubin), log)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)
