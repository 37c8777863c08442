"""What a model's caller says about packed documents, which many models do not hand on to their attention layers.

A wrapper around the model's forward notes it, and refuses documents that the model cannot keep apart. The mask function
runs inside that forward, and leaves the note on the mask. A layer reads it there, so it is still at hand when gradient
checkpointing runs the layer again. The wrapper also notes a step of continuous batching, for the same reason.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.import_utils import is_tracing

from ..._torch import assert_async
from ._keywords import APPLIED
from ._models import (
    NAMES,
    has_own_attention,
    has_own_mask,
    mixers_read_bounds,
    mixes_tokens,
    restarts_in_images,
    uses_ours,
)
from ._positions import may_restart, starts_of_documents
from ._step import Step, is_a_step, take_step

Packing = dict[str, Any]  # position_ids, cu_seq_lens_q and their companions, as far as they were given
PAD_INSTEAD = "so it cannot keep packed documents apart: give each a row of its own, and mask the padding"


class _Running(threading.local):
    def __init__(self) -> None:
        self.calls: tuple[tuple[Any, Packing], ...] = ()  # each model's config and packing, from the outermost in
        self.step: Step | None = None


_running = _Running()


def watch(model_class: type[PreTrainedModel]) -> None:
    """Wrap the class's forward, once. Hooks would miss a direct call of `forward`, which is how PEFT calls a model."""
    forward = model_class.forward
    if forward is torch.nn.Module.forward or getattr(forward, "watched_for", None) is forward:
        return
    _, *parameters = inspect.signature(forward).parameters

    @functools.wraps(forward)
    def wrapper(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
        config, outer = model.config, _running.calls
        if not uses_ours(config):
            return forward(model, *args, **kwargs)
        if is_a_step(kwargs) and config.get_text_config()._attn_implementation in NAMES:
            return _run_step(forward, model, args, kwargs)
        if outer and "input_ids" not in parameters and not current_packing(config):
            kwargs = _without_packing_of(outer[0][1], kwargs)
        _running.calls = (
            *outer,
            (config, _checked_packing(config, dict(zip(parameters, args, strict=False)) | kwargs)),
        )
        try:
            return forward(model, *args, **kwargs)
        finally:
            _running.calls = outer

    wrapper.__dict__["watched_for"] = wrapper  # `wraps` copies attributes, so a mere flag would pass to other wrappers.
    model_class.forward = wrapper


def _run_step(
    forward: Callable[..., Any], model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    _running.step, kwargs = take_step(kwargs)
    try:
        return forward(model, *args, **kwargs)
    finally:
        _running.step = None


def current_step() -> Step | None:
    return _running.step


def current_packing(config: Any) -> Packing:
    """That of the running model with this config. A vision tower has its own config, and gets none of the text's."""
    return {name: value for owner, packing in _running.calls if owner is config for name, value in packing.items()}


def _without_packing_of(text: Packing, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Some models hand all their keywords to a vision or audio tower, whose tokens the text's bounds do not count."""
    if not text or kwargs.get("inputs_embeds") is not None:
        return kwargs
    return {name: value for name, value in kwargs.items() if name not in text or name == "position_ids"}


def _checked_packing(config: Any, given: dict[str, Any]) -> Packing:
    packing = {name: value for name, value in given.items() if name in APPLIED and value is not None}
    made_by_outer_model = _running.calls and "position_ids" not in _running.calls[0][1]
    if made_by_outer_model or restarts_in_images(config, packing.get("position_ids")):
        packing.pop("position_ids", None)
    positions = packing.get("position_ids")  # In a decoding step they have one token, and so cannot restart.
    one_token = isinstance(positions, Tensor) and positions.ndim > 0 and positions.shape[-1] == 1
    if packing and ("cu_seq_lens_q" in packing or not one_token) and config._attn_implementation in NAMES:
        _refuse_inseparable(config, packing, given)
    return packing


def _refuse_inseparable(config: Any, packing: Packing, given: dict[str, Any]) -> None:
    """Raise if a row holds several documents, and something besides our attention would join them."""
    if has_own_attention(type(config)):
        reason = f"the model of {type(config).__name__} computes attention itself, {PAD_INSTEAD}"
    elif mixes_tokens(config):
        reason = f"the model of {type(config).__name__} mixes tokens outside attention, {PAD_INSTEAD}"
    elif getattr(config, "is_encoder_decoder", False):
        reason = f"the model of {type(config).__name__} has cross-attention, {PAD_INSTEAD}"
    elif has_own_mask(type(config)) and "cu_seq_lens_q" not in packing:
        reason = f"the model of {type(config).__name__} builds its own mask, {PAD_INSTEAD}, or pass cu_seq_lens_q"
    else:
        return
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if not isinstance(tokens, Tensor):
        return
    batch, length = tokens.shape[:2]
    bounds, positions, mask = packing.get("cu_seq_lens_q"), packing.get("position_ids"), given.get("attention_mask")
    if mixers_read_bounds(config):
        if bounds is not None and given.get("seq_idx") is not None and batch == 1:
            return
        reason += ", or pack a single row and pass cu_seq_lens_q, cu_seq_lens_k and seq_idx"
    if bounds is not None and len(bounds) > batch + 1:
        raise NotImplementedError(reason)
    # Any other mask than one of padding is the whole pattern, whatever the positions.
    if may_restart(positions, batch, length) and (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)):
        assert positions is not None
        real = None if mask is None else mask[:, -length:].to(positions.device, torch.bool)
        packed = starts_of_documents(positions, real, batch)[:, 1:].any()
        if is_tracing(positions):
            assert_async(~packed, reason)
        elif packed:
            raise NotImplementedError(reason)
