"""Before anything else is sent, the ranks tell each other what they are about to do.

They do so at every call. If a rank could skip it for arguments that it had seen before, it would hang with the rank
whose arguments had changed.
"""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._torch import are_ordinary
from .link import Link

NOTE_BYTES, REFUSAL_LENGTH = 1024, 400
_numbers = itertools.count()


@dataclass
class Agreement:
    facts: dict[str, object] = field(default_factory=dict)  # what must be equal on all ranks
    number: int = 0  # afterwards, a name for this agreement that all ranks share


@contextmanager
def agreed(link: Link, action: str, near: object) -> Iterator[Agreement]:
    """The body checks this rank's arguments and fills in the facts. Then all ranks go on, or all raise.

    Either way they stay in step, and the group can be used again. `near` is as in `Link.gather_notes`.
    """
    agreement = Agreement()
    if link.size == 1:
        yield agreement
        return
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{action} cannot be captured in a CUDA graph: the host reads what the other ranks were given"
        )
    try:
        yield agreement
    except Exception as error:
        refusal = f"{type(error).__name__}: {error}".encode("ascii", "replace").decode()
        _exchange(link, {"refusal": " ".join(refusal.split())[:REFUSAL_LENGTH]}, near)
        raise
    facts = {name: str(value) for name, value in ({"what they run": action} | agreement.facts).items()}
    notes = _exchange(link, {"facts": facts, "number": next(_numbers)}, near)
    for rank, note in enumerate(notes):
        if "refusal" in note:
            raise ValueError(f"{action} cannot run, because rank {rank} of the group raised {note['refusal']}")
    for name in facts:
        if len(set(values := [note["facts"][name] for note in notes])) > 1:
            raise ValueError(f"{action} needs the group's ranks to agree on {name}, got {_by_rank(values)}")
    agreement.number = notes[0]["number"]


def check_ordinary(name: str, x: Tensor | None) -> None:
    if x is not None and not are_ordinary(x):
        raise TypeError(
            f"{name} must be an ordinary tensor on a CPU or a CUDA GPU, got a {type(x).__name__} on {x.device}. "
            "A ring takes no subclass, and does not run under torch.func's transforms"
        )


def _exchange(link: Link, note: dict[str, object], near: object) -> list[dict]:
    with link.in_step():
        text = json.dumps(note).encode()
        if len(text) > NOTE_BYTES:
            raise ValueError(f"a call's description may have {NOTE_BYTES} bytes, got {note}")
        return [json.loads(each) for each in link.gather_notes(text.ljust(NOTE_BYTES), near)]


def _by_rank(values: list[str]) -> str:
    holders = {value: [rank for rank, own in enumerate(values) if own == value] for value in values}
    return " and ".join(f"{value} on ranks {ranks}" for value, ranks in holders.items())
