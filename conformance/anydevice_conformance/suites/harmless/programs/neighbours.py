"""The libraries round transformers."""

from __future__ import annotations

import importlib

import torch

from ..._agreement import noise
from ...diffusers import _small
from .._trial import Trial, Values, step


def lora(trial: Trial) -> Values:
    peft = importlib.import_module("peft")
    model = peft.get_peft_model(trial.model(), peft.LoraConfig(r=2, init_lora_weights=False))
    return step(model, trial.labelled_batch())


def denoising(trial: Trial) -> Values:
    diffusers = importlib.import_module("diffusers")
    scheduler = diffusers.DPMSolverMultistepScheduler(thresholding=True)
    scheduler.set_timesteps(3, trial.device)
    model = _small.model("UNet2DConditionModel").to(trial.device)
    sample, text = noise(1, 4, 8, 8).to(trial.device), noise(1, 6, 16).to(trial.device)
    with torch.no_grad():
        for time in scheduler.timesteps:
            sample = scheduler.step(model(sample, time, text).sample, time, sample).prev_sample
    return {"sample": sample}


def diffusion_transformers(trial: Trial) -> Values:
    importlib.import_module("diffusers")
    names = ("FluxTransformer2DModel", "WanTransformer3DModel", "ZImageTransformer2DModel")
    return {name: _small.call(_small.model(name).to(trial.device), trial.device) for name in names}
