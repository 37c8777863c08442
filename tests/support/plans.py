"""A test that replaces a part of dispatch or of a launcher must not meet what earlier calls have left prepared."""

import contextlib
import sys

from flashtrio.api.plans import CACHE_PLANS, KEYS, PLANS


def forget_plans():
    PLANS.clear()
    CACHE_PLANS.clear()
    KEYS.clear()
    for name in ("forward", "backward", "fp8"):
        if launch := sys.modules.get(f"flashtrio.v3.{name}.launch"):
            launch.prepare.cache_clear()


@contextlib.contextmanager
def without_plans():
    forget_plans()
    try:
        yield
    finally:
        forget_plans()
