"""Shrinks any model's default configuration, by the names that configurations share."""

from __future__ import annotations

import enum
import inspect
import re
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PretrainedConfig, ResNetConfig

from ._special_settings import settings_of

_VOCABULARY, _WIDTH, _HEADS = 128, 32, 2
_MOST_PARAMETERS = 9_000_000
_MOST_STAGES = 6


class Style(enum.Enum):
    """Settings often depend on each other, so where one style of shrinking fails, the next may work."""

    NARROW = enum.auto()
    # Heads keep their size, for rotary sections; and four layers hold a whole pattern of layer types.
    WHOLE_HEADS = enum.auto()
    # Only the depth shrinks, as convolutional networks need.
    SHALLOW = enum.auto()


# In each table, the first pattern that matches a setting's whole name gives its ceiling.
_LAYERS = r".*_layers?|.*_blocks|depth|layers"
_COUNTS = {
    r".*vocab_size(_per_layer_input)?|n_words|codebook_size": _VOCABULARY,
    r".*(experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|selected_experts)": 2,
    r"n_group|topk_group|.*shared_experts|first_k_dense_replace|.*n_groups": 1,
    r".*experts": 4,
    r".*(state_size|d_state|chunk_size|lora_rank|index_topk)|num_queries|num_conv_pos_embeddings": 16,
    r"num_conv_pos_embedding_groups|num_codebooks|num_quantizers": 2,
    r"n_positions|n_ctx|max_position_embeddings|max_seq_len": 512,
    r".*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|mlp_dim|ff_dim|feedforward).*": _WIDTH,
    r"max_source_positions|d_ff|d_inner|n_inner|dff": _WIDTH,
    r"depths|num_block_repeats|stage_num_blocks|stage_numb_of_layers|blocks_per_stage": 1,
    r"num_filters|conv_dim": 8,
    _LAYERS: 2,
}
_HEAD_COUNTS = r".*(_heads?|heads_kv)"
_WIDTHS = (
    r".*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|projection_dim|proj_dim|_width)"
    r"|d_model|d_embed|n_embd|dim|emb_dim|lru_width|output_dim"
)
_NARROW = {
    r".*(qk_rope|qk_nope)_head_dim|rotary_dim": 8,
    r"mamba_d_head|mamba_head_dim": _WIDTH,
    r".*head_dim|.*head_size|d_kv|d_head|kv_channels": _WIDTH // _HEADS,
    r"mamba_d_ssm": 2 * _WIDTH,
    _HEAD_COUNTS: _HEADS,
    _WIDTHS: _WIDTH,
}
# Some defaults are None where the model needs a number.
_IN_PLACE_OF_NONE = {
    "vocab_size": _VOCABULARY,
    "num_key_value_heads": _HEADS,
    "head_dim": _WIDTH // _HEADS,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "pad_token_id": 0,
}


class TooLarge(Exception):
    pass


def build(model_class: Any, style: Style) -> Any:
    config = model_class.config_class(**_changes(model_class.config_class(), style, {}))
    size = 0

    def count(_module: Any, _name: str, parameter: torch.Tensor) -> None:
        nonlocal size
        if (size := size + parameter.numel()) > _MOST_PARAMETERS:  # before its memory is touched
            raise TooLarge(f"it has more than {_MOST_PARAMETERS:,} parameters")

    with register_module_parameter_registration_hook(count):
        model = model_class(config).float().eval()
    # The usual weights can let a signal die away, and a router or a bias may start at zero. Outputs of zero
    # prove nothing, and each device may break ties in its own way.
    for layer in model.modules():
        if isinstance(layer, (torch.nn.Conv1d, torch.nn.Conv2d)):
            torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        elif isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_parameters()
    for weight in model.parameters():
        if weight.is_floating_point() and not weight.any():
            torch.nn.init.normal_(weight, std=0.02)
    return model


def _changes(config: Any, style: Style, from_parent: dict[str, Any]) -> dict[str, Any]:
    special = settings_of(config.model_type) | from_parent
    bases: tuple[Any, ...] = type(config).__mro__
    accepted = {name for base in bases for name in inspect.signature(base.__init__).parameters}
    ceilings = _ceilings(config, style)
    changes: dict[str, Any] = {}
    for name, value in vars(config).items():
        if isinstance(value, PretrainedConfig):
            part = _shrunk_part(value, style, special.pop(name, {}))
            # Most parents take either form, and the older ones only a dictionary.
            changes[name] = part if name == "backbone_config" else part.to_dict()
        elif name in accepted and (small := _shrunk(name, value, config, ceilings, style)) != value:
            changes[name] = small
    return changes | _cut_to_depth(config, changes, accepted) | special


def _cut_to_depth(config: Any, changes: dict[str, Any], accepted: set[str]) -> dict[str, Any]:
    """The lists that have an entry for each layer."""
    if (depth := changes.get("num_hidden_layers")) is None or type(depth) is not int:
        return {}
    return {
        name: changes.get(name, value)[:depth]
        for name, value in vars(config).items()
        if name in accepted
        and name != "layer_types"
        and isinstance(value, list)
        and len(value) == config.num_hidden_layers > _MOST_STAGES
    }


def _shrunk_part(config: Any, style: Style, from_parent: dict[str, Any]) -> Any:
    if config.model_type == "timm_backbone":  # which would need timm and a download
        sizes = {"embedding_size": 8, "hidden_sizes": [32] * 4, "depths": [1] * 4}
        return ResNetConfig(**sizes, out_indices=[2, 3, 4])
    changes = _changes(config, style, from_parent)
    if stages := changes.get("out_indices", getattr(config, "out_indices", None)):
        if hasattr(config, "depths"):
            changes["out_indices"] = stages
        else:  # a transformer, with a stage for each layer
            changes |= {"out_indices": list(range(1, len(stages) + 1)), "num_hidden_layers": len(stages)}
            changes["reshape_hidden_states"] = getattr(config, "reshape_hidden_states", True)
    return type(config)(**changes)


def _ceilings(config: Any, style: Style) -> dict[str, int]:
    if style is Style.NARROW:
        return _COUNTS | _NARROW
    if style is Style.SHALLOW:
        return _COUNTS
    return _COUNTS | {_LAYERS: 4, _HEAD_COUNTS: _HEADS, _WIDTHS: _HEADS * _head_size(config)}


def _head_size(config: Any) -> int:
    width, heads = (vars(config).get(name) for name in ("hidden_size", "num_attention_heads"))
    return width // heads if type(width) is type(heads) is int else 64


def _shrunk(name: str, value: Any, config: Any, ceilings: dict[str, int], style: Style) -> Any:
    if value is None and style is Style.NARROW:
        return _IN_PLACE_OF_NONE.get(name)
    if isinstance(value, (list, tuple)) and value and all(type(entry) is int for entry in value):
        if name == "hidden_sizes" and style is Style.NARROW:
            return [max(8, entry // 8) for entry in value]
        if re.search("layers$", name) and "numb_of" not in name:  # a list of places, not of sizes
            return value
        return type(value)(_shrunk(name, entry, config, ceilings, style) for entry in value)
    if type(value) is not int:
        return value
    if re.search("token_id$|_index$", name) and value >= _VOCABULARY:
        return 64 + value % 64  # the batch keeps below these
    patch = getattr(config, "patch_size", None)
    if name == "image_size" and type(patch) is int and not hasattr(config, "depths"):
        return min(value, 4 * patch)
    ceiling = next((most for pattern, most in ceilings.items() if re.fullmatch(pattern, name)), value)
    return min(value, ceiling)
