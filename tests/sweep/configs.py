"""Tiny configs, made by shrinking each model type's default one by the names of its fields."""

import copy
import re

import transformers

VOCABULARY, WINDOW = 128, 5

# The first pattern that matches the whole of a field's name gives its largest value.
LIMITS = {
    r".*vocab_size.*": VOCABULARY,
    r"indexer_kv_heads": 1,
    r"(.*_)?(key_value|kv)_heads": 2,
    r"(.*_)?(n|num)_(.*_)?heads?|.*attention_heads": 4,
    r".*(qk_rope|qk_nope)_head_dim|rotary_dim": 8,
    r".*head_(dim|size)|d_kv|d_head|kv_channels": 16,
    r".*(intermediate|ffn|ff|inner|mlp|feedforward)(_.*)?(size|dim).*|d_ff|dff|n_inner|d_inner": 64,
    r".*(hidden|embed|embedding|projection|model)_(size|dim)s?|d_model|n_embd|emb_dim|dim|width": 64,
    r".*lora_rank|hidden_size_per_layer_input": 16,
    r"index_topk|indexer_budget": 8,
    r"index_kpool|indexer_compress_ratio": 2,
    r".*(per_tok|per_token|top_k|topk|moe_k)|n_shared_experts|top_k_experts": 2,
    r"(.*_)?(n|num)_(.*_)?experts": 4,
    r"n_group|num_expert_group|topk_group|num_codebooks|n_groups|mamba_n_groups|first_k_dense_replace": 1,
    r"(.*_)?(d_state|state_size)|(mamba_)?chunk_size": 16,
    r"prediction_length": 4,
    r"sliding_window(_size)?|attention_chunk_size|local_attention": WINDOW,
}
BLANKS = (
    r"head_dim|vocab_size|prediction_length|num_key_value_heads|.*_experts|num_experts_per_tok|.*intermediate_size"
    r"|pad_token_id|sliding_window|index(er)?_(n_heads|kv_heads|head_dim|budget|compress_ratio)"
)
DEPTH = r"(.*_)?(n|num)_(.*_)?layers?|(en|de)coder_layers|depth"
NOT_DEPTH = r".*(shared|dense|predict|mtp|window|hash|conv|extract).*"
# Where a recipe does not give a model that runs, the next is tried. Each leaves the fields that it names as they are.
RECIPES = {
    "small": r"",
    "equal heads": r"",
    "blanks filled": r"",
    "own head size": r".*head_(dim|size)|rotary_dim|d_kv|kv_channels",
    "own depth": DEPTH,
    "own width": r".*(heads?|dims?|hidden_size|embedding_size|d_model|n_embd|width|d_kv|kv_channels|head_size)",
}


def tiny_config(kind, recipe):
    default = transformers.CONFIG_MAPPING[kind]()
    return type(default)(**_shrunk(default, recipe))


def _shrunk(config, recipe):
    fields = {name: copy.deepcopy(x) for name, x in config.to_dict().items() if not name.startswith("_")}
    fields.pop("transformers_version", None)
    before = dict(fields)
    for name, value in before.items():
        part = vars(config).get(name)
        if isinstance(part, transformers.PreTrainedConfig):
            fields[name] = _shrunk(part, recipe)
        elif type(value) is int and not re.fullmatch(RECIPES[recipe], name):
            fields[name] = _smaller(name, value)
        elif value is None and recipe == "blanks filled" and re.fullmatch(BLANKS, name):
            fields[name] = _smaller(name, VOCABULARY)
        elif isinstance(value, list) and re.fullmatch(r".*token_ids?", name):
            fields[name] = [_smaller("token_id", each) for each in value]
    if recipe != "own depth" and "depths" not in fields:
        _keep_a_layer_of_each_kind(fields, before)
    _make_consistent(fields, before, recipe)
    return fields


def _smaller(name, value):
    if re.fullmatch(r".*token_(id|index)|(pad|bos|eos)_index", name):
        return value if value < VOCABULARY else VOCABULARY // 2 + value % (VOCABULARY // 2)
    return next((min(value, most) for pattern, most in LIMITS.items() if re.fullmatch(pattern, name)), value)


