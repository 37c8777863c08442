"""Turning cuda-bindings' status codes into exceptions."""

from typing import Any


def checked(result: tuple[Any, ...], doing: str) -> Any:
    """The value of a cuda-bindings call, which returns its status first."""
    status, *values = result
    if status:
        raise RuntimeError(f"{status.name} while {doing}")
    return values[0] if len(values) == 1 else values
