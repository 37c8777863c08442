"""What can be known of a model from its classes and its config. transformers lets any model take any registered name.

Those that never call a registered function are refused. One that goes unnoticed gets eager attention's mask, and keeps
its own attention.
"""

import functools
import itertools
import sys
from typing import Any, NoReturn

import torch
import transformers
from packaging.version import Version
from transformers import PreTrainedModel

USE_EAGER = "use attn_implementation='eager'"
USE_GENERATE = "use `generate`"
NAMES: dict[str, object] = {}  # those that `register` has given to our attention, each with its version

# In these kinds of layer, only attention carries anything from one token to another.
PLAIN_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "attention", "moe", "mlp")
# These mix tokens in their embeddings or in a Fourier transform, and their configs do not show it.
MIXING_TYPES = ("fnet", "neomme")
# In these, the gated delta rule reads cu_seq_lens_q and the convolution reads seq_idx. transformers raises if the
# packages that can do so are missing.
READ_BOUNDS = ("lara_mini", "olmo_hybrid", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next")
READ_BOUNDS_SINCE_5_27 = Version(transformers.__version__).release >= (5, 27)


def uses_ours(config: Any) -> bool:
    """Whether the model or any of its parts has our attention. A dict as `attn_implementation` names each part's."""
    if config._attn_implementation in NAMES:
        return True
    parts = [getattr(config, key, None) for key in config.sub_configs]
    return any(uses_ours(part) for part in parts if part is not None)


def _contents(module: str) -> dict[str, Any]:
    return getattr(sys.modules.get(module), "__dict__", {})


@functools.lru_cache(maxsize=256)
def _files_of_model(config: type) -> list[str]:
    """A mask function is given only the config. The model of configuration_x, or of its subclass, is in modeling_x."""
    files = [base.__module__ for base in config.__mro__ if "configuration_" in base.__module__]
    return [file.replace("configuration_", "modeling_") for file in files if not file.endswith("_utils")]


def _names_in_model(config: type) -> tuple[str, ...]:
    """They are read anew each time, because the files may be imported later than the config."""
    return tuple(itertools.chain(*map(_contents, _files_of_model(config))))


@functools.lru_cache(maxsize=256)
def _shows_own_attention(names: tuple[str, ...]) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" not in names and any(name.endswith("Attention") for name in names)


@functools.lru_cache(maxsize=256)
def _shows_own_mask(names: tuple[str, ...]) -> bool:
    asks = any(name.startswith("create_") and "_mask" in name for name in names)
    return "ALL_ATTENTION_FUNCTIONS" in names and not asks


@torch.compiler.assume_constant_result
def has_own_attention(config: type) -> bool:
    return _shows_own_attention(_names_in_model(config))


@torch.compiler.assume_constant_result
def has_own_mask(config: type[transformers.PreTrainedConfig]) -> bool:
    """Whether the model builds its mask without our mask function. Its layers cannot tell that from a user's mask."""
    return _shows_own_mask(_names_in_model(config)) and not config.sub_configs


def has_sliding_masks(config: type) -> bool:
    return any(name.startswith("create_sliding_window") for name in _names_in_model(config))


@torch.compiler.assume_constant_result
def is_eager_only(layer: type) -> bool:
    """Whether transformers ships this layer for no backend that reads `is_causal`, which may then be wrong."""
    if not layer.__module__.startswith("transformers.models."):
        return False
    classes: list[Any] = [x for x in _contents(layer.__module__).values() if isinstance(x, type)]
    return not any(x._supports_sdpa or x._supports_flash_attn for x in classes if issubclass(x, PreTrainedModel))


def mixes_tokens(config: Any) -> bool:
    """Whether a convolution, a recurrent state or a kind of layer that we do not know joins the tokens of a row."""
    layers = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    in_layers = any(kind not in PLAIN_LAYERS for kind in layers)
    return in_layers or config.model_type in MIXING_TYPES or getattr(config, "trigram_input", False)


def mixers_read_bounds(config: Any) -> bool:
    return READ_BOUNDS_SINCE_5_27 and config.model_type in READ_BOUNDS


def restarts_in_images(config: Any, positions: Any) -> bool:
    """HunYuan-VL counts its last three axes within each image. Without a fourth, an image looks like a new document."""
    three_axes = isinstance(positions, torch.Tensor) and positions.ndim == 3 and len(positions) == 3
    return three_axes and config.model_type.startswith("hunyuan_vl")


def refuse_in_tables(model: PreTrainedModel, name: str) -> None:
    """Some models, such as GPT-Neo, look the name up in a table of layer classes, and would raise a bare KeyError."""
    for base in type(model).__mro__:
        for table in list(_contents(base.__module__).values()):
            layer = table.get("eager") if type(table) is dict else None
            if isinstance(layer, type) and issubclass(layer, torch.nn.Module):
                table.setdefault(name, functools.partial(_refuse, layer))


def _refuse(layer: type, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"{layer.__name__} computes attention itself: {USE_EAGER}")
