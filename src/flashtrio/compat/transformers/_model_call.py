"""What a model's caller says about packed documents, which many models do not hand on to their attention layers.

Hooks on the model's forward note it, and refuse documents that the model cannot keep apart. The mask function runs
inside that forward, and leaves the note on the mask. A layer reads it there, so it is still at hand when gradient
checkpointing runs the layer again.
"""

import functools
import inspect
import threading
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.import_utils import is_tracing

from ..._torch import assert_async
from ._keywords import APPLIED
from ._models import NAMES, has_own_attention, has_own_mask, mixers_read_bounds, mixes_tokens, restarts_in_images
from ._positions import may_restart, starts_of_documents

Packing = dict[str, Any]  # position_ids, cu_seq_lens_q and their companions, as far as they were given
PAD_INSTEAD = "so it cannot keep packed documents apart: give each document a row of its own, and pad the rows"


class _Running(threading.local):
    def __init__(self) -> None:
        self.calls: tuple[tuple[Any, Packing], ...] = ()  # each model's config and packing, from the outermost in


_running = _Running()


def watch(model: PreTrainedModel) -> None:
    """Hook the model, once. The hooks are plain functions, so the model can still be copied and pickled."""
    parameters = tuple(inspect.signature(model.forward).parameters)
    if "position_ids" in parameters and not hasattr(model, "_watched_by_flashtrio"):
        model._watched_by_flashtrio = True
        model.register_forward_pre_hook(functools.partial(_enter, parameters), with_kwargs=True)
        model.register_forward_hook(_leave, always_call=True)


def current_packing(config: Any) -> Packing:
    """That of the running model with this config. A vision tower has its own config, and gets none of the text's."""
    return {name: value for owner, packing in _running.calls if owner is config for name, value in packing.items()}


def _enter(parameters: tuple[str, ...], model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    given = dict(zip(parameters, args, strict=False)) | kwargs
    packing = {name: value for name, value in given.items() if name in APPLIED and value is not None}
    made_by_outer_model = _running.calls and "position_ids" not in _running.calls[0][1]
    if made_by_outer_model or restarts_in_images(model.config, packing.get("position_ids")):
        packing.pop("position_ids", None)
    _running.calls = (*_running.calls, (model.config, packing))
    if packing and model.config._attn_implementation in NAMES:
        _refuse_inseparable(model.config, packing, given)


def _leave(model: PreTrainedModel, args: Any, output: Any) -> None:
    _running.calls = _running.calls[:-1]


def _refuse_inseparable(config: Any, packing: Packing, given: dict[str, Any]) -> None:
    """Raise if a row holds several documents, and something besides our attention would join them."""
    if has_own_attention(type(config)):
        reason = f"the model of {type(config).__name__} computes attention itself, {PAD_INSTEAD}"
    elif mixes_tokens(config):
        reason = f"the model of {type(config).__name__} mixes tokens outside attention, {PAD_INSTEAD}"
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
        if bounds is not None and batch == 1:
            return
        reason += ", or pack a single row and pass cu_seq_lens_q and cu_seq_lens_k"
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
