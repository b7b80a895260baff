"""Ways round torchvulkan's kernels that compute in the first operand's dtype, and not in the promoted one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_Kernel = Callable[..., Tensor]


def _add_number(stock: _Kernel, keys: Any, first: Tensor, other: Any, *rest: Any, **options: Any) -> Tensor:
    if first.dtype == torch.bool:
        first = first.to(torch.result_type(first, other))
    return stock(keys, first, other, *rest, **options)


def _add(stock: _Kernel, keys: Any, first: Any, other: Any, **options: Any) -> Tensor:
    """torch hands us Python's numbers, and the kernel below takes only tensors."""
    if not isinstance(first, Tensor):
        first = _as_tensor(first, other)
    elif not isinstance(other, Tensor):
        if "out" not in options:  # much the commonest, and this is quicker than making a tensor
            return torch.ops.aten.add.Scalar(first, other, **options)
        other = _as_tensor(other, first)
    return _add_number(stock, keys, first, other, **options)


def _as_tensor(number: Any, beside: Any) -> Tensor:
    """One that promotes as the number does, and is not rounded to half precision first."""
    dtype = torch.result_type(beside, number)
    if dtype.is_floating_point and isinstance(beside, Tensor) and beside.dim():
        dtype = torch.promote_types(dtype, torch.float32)
    if isinstance(number, int):  # which may wrap round
        return torch.tensor(number, device="cpu").to(dtype)
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")


def _clamp(stock: _Kernel, keys: Any, values: Tensor, *bounds: Any, **options: Any) -> Tensor:
    for bound in bounds:
        if bound is not None and not values.is_floating_point():
            values = values.to(torch.result_type(values, bound))
    return stock(keys, values, *bounds, **options)


def _hardtanh(stock: _Kernel, keys: Any, values: Tensor, *bounds: Any, **options: Any) -> Tensor:
    """The kernel below calls `clamp`, but here torch keeps integers, and cuts the bounds to fit."""
    if not values.is_floating_point() and values.dtype != torch.bool:
        limits = torch.iinfo(values.dtype)
        bounds = tuple(int(min(max(bound, limits.min), limits.max)) for bound in bounds)
    return stock(keys, values, *bounds, **options)


KERNELS: dict[str, _Kernel] = {
    "add.Tensor": _add,
    "add.out": _add,
    "add.Scalar": _add_number,
    **{f"hardtanh{form}": _hardtanh for form in ("", "_", ".out")},
    **{f"clamp{side}{form}": _clamp for side in ("", "_min", "_max") for form in ("", ".out")},
}
