"""Answering `import flash_attn` and its kin with the drop-ins."""

import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

# For each distribution: its top-level modules, and the drop-in for each. The first has the version.
DISTRIBUTIONS = {
    "flash-attn": {"flash_attn": "flashtrio.compat.flash_attn"},
    "flash-attn-3": {
        "flash_attn_3": "flashtrio.compat.flash_attn_3",
        "flash_attn_interface": "flashtrio.compat.flash_attn_3.flash_attn_interface",
    },
}
EVERYWHERE = importlib.metadata.DistributionFinder.Context()


def is_present(distribution: str) -> bool:
    """Whether any of its modules is imported, or can be."""
    return any(name in sys.modules or importlib.util.find_spec(name) for name in DISTRIBUTIONS[distribution])


def stand_in_for(distribution: str) -> Callable[[], None]:
    """Returns what undoes it."""
    finder = Finder(distribution)
    hidden = _take_imported(distribution)
    sys.meta_path.insert(0, finder)

    def undo() -> None:
        sys.meta_path.remove(finder)
        _take_imported(distribution)
        sys.modules.update(hidden)

    return undo


def _take_imported(distribution: str) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in DISTRIBUTIONS[distribution]]
    return {name: sys.modules.pop(name) for name in names}


class Finder(MetaPathFinder):
    def __init__(self, distribution: str) -> None:
        self.distribution = distribution

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        top, dot, rest = name.partition(".")
        if top not in DISTRIBUTIONS[self.distribution]:
            return None
        ours = importlib.util.find_spec(DISTRIBUTIONS[self.distribution][top] + dot + rest)
        if ours is not None:
            spec = ModuleSpec(name, Alias(ours.name), origin=ours.origin)
            spec.submodule_search_locations = ours.submodule_search_locations
            return spec
        if any(frame.f_code is importlib.util.find_spec.__code__ for frame, _ in traceback.walk_stack(None)):
            return None  # The caller only asks whether the module exists.
        raise ModuleNotFoundError(
            f"No module named {name!r}: flashtrio.compat.install() stands in for {self.distribution}, "
            "and has only its attention, padding and rotary functions",
            name=name,
        )

    def find_distributions(self, context: Any = EVERYWHERE) -> list[importlib.metadata.Distribution]:
        """importlib.metadata calls this. A search of other folders than sys.path is not ours to answer."""
        named = context.name is None or re.sub(r"[-_.]+", "-", context.name.lower()) == self.distribution
        return [Metadata(self.distribution)] if named and context.path == sys.path else []


class Alias(Loader):
    """Gives a module a second name, so that there is one copy of its classes."""

    def __init__(self, target: str) -> None:
        self.target = target

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self.target)


class Metadata(importlib.metadata.Distribution):
    """transformers and diffusers read the version here, and which distribution a module belongs to."""

    def __init__(self, distribution: str) -> None:
        self.distribution = distribution

    def read_text(self, filename: str) -> str | None:
        modules = DISTRIBUTIONS[self.distribution]
        version = importlib.import_module(next(iter(modules.values()))).__version__
        files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {self.distribution}\nVersion: {version}\n",
            "top_level.txt": "\n".join(modules),
        }
        return files.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path
