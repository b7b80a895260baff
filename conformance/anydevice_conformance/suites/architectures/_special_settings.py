"""What the common rules cannot shrink. A key names model types, whether they stand alone or as a part."""

from __future__ import annotations

import copy
from typing import Any

_PLAIN_ROTARY = {"rope_type": "default", "rope_theta": 10000.0}
_FULL = ["full_attention"] * 2
_HYBRID = ["linear_attention", "full_attention"]
_STAGES = [8, 8, 16, 16]


def _sections(*sizes: int) -> dict[str, Any]:
    return {"rope_parameters": _PLAIN_ROTARY | {"mrope_section": list(sizes), "partial_rotary_factor": 1.0}}


_TEXT: dict[str, dict[str, Any]] = {
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "blt_local_encoder blt_local_decoder": {"hidden_size_global": 32},
    "cohere_compass_text": {
        "head_dim": 16,
        "layer_types": _FULL,
        "rope_parameters": {"full_attention": _sections(3, 3, 2)["rope_parameters"]},
    },
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 32}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "dory": {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "mlp"] * 3},
    "gemma3n_text": {"num_kv_shared_layers": 0, "layer_types": ["sliding_attention", "full_attention"]},
    "glm4v_text glm4v_moe_text glm_image_text": _sections(2, 3, 3),
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid qwen4_text qwen4_moe_text": {"layer_types": _HYBRID},
    "hunyuan_vl_text": _sections(2, 2, 2, 2),
    "kolibri1_1": {"index_num_heads": 1, "index_layers": [], "num_local_experts": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "perceiver": {"d_latents": 32, "num_latents": 8, "num_self_attends_per_block": 1},
    "qwen4_exp_text": {
        "layer_types": _HYBRID,
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "step3p5": {"sliding_window": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"]},
}
_VISION: dict[str, dict[str, Any]] = {
    "efficientnet": {
        "width_coefficient": 0.1,
        "depth_coefficient": 1.0,
        "hidden_dim": 128,
    },
    "beit data2vec-vision": {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4]},
    "blip-2 instructblip instructblipvideo": {"image_token_index": 100, "video_token_index": 100},
    "chameleon emu3": {"vocabulary_map": {"<image>": 100, "<|extra_200|>": 101}},
    "chameleon_vqgan emu3_vqgan janus_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1]},
    "chmv2": {"post_process_channels": _STAGES, "backbone_config": {"return_class_token": True}},
    "depth_pro": {
        "patch_size": 56,
        "intermediate_hook_ids": [0, 0],
        "intermediate_feature_dims": [32, 32],
        "scaled_images_feature_dims": [32, 32, 32],
    },
    "dpt": {"num_hidden_layers": 4, "backbone_out_indices": [0, 1, 2, 3], "neck_hidden_sizes": _STAGES},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "hgnet_v2": {
        "hidden_sizes": [32] * 4,
        "stem_channels": [3, 16, 16],
        "stage_in_channels": [16, 32, 32, 32],
        "stage_mid_channels": [16] * 4,
        "stage_out_channels": [32] * 4,
    },
    "d_fine deimv2 pp_doclayout_v2 pp_doclayout_v3 pp_doclayout_v4 rt_detr rt_detr_v2": {
        "encoder_in_channels": [32] * 3,
        "decoder_in_channels": [32] * 3,
    },
    "inkling_vision": {"n_layers": 2, "patch_size": 4},
    "llama4_vision_model": {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
    "lw_detr": {"projector_scale_factors": [1.0], "group_detr": 1},
    "mobilevitv2": {"width_multiplier": 0.25, "image_size": 64},
    "molmo2 molmo3": {"adapter_config": {"vision_feature_layer": [0, 1]}},
    "nemotron_h_omni": {"vision_config": {"video_temporal_patch_size": 2}},
    "oneformer": {"conv_dim": 32, "mask_dim": 32},
    "paligemma": {"text_config": {"num_key_value_heads": 1}},
    "pi0 pi05": {"dit_config": {"num_key_value_heads": 1}},
    "pp_doclayout_v2": {"class_thresholds": [0.0, 0.0], "class_order": [0, 1]},
    "pp_doclayout_v3": {"x4_feat_dim": 32},
    "sam3_tracker": {"vision_config": {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]}},
    "sam_hq": {
        "vision_config": {"output_channels": 32, "num_pos_feats": 16, "global_attn_indexes": [1]},
        "mask_decoder_config": {"vit_dim": 32},
    },
    "sapiens2": {
        "head_config": {
            "upsample_out_channels": [16],
            "upsample_kernel_sizes": [4],
            "conv_out_channels": [16],
            "conv_kernel_sizes": [1],
        }
    },
    "seggpt": {"image_size": [64, 32], "intermediate_hidden_state_indices": [1], "merge_index": 0},
    "t5gemma2_encoder": {"text_config": {"dropout_rate": 0.0, "attention_dropout": 0.0}},
    "textnet": {"stem_out_channels": 8},
    "uvdoc_backbone": {"out_indices": [1, 2, 3, 4, 5, 6]},
    "videoprism_vision_model": {"image_size": 36, "num_frames": 2},
    "vjepa2": {"crop_size": 32, "frames_per_clip": 2},
    "zoedepth": {"bottleneck_features": 32, "neck_hidden_sizes": _STAGES},
}
_SOUND_AND_SERIES: dict[str, dict[str, Any]] = {
    "autoformer informer time_series_transformer": {
        "prediction_length": 4,
        "context_length": 8,
        "num_time_features": 1,
        "moving_average": 3,
        "label_length": 4,
    },
    "clap_audio_model": {
        "hidden_size": 256,
        "spec_size": 128,
        "num_mel_bins": 32,
        "window_size": 2,
        "patch_embeds_hidden_size": 32,
    },
    "cohere_asr_v2": {"alignment_head_config": {"word_timestamp_layer": 1, "word_boundary_layer": 1}},
    "fastspeech2_conformer_hifigan vits": {"upsample_initial_channel": 32},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 8}},
    "mimi mimi_decoder pocket_tts_audio_tokenizer_decoder": {"upsample_groups": 32},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "muse_spark_audio": {"num_hidden_layers": 4},
    "nemo_speechlm": {"text_config": {"num_key_value_heads": 2}},
    "neucodec xcodec2": {"encoder_hidden_size": 2, "quantization_dim": 64},
    "qwen2_5_omni_thinker qwen3_omni_moe_thinker": {"vision_start_token_id": 100},
    "vibevoice_acoustic_tokenizer vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2},
    "vibevoice_asr": {"acoustic_tokenizer_chunk_size": 3200},
    "wavtokenizer": {"codebook_dim": 32},
    "xcodec": {
        "acoustic_model_config": {"downsampling_ratios": [8, 5, 4, 2], "upsampling_ratios": [8, 5, 4, 2]}
    },
}


def settings_of(model_type: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for model_types, settings in (_TEXT | _VISION | _SOUND_AND_SERIES).items():
        if model_type in model_types.split():
            found |= settings
    return copy.deepcopy(found)
