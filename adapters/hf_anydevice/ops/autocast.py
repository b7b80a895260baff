"""Reads and switches autocast, also on a device for which torch has none."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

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


@contextmanager
def switched_on(device_type: str) -> Iterator[None]:
    """For a probe during an import: unlike `torch.autocast`, this starts no driver."""
    was_on = torch.is_autocast_enabled(device_type)
    torch.set_autocast_enabled(device_type, True)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device_type, was_on)


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which autocast would hand the tensor to a matmul."""
    if autocast_is_on(tensor.device) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


def autocast(tensor: Tensor) -> Tensor:
    dtype = autocast_dtype(tensor)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)
