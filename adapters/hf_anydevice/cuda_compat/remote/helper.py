"""What remote code calls in place of CUDA. torch.compile traces these methods, so they are kept simple."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..._messages import warn_once
from ..._modes import constant_when_compiled
from ...backends import Backend
from ...patching import Patcher
from ..redirect import _runtime, _tensor_types
from ..redirect._devices import Devices
from .cuda_calls import DEVICE_KEYWORDS
from .loading import PACKAGES


class Helper:
    def __init__(self, backend: Backend, patch: Patcher) -> None:
        self._backend, self._devices = backend, Devices(backend)
        self._cuda: dict[str, Any] = {}
        patch.on_undo(self._devices.stop_translating)
        patch.on_undo(self._cuda.clear)

    def prepare_runtime(self) -> None:
        """Only for a file that calls into `torch.cuda`, since this may import the device's plug-in."""
        if not self._cuda:
            self._cuda |= _runtime.redirects(self._devices) | _tensor_types.redirects(self._devices)
            self._cuda |= {f"nvtx.{name}": mark for name, mark in _runtime.NSIGHT_MARKS.items()}
            self._cuda["synchronize"] = _runtime.synchronizer(self._devices)

    def runtime(self, name: str) -> Any:
        """Takes the place of `torch.cuda.name`."""
        if name not in self._cuda:
            return functools.reduce(getattr, name.split("."), torch.cuda)
        _tell_user(self._devices.type)
        return self._cuda[name]

    def device(self, argument: Any) -> Any:
        if isinstance(argument, (str, torch.device)) and str(argument).startswith("cuda"):
            return _translated(self._devices, argument)
        return argument

    def options(self, given: Any) -> dict[str, Any]:
        return {key: self.device(given[key]) if key in DEVICE_KEYWORDS else given[key] for key in given}

    def cuda(self, owner: Any, /, *arguments: Any, **options: Any) -> Any:
        """Takes the place of `owner.cuda()`, unless the model's code defines that method itself."""
        if not isinstance(owner, torch.Tensor):
            is_its_own = (getattr(owner.cuda, "__module__", None) or "").startswith(PACKAGES)
            if is_its_own or not hasattr(owner, "to"):
                return owner.cuda(*arguments, **options)
        return self._move(owner, *arguments, **options)

    def _move(self, owner: Any, /, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
        if non_blocking and self._backend.copies_safely_without_blocking:
            options["non_blocking"] = True
        card = "cuda" if device is None else f"cuda:{device}" if isinstance(device, int) else device
        return owner.to(self.device(card), **options)

    def record_stream(self, owner: Any, /, *arguments: Any, **options: Any) -> Any:
        if self._devices.have_streams or not isinstance(owner, torch.Tensor):
            return owner.record_stream(*arguments, **options)
        return None


@constant_when_compiled
def _translated(devices: Devices, argument: Any) -> Any:
    _tell_user(devices.type)
    return devices.like(argument)


@constant_when_compiled
def _tell_user(device_type: str) -> bool:
    warn_once(
        f"a model's own code (trust_remote_code) asks for CUDA, so it gets {device_type}. "
        "Your code and the libraries are not affected."
    )
    return True
