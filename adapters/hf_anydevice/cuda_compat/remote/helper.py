"""What remote code calls in place of CUDA. torch.compile traces these methods, so they are kept simple."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..._messages import warn_once
from ..._modes import constant_when_compiled
from ...backends import Backend
from ...ops.narrowing import retry_narrowed
from ...patching import Original, Patcher
from ..redirect import _runtime, _tensor_types
from ..redirect._devices import Devices
from .cuda_calls import DEVICE_KEYWORDS
from .loading import PACKAGES


class Helper:
    def __init__(self, backend: Backend, patch: Patcher) -> None:
        self._backend, self._devices = backend, Devices(backend)
        self._cuda: dict[str, Any] = {}
        self._dtypes = _tensor_types.dtypes_by_type(backend.device_type)
        self._patch = patch
        patch.on_undo(self._dtypes.clear)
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
        return self.to(owner, self.device(card), **options)

    def to(self, owner: Any, /, *arguments: Any, **options: Any) -> Any:
        """Takes the place of `owner.to()`, so that float64 data arrives as float32."""
        try:
            return owner.to(*arguments, **options)
        except TypeError as error:
            if (result := self._retry(error, torch.Tensor.to, (owner, *arguments), options)) is None:
                raise
            return result

    def make(self, function: Original, /, *arguments: Any, **options: Any) -> Any:
        """The same for `torch.tensor` and its kin."""
        try:
            return function(*arguments, **options)
        except TypeError as error:
            if (result := self._retry(error, function, arguments, options)) is None:
                raise
            return result

    def _retry(self, error: TypeError, function: Original, arguments: tuple[Any, ...], options: Any) -> Any:
        is_other_object = function is torch.Tensor.to and not isinstance(arguments[0], torch.Tensor)
        if is_other_object or not self._patch.is_live:
            return None
        return retry_narrowed(error, function, arguments, options, self._backend)

    def convert(self, owner: Any, /, *arguments: Any, **options: Any) -> Any:
        """Takes the place of `owner.type()`."""
        is_named = isinstance(owner, torch.Tensor) and arguments and isinstance(arguments[0], (str, type))
        if not (is_named and arguments[0] in self._dtypes):
            return owner.type(*arguments, **options)
        is_there = owner.device.type == self._devices.type
        return owner.to(owner.device if is_there else self.device("cuda"), self._dtypes[arguments[0]])

    def load(self, load: Original, /, f: Any, *arguments: Any, **options: Any) -> Any:
        """Takes the place of `torch.load`, for a file that was saved from a CUDA card."""
        start = f.tell() if hasattr(f, "seekable") and f.seekable() else None
        try:
            return load(f, *arguments, **options)
        except RuntimeError as error:
            is_mapped = bool(arguments and arguments[0]) or bool(options.get("map_location"))
            if is_mapped or "deserialize object on a CUDA device" not in str(error):
                raise
        if start is not None:
            f.seek(start)

        def restore(storage: Any, tag: str) -> Any:
            return torch.serialization.default_restore_location(storage, self.device(tag))

        options.pop("map_location", None)
        return load(f, restore, *arguments[1:], **options)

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
