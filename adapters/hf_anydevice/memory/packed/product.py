"""The product with a packed matrix, a slice of rows at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...ops.autocast import autocast
from ...ops.slices import rows_within, slices
from .formats import ROWS_IN_WHOLE_WORDS, Format, Parts


@dataclass(frozen=True)
class Operand:
    """One matrix. It is several blocks of rows where the file holds its halves apart."""

    blocks: Sequence[tuple[Format, Parts]]
    # How many values to expand at a time.
    budget: int

    @property
    def shape(self) -> tuple[int, int]:
        return sum(form.rows for form, _ in self.blocks), self.blocks[0][0].columns

    def of_expert(self, expert: int) -> Operand:
        blocks = [(form, {role: part[expert] for role, part in parts.items()}) for form, parts in self.blocks]
        return Operand(blocks, self.budget)

    def pieces(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Each slice of rows, and its values."""
        first = 0
        for form, parts in self.blocks:
            for rows in slices(form.rows, rows_within(self.budget, form.columns, ROWS_IN_WHOLE_WORDS)):
                yield slice(first + rows.start, first + rows.stop), form.expand(parts, rows).to(dtype)
            first += form.rows


def multiply(inputs: Tensor, matrix: Operand, is_transposed: bool) -> Tensor:
    """`inputs @ matrix.T` or `inputs @ matrix`, without gradients. Every product comes through here."""
    rows, columns = matrix.shape
    if is_transposed:
        result = inputs.new_empty(len(inputs), rows)
        for place, values in matrix.pieces(inputs.dtype):
            result[:, place] = inputs @ values.T
        return result
    # A long sum in half precision would lose digits.
    result = inputs.new_zeros(len(inputs), columns, dtype=torch.promote_types(inputs.dtype, torch.float32))
    for place, values in matrix.pieces(inputs.dtype):
        result += inputs[:, place] @ values
    return result.to(inputs.dtype)


class _Product(torch.autograd.Function):
    """The backward pass expands the matrix again, so nothing expanded is kept for it."""

    @staticmethod
    def forward(inputs: Tensor, matrix: Operand, is_transposed: bool) -> Tensor:
        return multiply(inputs, matrix, is_transposed)

    @staticmethod
    def setup_context(context: Any, arguments: Any, _: Any) -> None:
        _, context.matrix, context.is_transposed = arguments

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _Product.apply(gradients[0], context.matrix, not context.is_transposed), None, None


def linear(matrix: Operand, inputs: Tensor) -> Tensor:
    rows, columns = matrix.shape
    if inputs.shape[-1] != columns:
        raise RuntimeError(f"this layer takes {columns} features, and its input has {inputs.shape[-1]}")
    flat = autocast(inputs).reshape(-1, columns)
    result = _Product.apply(flat, matrix, True) if flat.requires_grad else multiply(flat, matrix, True)
    return result.view(*inputs.shape[:-1], rows)
