"""What the rows about matrix products share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

# Apple's kernel reads past a sum of so many terms. A product with a side under 16 takes another kernel.
FAULTY_TERMS, _SHORTEST_SIDE = 2**15 - 1, 16
_PIECE = 2**14


def sides(*operands: Tensor) -> tuple[int, int, int]:
    """Rows, terms and columns. They are zero for factors that do not fit, which torch is left to refuse."""
    left, right = operands[-2:]
    if left.dim() < 2 or left.dtype != right.dtype or right.shape[:-1] != (*left.shape[:-2], left.shape[-1]):
        return 0, 0, 0
    return left.shape[-2], left.shape[-1], right.shape[-1]


def is_long_sum(rows: int, terms: int, columns: int) -> bool:
    return terms >= FAULTY_TERMS and min(rows, columns) >= _SHORTEST_SIDE


def summed_in_pieces(operator: Any, *operands: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """In float32, so that half precision is still rounded only once."""
    *start, left, right = operands
    dtype = torch.promote_types(left.dtype, torch.float32) if left.is_floating_point() else left.dtype
    total = left.new_zeros((*left.shape[:-1], right.shape[-1]), dtype=dtype)
    for columns, rows in zip(left.split(_PIECE, -1), right.split(_PIECE, -2), strict=True):
        total += columns.to(dtype) @ rows.to(dtype)
    total = total.sum(0) if operator.overloadpacket is torch.ops.aten.addbmm else total
    total = total if alpha == 1 else total.mul_(alpha)
    return (total.add_(start[0], alpha=beta) if start and beta else total).to(
        left.dtype
    )  # zero ignores NaN too
