"""Questions that the tools ask of any device, including one that has no backend of ours."""

from __future__ import annotations

import torch

from .. import backends


def backend_in_use() -> backends.Backend | None:
    """NVIDIA's and Intel's GPUs get a plain one. torch's build tells of them without starting a driver."""
    if (current := backends.current()) is not None:
        return current
    for device_type, is_built in (
        ("cuda", torch.backends.cuda.is_built()),
        ("xpu", torch.xpu._is_compiled()),
    ):
        if is_built:
            backend = backends.Backend()
            backend.name = backend.device_type = device_type
            return backend
    return None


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
