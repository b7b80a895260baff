"""Autocast, asked about in a way that bare backends survive."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def autocast_is_on(device: torch.device) -> bool:
    try:
        return torch.is_autocast_enabled(device.type)
    except RuntimeError:  # torch has no autocast for this kind of device
        return False


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    # Even a disabled `torch.autocast` raises on a backend that lists no autocast dtypes.
    return torch.autocast(device.type, enabled=False) if autocast_is_on(device) else nullcontext()


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast would hand it to a matmul."""
    if autocast_is_on(tensor.device) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor
