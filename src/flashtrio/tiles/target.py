"""What Triton is about to run on."""

import triton


def interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


def is_hopper() -> bool:
    """Whether the current device has the shared memory and the copy engine (TMA) that the tuned tiles assume.

    The interpreter counts as one, so that a CPU runs the same tiles.
    """
    return interpreted() or triton.runtime.driver.active.get_current_target().arch == 90
