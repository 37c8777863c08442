"""Models that were written for eager attention alone. transformers lets any model take any registered name.

Those that never call a registered function are refused. One that goes unnoticed gets eager attention's mask, and keeps
its own attention.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel

USE_EAGER = "use attn_implementation='eager'"
_names: set[str] = set()


def _contents(module: str) -> dict[str, Any]:
    return getattr(sys.modules.get(module), "__dict__", {})


@torch.compiler.assume_constant_result
def has_own_attention(config: type) -> bool:
    """A mask function is given only the config. The model of configuration_x, or of its subclass, is in modeling_x."""
    files = [base.__module__ for base in config.__mro__ if "configuration_" in base.__module__]
    models = [_contents(file.replace("configuration_", "modeling_")) for file in files if not file.endswith("_utils")]
    names = [name for model in models for name in model]
    return "ALL_ATTENTION_FUNCTIONS" not in names and any(name.endswith("Attention") for name in names)


@torch.compiler.assume_constant_result
def is_eager_only(layer: type) -> bool:
    """Whether transformers ships this layer for no backend that reads `is_causal`, which may then be wrong."""
    if not layer.__module__.startswith("transformers.models."):
        return False
    classes: list[Any] = [x for x in _contents(layer.__module__).values() if isinstance(x, type)]
    return not any(x._supports_sdpa or x._supports_flash_attn for x in classes if issubclass(x, PreTrainedModel))


def refuse_in_tables(name: str) -> None:
    """Some models, such as GPT-Neo, look the name up in a table of layer classes, and would raise a bare KeyError.

    transformers has no hook for a model's construction, so this wraps the check that it makes of the name there.
    """
    if not _names:
        check = PreTrainedModel.get_correct_attn_implementation
        PreTrainedModel.get_correct_attn_implementation = _filling_tables(check)
    _names.add(name)


def _filling_tables(check: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(check)
    def wrapper(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        name = check(model, *args, **kwargs)
        if name in _names:
            for base in type(model).__mro__:
                for table in list(_contents(base.__module__).values()):
                    layer = table.get("eager") if type(table) is dict else None
                    if isinstance(layer, type) and issubclass(layer, torch.nn.Module):
                        table.setdefault(name, functools.partial(_refuse, layer))
        return name

    return wrapper


def _refuse(layer: type, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"{layer.__name__} computes attention itself: {USE_EAGER}")