def _keep_a_layer_of_each_kind(fields, before):
    for name, depth in before.items():
        if type(depth) is not int or depth <= 2 or not re.fullmatch(DEPTH, name) or re.fullmatch(NOT_DEPTH, name):
            continue
        lists = [key for key, x in before.items() if isinstance(x, (list, tuple)) and len(x) == depth]
        lists = [key for key in lists if depth > 4 or "layer" in key]
        kinds = [str([before[key][layer] for key in lists if "type" in key]) for layer in range(depth)]
        kept = sorted({0, depth - 1, *range(len(before.get("block_types", ()))), *map(kinds.index, kinds)})[:5]
        fields[name] = len(kept)
        fields |= {key: [before[key][layer] for layer in kept] for key in lists}
        if isinstance(own := before.get("per_layer_config"), dict):
            own = {int(layer): changes for layer, changes in own.items()}
            fields["per_layer_config"] = {
                at: {key: _smaller(key, x) if type(x) is int else x for key, x in own[layer].items()}
                for at, layer in enumerate(kept)
                if layer in own
            }


def _make_consistent(fields, before, recipe):
    """Mends the fields that follow from others."""
    heads = fields.get("num_attention_heads")
    for name in fields:
        query_heads = name.replace("num_key_value_heads", "num_attention_heads")
        if query_heads != name and (recipe == "equal heads" or before[name] == before.get(query_heads)):
            fields[name] = fields.get(query_heads)
    if "qk_rope_head_dim" in fields and "qk_nope_head_dim" in fields:
        fields.pop("qk_head_dim", None)
        if before.get("head_dim") == before["qk_rope_head_dim"]:
            fields["head_dim"] = fields["qk_rope_head_dim"]
    if type(fields.get("mamba_d_head")) is int and "mamba_n_heads" in fields:
        inner = fields.get("mamba_expand", 2) * fields["hidden_size"]
        fields |= {"mamba_d_head": inner // fields["mamba_n_heads"]} | (
            {"mamba_d_ssm": inner} if "mamba_d_ssm" in fields else {}
        )
    if "num_kv_shared_layers" in fields and recipe == "small":  # the second half reuses the keys of the first
        depth = fields["num_hidden_layers"]
        fields |= {
            name: x * 2 for name, x in fields.items() if isinstance(x, list) and len(x) == depth and "token" not in name
        }
        fields |= {"num_hidden_layers": 2 * depth, "num_kv_shared_layers": depth}
        if own := fields.get("per_layer_config"):
            fields["per_layer_config"] = own | {layer + depth: changes for layer, changes in own.items()}
    elif fields.get("num_kv_shared_layers"):
        fields["num_kv_shared_layers"] = 0
    if recipe == "blanks filled":  # some hybrid models have no attention layer by default
        blanks = {"attn_layer_indices": [1], "vocabulary_map": {"<image>": VOCABULARY - 1}}
        blanks["mlp_layer_types"] = ["dense"] * fields.get("num_hidden_layers", 0)
        fields |= {name: x for name, x in blanks.items() if name in fields and not fields[name]}
        if "layer_types" in fields and len(set(kinds := fields["layer_types"] or [])) < 2:
            fields["layer_types"] = [
                *(kinds or ["full_attention"] * fields["num_hidden_layers"])[:-1],
                "full_attention",
            ]
    for name in ("out_features", "out_indices", "stage_names"):
        if "depths" not in fields and fields.get("num_hidden_layers") != before.get("num_hidden_layers"):
            fields.pop(name, None)
    if type(fields.get("image_size")) is type(fields.get("patch_size")) is int and "depths" not in fields:
        fields["image_size"] = min(fields["image_size"], 16 * fields["patch_size"])
    rope = fields.get("rope_parameters")
    if isinstance(rope, dict) and recipe in ("equal heads", "blanks filled") and heads and "rope_theta" in rope:
        # Multimodal positions share a head's rotated pairs among three axes.
        size = fields.get("head_dim") or fields.get("hidden_size", 0) // heads
        pairs = int(size * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs // 3, pairs // 3, pairs - pairs // 3 * 2]
