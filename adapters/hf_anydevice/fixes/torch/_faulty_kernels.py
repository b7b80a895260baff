"""Ways round the faults of pytorch_ocl's kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import _fallback

_aten = torch.ops.aten


def _cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
    """torch skips a one-dimensional empty tensor whatever the others' shape, and a new cache is one."""
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    parts = [tensor.to(dtype) for tensor in tensors if tensor.shape != (0,)]
    if not parts:
        return tensors[0].new_empty(0, dtype=dtype)
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    return _aten.cat.out(parts, dim % len(shape), out=parts[0].new_empty(shape))


def _nll_loss(name: str, *arguments: Any) -> Any:
    """The device's takes no class weights, and its mean counts the ignored labels."""
    with _fallback.noted("nll_loss", "mishandles ignored labels on this device"):
        return _on_cpu(name, *arguments)


def _softmax(name: str, scores: Tensor, dim: int, half_to_float: bool) -> Tensor:
    if _normalises(name, scores.device):
        return getattr(_aten, name).out(scores, dim, half_to_float, out=scores.new_empty(scores.shape))
    with _fallback.noted(name.lstrip("_"), "gives wrong numbers with this driver"):
        return _on_cpu(name, scores, dim, half_to_float)


@functools.cache
def _normalises(name: str, device: torch.device) -> bool:
    """Its two reductions share a buffer with no barrier between them, which only some drivers forgive."""
    operator = getattr(_aten, name)
    scores = torch.arange(600, dtype=torch.float32, device="cpu").sin().view(2, -1)
    result = operator.out(scores.to(device), 1, False, out=torch.empty_like(scores, device=device))
    return torch.allclose(result.cpu(), operator(scores, 1, False), rtol=1e-4)


def _on_cpu(name: str, *arguments: Any) -> Any:
    device = arguments[0].device
    result = getattr(_aten, name)(*tree_map_only(Tensor, Tensor.cpu, arguments))
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), result)


KERNELS: dict[str, Callable[..., Any]] = {
    "cat": _cat,
    **{name: functools.partial(_nll_loss, name) for name in ("nll_loss_forward", "nll_loss_backward")},
    **{name: functools.partial(_softmax, name) for name in ("_softmax", "_log_softmax")},
}
