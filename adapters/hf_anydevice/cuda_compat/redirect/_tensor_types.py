"""Types such as `torch.cuda.FloatTensor`, which older scripts use to make, convert and test tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...patching import Original, Patcher
from ._callers import show
from ._devices import Devices
from ._tensors import replace

_ELEMENTS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


class _TensorType(type):
    dtype: torch.dtype
    is_cuda = True
    is_sparse = False
    layout = torch.strided
    _devices: Devices

    def __call__(cls, *arguments: Any, device: Any = None) -> Tensor:
        target = cls._devices["cuda" if device is None else device]
        if len(arguments) == 1 and isinstance(arguments[0], Tensor):
            return arguments[0].to(target, cls.dtype)
        if len(arguments) == 1 and not isinstance(arguments[0], int | torch.Size):
            return torch.tensor(arguments[0], dtype=cls.dtype, device=target)
        return torch.empty(*arguments or (0,), dtype=cls.dtype, device=target)

    def __instancecheck__(cls, instance: Any) -> bool:
        is_on_device = isinstance(instance, Tensor) and instance.device.type == cls._devices.type
        return is_on_device and instance.dtype == cls.dtype


def redirects(devices: Devices) -> dict[str, Any]:
    shared = {"__module__": "torch.cuda", "_devices": devices}
    names = (f"{element}Tensor" for element in _ELEMENTS)
    return {
        name: _TensorType(name, (), shared | {"dtype": getattr(torch.cuda, name).dtype}) for name in names
    }


def dtypes_by_type(device_type: str) -> dict[object, torch.dtype]:
    """By each name that torch refuses here: CUDA's class, its text, and what `x.type()` answers."""
    dtypes: dict[object, torch.dtype] = {}
    for name in (f"{element}Tensor" for element in _ELEMENTS):
        own = getattr(torch.cuda, name)
        dtypes.update(dict.fromkeys((own, f"torch.cuda.{name}", f"torch.{device_type}.{name}"), own.dtype))
    return dtypes


def install(devices: Devices, patch: Patcher) -> None:
    shown = redirects(devices)
    dtypes = dtypes_by_type(devices.type) | {ours: ours.dtype for ours in shown.values()}
    show(torch.cuda, shown, patch)
    stock_type: Original = Tensor.type

    def convert(self: Tensor, dtype: Any = None, *arguments: Any, **options: Any) -> Any:
        if dtype in dtypes:
            return self.to(self.device if self.device.type == devices.type else "cuda", dtypes[dtype])
        return stock_type(self, dtype, *arguments, **options)

    replace(Tensor, "type", convert, patch)
    has_moved_default = False

    @patch.around(torch, "set_default_tensor_type")
    def set_default(original: Original, t: Any) -> None:
        nonlocal has_moved_default
        if t in dtypes:
            torch.set_default_dtype(dtypes[t])
            torch.set_default_device(devices["cuda"])
        else:
            original(t)
            if has_moved_default:
                torch.set_default_device(None)
        has_moved_default = t in dtypes
