"""What a model's source file shows it to be ready for. transformers itself lets any model take any registered name.

A mask function is given only the config, so the file is found by transformers' naming: configuration_x, modeling_x.
"""

import functools
import sys
from typing import Any

import torch

USE_EAGER = "use attn_implementation='eager'"
EDITS_ITS_MASK = ("transformers.models.doge.",)  # it folds the mask into a bias, and loses a causality that is left out


def _contents(module: str) -> dict[str, Any]:
    return getattr(sys.modules.get(module.replace("configuration_", "modeling_")), "__dict__", {})


@functools.cache
def _supports(module: str, feature: str) -> bool:
    classes = (value for value in _contents(module).values() if isinstance(value, type))
    declared = any(getattr(model, f"_supports_{feature}", False) for model in classes)
    return declared and not module.startswith(EDITS_ITS_MASK)


@torch.compiler.assume_constant_result
def has_own_attention(module: str) -> bool:
    names = _contents(module)
    return "ALL_ATTENTION_FUNCTIONS" not in names and any(name.endswith("Attention") for name in names)


@torch.compiler.assume_constant_result
def declares_causality(module: str) -> bool:
    """Models that support SDPA keep their layers' `is_causal` right, and expect masks that are boolean or absent."""
    return _supports(module, "sdpa")


@torch.compiler.assume_constant_result
def passes_any_mask(module: str) -> bool:
    """Models that serve backends with such different masks hand theirs to the attention function unread."""
    return _supports(module, "flash_attn") and (
        _supports(module, "flex_attn") or _supports(module, "attention_backend")
    )
