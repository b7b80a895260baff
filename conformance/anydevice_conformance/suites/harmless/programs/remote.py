"""Models that come with their own code, which already runs on the device."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import torch

from ..._agreement import noise
from ...fixes import _remote
from .._trial import Trial, Values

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
_ROUNDS_ONLY_ON_MPS = """
    if torch.cuda.is_available():
        x = x.cuda()
    elif torch.backends.mps.is_available():
        x = x.to("mps").round()
    return x * self.scale
"""
_NEVER_CALLED = """
    def to_the_gpu(model):
        return model.cuda()
"""
_RECORDS_IN_FLOAT64 = """
    self.extremes[0].copy_(x.double().amin((0, 1)))
    self.extremes.unbind()[1].add_(x.double().amax((0, 1)))
    self.last = x.double() * 2
    return x
"""


def _model(trial: Trial, top: str, forward: str) -> Any:
    with trial.host.paused(), tempfile.TemporaryDirectory() as folder:
        return _remote.model(Path(folder), top, forward).to(trial.device)


def _trained(trial: Trial, top: str, forward: str) -> Values:
    model = _model(trial, top, forward)
    output = model(noise(2, 6, 8).to(trial.device))
    output.sum().backward()
    return {"output": output, "gradient": model.scale.grad}


def remote_code(trial: Trial) -> Values:
    return _trained(trial, _TRIED_IMPORTS, _WITH_FALLBACKS)


def remote_mps_branch(trial: Trial) -> Values:
    return _trained(trial, "", _ROUNDS_ONLY_ON_MPS)


def remote_unused_cuda_call(trial: Trial) -> Values:
    return _trained(trial, _TRIED_IMPORTS + _NEVER_CALLED, _WITH_FALLBACKS)


def float64_writes(trial: Trial) -> Values:
    """Writes through views of a float64 buffer, and keeps a float64 result without returning it."""
    model = _model(trial, "", _RECORDS_IN_FLOAT64)
    model.register_buffer("extremes", torch.zeros(2, 8, dtype=torch.float64).to(trial.device))
    model(noise(2, 6, 8).to(trial.device))
    is_on_device = model.last.device.type == trial.device.type
    return {"buffer": model.extremes, "kept": model.last, "kept on the device": is_on_device}
