"""Runs an operator on tensors that are laid out in a plainer way. Each takes the operator first."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def has_channels_last(tensor: Tensor) -> bool:
    """True for a slice of such a tensor too."""
    return tensor.dim() in _CHANNELS_LAST and tensor.stride(1) == 1 and not tensor.is_contiguous()


def laid_out_like(result: Tensor, *sources: Tensor) -> Tensor:
    """torch keeps channels last, and compiled code counts on it."""
    if result.dim() in _CHANNELS_LAST and any(map(has_channels_last, sources)):
        return result.contiguous(memory_format=_CHANNELS_LAST[result.dim()])
    return result


def fresh(tensor: Tensor) -> Tensor:
    """Unlike `contiguous()`, it also drops an offset, and the strides of sides of length 1."""
    return tensor.clone(memory_format=torch.contiguous_format)


def on_contiguous(operator: Any, *arguments: Any, **options: Any) -> Any:
    plain = (value.contiguous() if isinstance(value, Tensor) else value for value in arguments)
    return operator(*plain, **options)


def on_copies(operator: Any, *arguments: Any, **options: Any) -> Any:
    """For an operator that writes to none of its arguments."""
    return operator(*(fresh(value) if isinstance(value, Tensor) else value for value in arguments), **options)


def through_a_copy(operator: Any, target: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """For an in-place operator."""
    return target.copy_(operator(fresh(target), *arguments, **options))
