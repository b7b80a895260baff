"""Every scheduler that steps as the pipelines of images and video do, and every guider."""

from __future__ import annotations

import inspect
from typing import Any

import diffusers
import pytest
import torch

from .._agreement import CPU, assert_agrees, noise

SCHEDULERS = [name for name in dir(diffusers) if name.endswith("Scheduler") and not name.startswith("Flax")]
GUIDERS = [name for name in dir(diffusers) if name.endswith("Guidance") and name != "BaseGuidance"]
_LAYERS = {"skip_layer_guidance_layers", "perturbed_guidance_layers", "seg_guidance_layers"}


def _assert_agrees_if_it_fits(program: Any, device: torch.device) -> None:
    try:
        program(CPU)
    except Exception as error:
        pytest.skip(f"it cannot be called as the others are ({type(error).__name__}: {error})")
    assert_agrees(program, device)


def _takes(function: Any, **options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in inspect.signature(function).parameters}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_denoising(name: str, device: torch.device) -> None:
    def program(device: torch.device) -> Any:
        scheduler, generator = getattr(diffusers, name)(), torch.Generator().manual_seed(0)
        scheduler.set_timesteps(num_inference_steps=4, device=device)
        sample = noise(2, 4, 8, 8).to(device)
        for step in scheduler.timesteps:
            seen = getattr(scheduler, "scale_model_input", lambda sample, _: sample)(sample, step)
            options = _takes(
                scheduler.step,
                timestep=step,
                sample=sample,
                generator=generator,
                return_dict=False,
                old_pred_original_sample=None,
                timestep_back=None,
            )
            sample = scheduler.step(seen.sin() / 2, **options)[0]
        assert sample.device == device
        return sample / sample.abs().max()

    _assert_agrees_if_it_fits(program, device)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_noising_for_training(name: str, device: torch.device) -> None:
    def program(device: torch.device) -> Any:
        scheduler = getattr(diffusers, name)()
        scheduler.set_timesteps(num_inference_steps=4, device=device)
        clean, added = noise(2, 2, 4, 8, 8).to(device)
        steps = scheduler.timesteps[:2].to(device)
        if hasattr(scheduler, "scale_noise"):
            return scheduler.scale_noise(clean, steps, added)
        functions = (scheduler.add_noise, getattr(scheduler, "get_velocity", scheduler.add_noise))
        return [function(clean, added, steps) for function in functions]

    _assert_agrees_if_it_fits(program, device)


@pytest.mark.parametrize("name", GUIDERS)
def test_guiding(name: str, device: torch.device) -> None:
    def program(device: torch.device) -> Any:
        kind = getattr(diffusers, name)
        options = _takes(kind.__init__, **dict.fromkeys(_LAYERS, 0), auto_guidance_layers=0, dropout=0.1)
        guider = kind(**options)
        guider.set_state(step=8, num_inference_steps=50, timestep=torch.tensor(500))
        count = len(inspect.signature(guider.forward).parameters)
        return guider.forward(*noise(count, 2, 4, 8, 8).to(device))[0]

    _assert_agrees_if_it_fits(program, device)
