"""Copies of a call's arguments on the CPU, and whether there is room for them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

# A suspicious result needs up to twice the estimate, and the script needs the rest.
_SHARE_OF_FREE_MEMORY = 1 / 3
_MOST_BYTES = 2**33
_ALWAYS_FITS = 2**26
_SHORT_SPAN = 2**16


def fits(size: int) -> bool:
    return size <= _ALWAYS_FITS or size <= room()


def room() -> int:
    return min(_MOST_BYTES, int(psutil.virtual_memory().available * _SHARE_OF_FREE_MEMORY))


def bytes_to_repeat(tensors: Iterable[Tensor]) -> int:
    """The memory for a copy of each tensor, and for a second copy at twice the precision."""
    return sum(3 * tensor.numel() * tensor.element_size() for tensor in tensors)


def span_of(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((length - 1) * stride for length, stride in steps) if tensor.numel() else 0


def read(tensor: Tensor) -> Tensor:
    """Copy one unbroken block if possible, which takes no device memory and trusts no strided copy."""
    span = span_of(tensor)
    if tensor.is_conj() or tensor.is_neg() or not 0 < span <= max(_SHORT_SPAN, 3 * tensor.numel()):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    whole = tensor if tensor.is_contiguous() else tensor.as_strided([span], [1], tensor.storage_offset())
    copy = torch.empty(whole.shape, dtype=tensor.dtype, device="cpu").copy_(whole)
    return copy.as_strided(tensor.shape, tensor.stride())


def copied(given: dict[str, Any]) -> dict[str, Any]:
    def copy(value: Any) -> Any:
        if isinstance(value, Tensor):
            return read(value)
        if isinstance(value, torch.Generator):
            return None
        return torch.device("cpu") if isinstance(value, torch.device) else value

    return tree_map(copy, given)


def widened(value: Any, precise: torch.dtype) -> Any:
    """A tensor or a dtype of floating or complex numbers gets this precision."""
    if isinstance(value, dict):
        return {name: widened(entry, precise) for name, entry in value.items()}
    if isinstance(value, list):
        return [widened(entry, precise) for entry in value]
    if isinstance(value, torch.Tensor):
        return value.to(widened(value.dtype, precise), copy=True)
    if isinstance(value, torch.dtype) and value.is_complex:
        return torch.promote_types(precise, torch.complex64)
    return precise if isinstance(value, torch.dtype) and value.is_floating_point else value
