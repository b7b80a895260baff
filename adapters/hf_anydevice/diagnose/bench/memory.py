"""Measures the most memory that tensors held at once, for a runtime that keeps no such figure."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...ops.schemas import tensors_in


class TensorPeak(TorchDispatchMode):
    """Follows each storage that an operator returns. The process's size would count earlier cases too."""

    def __init__(self, device_type: str, existing: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.peak = 0
        self._device_type = device_type
        self._held = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._follow(existing)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._follow(tensors_in(result))
        return result

    def _follow(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor.device.type == self._device_type and not tensor.is_sparse:
                storage = tensor.untyped_storage()
                if storage not in self._storages:
                    self._storages.add(storage)
                    self._held += storage.nbytes()
                    weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self._held)

    def _release(self, size: int) -> None:
        self._held -= size
