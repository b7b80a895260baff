"""What the doctor and the benchmark ask of any device, whether or not a backend serves it."""

from __future__ import annotations

import torch

from .. import backends


def name_of(device: torch.device) -> str:
    if (backend := backends.for_device(device)) is not None:
        return backend.description()
    runtime = getattr(torch, device.type)
    return runtime.get_device_name(device.index or 0) if hasattr(runtime, "get_device_name") else device.type


def synchronize(device: torch.device) -> None:
    if (backend := backends.for_device(device)) is not None:
        backend.synchronize()
    elif device.type != "cpu":
        getattr(torch, device.type).synchronize()
