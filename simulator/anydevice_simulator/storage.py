"""The CUDA and MPS branches of `UntypedStorage` are compiled out, or else NVIDIA's. These are ours."""

from __future__ import annotations

from typing import Any

import torch
from torch import UntypedStorage

from .native import assign, ops


def install(device_type: str) -> None:
    stock_new, stock_resize = UntypedStorage.__new__, UntypedStorage.resize_

    def new(cls: type[UntypedStorage], *arguments: Any, **options: Any) -> UntypedStorage:
        device = options.get("device")
        if device is None or torch.device(device).type != device_type:
            return stock_new(cls, *arguments, **options)
        content = arguments[0] if arguments else 0
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            if isinstance(content, int):
                return torch.empty(content, dtype=torch.uint8, device=device).untyped_storage()
            return torch.tensor(content, dtype=torch.uint8, device=device).untyped_storage()

    def resize(self: UntypedStorage, size: int) -> UntypedStorage:
        if self.device.type != device_type:
            return stock_resize(self, size)
        with torch._C._DisableTorchDispatch():
            ops.resize_storage(torch.empty(0, dtype=torch.uint8, device=self.device).set_(self), size)
        return self

    assign(UntypedStorage, __new__=staticmethod(new), resize_=resize)
