"""The module that holds one packed parameter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .files import Stored
from .formats import Parts
from .product import Operand, linear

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
        self.roles = [tuple(block.parts) for block in stored.blocks]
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
        """Every use is a call, because that is when accelerate fetches offloaded buffers."""
        blocks = [(form, self._parts(number)) for number, form in enumerate(self.formats)]
        return use(Operand(blocks, self.budget), *arguments)

    def _parts(self, block: int) -> Parts:
        parts = {}
        for role in self.roles[block]:
            part, dtype = getattr(self, f"{role}_{block}"), self.origins[f"{role}_{block}"][0]
            parts[role] = part.view(dtype) if dtype.is_floating_point and dtype.itemsize > 1 else part
        return parts

    def linear(self, inputs: Tensor) -> Tensor:
        return self(linear, inputs)

    def linear_by_expert(self, inputs: Tensor, counts: list[int]) -> Tensor:
        """The inputs are sorted by expert. An expert that gets none is not expanded."""

        def each(stack: Operand, inputs: Tensor) -> Tensor:
            shares = [(expert, share) for expert, share in enumerate(inputs.split(counts)) if len(share)]
            return torch.cat(
                [linear(stack.of_expert(expert), share) for expert, share in shares or [(0, inputs)]]
            )

        return self(each, inputs)

    def look_up(self, indices: Tensor) -> Tensor:
        def rows(table: Operand, indices: Tensor) -> Tensor:
            ((form, parts),) = table.blocks
            if not indices.numel():
                return indices.new_empty(0, form.columns, dtype=self.sample.dtype)
            # Indexing would count a negative number from the end, where an embedding refuses it.
            numbers = indices.flatten().masked_fill(indices.flatten() < 0, form.rows)
            shares = numbers.split(max(1, table.budget // form.columns))
            return torch.cat([form.expand(parts, share).to(self.sample.dtype) for share in shares])

        return self(rows, indices).view(*indices.shape, self.shape[1])

    def values(self, device: torch.device | str | None = None) -> Tensor:
        """A new tensor that holds what the expanded parameter would."""

        def whole(operand: Operand) -> Tensor:
            return expand(
                operand, self.shape, self.is_transposed, self.sample.dtype, device or self.sample.device
            )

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
    operand: Operand, shape: torch.Size, is_transposed: bool, dtype: torch.dtype, device: torch.device | str
) -> Tensor:
    """The whole matrix, or a stack of them with one for each expert."""
    whole = torch.empty(shape, dtype=dtype, device=device)
    by_row = whole.mT if is_transposed else whole
    for expert, matrix in enumerate(by_row if len(shape) == 3 else [by_row]):
        for place, values in (operand.of_expert(expert) if len(shape) == 3 else operand).pieces(dtype):
            matrix[place] = values.to(device)
    return whole
