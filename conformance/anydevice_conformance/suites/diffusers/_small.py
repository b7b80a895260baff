"""Small models of the families that people draw with, and inputs for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest
import torch

from .._agreement import noise

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
_CHANNELS = {"in_channels": 4, "out_channels": 4}
_BLOCKS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
_DOWN = {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "cross_attention_dim": 16}
_CODER = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
_IMAGE, _VIDEO, _PATCHES = noise(1, 4, 8, 8), noise(1, 4, 2, 8, 8), noise(1, 16, 4)
_STEP, _TEXT, _POOLED = torch.tensor([500]), noise(1, 6, 16, seed=1), noise(1, 16, seed=2)
_MASK = torch.ones(1, 6, dtype=torch.bool)
_PROMPT = {"timestep": _STEP, "encoder_hidden_states": _TEXT}
_GRID = {"num_frames": 1, "height": 4, "width": 4}
_PLACES = {"img_ids": torch.arange(48.0).view(16, 3), "txt_ids": torch.zeros(6, 3)}

# For each class: its settings, its first input, and its other inputs.
MODELS: dict[str, tuple[dict[str, Any], Any, dict[str, Any]]] = {
    "AuraFlowTransformer2DModel": (
        {"num_mmdit_layers": 1, "num_single_dit_layers": 1, "num_attention_heads": 2, "sample_size": 8}
        | {"attention_head_dim": 8, "joint_attention_dim": 16, "caption_projection_dim": 16}
        | {"pos_embed_max_size": 64},
        _IMAGE,
        _PROMPT,
    ),
    "AutoencoderKL": (_BLOCKS | _CODER, noise(1, 3, 16, 16), {}),
    "AutoencoderKLWan": ({"base_dim": 4, "z_dim": 16, "num_res_blocks": 1}, noise(1, 3, 5, 16, 16), {}),
    "AutoencoderTiny": ({}, noise(1, 3, 16, 16), {}),
    "CogVideoXTransformer3DModel": (
        _HEADS
        | _CHANNELS
        | {"time_embed_dim": 8, "text_embed_dim": 16, "max_text_seq_length": 6}
        | {"sample_width": 8, "sample_height": 8, "sample_frames": 5},
        _VIDEO.transpose(1, 2),
        _PROMPT,
    ),
    "ControlNetModel": (
        _BLOCKS | _DOWN | {"conditioning_embedding_out_channels": (4, 8)},
        _IMAGE,
        {"timestep": 500.0, "encoder_hidden_states": _TEXT, "controlnet_cond": noise(1, 3, 16, 16)},
    ),
    "DiTTransformer2DModel": (
        _HEADS | {"sample_size": 8},
        _IMAGE,
        {"timestep": _STEP, "class_labels": torch.tensor([3])},
    ),
    "FluxTransformer2DModel": (
        _HEADS
        | {"in_channels": 4, "num_single_layers": 1, "axes_dims_rope": (4, 4, 8)}
        | {"joint_attention_dim": 16, "pooled_projection_dim": 16},
        _PATCHES,
        _PROMPT | _PLACES | {"pooled_projections": _POOLED},
    ),
    "HunyuanVideoTransformer3DModel": (
        _HEADS
        | _CHANNELS
        | {"num_single_layers": 1, "num_refiner_layers": 1, "guidance_embeds": False}
        | {"text_embed_dim": 16, "pooled_projection_dim": 16, "rope_axes_dim": (4, 4, 8)},
        _VIDEO,
        _PROMPT | {"encoder_attention_mask": _MASK, "pooled_projections": _POOLED},
    ),
    "LTXVideoTransformer3DModel": (
        _HEADS | _CHANNELS | {"cross_attention_dim": 32, "caption_channels": 16},
        _PATCHES,
        _PROMPT | _GRID | {"encoder_attention_mask": _MASK},
    ),
    "LTX2VideoTransformer3DModel": (
        _HEADS
        | _CHANNELS
        | {"cross_attention_dim": 32, "caption_channels": 16, "audio_cross_attention_dim": 16}
        | {"audio_in_channels": 4, "audio_out_channels": 4}
        | {"audio_num_attention_heads": 2, "audio_attention_head_dim": 8},
        _PATCHES,
        _PROMPT
        | _GRID
        | {"audio_hidden_states": noise(1, 9, 4), "audio_encoder_hidden_states": _TEXT}
        | {"audio_num_frames": 9},
    ),
    "Lumina2Transformer2DModel": (
        {"in_channels": 4, "hidden_size": 24, "num_layers": 1, "num_refiner_layers": 1, "multiple_of": 2}
        | {"num_attention_heads": 3, "num_kv_heads": 1, "axes_dim_rope": (4, 2, 2), "cap_feat_dim": 16},
        _IMAGE,
        _PROMPT | {"encoder_attention_mask": _MASK},
    ),
    "MochiTransformer3DModel": (
        _HEADS | {"in_channels": 4, "pooled_projection_dim": 16, "text_embed_dim": 16, "time_embed_dim": 4},
        _VIDEO,
        _PROMPT | {"encoder_attention_mask": _MASK},
    ),
    "PixArtTransformer2DModel": (
        _HEADS | {"sample_size": 8, "cross_attention_dim": 32, "caption_channels": 16},
        _IMAGE,
        _PROMPT,
    ),
    "QwenImageTransformer2DModel": (
        _HEADS
        | {"in_channels": 4, "out_channels": 1, "joint_attention_dim": 16, "axes_dims_rope": (4, 4, 8)},
        _PATCHES,
        _PROMPT | {"encoder_hidden_states_mask": _MASK, "img_shapes": [(1, 4, 4)]},
    ),
    "SanaTransformer2DModel": (
        _HEADS
        | _CHANNELS
        | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16, "cross_attention_dim": 32}
        | {"caption_channels": 16, "sample_size": 8},
        _IMAGE,
        _PROMPT,
    ),
    "SD3Transformer2DModel": (
        _HEADS
        | _CHANNELS
        | {"sample_size": 8, "joint_attention_dim": 16, "caption_projection_dim": 32}
        | {"pooled_projection_dim": 16},
        _IMAGE,
        _PROMPT | {"pooled_projections": _POOLED},
    ),
    "Transformer2DModel": (
        _HEADS | {"num_vector_embeds": 8, "sample_size": 4},
        torch.arange(16)[None] % 8,
        {},
    ),
    "UNet2DConditionModel": (
        _BLOCKS | _DOWN | {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"), "sample_size": 8},
        _IMAGE,
        {"timestep": 500.0, "encoder_hidden_states": _TEXT},
    ),
    "UNet2DModel": (
        _BLOCKS
        | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "sample_size": 8}
        | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
        noise(1, 3, 8, 8),
        {"timestep": 500},
    ),
    "VQModel": (_BLOCKS | _CODER, noise(1, 3, 16, 16), {}),
    "WanTransformer3DModel": (
        _HEADS | _CHANNELS | {"text_dim": 16, "ffn_dim": 32, "rope_max_seq_len": 32},
        _VIDEO,
        _PROMPT,
    ),
    "ZImageTransformer2DModel": (
        {"in_channels": 4, "dim": 32, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
        | {"cap_feat_dim": 16, "axes_dims": [8, 4, 4], "axes_lens": [256, 32, 32]},
        [noise(4, 1, 8, 8)],
        {"t": torch.tensor([0.5]), "cap_feats": [_TEXT[0]]},
    ),
}


def named(name: str) -> Callable[..., Any]:
    diffusers = pytest.importorskip("diffusers")
    if name not in dir(diffusers):
        pytest.skip(f"this release has no {name}")
    return getattr(diffusers, name)


def model(name: str, **settings: Any) -> Any:
    torch.manual_seed(0)
    built = named(name)(**MODELS[name][0] | settings).eval()
    for name, weight in built.named_parameters():
        # Some start at zero, which would hide what comes before them, and some are left unset.
        if "pad_token" in name or "pos_frequencies" in name or not weight.any():
            torch.nn.init.normal_(weight, std=0.1)
    return built


def call(built: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    def placed(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    _, first, others = torch.utils._pytree.tree_map_only(torch.Tensor, placed, MODELS[type(built).__name__])
    outputs = built(first, **others, return_dict=False)
    return torch.cat([output.flatten() for output in torch.utils._pytree.tree_leaves(outputs)])
