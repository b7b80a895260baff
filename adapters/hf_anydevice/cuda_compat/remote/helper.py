"""What rewritten code calls. The compiler traces these methods, so their usual path is plain."""

from __future__ import annotations

import itertools
from types import SimpleNamespace
from typing import Any

import torch

from ..._messages import warn_once
from ..._modes import constant_when_compiled
from ...backends import Backend
from ...patching import Patcher
from ..redirect import _runtime, _tensor_types
from ..redirect._devices import Devices
from .loading import PACKAGES


class Helper:
    def __init__(self, backend: Backend, patch: Patcher) -> None:
        self._backend, self._devices = backend, Devices(backend)
        self._type = backend.device_type
        self._cuda = _runtime.stand_ins(self._devices) | _tensor_types.stand_ins(self._devices)
        self._cuda["synchronize"] = _runtime.synchronizer(self._devices)
        self._cuda["nvtx"] = SimpleNamespace(**_runtime.NSIGHT_MARKS)
        patch.on_undo(self._devices.stop_translating)
        patch.on_undo(self._cuda.clear)

    def runtime(self, name: str) -> Any:
        """For `torch.cuda.name`."""
        if name not in self._cuda:
            return getattr(torch.cuda, name)
        _say_so(self._type)
        return self._cuda[name]

    def device(self, argument: Any) -> Any:
        if isinstance(argument, (str, torch.device)) and str(argument).startswith("cuda"):
            return _translated(self._devices, argument)
        return argument

    def cuda(self, movable: Any, /, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
        """For `movable.cuda()`."""
        if not isinstance(movable, torch.Tensor):
            is_its_own = getattr(movable.cuda, "__module__", "").startswith(PACKAGES)
            if is_its_own or not hasattr(movable, "to"):
                return movable.cuda(*[device][: device is not None], **options)
        if non_blocking and self._backend.copies_safely_without_blocking:
            options["non_blocking"] = True
        card = "cuda" if device is None else f"cuda:{device}" if isinstance(device, int) else device
        return movable.to(self.device(card), **options)

    def record_stream(self, tensor: torch.Tensor, stream: Any) -> None:
        if self._devices.have_streams:
            tensor.record_stream(stream)

    def as_cuda(self, value: Any) -> Any:
        """A device or its name, as an assertion wants to hear it."""
        if isinstance(value, (str, torch.device)) and str(value).split(":")[0] == self._type:
            _say_so(self._type)
            return type(value)(str(value).replace(self._type, "cuda"))
        return value

    def is_cuda(self, value: Any) -> bool:
        return self.as_cuda(value.device).type == "cuda"

    def holds(self, module: Any) -> bool:
        """Whether the user has put this model on the device."""
        first = _first_tensor(module)
        return first is not None and first.device.type == self._type

    def is_half(self, module: Any) -> bool:
        first = _first_tensor(module)
        return self.holds(module) and first.dtype in (torch.float16, torch.bfloat16)

    def autocast_type(self, follows: bool) -> str:
        if not (follows and self._backend.has_autocast):
            return "cuda"
        _say_so(self._type)
        return self._type

    def old_autocast(
        self, follows: bool, /, enabled: bool = True, dtype: Any = torch.float16, cache_enabled: bool = True
    ) -> Any:
        return torch.autocast(self.autocast_type(follows), dtype, enabled, cache_enabled)


def _first_tensor(module: Any) -> Any:
    if isinstance(module, torch.nn.Module):
        for tensor in itertools.chain(module.parameters(), module.buffers()):
            return tensor
    return None


@constant_when_compiled
def _translated(devices: Devices, argument: Any) -> Any:
    _say_so(devices.type)
    return devices.like(argument)


@constant_when_compiled
def _say_so(device_type: str) -> bool:
    warn_once(
        f"a model's own code (trust_remote_code) asks for CUDA, so it gets {device_type}. "
        "Your code and the libraries are not redirected."
    )
    return True
