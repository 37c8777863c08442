"""Saying which kernel runs: a log record for each kind of call, and a warning for a GPU that lacks software."""

import logging
import warnings

import torch

from .._torch import constant_while_tracing
from ..decode.config import FEW_QUERIES
from . import platform

LOGGER = logging.getLogger("flashtrio")
SAID: set[str] = set()


def why_not(passed_over: dict[str, list[str]]) -> list[str]:
    return [f"not {name}: {'; '.join(reasons)}" for name, reasons in passed_over.items()]


def choice(
    device: torch.device, dtype: torch.dtype, head_dim: int, value_dim: int, features: tuple[str, ...], kernel: str,
    may_decode: bool, passed_over: dict[str, list[str]],
) -> None:  # fmt: skip
    """It takes the fields of a `dispatch.Problem`, and then those of its `dispatch.Choice`."""
    head_dims = f"head dim {head_dim}" if head_dim == value_dim else f"head dims {head_dim} and {value_dim}"
    text = f"{kernel} runs {dtype} on {device} with {', '.join([head_dims, *features])}"
    if may_decode:
        text += f", or the decoding kernel for at most {FEW_QUERIES} queries without gradients"
    _log_once("\n  ".join([text, *why_not(passed_over)]))
    for reasons in passed_over.values():
        if len(reasons) == 1 and reasons[0] in platform.missing_software(device):
            _warn_once(reasons[0])


def _is_new(text: str) -> bool:
    new = text not in SAID
    SAID.add(text)
    return new


@constant_while_tracing
def _log_once(text: str) -> None:
    if _is_new(text):
        LOGGER.info(text)


@constant_while_tracing
def _warn_once(fault: str) -> None:
    if _is_new(fault):
        cure = "" if fault == platform.NO_COMPILER else " Install flashtrio with its `cuda` extra."
        warnings.warn(f"flashtrio passes over a faster kernel for this GPU, because {fault}.{cure}", stacklevel=1)
