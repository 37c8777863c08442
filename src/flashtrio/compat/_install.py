"""`install`, which switches code that the user cannot edit."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Self

from ..api.checks import check_flag
from . import _imports, _override

SDPA = "SDPA"
# A part is SDPA or a distribution. It is switched while any installation holds it.
_holders: Counter[str] = Counter()
_undo: dict[str, Callable[[], None]] = {}


class Installation:
    """What `install` returns. As a context manager, it calls `undo` on the way out."""

    def __init__(self, holds: contextlib.ExitStack) -> None:
        self._holds = holds

    def undo(self) -> None:
        """Restore whatever no other installation still holds. A second call does nothing."""
        self._holds.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def install(*, shadow: bool = False) -> Installation:
    """Make torch's scaled_dot_product_attention, `import flash_attn` and FA3's imports reach flashtrio.

    It holds for all threads, until the `with` block ends or the result's `undo` is called. Both ends discard the graphs
    that torch.compile holds in memory.

    Args:
        shadow: stand in for a flash-attn that is really installed, too. Otherwise that stays, with a warning.
    """
    check_flag("shadow", shadow)
    parts = [SDPA]
    for distribution in _imports.DISTRIBUTIONS:
        if shadow or _holders[distribution] or not _imports.is_present(distribution):
            parts.append(distribution)
        else:
            message = f"{distribution} is installed, so its imports do not reach flashtrio. Pass shadow=True to hide it"
            warnings.warn(message, stacklevel=2)
    with contextlib.ExitStack() as holds:
        for part in parts:
            _hold(part)
            holds.callback(_release, part)
        return Installation(holds.pop_all())


def _hold(part: str) -> None:
    if not _holders[part]:
        _undo[part] = _override.activate() if part == SDPA else _imports.stand_in_for(part)
    _holders[part] += 1


def _release(part: str) -> None:
    _holders[part] -= 1
    if not _holders[part]:
        _undo.pop(part)()
