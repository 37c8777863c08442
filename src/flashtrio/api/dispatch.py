"""Which version runs a problem, and why the faster ones do not."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import cast

import torch

from ..v3.forward import config as v3_table
from . import platform
from .checks import Problem
from .request import Version

HALVES = (torch.float16, torch.bfloat16)
V1_HEAD_DIM, V2_HEAD_DIM = 256, 512
V1_FEATURES = ("mask", "block_mask", "dropout")
V3_LACKS = ("mask", "bias", "block_mask", "KV cache")


def _triton_obstacles(problem: Problem, largest: int) -> Iterator[str]:
    if not platform.installed("triton"):
        yield "it needs the triton package"
    elif platform.interpreting() and problem.device.type in ("cpu", "cuda"):
        if fault := platform.interpreter_fault():
            yield fault
    elif (platform.capability(problem.device) or (0, 0)) < (8, 0):
        place = _place(problem.device)
        yield f"it needs an NVIDIA GPU from Ampere on (or TRITON_INTERPRET=1), and the tensors are on {place}"
    for size in dict.fromkeys((problem.head_dim, problem.value_dim)):
        if size > largest:
            yield f"it takes head dims up to {largest}, not {size}"


def _v1_obstacles(problem: Problem) -> Iterator[str]:
    yield from _triton_obstacles(problem, V1_HEAD_DIM)
    if problem.value_dim != problem.head_dim:
        yield f"it needs v's head dim to be k's, {problem.head_dim}, not {problem.value_dim}"
    if problem.dtype not in HALVES:
        yield f"it takes float16 and bfloat16, not {problem.dtype}"
    yield from (f"it takes no {feature}" for feature in problem.features if feature not in V1_FEATURES)


def _v2_obstacles(problem: Problem) -> Iterator[str]:
    yield from _triton_obstacles(problem, V2_HEAD_DIM)
    if problem.dtype not in (*HALVES, torch.float32):
        yield f"it takes float16, bfloat16 and float32, not {problem.dtype}"


def hopper_obstacle(device: torch.device) -> str | None:
    if not platform.is_hopper(device):
        return f"it needs a Hopper GPU (compute capability 9.0), and the tensors are on {_place(device)}"
    return platform.nvrtc_fault()


def _v3_obstacles(problem: Problem) -> Iterator[str]:
    if obstacle := hopper_obstacle(problem.device):
        yield obstacle
    if problem.dtype not in HALVES:
        yield f"it takes float16 and bfloat16, not {problem.dtype}"
    first, *_, last = v3_table.ACCEPTED
    for size in dict.fromkeys((problem.head_dim, problem.value_dim)):
        if size not in v3_table.ACCEPTED:
            yield f"it takes head dims from {first} to {last} that are multiples of 8, not {size}"
    yield from (f"it takes no {feature}" for feature in problem.features if feature in V3_LACKS)


def _place(device: torch.device) -> str:
    found = platform.capability(device)
    return f"{device}, of compute capability {found[0]}.{found[1]}" if found else str(device)


# Fastest first.
OBSTACLES: dict[Version, Callable[[Problem], Iterator[str]]] = {
    3: _v3_obstacles,
    2: _v2_obstacles,
    1: _v1_obstacles,
    "portable": lambda problem: iter(()),
}


def name_of(version: Version) -> str:
    return "portable" if version == "portable" else f"v{version}"


def check_version(version: object) -> None:
    if version is not None and (type(version) not in (int, str) or version not in OBSTACLES):
        raise ValueError(f"version must be None, 1, 2, 3 or 'portable', got {version!r}")


def choose(problem: Problem, version: Version | None) -> tuple[Version, dict[Version, list[str]]]:
    """The version to run, and what stands in the way of each faster one."""
    # torch.compile(dynamic=True) makes every int a symbol. The kernel depends on these, and operator.index fixes them.
    problem = problem._replace(head_dim=operator.index(problem.head_dim), value_dim=operator.index(problem.value_dim))
    if type(version) is int:
        version = cast(Version, operator.index(version))
    if version is None:
        return _fastest(problem)
    check_version(version)
    if obstacles := list(OBSTACLES[version](problem)):
        able = [f"version={other!r}" for other, find in OBSTACLES.items() if not list(find(problem))]
        raise ValueError(f"version={version!r} cannot run this call: {'; '.join(obstacles)}. Use {' or '.join(able)}")
    return version, {}


def remembered_choice(problem: Problem, version: Version | None) -> str:
    """The name of what `choose` picks. Not for traced calls, whose sizes may be symbols."""
    if version is not None and type(version) not in (int, str):  # as keys, True and 1.0 would pass for 1
        return name_of(choose(problem, version)[0])
    return _remembered(problem, version, platform.is_hopper(problem.device))


@functools.cache
def _remembered(problem: Problem, version: Version | None, hopper: bool) -> str:
    """`hopper` is part of the key because a model of the card can stand in for it, for a while, on the CPU."""
    return name_of(choose(problem, version)[0])


def _fastest(problem: Problem) -> tuple[Version, dict[Version, list[str]]]:
    passed_over: dict[Version, list[str]] = {}
    for version, find in OBSTACLES.items():
        obstacles = list(find(problem))
        if not obstacles and version in (1, 2) and platform.interpreting():
            obstacles = ["Triton's interpreter is on, and is slower than plain PyTorch"]
        if not obstacles:
            break
        passed_over[version] = obstacles
    return version, passed_over
