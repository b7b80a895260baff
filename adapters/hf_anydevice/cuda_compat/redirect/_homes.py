"""Remembers which float64 tensors stand on the CPU for a device that cannot hold them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.utils.weak import WeakIdKeyDictionary


class Homes(WeakIdKeyDictionary):
    """The device that the script believes each to be on.

    It goes by their memory, so it also knows what torch wraps anew: a Parameter, `.data`, a saved tensor.
    """

    def __contains__(self, tensor: Any) -> bool:
        return super().__contains__(memory_of(tensor))

    def __getitem__(self, tensor: Tensor) -> Any:
        return super().__getitem__(memory_of(tensor))

    def __setitem__(self, tensor: Tensor, home: torch.device) -> None:
        super().__setitem__(memory_of(tensor), home)

    def get(self, tensor: Tensor, default: Any = None) -> Any:
        return super().get(memory_of(tensor), default)


def memory_of(tensor: Tensor) -> object:
    """A tensor without memory of its own, such as a sparse one, stands for itself."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase.untyped_storage(tensor) if torch._C._has_storage(tensor) else tensor
