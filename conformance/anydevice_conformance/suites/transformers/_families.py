"""A small configuration and a batch for each model family."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

BATCH, LENGTH, VOCABULARY, WIDTH, LAYERS, HEADS = 3, 7, 99, 32, 2, 2

_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_STACK = {
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "intermediate_size": 32,
}
_DECODER = {**_TOKENS, **_STACK, "num_key_value_heads": 1, "max_position_embeddings": 64}
_TWO_STACKS = {
    **_TOKENS,
    "d_model": WIDTH,
    "decoder_start_token_id": 1,
    **{f"{side}_layers": LAYERS for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": HEADS for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
}


def _text(prefix: str = "") -> dict[str, Tensor]:
    mask = torch.ones(BATCH, LENGTH, dtype=torch.long)
    mask[0, -2:] = 0
    return {
        f"{prefix}input_ids": torch.randint(3, VOCABULARY, (BATCH, LENGTH)),
        f"{prefix}attention_mask": mask,
    }


def _two_texts() -> dict[str, Tensor]:
    return _text() | _text("decoder_")


def _images() -> dict[str, Tensor]:
    return {"pixel_values": torch.rand(BATCH, 3, 8, 12)}  # six patches and the class token


def _spectrograms() -> dict[str, Tensor]:
    return {"input_features": torch.rand(BATCH, 8, 2 * LENGTH)} | _text("decoder_")


def _waves() -> dict[str, Tensor]:
    return {"input_values": torch.rand(BATCH, 16 * LENGTH)}


class Family(NamedTuple):
    model: str
    settings: dict[str, Any]
    batch: Callable[[], dict[str, Tensor]] = _text

    @property
    def model_class(self) -> Any:
        return getattr(transformers, self.model)

    def config(self, **changes: Any) -> Any:
        return self.model_class.config_class(**self.settings | changes)


FAMILIES = {
    "bart": Family(
        "BartForConditionalGeneration", {**_TWO_STACKS, "max_position_embeddings": 64}, _two_texts
    ),
    "bert": Family("BertForMaskedLM", {**_TOKENS, **_STACK, "max_position_embeddings": 64}),
    "gemma2": Family("Gemma2ForCausalLM", {**_DECODER, "head_dim": 16, "sliding_window": 4}),
    "gpt2": Family(
        "GPT2LMHeadModel", {**_TOKENS, "n_embd": WIDTH, "n_layer": LAYERS, "n_head": HEADS, "n_positions": 64}
    ),
    "llama": Family("LlamaForCausalLM", _DECODER),
    "mixtral": Family("MixtralForCausalLM", {**_DECODER, "num_local_experts": 4}),
    "t5": Family(
        "T5ForConditionalGeneration",
        {
            **_TOKENS,
            "d_model": WIDTH,
            "d_kv": 16,
            "d_ff": 32,
            "num_layers": LAYERS,
            "num_heads": HEADS,
            "decoder_start_token_id": 0,
        },
        _two_texts,
    ),
    "vit": Family("ViTForImageClassification", {**_STACK, "image_size": (8, 12), "patch_size": 4}, _images),
    "wav2vec2": Family(
        "Wav2Vec2ForCTC",
        {
            **_TOKENS,
            **_STACK,
            "conv_dim": (16, 16),
            "conv_stride": (4, 4),
            "conv_kernel": (4, 4),
            "num_conv_pos_embeddings": 4,
            "num_conv_pos_embedding_groups": 2,
            "mask_time_prob": 0.0,
            "layerdrop": 0.0,
        },
        _waves,
    ),
    "whisper": Family(
        "WhisperForConditionalGeneration",
        {
            **_TWO_STACKS,
            "num_mel_bins": 8,
            "max_source_positions": LENGTH,
            "max_target_positions": 32,
            "begin_suppress_tokens": None,
        },
        _spectrograms,
    ),
}
