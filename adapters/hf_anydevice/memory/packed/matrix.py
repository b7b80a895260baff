"""The module that holds one packed parameter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..._modes import runs_eagerly
from .bands import Band
from .files import FLOATS, Stored
from .product import Operand, layout_of

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_integers(dtype: torch.dtype) -> torch.dtype:
    """The same bytes as a type that every device can hold, and that `model.to(dtype)` leaves alone."""
    return dtype if dtype == torch.int8 else _INTEGERS[dtype.itemsize]


class Matrix(Module):
    """Its buffers are the file's tensors. It is made on the meta device, and filled by whoever loads it."""

    expanded: Parameter | None

    def __init__(self, stored: Stored, parameter: Tensor, is_transposed: bool, budget: int) -> None:
        super().__init__()
        self.shape, self.is_transposed, self.budget = parameter.shape, is_transposed, budget
        self.formats = [block.format for block in stored.blocks]
        types = [{role: entry.dtype for role, entry in block.parts.items()} for block in stored.blocks]
        self.layout = layout_of(list(zip(self.formats, types, strict=True)))
        # The buffers in the layout's order, with the type of each that is not used as the integers it holds.
        self._reads = [(name, one.dtype if one.dtype in FLOATS else None) for name, one in stored.entries()]
        # For each buffer: its type in the file, and its name there, or one name for each expert.
        self.origins = {name: (entry.dtype, entry.members or entry.name) for name, entry in stored.entries()}
        for name, entry in stored.entries():
            self.register_buffer(
                name, torch.empty(entry.shape, dtype=as_integers(entry.dtype), device="meta")
            )
        # One number that is moved, cast and frozen with the model, as the expanded parameter would be.
        self.sample = Parameter(torch.empty(1, dtype=parameter.dtype, device="meta"))
        self.register_parameter("expanded", None)

    def forward(self, use: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Every use comes through here, because accelerate wraps this to fetch offloaded buffers."""
        parts = []
        for name, dtype in self._reads:
            part: Any = self._buffers[name]
            parts.append((part if dtype is None else part.view(dtype)).contiguous())
        return use(Operand(parts, self.layout, self.budget), *arguments)

    def look_up(self, indices: Tensor) -> Tensor:
        def rows(table: Operand, indices: Tensor) -> Tensor:
            (band,) = table.bands(with_kernels=runs_eagerly())
            return band.look_up(indices.flatten(), self.sample.dtype)

        return self(rows, indices).view(*indices.shape, self.shape[1])

    def values(self, device: torch.device | str | None = None) -> Tensor:
        """A new tensor that holds what the expanded parameter would."""

        def whole(operand: Operand) -> Tensor:
            bands, dtype = operand.bands(with_kernels=runs_eagerly()), self.sample.dtype
            return expand(bands, self.shape, self.is_transposed, dtype, device or self.sample.device)

        if self.expanded is None:
            return self(whole)
        return self.expanded.detach().to(device=device, copy=True)

    def expand_for_good(self) -> Parameter:
        """Layers that are tied share a matrix, and so get the same parameter."""
        if self.expanded is None:
            with torch.inference_mode(False):
                self._parameters["expanded"] = Parameter(self.values(), self.sample.requires_grad)
            self._buffers.clear()
        return self.get_parameter("expanded")

    def placeholder(self) -> Parameter:
        """Has the parameter's shape, type and device, takes no memory, and refuses to be written to."""
        return Parameter(self.sample.new_full((), torch.nan).expand(self.shape), requires_grad=False)

    def file_tensors(self) -> dict[str, Tensor]:
        """On the CPU, with the names and types that they had in the file."""
        tensors: dict[str, Tensor] = {}
        for buffer, (dtype, names) in self.origins.items():
            part = self.get_buffer(buffer).cpu().view(dtype)
            each = [part] if isinstance(names, str) else [one.clone() for one in part]
            tensors.update(zip([names] if isinstance(names, str) else names, each, strict=True))
        return tensors

    def extra_repr(self) -> str:
        return ", ".join(map(repr, self.formats))


def expand(
    bands: list[Band], shape: torch.Size, is_transposed: bool, dtype: torch.dtype, device: torch.device | str
) -> Tensor:
    """The whole matrix, or a stack of them with one for each expert."""
    whole = torch.empty(shape, dtype=dtype, device=device)
    places = (whole.mT if is_transposed else whole).split([band.form.rows for band in bands], -2)
    for band, place in zip(bands, places, strict=True):
        for expert, matrix in enumerate(place if len(shape) == 3 else [place]):
            for rows, values in (band.of_expert(expert) if len(shape) == 3 else band).pieces(dtype):
                matrix[rows] = values.to(device)
    return whole
