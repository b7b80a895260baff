"""Finds this machine's backend. Nothing here starts a driver until a device is asked for."""

from __future__ import annotations

import torch

from .. import _variables
from .._messages import UsageError, warn_once
from . import _slot, _vendors
from .base import Backend, Memory
from .generic import Generic, OpenCl, Vulkan, for_unknown_plugin
from .mlu import Mlu
from .mps import Mps
from .rocm import Rocm

__all__ = ["Backend", "Generic", "Memory", "best_device", "current", "for_device", "named", "plugin"]

_OWN_GPUS: list[Backend] = [Mlu(), Rocm(), Mps()]
_PLUGINS: list[Backend] = [OpenCl(), Vulkan()]
# Plug-ins that transformers and accelerate know by name.
_SERVED_UPSTREAM = frozenset(
    {"hpu", "mlu", "mtia", "musa", "neuron", "npu", "sdaa", "supa", "tpu", "xla", "xpu"}
)

_current: Backend | None = None
# The plug-in and the variable that `_current` was found for. None while it has to be looked for again.
_found_for: tuple[str | None, str] | None = None


def current() -> Backend | None:
    """None on a machine that upstream serves by itself: a CPU, an NVIDIA GPU, an XPU and so on."""
    global _current, _found_for
    if torch.compiler.is_compiling() or _found_for == _circumstances():
        return _current
    try:
        _current = _find()
    except _slot.StillImporting:
        return _current
    _found_for = _circumstances() if _vendors.are_all_tried() else None
    return _current


def named(choice: str) -> Backend:
    """For a value of HF_ANYDEVICE_DEVICE: a name, and for a plug-in perhaps a card (`ocl:1`)."""
    name, colon, card = (part.strip() for part in choice.partition(":"))
    by_name = {backend.name.lower(): backend for backend in reversed(_candidates())}
    if name not in by_name:
        if not _vendors.are_all_tried():
            raise _slot.StillImporting
        raise UsageError(f"HF_ANYDEVICE_DEVICE takes one of {', '.join(sorted(by_name))}, not {choice!r}.")
    backend = by_name[name]
    if colon and not isinstance(backend, Generic):
        raise UsageError(f"HF_ANYDEVICE_DEVICE takes {name} without a card, not {choice!r}.")
    if colon and not (card.isdecimal() and len(card) < 3):
        raise UsageError(f"HF_ANYDEVICE_DEVICE takes {name}, or a card such as {name}:1, not {choice!r}.")
    backend.load()
    if not backend.is_present():
        raise UsageError(
            f"HF_ANYDEVICE_DEVICE is {name}, which this torch ({torch.__version__}) cannot reach. "
            "`hf-anydevice doctor` says what to install."
        )
    if isinstance(backend, Generic):
        backend.is_named, backend.named_card = True, int(card) if colon else None
        vars(backend).pop("cards", None)
    return backend


def plugin() -> Generic | None:
    """The imported plug-in, if upstream does not know it. Not `current()` beside a GPU that we serve."""
    backend = next((b for b in _candidates() if b.device_type == _slot.occupant()), None)
    return backend if isinstance(backend, Generic) else None


def refuse_second_plugin(module: str) -> None:
    """Call before a module's code runs: raises ImportError for a plug-in that would collide."""
    if module in _slot.RUNTIMES:
        try:
            _slot.refuse_second(_slot.RUNTIMES[module], module)
        except UsageError as error:
            raise ImportError(f"hf-anydevice: {error}", name=module) from None


def for_device(device: torch.device) -> Backend | None:
    backend = current()
    return backend if backend is not None and backend.device_type == device.type else None


def best_device() -> torch.device:
    backend = current()
    if backend is not None and backend.is_available():
        return backend.default_device() if isinstance(backend, Generic) else torch.device(backend.device_type)
    if torch.cuda.is_available():
        return torch.device("cuda")
    # With a plug-in in its slot, torch answers with that whatever it is.
    if plugin() is None and hasattr(torch, "accelerator") and torch.accelerator.is_available():
        return torch.accelerator.current_accelerator() or torch.device("cpu")
    return torch.device("cpu")


def _circumstances() -> tuple[str | None, str]:
    return _slot.occupant(), _variables.chosen_device()


def _find() -> Backend | None:
    if choice := _variables.chosen_device():
        try:
            return named(choice)
        except UsageError as error:
            warn_once(str(error))
    return next((backend for backend in _candidates() if backend.is_present()), None)


def _candidates() -> list[Backend]:
    """In order of preference. A vendor's backend comes before ours for the same plug-in."""
    known = [*_OWN_GPUS, *_vendors.backends(), *_PLUGINS]
    occupant = _slot.occupant()
    if occupant is None or occupant in _SERVED_UPSTREAM or any(b.device_type == occupant for b in known):
        return known
    return [*known, for_unknown_plugin(occupant)]
