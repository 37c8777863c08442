"""The keywords that reach an attention function. Each is applied, known to be harmless, or refused by name."""

from typing import Any

from transformers.utils import output_capturing

from ._models import USE_EAGER

# `attend` applies these, and those in its signature.
APPLIED = frozenset(("position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))

# Models hand their layers every keyword that they do not take themselves. These are meant for something else.
HARMLESS = frozenset(
    (
        # For the loss and the outputs
        "labels", "shift_labels", "num_items_in_batch", "ignore_index", "logits_to_keep", "return_dict", "return_loss",
        "output_hidden_states", "output_router_logits", "skip_logits", "return_token_accuracy", "use_token_scaling",
        # For the cache, which the layer has already updated
        "use_cache", "past_key_values", "cache_position", "cache_params", "cache_implementation",
        # For the embeddings, and for layers other than attention
        "input_ids", "inputs_embeds", "token_type_ids", "mm_token_type_ids", "position_embeddings", "rope_deltas",
        "interpolate_pos_encoding", "seq_idx", "padding_cache", "use_streaming",
        # For another part of an encoder-decoder or multimodal model
        "decoder_input_ids", "decoder_inputs_embeds", "decoder_position_ids", "encoder_hidden_states", "pixel_values",
        "pixel_values_videos", "image_sizes", "grid_thw", "image_grid_thw", "video_grid_thw", "second_per_grid_ts",
        "spatial_shapes", "merge_sizes", "max_seqlen", "vision_feature_layer", "vision_feature_select_strategy",
        "input_features", "input_features_mask",
        # What tokenizers and datasets leave in a batch
        "special_tokens_mask", "offset_mapping", "length", "overflow_to_sample_mapping", "label", "completion_mask",
        "assistant_masks",
    )
)  # fmt: skip

# These only make the message more helpful. Any keyword that is in neither set above is refused.
FEATURES = {
    "indices": "keys chosen by an indexer",
    "block_indices": "keys chosen by an indexer",
    "cache": "a paged cache outside continuous batching",
    "block_table": "a paged cache outside continuous batching",
    "read_index": "a paged cache outside continuous batching",
    "sinks": "a sink for each query",
}


def check_keywords(options: dict[str, Any]) -> None:
    # Some layers, GPT-2's among them, keep output_attentions to themselves. Only the collector of outputs then knows.
    collector = getattr(output_capturing, "_active_collector", None)
    if options.get("output_attentions") or (collector is not None and "attentions" in (collector.get() or ())):
        raise NotImplementedError(f"flashtrio never forms the weights that output_attentions asks for: {USE_EAGER}")
    for name, value in options.items():
        if value is None or name in APPLIED or name in HARMLESS or name == "output_attentions":
            continue
        if name in FEATURES:
            raise NotImplementedError(f"flashtrio does not support {FEATURES[name]} ({name}): {USE_EAGER}")
        raise NotImplementedError(
            f"flashtrio does not know what the keyword {name!r} means for attention: leave it out, or {USE_EAGER}"
        )
