"""Casts a layer to and from float8 by looking its values up in tables, on a device that can only hold it."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ...backends import Backend


def cast(layer: torch.nn.Module, dtype: torch.dtype, backend: Backend) -> None:
    """Does the casts that involve float8, and leaves the others to the layer's own `to`."""
    for tensor in (*layer.parameters(), *layer.buffers()):
        involves_float8 = tensor.is_floating_point() and 1 in (tensor.dtype.itemsize, dtype.itemsize)
        if involves_float8 and tensor.dtype != dtype and backend.owns(tensor.device):
            tensor.data = _looked_up(tensor.data, dtype)


def _looked_up(values: Tensor, dtype: torch.dtype) -> Tensor:
    if values.dtype == torch.float32:
        # Cut to bfloat16. Its last bit notes whether anything was cut, so that ties still round rightly.
        bits = values.view(torch.int32)
        source, codes = torch.bfloat16, (bits >> 16) & 0xFFFF | ((bits & 0xFFFF) != 0)
    elif values.dtype.itemsize == 2:
        source, codes = values.dtype, values.view(torch.int16).int() & 0xFFFF
    else:
        source, codes = values.dtype, values.view(torch.uint8).int()
    table = _table(source, dtype, values.device)
    return table.index_select(0, codes.flatten()).view(dtype).view(values.shape)


@functools.cache
def _table(source: torch.dtype, wanted: torch.dtype, device: torch.device) -> Tensor:
    """What each pattern of bits becomes. float8 is held as bytes, which the device can index."""
    patterns = torch.arange(256**source.itemsize, device="cpu")
    table = patterns.to(torch.uint8 if source.itemsize == 1 else torch.int16).view(source).to(wanted)
    return (table.view(torch.uint8) if wanted.itemsize == 1 else table).to(device)
