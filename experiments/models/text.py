"""This module provides real text to train and test on, without a download."""

import hashlib
import os
import platform
import sysconfig
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

VARIABLE = "FLASHTRIO_TEXT"
# A shorter text would be learnt by heart, and a longer one is not needed.
FEWEST_BYTES = 500_000
MOST_BYTES = 2**25


class Text(NamedTuple):
    name: str
    content: bytes

    @property
    def columns(self) -> dict[str, str]:
        return {"text": self.name, "text_hash": "sha256:" + hashlib.sha256(self.content).hexdigest()[:16]}

    def split(self) -> tuple[Tensor, Tensor]:
        """Return the bytes to train on, and the last tenth, which is held out."""
        tokens = torch.frombuffer(bytearray(self.content), dtype=torch.uint8).long()
        cut = len(tokens) * 9 // 10
        return tokens[:cut], tokens[cut:]


def training_text() -> Text:
    """Return the start of the file that $FLASHTRIO_TEXT names, or else the standard library's top-level modules."""
    if chosen := os.environ.get(VARIABLE):
        path = Path(chosen).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"{VARIABLE} is {chosen!r}, which is not a file")
        with path.open("rb") as file:
            text = Text(path.name, file.read(MOST_BYTES))
    else:
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        content = b"".join(module.read_bytes() for module in modules if module.stem != "sitecustomize")
        text = Text(f"the standard library of Python {platform.python_version()}", content)
    if len(text.content) < FEWEST_BYTES:
        raise ValueError(
            f"{text.name} has {len(text.content):,} bytes, and training needs {FEWEST_BYTES:,}. "
            f"Set {VARIABLE} to a longer file"
        )
    return text


def english() -> Text:
    """Return the pages behind Python's `help()`, without their line breaks and indentation."""
    from pydoc_data.topics import topics

    words = " ".join(topics[name] for name in sorted(topics)).split()
    return Text(f"the help topics of Python {platform.python_version()}", " ".join(words).encode())


def bigram_entropy(windows: Tensor) -> float:
    """Return the lowest loss, in nats, that a prediction from the previous byte alone can have on these rows."""
    pairs = torch.bincount((windows[:, :-1] * 256 + windows[:, 1:]).flatten(), minlength=256**2).view(256, 256).double()
    return float(-pairs.xlogy(pairs / pairs.sum(1, keepdim=True).clamp(min=1)).sum() / pairs.sum())
