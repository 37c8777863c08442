"""transformers has no hook for a model's construction, so this wraps the check that it makes of the name there."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from ...params import Version
from ._batching import join_continuous_batching
from ._model_call import watch
from ._models import NAMES, refuse_in_tables, uses_ours
from ._towers import join_windows


def prepare_models(name: str, version: Version | None) -> None:
    """From now on, prepare each model that is built with this attention, or is switched to it."""
    if not NAMES:
        PreTrainedModel.get_correct_attn_implementation = _preparing(PreTrainedModel.get_correct_attn_implementation)
        PreTrainedModel.set_attn_implementation = _then_preparing(PreTrainedModel.set_attn_implementation)
        PreTrainedModel.__setstate__ = _restore
        join_continuous_batching()
    NAMES[name] = version


def _prepare(model: torch.nn.Module) -> None:
    watch(type(model))
    join_windows(type(model))


def _restore(model: PreTrainedModel, state: dict[str, Any]) -> None:
    """A model that is unpickled has not been constructed in this process."""
    super(PreTrainedModel, model).__setstate__(state)
    if uses_ours(model.config):
        _prepare(model)


def _preparing(check: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(check)
    def wrapper(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        name = check(model, *args, **kwargs)
        if name in NAMES:
            refuse_in_tables(model, name)
        if name in NAMES or uses_ours(model.config):
            _prepare(model)
        return name

    return wrapper


def _then_preparing(switch: Callable[..., None]) -> Callable[..., None]:
    """A switch of only some parts makes no check of the model around them."""

    @functools.wraps(switch)
    def wrapper(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        switch(model, *args, **kwargs)
        for part in model.modules():
            if isinstance(part, PreTrainedModel) and uses_ours(part.config):
                _prepare(part)

    return wrapper
