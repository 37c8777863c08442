"""Has vision and audio encoders (towers), such as Qwen2.5-VL's, make one call for all their windows or images.

Such a layer asks transformers whether flash attention is in use. If so it hands over cu_seq_lens_q, and otherwise it
makes one call for each window. No attention of ours may carry flash attention's name, so this answers in its place.
"""

import ast
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from ._models import NAMES

QUESTION = "is_flash_attention_requested"


def join_windows(model_class: type) -> None:
    for base in model_class.__mro__:
        if base.__module__.startswith("transformers.models."):
            _answer_in(base.__module__)


@functools.cache
def _answer_in(module_name: str) -> None:
    module = sys.modules[module_name]
    if hasattr(module, QUESTION) and asks_only_to_hand_over_bounds(inspect.getsource(module)):
        setattr(module, QUESTION, functools.partial(_takes_bounds, getattr(module, QUESTION)))


def _takes_bounds(ask: Callable[..., bool], config: Any) -> bool:
    name = config._attn_implementation
    return NAMES[name] != 1 if name in NAMES else ask(config)  # v1 takes no varlen sequences.


def asks_only_to_hand_over_bounds(source: str) -> bool:
    """A file that asks for any other reason keeps its answer, since it may then leave a mask to flash attention."""
    nodes = list(ast.walk(ast.parse(source)))
    questions = sum(isinstance(node, ast.Name) and node.id == QUESTION for node in nodes)
    branches = [(ast.unparse(node.test), node.body) for node in nodes if isinstance(node, ast.If)]
    hand_over = sum(test == f"{QUESTION}(self.config)" and _passes_bounds(body) for test, body in branches)
    # Qwen2-VL's text layers ask only whether to print a warning.
    warn = sum(test == f"config.use_sliding_window and (not {QUESTION}(config))" for test, _ in branches)
    return hand_over > 0 and hand_over + warn == questions


def _passes_bounds(body: list[ast.stmt]) -> bool:
    return any("cu_seq_lens_q=" in ast.unparse(statement) for statement in body)
