"""Gradient clipping by stacks of small gradients, on a device that has no kernels for lists of tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...patching import Original
from ._eager import is_plain

# A larger gradient is worth a call of its own. A stack is a copy, so these also bound the memory.
_LARGEST_GRADIENT = 2**20
_ALL_STACKS = 2**26
# Below this, stacking and unstacking take as many calls as they save.
_FEWEST = 4


def measuring(device_type: str) -> Original:
    def total_norm(original: Original, tensors: Any, *more: Any, **options: Any) -> Any:
        order = more[0] if more else options.get("norm_type", 2.0)
        if _is_open(tensors, more[2:], options) and float(order) > 0:
            tensors = list(tensors)
            groups, others = _grouped(tensors, lambda tensor: _is_small(tensor, device_type))
            tensors = [*map(torch.stack, groups), *(tensors[place] for place in others)]
        return original(tensors, *more, **options)

    return total_norm


def scaling(device_type: str) -> Original:
    def clip(original: Original, parameters: Any, *more: Any, **options: Any) -> None:
        if not _is_open(parameters, more[2:], options):
            return original(parameters, *more, **options)
        parameters = [weight for weight in parameters if weight.grad is not None]
        grads = [weight.grad for weight in parameters]
        is_unique = len(set(map(id, grads))) == len(grads)  # one that is listed twice is scaled twice
        groups, others = _grouped(
            grads, lambda one: is_unique and _is_small(one, device_type) and _is_alone(one)
        )
        # Clipping asks a parameter for nothing but its gradient.
        stacks = [SimpleNamespace(grad=torch.stack(group)) for group in groups]
        original([*stacks, *(parameters[place] for place in others)], *more, **options)
        for group, stack in zip(groups, stacks, strict=True):
            for grad, clipped in zip(group, stack.grad.unbind(), strict=True):
                grad.data = clipped
        return None

    return clip


def _is_open(tensors: Any, foreach: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether the caller has left it to torch how a list is gone through."""
    is_chosen = any(choice is not None for choice in (*foreach, options.get("foreach")))
    return not (is_chosen or isinstance(tensors, Tensor) or torch.compiler.is_compiling())


def _grouped(tensors: list[Any], suits: Callable[[Any], bool]) -> tuple[list[list[Tensor]], list[int]]:
    """Groups that can be stacked, and the places of the other tensors."""
    alike: dict[object, list[int]] = defaultdict(list)
    room = _ALL_STACKS
    for place, tensor in enumerate(tensors):
        if suits(tensor) and (room := room - tensor.nbytes) >= 0:
            alike[tensor.shape, tensor.dtype, tensor.device].append(place)
    groups = [places for places in alike.values() if len(places) >= _FEWEST]
    others = sorted(set(range(len(tensors))).difference(*groups))
    return [[tensors[place] for place in places] for places in groups], others


def _is_small(tensor: Any, device_type: str) -> bool:
    is_dense = is_plain(device_type, tensor) and tensor.layout == torch.strided and tensor.is_contiguous()
    return is_dense and not tensor.requires_grad and tensor.nbytes <= _LARGEST_GRADIENT


def _is_alone(grad: Tensor) -> bool:
    """It will be pointed at other memory, so no view of its own may be left to miss the change."""
    storage = grad.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) == 2  # the gradient, and `storage`
