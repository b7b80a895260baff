"""Whole pipelines, from embedded prompts, with each way to place them on the device."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import pytest
import torch

from .._agreement import CPU, assert_agrees, moved, noise
from . import _small

_TEXT = {"prompt_embeds": noise(1, 6, 16), "negative_prompt_embeds": noise(1, 6, 16, seed=1)}
_NO_ENCODER = {"text_encoder": None, "tokenizer": None}
_SIZE = {"height": 16, "width": 16}


def _ddpm() -> tuple[Any, dict[str, Any]]:
    return diffusers.DDPMPipeline(_small.model("UNet2DModel"), diffusers.DDPMScheduler()), {}


def _stable_diffusion() -> tuple[Any, dict[str, Any]]:
    pipeline = diffusers.StableDiffusionPipeline(
        vae=_small.model("AutoencoderKL"),
        unet=_small.model("UNet2DConditionModel"),
        scheduler=diffusers.EulerAncestralDiscreteScheduler(steps_offset=1),
        **dict.fromkeys(("safety_checker", "feature_extractor")) | _NO_ENCODER,
        requires_safety_checker=False,
    )
    return pipeline, _TEXT | _SIZE


def _flux() -> tuple[Any, dict[str, Any]]:
    pipeline = diffusers.FluxPipeline(
        vae=_small.model("AutoencoderKL", latent_channels=1, shift_factor=0.1),
        transformer=_small.model("FluxTransformer2DModel"),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        **dict.fromkeys(("text_encoder_2", "tokenizer_2")) | _NO_ENCODER,
    )
    return pipeline, {"prompt_embeds": noise(1, 6, 16), "pooled_prompt_embeds": noise(1, 16)} | _SIZE


def _cogvideox() -> tuple[Any, dict[str, Any]]:
    torch.manual_seed(0)
    sizes = {"block_out_channels": (4,) * 4, "latent_channels": 4, "layers_per_block": 1}
    pipeline = diffusers.CogVideoXPipeline(
        vae=diffusers.AutoencoderKLCogVideoX(norm_num_groups=2, **sizes),
        transformer=_small.model("CogVideoXTransformer3DModel"),
        scheduler=diffusers.CogVideoXDPMScheduler(prediction_type="v_prediction"),
        **_NO_ENCODER,
    )
    return pipeline, _TEXT | _SIZE | {"num_frames": 5}


def _wan() -> tuple[Any, dict[str, Any]]:
    pipeline = diffusers.WanPipeline(
        vae=_small.model("AutoencoderKLWan"),
        transformer=_small.model("WanTransformer3DModel", in_channels=16, out_channels=16),
        scheduler=diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        **_NO_ENCODER,
    )
    return pipeline, _TEXT | _SIZE | {"num_frames": 5}


_PLACEMENTS: dict[str, Callable[[Any, torch.device], Any]] = {
    "moved": lambda pipeline, device: pipeline.to(device),
    "model_offload": lambda pipeline, device: pipeline.enable_model_cpu_offload(),
    "sequential_offload": lambda pipeline, device: pipeline.enable_sequential_cpu_offload(),
    "group_offload": lambda pipeline, device: pipeline.enable_group_offload(
        device, offload_type="leaf_level"
    ),
}


def _draw(pipeline: Any, inputs: dict[str, Any], generator: torch.Generator) -> torch.Tensor:
    pipeline.set_progress_bar_config(disable=True)
    drawn = pipeline(**inputs, num_inference_steps=2, generator=generator, output_type="np")
    return torch.as_tensor(drawn[0])


@pytest.mark.parametrize("placement", _PLACEMENTS)
@pytest.mark.parametrize("build", [_stable_diffusion, _flux, _cogvideox, _wan])
def test_drawing(build: Any, placement: str, device: torch.device) -> None:
    def program(device: torch.device) -> Any:
        pipeline, inputs = build()
        if device != CPU:
            _PLACEMENTS[placement](pipeline, device)
            assert pipeline._execution_device.type == device.type
        return _draw(pipeline, moved(inputs, device), torch.Generator().manual_seed(0))

    assert_agrees(program, device)


@pytest.mark.parametrize("build", [_ddpm, _stable_diffusion, _flux, _cogvideox, _wan])
def test_a_seed_on_the_device_draws_the_same_again(build: Any, device: torch.device) -> None:
    pipeline, inputs = build()
    pipeline.to(device)
    first, again, other = (
        _draw(pipeline, moved(inputs, device), torch.Generator(device).manual_seed(seed))
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("strategy", ["balanced", "named"])
def test_loading_with_a_device_map(strategy: str, device: torch.device, tmp_path: Path) -> None:
    saved, inputs = _flux()
    saved.save_pretrained(tmp_path)
    absent = {name: None for name, part in saved.components.items() if part is None}

    def program(device: torch.device) -> Any:
        device_map = device.type if strategy == "named" or device == CPU else strategy
        pipeline = type(saved).from_pretrained(tmp_path, device_map=device_map, **absent)
        assert pipeline.transformer.device.type == device.type
        return _draw(pipeline, moved(inputs, device), torch.Generator().manual_seed(0))

    assert_agrees(program, device)
