"""Any language model of transformers, shrunk until it builds in a moment."""

import contextlib
import copy
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
VOCABULARY = 96
_MOST_PARAMETERS = 8_000_000
_NAMES_BY_SIZE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input shape_vocab_size pronunciation_vocab_size",
    32: """hidden_size d_model n_embd emb_dim embedding_size dim embed_dim word_embed_proj_dim d_embed
        attention_hidden_size lru_width input_embedding_size output_embedding_size d_latents""",
    48: """intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim d_inner hidden_dim dff
        dim_ff ffn_hidden_size shared_intermediate_size intermediate_size_mlp feed_forward_size mlp_dim
        dense_intermediate_size prefix_dense_intermediate_size""",
    16: """moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank
        q_lora_rank o_lora_rank moe_shared_expert_intermediate_size mamba_d_head mamba_head_dim
        index_head_dim entity_vocab_size entity_emb_size""",
    8: """head_dim d_head d_kv kv_channels dim_head attention_head_size v_head_dim qk_head_dim global_head_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state state_size ssm_state_size
        mamba_chunk_size chunk_size hidden_size_per_layer_input swa_head_dim""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads
        attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts
        qk_rope_head_dim qk_nope_head_dim rotary_dim linear_num_key_heads linear_num_value_heads mamba_n_heads
        mamba_num_heads sliding_window local_attention index_n_heads num_encoder_attention_heads
        num_decoder_attention_heads linear_num_heads""",
    2: "num_experts_per_tok moe_topk moe_k",
    1: "n_group topk_group n_groups mamba_n_groups n_shared_experts",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
# Some configs leave these out by default, and then cannot be built.
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts")
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers"
_SPREADS = ("initializer_range", "init_std")
# What the sizes above get wrong for a type.
_PARTICULAR = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8}},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 4},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 4},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 2},
    "mobilebert": {"intra_bottleneck_size": 16},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zaya": {"num_experts_per_tok": 1},
}


def build(kind, model_type, implementation=None, depth=4):
    """Raises if the type does not build small."""
    name = KINDS[kind][model_type]
    model_class = getattr(transformers, name if isinstance(name, str) else name[0])
    failure = None
    for layers in (depth, None):  # some configs tie lists to their depth in ways that cannot be guessed
        try:
            config = _shrink(model_class.config_class(), layers, kind)
            options = {"attn_implementation": implementation} if implementation else {}
            with torch.device("meta"):
                count = model_class._from_config(config, **options).num_parameters()
            if count > _MOST_PARAMETERS:
                raise MemoryError(f"{count} parameters")
            torch.manual_seed(0)
            return model_class._from_config(config, **options).float().eval()
        except Exception as error:
            failure = failure or error
    raise failure


def rebuild(model, implementation):
    config = copy.deepcopy(model.config)
    config._attn_implementation_autoset = False  # or older releases would not check the new one
    other = type(model)._from_config(config, attn_implementation=implementation)
    other.load_state_dict(model.state_dict())
    return other.float().eval()


def _shrink(default, depth, kind):
    accepted = inspect.signature(type(default)).parameters
    changes = {}
    for name, value in vars(default).items():
        if name not in accepted and name not in default.attribute_map.values():
            continue
        if isinstance(value, transformers.PretrainedConfig):
            changes[name] = _shrink(value, depth, kind).to_dict()
        elif name in _SIZES and (
            (isinstance(value, int) and value > 0) or (value is None and name in _NEEDED)
        ):
            changes[name] = _SIZES[name]
        elif name in _DEPTHS.split() and depth and isinstance(value, int):
            changes[name] = depth
        elif name.endswith("token_id") and isinstance(value, int) and value >= VOCABULARY:
            changes[name] = 1
        elif name.endswith(("dropout", "pdrop")) and isinstance(value, float):
            changes[name] = 0.0
        elif name in _SPREADS:
            changes[name] = 0.2  # wide enough for a leak to show
    with contextlib.suppress(Exception):
        layers = default.num_hidden_layers
        for name, value in vars(default).items():
            if (
                depth
                and name in accepted
                and isinstance(value, list | tuple)
                and len(value) == layers > depth
            ):
                kinds = [item for place, item in enumerate(value) if item not in value[:place]]
                changes[name] = (kinds * depth)[:depth]
    if kind == "causal" and default.model_type in KINDS["masked"]:
        changes["is_decoder"] = True
    return type(default)(**changes | _PARTICULAR.get(default.model_type, {}))
