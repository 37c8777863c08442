"""The launches of one pass, as a list that can be run again.

In an eager model, packing a pass's arguments costs the host more than launching it. But torch's allocator hands a model
the same addresses step after step. So a pass first allocates all its tensors, and then looks its launches up by their
addresses.
"""

from collections.abc import Hashable
from typing import TypeVar

from ..jit import driver

Value = TypeVar("Value")

ADDRESSES_KEPT = 256  # For each kind of call. A model needs about one set of addresses for each layer.


class Launches(list[tuple[driver.Kernel, int, bytes, bool]]):
    def add(self, kernel: driver.Kernel, blocks: int, argument: bytes, overlaps: bool = False) -> None:
        self.append((kernel, blocks, argument, overlaps))

    def run(self, stream: int) -> None:
        """Every tensor whose address is in an argument must still be alive."""
        for kernel, blocks, argument, overlaps in self:
            kernel.launch(blocks, argument, stream, overlaps)


class Remembered(dict[Hashable, Value]):
    """What has been made from some addresses. A key of None is never kept."""

    def keep(self, key: Hashable | None, value: Value) -> Value:
        if key is not None:
            if len(self) >= ADDRESSES_KEPT:
                self.clear()
            self[key] = value
        return value
