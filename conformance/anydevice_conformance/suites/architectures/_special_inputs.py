"""Batches that cannot be guessed from the names of a model's arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, randn, tensor

_Maker = Callable[[], dict[str, Any]]


def _ones(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.long)


def _tokens(*shape: int) -> Tensor:
    return torch.randint(3, 20, shape or (2, 8))


def _grid() -> Tensor:
    return tensor([[1, 4, 4]])


def _frames(*shape: int, frames: int) -> dict[str, Any]:
    return {"input_features": randn(shape), "input_features_mask": _ones(shape[0], frames)}


def _robot() -> dict[str, Any]:
    words = torch.cat([torch.full((2, 16), 64 + 257152 % 64), _tokens()], dim=1)
    return {
        "input_ids": words,
        "attention_mask": torch.ones_like(words),
        "pixel_values": randn(2, 1, 3, 56, 56),
        "pixel_attention_mask": _ones(2, 1).bool(),
        "noise": randn(2, 16, 32),
        "actions": randn(2, 16, 32),
        "timestep": torch.rand(2),
    }


_VISION: dict[str, _Maker] = {
    "depth_pro": lambda: {"pixel_values": randn(1, 3, 224, 224)},
    "lightglue": lambda: {"pixel_values": torch.rand(1, 2, 3, 64, 64)},
    "gemma4_vision": lambda: {
        "pixel_values": torch.rand(2, 9, 768),
        "pixel_position_ids": torch.cartesian_prod(torch.arange(3), torch.arange(3)).repeat(2, 1, 1),
    },
    "idefics": lambda: {
        "input_ids": _tokens(),
        "pixel_values": randn(2, 1, 3, 56, 56),
        "image_attention_mask": _ones(2, 8, 1),
    },
    "instructblipvideo": lambda: {
        "input_ids": _tokens(),
        "qformer_input_ids": _tokens(),
        "pixel_values": randn(2, 2, 3, 56, 56),
    },
    "kimi_k25_vision": lambda: {"pixel_values": randn(16, 3, 14, 14), "grid_thw": _grid()},
    "kosmos-2": lambda: {
        "input_ids": _tokens(2, 72),
        "pixel_values": randn(2, 3, 56, 56),
        "image_embeds_position_mask": (torch.arange(72) < 64).repeat(2, 1),
    },
    "lxmert": lambda: {
        "input_ids": _tokens(),
        "visual_feats": randn(2, 4, 2048),
        "visual_pos": randn(2, 4, 4),
    },
    "minicpm_ocr_vision minicpmv4_7_vision": lambda: {
        "pixel_values": randn(1, 3, 16, 256),
        "target_sizes": tensor([[4, 4]]),
    },
    "muse_glimmer_vision muse_spark_vision": lambda: {"pixel_values": randn(16, 1176), "grid_thw": _grid()},
    "oneformer": lambda: {"pixel_values": randn(2, 3, 64, 64), "task_inputs": _tokens(2, 77)},
    "pi0": lambda: _robot() | {"state": randn(2, 32)},
    "pi05": _robot,
    "pix2struct": lambda: {
        "flattened_patches": torch.cat([_tokens(2, 8, 2), randn(2, 8, 32)], dim=2),
        "decoder_input_ids": _tokens(),
    },
    "seggpt": lambda: {
        name: randn(2, 3, 32, 32) for name in ("pixel_values", "prompt_pixel_values", "prompt_masks")
    },
    "video_llama_3_vision": lambda: {
        "pixel_values": randn(16, 768),
        "grid_thw": _grid(),
        "merge_sizes": tensor([2]),
    },
    "videoprism": lambda: {"input_ids": _tokens(), "pixel_values_videos": randn(2, 2, 3, 36, 36)},
    "videoprism_vision_model": lambda: {"pixel_values_videos": randn(2, 2, 3, 36, 36)},
    "vjepa2": lambda: {"pixel_values_videos": randn(2, 2, 3, 32, 32)},
    "xclip": lambda: {"input_ids": _tokens(), "pixel_values": randn(1, 8, 3, 128, 128)},
}
_SOUND: dict[str, _Maker] = {
    "clap": lambda: {"input_ids": _tokens(), "input_features": randn(2, 1, 100, 32)},
    "dia": lambda: {"input_ids": _tokens(), "decoder_input_ids": _tokens(2, 8, 9)},
    "fun_asr_nano_encoder": lambda: _frames(2, 16, 560, frames=16),
    "gemma3n_audio": lambda: {"audio_mel": randn(2, 64, 128), "audio_mel_mask": _ones(2, 64) == 0},
    "gemma4_audio nemotron3_5_transcribe_audio": lambda: {"input_features": randn(2, 64, 128)},
    "granite_speech5_ctc granite_speech5_encoder": lambda: {"input_features": randn(2, 64, 320)},
    "kyutai_speech_to_text": lambda: {"input_ids": _tokens(2, 8, 3)},
    "liquid_codec liquid_codec_encoder": lambda: {"input_features": randn(2, 1923, 32)},
    "liquid_codec_decoder": lambda: {"latents": randn(2, 8, 256)},
    "moonshine_streaming": lambda: {"input_values": randn(2, 1600), "decoder_input_ids": _tokens()},
    "moss_transcribe_diarize_audio": lambda: {"input_features": randn(2, 80, 64)},
    "neucodec xcodec2": lambda: {"input_values": randn(2, 1, 3200), "input_features": randn(2, 10, 160)},
    "mimi_decoder pocket_tts_audio_tokenizer_decoder": lambda: {"latents": randn(2, 32, 4)},
    "muse_spark_audio": lambda: {"input_values": randn(2, 3840)},
    "pe_audio": lambda: {"input_ids": _tokens(), "input_values": randn(2, 1, 2048)},
    "omniasr_ctc": lambda: {"input_values": randn(2, 1, 2000)},
    "qwen2_audio_encoder voxtral_encoder voxtral_realtime_encoder": lambda: {
        "input_features": randn(2, 128, 64)
    },
    "qwen3_asr_encoder": lambda: _frames(2, 128, 100, frames=100),
    "vibevoice_acoustic_tokenizer": lambda: {"input_values": randn(2, 1, 6400), "sample": False},
    "vibevoice_acoustic_tokenizer_decoder": lambda: {"hidden_states": randn(2, 32, 2)},
    "vibevoice_acoustic_tokenizer_encoder": lambda: {"hidden_states": randn(2, 1, 6400)},
    "voxtral_realtime": lambda: {"input_ids": _tokens(), "input_features": randn(2, 128, 64)},
}
_OTHERS: dict[str, _Maker] = {
    "autoformer informer time_series_transformer": lambda: {
        "past_values": randn(2, 15),
        "past_time_features": randn(2, 15, 1),
        "past_observed_mask": torch.ones(2, 15),
        "future_values": randn(2, 4),
        "future_time_features": randn(2, 4, 1),
    },
    "blip_2_qformer": lambda: {"query_embeds": randn(2, 4, 32), "encoder_hidden_states": randn(2, 8, 32)},
    "decision_transformer": lambda: {
        "states": randn(2, 8, 17),
        "actions": randn(2, 8, 4),
        "returns_to_go": randn(2, 8, 1),
        "timesteps": _tokens(),
    },
    "muse_glimmer_assistant": lambda: {
        "noise_embeds": randn(2, 4, 32),
        "context_hidden_states": randn(2, 8, 160),
    },
    "perceiver sam3_lite_text_text_model": lambda: {"input_ids": _tokens()},
    "timesfm": lambda: {
        "past_values": randn(2, 64),
        "past_values_padding": torch.zeros(2, 64),
        "freq": _ones(2, 1),
    },
    "timesfm2_5": lambda: {"past_values": randn(2, 64)},
}
INPUTS = {
    model_type: maker
    for table in (_VISION, _SOUND, _OTHERS)
    for model_types, maker in table.items()
    for model_type in model_types.split()
}
