"""The libraries round transformers, and models with their own code."""

from __future__ import annotations

import importlib
import tempfile
from pathlib import Path

import torch

from ..._agreement import noise
from ...diffusers import _small
from ...fixes import _remote
from .._trial import Trial, Values, step

_TRIED_IMPORTS = """
    try:
        import triton
        from xformers.ops import memory_efficient_attention
    except ImportError:
        memory_efficient_attention = None
"""
_WITH_FALLBACKS = """
    x = x.to(x.device if torch.cuda.is_available() else self.scale.device) * self.scale
    if x.is_cuda and memory_efficient_attention is not None:
        return memory_efficient_attention(x, x, x)
    with torch.autocast("cuda", torch.float16):
        return (x @ x.mT).softmax(-1) @ x
"""


def remote_code(trial: Trial) -> Values:
    with tempfile.TemporaryDirectory() as folder:
        model = _remote.model(Path(folder), _TRIED_IMPORTS, _WITH_FALLBACKS).to(trial.device)
    output = model(noise(2, 6, 8).to(trial.device))
    output.sum().backward()
    return {"output": output, "gradient": model.scale.grad}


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
