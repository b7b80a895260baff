"""Casts a layer to and from float8, on a device that can only hold it."""

from __future__ import annotations

import functools
import weakref

import torch
from torch import Tensor

from ...backends import Backend

# For each layer that is running: its tensors as they are stored.
_stored: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, Tensor]] = weakref.WeakKeyDictionary()


def widen(layer: torch.nn.Module, dtype: torch.dtype, backend: Backend) -> None:
    for name, tensor in _on_device(layer, backend).items():
        if _is_float8(tensor.dtype):
            stored = _stored.setdefault(layer, {})[name] = tensor.data
            table = _table(stored.dtype, dtype, stored.device)
            tensor.data = table.index_select(0, stored.view(torch.uint8).flatten().int()).view(stored.shape)


def narrow(layer: torch.nn.Module, dtype: torch.dtype, backend: Backend) -> None:
    stored = _stored.pop(layer, {})
    for name, tensor in _on_device(layer, backend).items() if _is_float8(dtype) else ():
        if tensor.dtype != dtype:
            tensor.data = (stored[name] if name in stored else tensor.data.cpu().to(dtype)).to(tensor.device)


def _on_device(layer: torch.nn.Module, backend: Backend) -> dict[str, Tensor]:
    named = (*layer.named_parameters(), *layer.named_buffers())
    return {name: one for name, one in named if one.is_floating_point() and backend.owns(one.device)}


def _is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


@functools.cache
def _table(stored: torch.dtype, wanted: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(stored).to(wanted).to(device)
