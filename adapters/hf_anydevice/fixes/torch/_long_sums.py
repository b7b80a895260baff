"""Matrix products whose sums are cut into pieces, for a kernel that reads past the end of a long one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# A product with a shorter side takes another kernel.
_SHORTEST_SIDE = 16


class LongSums:
    """Each public method is the operator of that name. It gives None where the device's kernel is sound."""

    def __init__(self, faulty_length: int) -> None:
        self._faulty_length = faulty_length

    def kernel(self, name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
        in_pieces, left = getattr(self, name), int("add" in name)

        def run(keys: Any, *arguments: Any, **options: Any) -> Any:
            # Every product of the program comes here, so a short sum leaves without a further call.
            if name != "linear_backward" and arguments[left].shape[-1:] < (self._faulty_length,):
                return stock(keys, *arguments, **options)
            result = in_pieces(*arguments, **options)
            return stock(keys, *arguments, **options) if result is None else result

        return run

    def mm(self, left: Tensor, right: Tensor) -> Tensor | None:
        return self._product(left, right).to(left.dtype) if self._is_faulty(left, right, 2) else None

    def bmm(self, left: Tensor, right: Tensor) -> Tensor | None:
        return self._product(left, right).to(left.dtype) if self._is_faulty(left, right, 3) else None

    def addmm(self, start: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor | None:
        return self._added(start, left, right, **factors) if self._is_faulty(left, right, 2) else None

    def baddbmm(self, start: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor | None:
        return self._added(start, left, right, **factors) if self._is_faulty(left, right, 3) else None

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if weight.dim() != 2 or weight.shape[1] < self._faulty_length or inputs.dim() < 2:
            return None
        if not self._is_faulty(rows := inputs.flatten(0, -2), weight.T, 2):
            return None
        product = self._product(rows, weight.T).unflatten(0, inputs.shape[:-1])
        return (product if bias is None else product.add_(bias)).to(inputs.dtype)

    def linear_backward(
        self, inputs: Tensor, grad: Tensor, weight: Tensor, wanted: list[bool]
    ) -> tuple[Tensor | None, ...] | None:
        if weight.dim() != 2 or inputs.dim() < 2 or grad.numel() < self._faulty_length * _SHORTEST_SIDE:
            return None
        words, width = weight.shape
        tokens = grad.numel() // words
        sums_words = wanted[0] and self._is_long(tokens, words, width)
        if not (sums_words or (wanted[1] and self._is_long(words, tokens, width))):
            return None
        rows, grads = inputs.flatten(0, -2), grad.flatten(0, -2)
        with torch._C._DisableAutocast():  # the two products are cut where they need it, as any other
            return (
                (grads @ weight).view(inputs.shape) if wanted[0] else None,
                grads.T @ rows if wanted[1] else None,
                grads.sum(0) if wanted[2] else None,
            )

    def _is_faulty(self, left: Tensor, right: Tensor, dims: int) -> bool:
        """A call that torch would refuse is left for torch to refuse."""
        if left.dim() != dims or left.shape[-1] < self._faulty_length or right.dim() != dims:
            return False
        fits = right.shape[:-1] == (*left.shape[:-2], left.shape[-1]) and left.dtype == right.dtype
        return (
            fits
            and left.is_floating_point()
            and self._is_long(left.shape[-2], left.shape[-1], right.shape[-1])
        )

    def _is_long(self, rows: int, terms: int, columns: int) -> bool:
        return terms >= self._faulty_length and min(rows, columns) >= _SHORTEST_SIDE

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        """In float32, so that half precision is still rounded only once."""
        length, dtype = (self._faulty_length + 1) // 2, torch.promote_types(left.dtype, torch.float32)
        total = left.new_zeros((*left.shape[:-1], right.shape[-1]), dtype=dtype)
        with torch._C._DisableAutocast():
            for columns, rows in zip(left.split(length, -1), right.split(length, -2), strict=True):
                total += columns.to(dtype) @ rows.to(dtype)
        return total

    def _added(self, start: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
        product = self._product(left, right).mul_(alpha)
        return (product.add_(start, alpha=beta) if beta else product).to(left.dtype)  # zero ignores NaN too
