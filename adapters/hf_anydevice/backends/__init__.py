"""Finds this machine's backend. Nothing here starts a driver until a device is asked for."""

from __future__ import annotations

import functools

import torch

from .. import _variables
from .._messages import UsageError, warn_once
from .base import Backend, Memory
from .mlu import Mlu
from .mps import Mps
from .rocm import Rocm

__all__ = ["Backend", "Memory", "best_device", "current", "for_device", "named"]

_BACKENDS: list[Backend] = [Mlu(), Rocm(), Mps()]


@functools.cache
def current() -> Backend | None:
    """None on a machine that upstream serves by itself: a CPU, an NVIDIA GPU, an XPU and so on."""
    if name := _variables.chosen_device():
        try:
            return named(name)
        except UsageError as error:
            warn_once(str(error))
    return next((backend for backend in _BACKENDS if backend.is_present()), None)


def named(name: str) -> Backend:
    by_name = {backend.name: backend for backend in _BACKENDS}
    if name not in by_name:
        raise UsageError(f"HF_ANYDEVICE_DEVICE takes one of {', '.join(sorted(by_name))}, not {name!r}.")
    backend = by_name[name]
    backend.load()
    if not backend.is_present():
        raise UsageError(
            f"HF_ANYDEVICE_DEVICE is {name}, which this torch ({torch.__version__}) cannot reach. "
            "`hf-anydevice doctor` says what to install."
        )
    return backend


def for_device(device: torch.device) -> Backend | None:
    backend = current()
    return backend if backend is not None and backend.device_type == device.type else None


def best_device() -> torch.device:
    backend = current()
    if backend is not None and backend.is_available():
        return torch.device(backend.device_type)
    if torch.cuda.is_available():
        return torch.device("cuda")
    if hasattr(torch, "accelerator") and torch.accelerator.is_available():
        return torch.accelerator.current_accelerator() or torch.device("cpu")
    return torch.device("cpu")
