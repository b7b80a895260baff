"""`linear` as one kernel, as Metal has it, so that a fault sees the call's own shapes and strides."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import native
from ..native import ops


def install() -> None:
    # Before torch could hand out a kernel, nothing could wrap these two, and the other products serve.
    if hasattr(torch.library, "get_kernel"):
        native.register({"linear": _linear, "linear_backward": _linear_backward}, "MPS")


@torch.autocast("cpu", enabled=False)
def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if any(part is not None and part.is_cpu for part in (inputs, weight, bias)):
        raise RuntimeError("Expected all tensors to be on the same device.")
    if not (inputs.is_floating_point() or inputs.is_complex()):
        raise RuntimeError("MPS device does not support linear for non-float inputs")
    hosted = (part if part is None else ops.on_host(part) for part in (inputs, weight, bias))
    return ops.on_card(torch.ops.aten.linear(*hosted), 0)


@torch.autocast("cpu", enabled=False)
def _linear_backward(inputs: Tensor, grad: Tensor, weight: Tensor, wanted: list[bool]) -> tuple[Any, ...]:
    matrix, count = torch.atleast_2d(ops.on_host(weight)), inputs.shape[:-1].numel()
    rows, grads = (
        ops.on_host(inputs).reshape(count, matrix.shape[1]),
        ops.on_host(grad).reshape(count, len(matrix)),
    )
    return (
        ops.on_card((grads @ matrix).view(inputs.shape), 0) if wanted[0] else None,
        ops.on_card((grads.T @ rows).view(weight.shape), 0) if wanted[1] else None,
        ops.on_card(grads.sum(0), 0) if wanted[2] else None,
    )
