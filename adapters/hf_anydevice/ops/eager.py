"""Tells ordinary calls, which a fix for speed may compute in another way, from all others."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from .._modes import is_ordinary, runs_eagerly

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def is_plain(device_type: str, *tensors: Any) -> bool:
    """A compiler fuses for itself, and a tracer or a tensor subclass should see upstream's own operators."""
    if not runs_eagerly() or forward_ad._current_level >= 0:
        return False
    for tensor in tensors:
        if not (is_ordinary(tensor) and tensor.device.type == device_type):
            return False
        if tensor.dtype not in _FLOATS or not tensor.numel():
            return False
    return True
