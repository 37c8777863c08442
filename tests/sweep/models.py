"""Builds a model type with a given attention, and makes inputs for it."""

import copy
import importlib
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

from .configs import VOCABULARY

LENGTH, MOST_PARAMETERS = 12, 130e6
HEADS = (
    "FOR_IMAGE_TEXT_TO_TEXT_",
    "FOR_SEQ_TO_SEQ_CAUSAL_LM_",
    "FOR_SPEECH_SEQ_2_SEQ_",
    "FOR_MASKED_LM_",
    "FOR_CAUSAL_LM_",
    "",
)


def model_class(config):
    """One with a language modelling head if there is one, else the bare model, else any that takes this config."""
    for head in HEADS:
        name = getattr(modeling_auto, f"MODEL_{head}MAPPING_NAMES").get(config.model_type)
        if name:
            return getattr(transformers, name if isinstance(name, str) else name[0])
    source = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    classes = [x for x in vars(source).values() if isinstance(x, type) and issubclass(x, transformers.PreTrainedModel)]
    for found in classes:
        if found.config_class is type(config) and found.forward is not torch.nn.Module.forward:
            return found
    raise LookupError("it is the config of a part, and no model takes it")


def build(config, attention):
    """The weights are the same for every attention, and large enough for a wrong mask to show."""
    make = model_class(config)._from_config
    if attention == "eager":
        with torch.device("meta"):
            empty = make(copy.deepcopy(config), attn_implementation=attention)
        if (size := sum(x.numel() for x in (*empty.parameters(), *empty.buffers()))) > MOST_PARAMETERS:
            raise MemoryError(f"{size:,} parameters")
    torch.manual_seed(0)
    model = make(copy.deepcopy(config), attn_implementation=attention).float().eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel():
            if weight.ndim > 1:
                weight.normal_(std=max(weight[0].numel() if weight.ndim != 3 else max(weight.shape[1:]), 8) ** -0.5)
            elif not 1e-3 < weight.abs().max() < 1e3:  # gates and scales that start near 0 would hide attention
                weight.uniform_(0.1, 0.5)
    return model


def takes(model, name):
    return name in inspect.signature(model.forward).parameters


def setting(config, *names, default=None):
    """The first of these fields in the config, or in one of its parts."""
    parts = [config, *(x for x in vars(config).values() if isinstance(x, transformers.PreTrainedConfig))]
    return next((x for part in parts for name in names if (x := getattr(part, name, None)) is not None), default)


def tokens(length=LENGTH):
    """Ids from the lower half of the vocabulary, which leaves the special ones out."""
    return torch.randint(5, min(VOCABULARY // 2, 20), (2, length))


def candidate_inputs(model):
    """Guesses at a batch of two that the model takes, from the fullest to the barest."""
    text = {"input_ids": tokens()} if takes(model, "input_ids") else {}
    decoder = {"decoder_input_ids": tokens(7)} if takes(model, "decoder_input_ids") else {}
    for media in _media(model):
        yield media | text | decoder
        if text:
            yield from (media | each | decoder for each in _with_placeholders(model, media))
            yield media | decoder
    if text:
        yield text | decoder
    elif takes(model, "inputs_embeds"):
        yield {"inputs_embeds": torch.randn(2, LENGTH, setting(model.config, "hidden_size", default=64))}


def _media(model):
    config = model.config
    vision = getattr(config, "vision_config", None) or config
    size = setting(vision, "image_size", default=64)
    size = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    channels, frames = setting(vision, "num_channels", default=3), setting(vision, "num_frames", default=2)
    for grid in ("image_grid_thw", "grid_thw"):
        if (takes(model, grid) or hasattr(config, "spatial_merge_size")) and isinstance(
            patch := setting(vision, "patch_size"), int
        ):
            width = 3 * setting(vision, "temporal_patch_size", default=1) * patch**2
            name = "pixel_values" if takes(model, "pixel_values") else "hidden_states"
            yield {name: torch.randn(32, width), grid: torch.tensor([[1, 4, 4]] * 2)}
    for name in ("pixel_values", "pixel_values_videos"):
        if takes(model, name) and max(size) <= 1024:
            yield from ({name: torch.randn(2, *axes, channels, *size)} for axes in ((), (1,), (frames,)))
    bins = setting(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80)
    if takes(model, "input_features"):
        most = 2 * setting(config, "max_source_positions", default=48)
        for shape, length in (((96, bins), 96), ((bins, most), most), ((bins, 200), 200)):
            mask = {"input_features_mask": torch.ones(2, length, dtype=torch.long)}
            yield {"input_features": torch.randn(2, *shape)} | (mask if takes(model, "input_features_mask") else {})
    if takes(model, "input_values"):
        shapes = (4000,), (1, 4000), (setting(config, "max_length", default=96), bins)
        yield from ({"input_values": torch.randn(2, *shape)} for shape in shapes)
    if takes(model, "past_values"):
        length = setting(config, "context_length", default=32)
        yield {"past_values": torch.randn(2, length, setting(config, "num_input_channels", default=1))}
        yield {"past_values": torch.randn(2, length)}


def _with_placeholders(model, media):
    """A multimodal model wants a placeholder token in the text for each feature of an image."""
    placeholder = setting(model.config, "image_token_id", "image_token_index")
    try:
        features = model.get_image_features(**media).pooler_output
        features = torch.cat(tuple(features)) if isinstance(features, (list, tuple)) else features
        count = features.numel() // features.shape[-1] // 2
    except Exception:  # these inputs were a wrong guess
        return
    if placeholder is not None and count < 1500:
        ids = torch.cat([tokens(4), torch.full((2, count), placeholder), tokens(LENGTH - 4)], 1)
        kinds = {
            name: (ids == placeholder).long() for name in ("mm_token_type_ids", "token_type_ids") if takes(model, name)
        }
        yield {"input_ids": ids} | kinds
