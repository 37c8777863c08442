"""Has transformers' continuous batching keep our attention, and plan for it as it does for flash attention.

transformers has no hook for either. Left alone it switches to one of its own attentions, or refuses the name.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation.continuous_batching import ContinuousBatchingManager, cache, initialization

from ._models import NAMES, USE_GENERATE, has_own_attention, has_own_mask, has_sliding_masks, mixes_tokens

QUESTION = "is_flash_attention_requested"
# One function, under its earlier and its later name, turns the block table off unless flash attention is installed.
BLOCK_TABLE_CHECKS = ("ensure_decode_fast_path_is_available", "ensure_block_table_is_available")


def join_continuous_batching() -> None:
    manager = ContinuousBatchingManager
    manager.__init__ = _with_graphs_only_on_cuda(manager.__init__)
    manager.switch_to_cb_friendly_attn = _keeping_ours(manager.switch_to_cb_friendly_attn)
    if hasattr(manager, "_create_batch_processor"):  # The releases without it wait for the device themselves.
        manager._create_batch_processor = _waiting_for_the_reset(manager._create_batch_processor)
    # These two ask whether to set memory aside for masks, and whether CUDA graphs and asynchronous batches pay.
    for module in (cache, initialization):
        if hasattr(module, QUESTION):
            setattr(module, QUESTION, _needing_no_mask(getattr(module, QUESTION)))
    for name in BLOCK_TABLE_CHECKS:
        if hasattr(initialization, name):
            setattr(initialization, name, _keeping_the_block_table(getattr(initialization, name)))


def _name_of(model: Any) -> str:
    return model.config.get_text_config()._attn_implementation


def _with_graphs_only_on_cuda(construct: Callable[..., None]) -> Callable[..., None]:
    """transformers looks at the machine and not at the model, which with our attention may be on the CPU."""

    @functools.wraps(construct)
    def wrapper(
        manager: Any, model: Any, generation_config: Any, continuous_batching_config: Any, *args: Any, **kwargs: Any
    ) -> None:
        config = continuous_batching_config
        if _name_of(model) in NAMES and model.device.type != "cuda" and config.use_cuda_graph is None:
            config = copy.copy(config)
            config.use_cuda_graph = False
        construct(manager, model, generation_config, config, *args, **kwargs)

    return wrapper


def _keeping_ours(switch: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(switch)
    def wrapper(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if _name_of(model) not in NAMES:
            switch(manager, model, *args, **kwargs)
        elif reason := _obstacle(model):  # This is the caller's thread. An error in a step only fails the requests.
            raise NotImplementedError(f"continuous batching cannot run on flashtrio, as {reason}: {USE_GENERATE}")

    return wrapper


def _waiting_for_the_reset(create: Callable[..., Any]) -> Callable[..., Any]:
    """transformers 5.17 clears its inputs on the current stream, and then fills them on another without waiting.

    On a busy GPU that can erase the first asynchronous batches, whose requests then get wrong tokens.
    """

    @functools.wraps(create)
    def wrapper(manager: Any) -> Any:
        processor, device = create(manager), manager.model.device
        if _name_of(manager.model) in NAMES and device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return processor

    return wrapper


def _obstacle(model: Any) -> str | None:
    config = model.config.get_text_config()
    subject = f"the model of {type(config).__name__}"
    if NAMES[_name_of(model)] == 1:
        return "version=1 reads no paged cache"
    if has_own_attention(type(config)):
        return f"{subject} computes attention itself"
    if has_own_mask(type(config)):
        return f"{subject} builds its own mask"
    if mixes_tokens(config):
        return f"{subject} mixes tokens outside attention"
    if model.config.is_encoder_decoder:
        return f"{subject} has cross-attention"
    if "chunked_attention" in (getattr(config, "layer_types", None) or ()):
        return f"{subject} attends within chunks"
    if _gets_rings(config) and not has_sliding_masks(type(config)):
        return f"{subject} ignores its config's sliding_window, beyond which transformers' cache drops keys"
    if getattr(config, "kv_lora_rank", None) is not None:
        return f"{subject} expands its keys and values from latents"
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return f"{subject} takes no position_ids"
    return None


def _gets_rings(config: Any) -> bool:
    """Whether transformers' cache takes some of the layers to have a sliding window."""
    kinds = getattr(config, "layer_types", None)
    return "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None) is not None


def _needing_no_mask(ask: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(ask)
    def wrapper(config: Any = None, *args: Any, **kwargs: Any) -> bool:
        is_ours = getattr(config, "_attn_implementation", None) in NAMES
        return (is_ours and not args and not kwargs) or ask(config, *args, **kwargs)

    return wrapper


def _keeping_the_block_table(check: Callable[..., None]) -> Callable[..., None]:
    """With it, a decoding step needs no list of every cached token from the host. Sliding layers cannot have one."""

    @functools.wraps(check)
    def wrapper(config: Any, *args: Any, **kwargs: Any) -> None:
        if config._attn_implementation not in NAMES or _gets_rings(config):
            check(config, *args, **kwargs)

    return wrapper
